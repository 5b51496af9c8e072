"""Launches the kernels of low-rank updates."""

import functools
import math

import torch

from inflight.kernels.kernel import Kernel, device_arch
from inflight.ops.types import FP8, TILE_TOKENS, FactorField, LowRank, Scaled

_THREADS = 256
_COLUMNS = 512  # of a block of `expand`
_SPLITS = 8
_ENOUGH_TILES = 256  # to fill the GPU without splits
_SPARE_TILES = 16  # the grid has this many beyond what full tiles would need. Its blocks loop over any further ones.
_MAX_GRID = 65535


@functools.cache
def low_rank_kernels(
    dtype: torch.dtype, given: torch.dtype, target: torch.dtype, depth: int, widths: tuple[int, ...]
) -> tuple[Kernel, Kernel]:
    defines: dict[str, object] = {"COMPUTE": dtype, "IN": given, "OUT": target, "DEPTH": depth}
    defines |= {f"WIDTH_{part}": width for part, width in enumerate((*widths, 0, 0)[:3])}
    return Kernel("low_rank.cu", "shrink", 0, True, **defines), Kernel("low_rank.cu", "expand", 0, True, **defines)


class CudaLowRank:
    def __init__(self, dtype: torch.dtype, unscaled: torch.dtype) -> None:
        self._dtype, self._unscaled = dtype, unscaled

    def prepare(self, depth: int, widths: tuple[int, ...], fp8: bool, onto_residual: bool) -> None:
        target = self._unscaled if fp8 and not onto_residual else self._dtype
        shrink, _ = low_rank_kernels(self._dtype, FP8 if fp8 else self._dtype, target, depth, widths)
        shrink.compile(device_arch())  # one binary holds both

    def add(self, y: Scaled, x: Scaled, update: LowRank) -> None:
        tokens, depth = x.data.shape
        full_tiles, parts = math.ceil(tokens / TILE_TOKENS), len(update.widths)
        splits = 1 if full_tiles >= _ENOUGH_TILES else _SPLITS
        sums = torch.empty(tokens, parts, update.max_rank, splits, device=x.data.device)
        tiles = min(len(update.tiles), full_tiles + _SPARE_TILES, _MAX_GRID)
        blocks = sum(math.ceil(width / _COLUMNS) for width in update.widths)
        stride = update.factors.stride(0) // len(FactorField)
        common = (update.tiles, len(update.tiles), update.factors, stride, update.pool, sums, splits, update.max_rank)
        shrink, expand = low_rank_kernels(self._dtype, x.data.dtype, y.data.dtype, depth, update.widths)
        shrink((parts * splits, tiles), _THREADS, *common, x.data, x.row_scale, update.input_scale)
        expand((blocks, tiles), _THREADS, *common, y.data, y.row_scale, y.col_scale)
