"""Reads an adapter in tensorrtllm_backend's form: `lora_config` and `lora_weights`."""

from pathlib import Path

import numpy as np
import torch

from inflight.errors import RequestError
from inflight.lora.adapter import Pair
from inflight.lora.layout import Layout, Module, Part

_ATTENTION: dict[int, tuple[Part, ...]] = {0: ("q", "k", "v"), 1: ("q",), 2: ("k",), 3: ("v",), 4: ("output",)}
_PLAIN_MLP: dict[int, tuple[Part, ...]] = {5: ("up",), 6: ("down",)}
_GATED_MLP: dict[int, tuple[Part, ...]] = {5: ("gate",), 6: ("down",), 7: ("up",)}


def read_ranks(config: np.ndarray, weights: np.ndarray, layout: Layout, max_rank: int | None) -> dict[Module, int]:
    """The module and rank of each row. This checks all but the weights' values."""
    config, weights = _matrix(config), _matrix(weights)
    if config.dtype.kind not in "iu" or config.ndim != 2 or config.shape[1] != 3 or not len(config):
        raise RequestError(
            f"lora_config must be rows of three integers (module id, layer, rank), not {config.dtype} of the shape "
            f"{list(config.shape)}"
        )
    if weights.dtype.kind != "f" or weights.ndim != 2 or len(weights) != len(config):
        raise RequestError(
            f"lora_weights must be {len(config)} rows of floating-point numbers, one for each row of lora_config, not "
            f"{weights.dtype} of the shape {list(weights.shape)}"
        )
    known = _ATTENTION | (_GATED_MLP if layout.gated else _PLAIN_MLP)
    ranks: dict[Module, int] = {}
    taken: set[tuple[int, Part]] = set()
    # Among more rows than this, one repeats another.
    for row, (module_id, layer, rank) in enumerate(config[: len(known) * layout.layers].tolist()):
        where = f"row {row} of lora_config"
        if module_id not in known:
            raise RequestError(f"{where} has module id {module_id}, but this model has the ids 0 to {max(known)}")
        if not 0 <= layer < layout.layers:
            raise RequestError(f"{where} has layer {layer}, but this model has the layers 0 to {layout.layers - 1}")
        if rank < 1:
            raise RequestError(f"{where} has rank {rank}, which must be at least 1")
        if max_rank is not None and rank > max_rank:
            raise RequestError(f"{where} has rank {rank}, but lora_cache_max_adapter_size is {max_rank}")
        module = Module(layer, known[module_id])
        for part in module.parts:
            if (layer, part) in taken:
                raise RequestError(f"{where} changes the {part} matrix of layer {layer}, as an earlier row does")
            taken.add((layer, part))
        inputs, outputs = layout.shape(module)
        if weights.shape[1] < rank * (inputs + outputs):
            raise RequestError(
                f"{where} needs A [{rank}, {inputs}] and B [{outputs}, {rank}], but the rows of lora_weights have "
                f"only {weights.shape[1]} values"
            )
        ranks[module] = rank
    return ranks


def read_pairs(ranks: dict[Module, int], weights: np.ndarray, layout: Layout) -> dict[Module, Pair]:
    pairs = {}
    for index, (row, (module, rank)) in enumerate(zip(_matrix(weights), ranks.items(), strict=True)):
        inputs, outputs = layout.shape(module)
        size = rank * (inputs + outputs)
        if row[size:].any():
            raise RequestError(
                f"row {index} of lora_weights has values past A [{rank}, {inputs}] and B [{outputs}, {rank}], where "
                "zeros belong. Is the adapter for another model?"
            )
        a, b = torch.from_numpy(row[:size].copy()).split([rank * inputs, rank * outputs])
        pairs[module] = Pair(a.view(rank, inputs), b.view(outputs, rank))
    return pairs


def read_files(folder: Path, layout: Layout) -> dict[Module, Pair]:
    config, weights = (np.load(folder / f"model.lora_{name}.npy") for name in ("config", "weights"))
    if weights.dtype == "V2":  # how tensorrtllm_backend's converter stores bfloat16
        weights = torch.from_numpy(weights.view(np.int16)).view(torch.bfloat16).float().numpy()
    return read_pairs(read_ranks(config, weights, layout, None), weights, layout)


def _matrix(array: np.ndarray) -> np.ndarray:
    """Without the batch dimension that Triton's clients and the converter's files give it."""
    return array[0] if array.ndim == 3 and len(array) == 1 else array
