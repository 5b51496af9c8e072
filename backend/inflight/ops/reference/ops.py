"""Linear layers, norms and activations in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from inflight.ops.interface import LowRankOps
from inflight.ops.reference.adjust import adjust
from inflight.ops.reference.attention import ReferenceAttention
from inflight.ops.reference.low_rank import ReferenceLowRank
from inflight.ops.reference.sampling import sample
from inflight.ops.reference.unpack import unpack
from inflight.ops.reference.values import dense, normalize, quantize_rows
from inflight.ops.types import Activation, AttentionShape, Norm, Scaled, Weight

_FEW_ROWS = 128  # up to here a CPU multiplies faster with the weight on the left, where it is not repacked

_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class ReferenceOps:
    unpack = staticmethod(unpack)
    sample = staticmethod(sample)
    adjust = staticmethod(adjust)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.low_rank: LowRankOps = ReferenceLowRank()

    def attention(self, shape: AttentionShape) -> ReferenceAttention:
        return ReferenceAttention(shape)

    def prepare_weight(self, weight: Weight) -> Weight:
        return weight

    def linear(self, x: Scaled, weight: Weight) -> Scaled:
        product = self._product(x, weight)
        product.data = product.data.contiguous()
        return product

    def _product(self, x: Scaled, weight: Weight) -> Scaled:
        """`linear`, in whichever layout is fastest."""
        if weight.scale is None and 1 < len(x.data) <= _FEW_ROWS and self.dtype == torch.float32:
            product = (weight.data @ x.data.T).T
            return Scaled(product if weight.bias is None else product.add_(weight.bias))
        if weight.scale is None:
            return Scaled(F.linear(x.data, weight.data, weight.bias))
        return Scaled(F.linear(x.data.float(), weight.data.float()), x.row_scale, weight.scale, weight.bias)

    def linear_onto(self, residual: Tensor, x: Scaled, weight: Weight) -> Scaled | None:
        return self._product(x, weight)

    def add(self, residual: Tensor, pending: Scaled) -> None:
        residual += dense(pending)

    def add_norm(self, residual: Tensor, pending: Scaled | None, norm: Norm, quantize: bool) -> Scaled:
        if pending is not None:
            self.add(residual, pending)
        return self._finish(normalize(residual, norm), quantize)

    def linear_activate(self, x: Scaled, weight: Weight, function: Activation, gated: bool, quantize: bool) -> Scaled:
        return self.activate(self._product(x, weight), function, gated, quantize)

    def activate(self, x: Scaled, function: Activation, gated: bool, quantize: bool) -> Scaled:
        value = dense(x)
        if not gated:
            return self._finish(_FUNCTIONS[function](value), quantize)
        gate, up = value.chunk(2, -1)
        return self._finish(_FUNCTIONS[function](gate).mul_(up), quantize)

    def copy_blocks(self, source: Tensor, source_ids: Tensor, target: Tensor, target_ids: Tensor) -> None:
        wanted = source_ids >= 0
        blocks = source[:, source_ids[wanted].to(source.device)]
        target[:, target_ids[wanted].to(target.device)] = blocks.to(target.device)

    def _finish(self, value: Tensor, quantize: bool) -> Scaled:
        value = value.contiguous()
        return quantize_rows(value) if quantize else Scaled(value.to(self.dtype))
