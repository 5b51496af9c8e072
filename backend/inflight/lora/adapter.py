"""An adapter in host memory, in the form that the kernels read."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inflight.errors import RequestError
from inflight.lora.layout import PARTS, Layout, Module, aligned
from inflight.ops.types import FactorField


class Pair(NamedTuple):
    """The module's matrix gains scale * b @ a."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float = 1.0


@dataclass(eq=False)
class Adapter:
    data: Tensor  # every A and transposed B, in the model's type; pinned if the model is on a GPU
    factors: np.ndarray  # int64 [layers, parts, FactorField], with offsets into `data`
    ends: np.ndarray  # int64 [layers, parts]: where the last matrix of each part's module ends
    digest: bytes  # equal only for adapters that compute the same

    @property
    def ranks(self) -> np.ndarray:
        return self.factors[..., FactorField.RANK]


def pack(pairs: Mapping[Module, Pair], layout: Layout, device: torch.device, dtype: torch.dtype) -> Adapter:
    size = layout.elements({module: len(pair.a) for module, pair in pairs.items()})
    # NumPy does the many small copies. torch would wake all of its threads for each, beside the spinning step loop.
    exact = all(pair.a.dtype == pair.b.dtype == torch.float16 and pair.scale == 1 for pair in pairs.values())
    values = np.zeros(size, np.float16 if exact else np.float32)
    factors = np.zeros((layout.layers, len(PARTS), len(FactorField)), np.int64)
    ends = np.zeros(factors.shape[:2], np.int64)
    end = 0

    def append(matrix: Tensor) -> int:
        nonlocal end
        start, end = end, end + aligned(matrix.numel())
        values[start : start + matrix.numel()].reshape(matrix.shape)[:] = (matrix if exact else matrix.float()).numpy()
        return start

    for (layer, parts), (a, b, scale) in sorted(pairs.items()):
        start, places = append(a), [PARTS.index(part) for part in parts]
        for place, rows in zip(places, b.split([layout.outputs[part] for part in parts]), strict=True):
            factors[layer, place] = start, append(rows.T if scale == 1 else rows.T.float() * scale), len(a)
        ends[layer, places] = end
    data = torch.empty(size, dtype=dtype, pin_memory=device.type == "cuda").copy_(torch.from_numpy(values))
    if not all(extreme.isfinite() for extreme in data.aminmax()):
        layer = int((ends.max(1) > int(data.isfinite().byte().argmin())).argmax())
        kind = str(dtype).removeprefix("torch.")
        raise RequestError(f"the LoRA weights of layer {layer} hold a value that is not finite in {kind}")
    digest = sha256(factors.tobytes())
    digest.update(data.view(torch.uint8).numpy().data)
    return Adapter(data, factors, ends, digest.digest())
