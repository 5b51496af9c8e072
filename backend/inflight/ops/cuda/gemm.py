"""Hopper matrix products with the next op fused in. They save a pass over memory that cuBLASLt cannot."""

import functools
import math

import torch
from torch import Tensor

from inflight.kernels.kernel import Kernel, device_arch
from inflight.ops.cuda.tensor_map import BOX_BYTES, tensor_map
from inflight.ops.types import FP8, Activation, Scaled, Weight

_THREADS = 384
_TILE = 256  # rows of x, and of the weight, that a pair of blocks takes at a time
_STAGES = 4
_SHARED_BYTES = _STAGES * (_TILE // 2 + _TILE) * BOX_BYTES + 32 * 1024 + 256


@functools.cache
def gemm_kernel(dtype: torch.dtype, operands: torch.dtype, depth: int, width: int, gate: Activation | None) -> Kernel:
    types = {"DTYPE": dtype, "COMPUTE": operands, "FP8": operands == FP8}
    shape = {"DEPTH": depth, "WIDTH": width, "STAGES": _STAGES}
    epilogue = {"GATED": gate is not None, "FUNCTION": gate or "identity"}
    return Kernel("gemm_hopper.cu", "gemm", _SHARED_BYTES, **types, **shape, **epilogue)


class FusedGemm:
    min_fill = 0.9  # of the multiprocessors' time; with less, cuBLASLt's choice of tile shapes wins

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._usable = device_arch() == "sm_90a" and dtype != torch.float32
        self._pairs = torch.cuda.get_device_properties(device).multi_processor_count // 2

    def pays(self, x: Scaled, weight: Weight) -> bool:
        tokens, (width, depth) = len(x.data), weight.data.shape
        if not self._usable or weight.bias is not None or width % _TILE or depth % 16:
            return False
        rounds = math.ceil(_tiles(tokens, width) / self._pairs)
        least = self.min_fill * (0.9 if weight.scale is None else 1)  # 16-bit products leave no pass to quantize
        return tokens * width >= least * rounds * self._pairs * _TILE**2

    def gated(self, x: Scaled, weight: Weight, function: Activation) -> Tensor:
        out = torch.empty(len(x.data), len(weight.data) // 2, dtype=self._dtype, device=x.data.device)
        self._launch(out, x, weight, function)
        return out

    def add_onto(self, residual: Tensor, x: Scaled, weight: Weight) -> None:
        self._launch(residual, x, weight, None)

    def _launch(self, out: Tensor, x: Scaled, weight: Weight, gate: Activation | None) -> None:
        tokens, (width, depth) = len(x.data), weight.data.shape
        kernel = gemm_kernel(self._dtype, x.data.dtype, depth, out.shape[1], gate)
        maps = tensor_map(x.data, _TILE // 2), tensor_map(weight.data, _TILE // 2), tensor_map(out, 16)
        kernel(2 * min(self._pairs, _tiles(tokens, width)), _THREADS, *maps, x.row_scale, weight.scale, tokens)


def _tiles(tokens: int, width: int) -> int:
    return math.ceil(tokens / _TILE) * (width // _TILE)
