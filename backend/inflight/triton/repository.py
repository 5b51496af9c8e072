"""Writes a filled model repository, and checks one before Triton gets it."""

import codecs
from collections.abc import Mapping
from pathlib import Path

import yaml

from inflight.declare import read_text
from inflight.errors import OptionError
from inflight.triton import template
from inflight.triton.configs import repository_files
from inflight.triton.options import usual_parallelism

SERVING_DEFAULTS = {
    "decoupled_mode": True,
    "exclude_input_in_output": True,
    "postprocessing_instance_count": usual_parallelism(),
}


def read_values_file(path: Path) -> dict[str, object]:
    """Reads a YAML mapping of options. Each value stays text until its option's type is known."""
    try:
        values = yaml.load(read_text(path), yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise OptionError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise OptionError(f"{path} must hold one `option: value` on each line")
    for name, value in values.items():
        if not isinstance(value, str):
            raise OptionError(f"in {path}, {name} must be a single value, not {value!r}")
    return {name: None if value in ("null", "~") else value for name, value in values.items()}


def write_repository(folder: Path, model: str, values: Mapping[str, object], overwrite: bool = False) -> None:
    """Writes the five models for a checkpoint. Nothing is written if a value is wrong."""
    if values.get("engine_dir") not in (None, "", model):
        raise OptionError(f"engine_dir is {values['engine_dir']!r}, but the model is {model!r}; give only one")
    given = {name: value for name, value in values.items() if value not in (None, "")}
    locations = {"engine_dir": _locate(model), "tokenizer_dir": _locate(str(given.get("tokenizer_dir", model)))}
    complete = {**values, **SERVING_DEFAULTS, **given, **locations}
    files = {folder / name: template.fill(text, complete) for name, text in repository_files().items()}
    if not overwrite and (existing := next(filter(Path.exists, files), None)):
        raise OptionError(f"{existing} exists already; pass --force to replace it")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    except OSError as error:
        raise OptionError(f"cannot write the repository: {error}") from error


def _locate(name_or_folder: str) -> str:
    """Makes a folder's path absolute, since the server may start elsewhere."""
    if not name_or_folder:
        raise OptionError("the model must be a folder or a hub name, not an empty string")
    path = Path(name_or_folder).expanduser()
    return str(path.absolute()) if path.exists() else name_or_folder


def check_repository(folder: Path) -> None:
    """Names the faults that Triton would report only as a parse error."""
    configs = sorted(folder.glob("*/config.pbtxt"))
    if not configs:
        raise OptionError(f"{folder} is not a model repository: none of its folders holds a config.pbtxt")
    for path in configs:
        config = read_text(path)
        if missing := template.unfilled_structure(config) + template.unfilled_required(config):
            raise OptionError(f"{path} has no value for {', '.join(missing)}; fill it with fill_template.py")
        if path.read_bytes().startswith(codecs.BOM_UTF8):
            raise OptionError(f"{path} starts with a byte-order mark, which Triton cannot read; save it without one")
