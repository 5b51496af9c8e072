"""Reads a PEFT adapter, from a folder or the hub."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from inflight.errors import CheckpointError
from inflight.lora.adapter import Pair
from inflight.lora.layout import Layout, Module, Part
from inflight.models.checkpoint import HUB_NAME
from inflight.models.families.family import WeightMap
from inflight.models.settings import Count, parse, read_json

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")

# With any of these set, an adapter is more than a scaled B @ A on matrices that stay as they were.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_CHANGES_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")  # values of init_lora_weights


class _Settings(msgspec.Struct, kw_only=True):
    """`fan_in_fan_out` tells only how the base stores its matrices. A and B are the same either way."""

    peft_type: str = "LORA"
    r: Count = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Count] | None = None
    alpha_pattern: dict[str, float] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True


def read_adapter(source: str, layout: Layout, names: WeightMap, heads: int) -> dict[Module, Pair]:
    folder = _find(source)
    settings = _read_settings(folder)
    modules = _modules(layout, names)
    pairs = {}
    for name, factors in _read_factors(folder).items():
        module = modules.get(name) or modules.get(names.base + name)
        if module is None:
            raise CheckpointError(f"target {name} is not supported: only the linear layers of this model's blocks are")
        rank, (inputs, outputs) = _for_module(settings.rank_pattern, name, settings.r), layout.shape(module)
        for factor, shape in (("A", [rank, inputs]), ("B", [outputs, rank])):
            if factor not in factors:
                raise CheckpointError(f"{name} lacks lora_{factor}")
            if (found := list(factors[factor].shape)) != shape:
                raise CheckpointError(f"lora_{factor} of {name} has shape {found}, but the model and r imply {shape}")
        b = factors["B"]
        if names.qkv_by_head and len(module.parts) == 3:
            b = b.unflatten(0, (heads, 3, -1)).transpose(0, 1).reshape(b.shape)
        alpha = _for_module(settings.alpha_pattern, name, settings.lora_alpha)
        pairs[module] = Pair(factors["A"], b, alpha / (math.sqrt(rank) if settings.use_rslora else rank))
    if not pairs:
        raise CheckpointError(f"{_WEIGHTS} holds no tensors")
    return pairs


def _find(source: str) -> Path:
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if not HUB_NAME.fullmatch(source):
            raise CheckpointError(f"the folder {source!r} does not exist")
        from inflight.models.hub import HubModel

        folder = HubModel(source, [_CONFIG, _WEIGHTS]).folder
    for file in (_CONFIG, _WEIGHTS):
        if not (folder / file).is_file():
            raise CheckpointError(f"{source} has no {file}. PEFT's save_pretrained writes it; pickles are never read.")
    return folder


def _read_settings(folder: Path) -> _Settings:
    values = read_json(folder / _CONFIG)
    settings = parse(values, _Settings, _CONFIG)
    refused = {key: bool(values.get(key)) for key in _UNSUPPORTED} | {
        "peft_type": settings.peft_type != "LORA",
        "bias": settings.bias != "none",
        "init_lora_weights": str(settings.init_lora_weights).lower().startswith(_CHANGES_THE_BASE),
    }
    for key, is_refused in refused.items():
        if is_refused:
            raise CheckpointError(f"{_CONFIG}: {key} {values[key]!r} is not supported")
    return settings


def _read_factors(folder: Path) -> dict[str, dict[str, Tensor]]:
    """A and B, by the name of their module."""
    try:
        tensors = load_file(folder / _WEIGHTS)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{_WEIGHTS} is cut short, damaged or a Git LFS pointer ({error})") from None
    factors: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(key)):
            raise CheckpointError(f"tensor {key} is not supported: only lora_A and lora_B of linear layers are")
        factors.setdefault(match["module"], {})[match["factor"]] = tensor
    return factors


def _modules(layout: Layout, names: WeightMap) -> dict[str, Module]:
    stored = {"qkv": names.qkv, "output": (names.output,), "up": names.up, "down": (names.down,)}
    of_layer: dict[str, tuple[Part, ...]] = {}
    for linear, parts in layout.linears.items():
        fused = len(stored[linear]) == 1
        of_layer |= zip(stored[linear], [parts] if fused else [(part,) for part in parts], strict=True)
    return {
        names.layer.format(layer) + name: Module(layer, parts)
        for layer in range(layout.layers)
        for name, parts in of_layer.items()
    }


def _for_module(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """The value of the first pattern that matches the module's name from its start or from a dot on."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.search(rf"(?:^|\.)(?:{pattern})$", module):
                return value
        except re.error as error:
            raise CheckpointError(f"{_CONFIG}: the pattern {pattern!r} is no regular expression: {error}") from None
    return default
