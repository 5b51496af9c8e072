"""Finds a checkpoint's files, in a folder or on the hub, and says what to give instead of one that cannot load."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from inflight.errors import CheckpointError
from inflight.models.settings import parse, read_json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_EXPECTED = "Give a Hugging Face checkpoint: a folder or hub name with config.json and safetensors weights."
_OTHER_FORMATS = {
    r".*\.(engine|plan)": "holds a TensorRT engine. There is no build step here: give the Hugging Face checkpoint "
    "that the engine was built from, as a folder or a hub name.",
    r"rank\d+\.safetensors": "holds a checkpoint converted for TensorRT-LLM. Give the Hugging Face checkpoint that it "
    "was converted from.",
    r".*\.gguf": "holds GGUF weights. Give the Hugging Face checkpoint (safetensors) that they were converted from.",
    r"adapter_config\.json": "holds an adapter, not a model. Give its base model, and name the adapter in "
    "lora_adapters.",
    r"(pytorch_model.*\.bin|.*\.pth?)": "holds only pickled PyTorch weights, which can run code when read. Give "
    "safetensors: AutoModelForCausalLM.from_pretrained(OLD).save_pretrained(NEW) in transformers writes them.",
}


class Checkpoint:
    """A hub checkpoint's settings are fetched at once, and its weights only when they are asked for."""

    def __init__(self, name: str) -> None:
        self.name = name
        path = Path(name).expanduser()
        self._hub = None
        if name and path.is_dir():
            self.folder = path
        elif path.is_file():
            raise self._unusable([path.name], "is a file, not a folder")
        elif HUB_NAME.fullmatch(name):
            from inflight.models.hub import HubModel

            self._hub = HubModel(name, [CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, _INDEX])
            self.folder = self._hub.folder
        else:
            raise CheckpointError(f"The folder {name!r} does not exist. {_EXPECTED}")
        if not (self.folder / CONFIG).is_file():
            raise self._unusable(self._listing(), f"has no {CONFIG}")
        self.config = self.read(CONFIG)
        if "model_type" not in self.config:
            raise self._unusable(self._listing(), f"has no model_type in its {CONFIG}")

    def read(self, file: str) -> dict[str, Any]:
        """A JSON file's content; empty if there is no such file."""
        return read_json(self.folder / file) if (self.folder / file).is_file() else {}

    def weight_files(self) -> list[Path]:
        names = [_WEIGHTS]
        if not (self.folder / _WEIGHTS).is_file() and (index := self.read(_INDEX)):
            names = sorted(set(parse(index.get("weight_map"), dict[str, str], f"{_INDEX}, weight_map").values()))
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise CheckpointError(f"{_INDEX} names {name}, which is outside the checkpoint")
            if (self.folder / name).is_file():
                continue
            if self._hub is not None and name in self._hub.files:
                self._hub.fetch(name)
            elif name == _WEIGHTS:
                raise self._unusable(self._listing(), f"has neither {_WEIGHTS} nor {_INDEX}")
            else:
                raise CheckpointError(f"{self.name} lacks {name}, which {_INDEX} lists. Download it again.")
        return [self.folder / name for name in names]

    def _listing(self) -> Collection[str]:
        return [path.name for path in self.folder.iterdir()] if self._hub is None else self._hub.files

    def _unusable(self, files: Collection[str], fault: str) -> CheckpointError:
        if _WEIGHTS not in files and _INDEX not in files:
            for pattern, advice in _OTHER_FORMATS.items():
                if any(re.fullmatch(pattern, file) for file in files):
                    return CheckpointError(f"{self.name} {advice}")
        return CheckpointError(f"{self.name} {fault}. {_EXPECTED}")
