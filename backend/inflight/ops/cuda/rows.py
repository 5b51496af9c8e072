"""Picks the launch shape of kernels that work along a token's row: norms and activations."""

import functools
import math
from typing import NamedTuple

import torch

from inflight.kernels.kernel import Kernel
from inflight.ops.types import Activation

_MAX_THREADS = 1024
_REGISTERS = 65536  # of one multiprocessor


class RowKernel(NamedTuple):
    kernel: Kernel
    stretches: int  # blocks for each token
    threads: int


def _row_kernel(
    file: str, name: str, width: int, threads: int, pieces: int, whole: bool, **defines: object
) -> RowKernel:
    """About `threads` threads with up to `pieces` accesses each. If `whole`, one block grows to hold the row."""
    vec = math.gcd(width, 8)
    accesses = width // vec
    stretches = 1 if whole else math.ceil(accesses / (threads * pieces))
    accesses = math.ceil(accesses / stretches)
    pieces = max(min(pieces, math.ceil(accesses / threads)), math.ceil(accesses / _MAX_THREADS))
    threads = 32 * math.ceil(accesses / pieces / 32)
    resident = min(max(1, _REGISTERS // (threads * (24 + 12 * pieces))), 1536 // threads, 16)
    shape = {"WIDTH": width, "VEC": vec, "PIECES": pieces, "THREADS": threads, "RESIDENT": resident}
    return RowKernel(Kernel(file, name, 0, True, **shape, **defines), stretches, threads)


@functools.cache
def norm_kernel(width: int, dtype: torch.dtype, pending: torch.dtype, centered: bool, quantize: bool) -> RowKernel:
    return _row_kernel(
        "norm.cu", "add_norm", width, 256, 2, True, DTYPE=dtype, IN=pending, CENTERED=centered, QUANTIZE=quantize
    )


@functools.cache
def activation_kernel(
    width: int, dtype: torch.dtype, given: torch.dtype, function: Activation, gated: bool, quantize: bool
) -> RowKernel:
    defines = {"DTYPE": dtype, "IN": given, "FUNCTION": function, "GATED": gated, "QUANTIZE": quantize}
    return _row_kernel("activation.cu", "activate", width, 256, 4 if quantize else 2, quantize, **defines)
