#!/usr/bin/env python3
"""Rewrites model_repository/ and the generated tables in docs/ from the declared options and tensors."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from inflight.declare import Option
from inflight.options import EngineOptions
from inflight.triton import fields, options
from inflight.triton.configs import repository_files
from inflight.triton.fields import FIELDS, Field, Tensor

ROOT = Path(__file__).resolve().parent.parent

_TABLE = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TYPE_NAMES = {bool: "true, false", int: "integer", float: "number", str: "text"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def code(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return "" if value is None else f"`{text.upper() if text.startswith('type_') else text}`"


def allowed(option: Option) -> str:
    if option.choices:
        return ", ".join(map(code, option.choices))
    if option.high != math.inf:
        return f"{option.low} to {option.high}"
    return _TYPE_NAMES[option.type] + (f" from {option.low}" if option.low != -math.inf else "")


def option_table(*groups: type) -> str:
    rows = [
        (
            code(name),
            allowed(option),
            "required" if option.default is dataclasses.MISSING else code(option.default),
            option.help,
        )
        for name, option in options.options_of(*groups).items()
    ]
    return table(("Option", "Values", "Default", "Meaning"), rows)


def type_of(tensor: Field | Tensor) -> str:
    """The default, where an option sets it."""
    option = options.ALL_OPTIONS.get(tensor.type.strip("${}"))
    return option.default.removeprefix("type_").upper() if option else tensor.type


def tensor_cells(field: Field) -> tuple[str, str, str]:
    return code(field.text), code(field.core_name), f"{type_of(field)} {list(field.dims)}"


def output_table(*outputs: Tensor) -> str:
    return table(("Output", "Type", "Meaning"), [(code(out.name), type_of(out), out.help) for out in outputs])


def names(items: Iterable[str | None]) -> str:
    return ", ".join(map(code, dict.fromkeys(filter(None, items))))


def tables() -> dict[str, str]:
    header = ("Text models", "`tensorrt_llm`", "Type")
    working = [field for field in FIELDS if field.neutral is None]
    inert = options.options_of(options.InertOptions)
    return {
        "engine": option_table(EngineOptions),
        "structure": option_table(options.StructureOptions),
        "text": option_table(options.TokenizerOptions, options.PromptOptions, options.TextOptions),
        "responses": option_table(options.ResponseOptions, options.MetricsOptions),
        "bls": option_table(options.BlsOptions),
        "inert": table(("Key", "Values", "Why"), [(code(name), allowed(o), o.help) for name, o in inert.items()]),
        "unsupported": table(
            ("Key", "Accepted"),
            [(code(name), code(off) if off else "empty") for name, off in options.UNSUPPORTED.items()],
        ),
        "inputs": table(
            (*header, "Python", "Meaning"),
            [(*tensor_cells(f), code(f.param), "**Required.** " * f.required + f.help) for f in working],
        ),
        "outputs": output_table(fields.TEXT_OUTPUT, *fields.ID_OUTPUTS, *fields.SUMMARY_OUTPUTS),
        "scores": output_table(*fields.SCORE_OUTPUTS),
        "perf": output_table(*fields.PERF_OUTPUTS),
        "working": table(
            ("Model", "Inputs that work"),
            [
                ("All three", names(f.text for f in working if f.core == fields.SAME)),
                ("Text models", names(f.text for f in working if f.core != fields.SAME)),
                ("`tensorrt_llm`", names(f.core for f in working if f.core != fields.SAME)),
            ],
        ),
        "refused": table(
            (*header, "Accepted"),
            [(*tensor_cells(f), f.accepted or "nothing") for f in FIELDS if f.neutral is not None],
        ),
    }


def generated_files() -> dict[Path, str]:
    files = {ROOT / "model_repository" / name: text for name, text in repository_files().items()}
    fresh = tables()
    for name in ("options", "requests", "migration"):
        path = ROOT / "docs" / f"{name}.md"
        files[path] = _TABLE.sub(lambda match: match[1] + fresh[match[2]] + match[3], path.read_text("utf-8"))
    return files


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
