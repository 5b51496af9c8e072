"""Tensor maps, which describe a matrix to Hopper's copy engine."""

import ctypes
import functools

import numpy as np
import torch
from torch import Tensor

from inflight.errors import EngineError
from inflight.kernels.kernel import cuda_driver

BOX_BYTES = 128

# Values of the driver's CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion.
_DATA_TYPES = {torch.float8_e4m3fn: 0, torch.float16: 6, torch.bfloat16: 9}
_SWIZZLE_128 = 3
_PROMOTE_256 = 3
_MAP = np.dtype([("opaque", np.uint64, 16)])


def tensor_map(matrix: Tensor, box_rows: int) -> np.ndarray:
    """A kernel argument for copies of `box_rows` rows by BOX_BYTES, swizzled in shared memory."""
    return _encode(matrix.data_ptr(), matrix.dtype, *matrix.shape, matrix.stride(0), box_rows)


@functools.lru_cache(maxsize=4096)
def _encode(address: int, dtype: torch.dtype, rows: int, columns: int, stride: int, box_rows: int) -> np.ndarray:
    room = np.zeros(2 * _MAP.itemsize, np.uint8)
    aligned = room[-room.ctypes.data % _MAP.itemsize :][: _MAP.itemsize].view(_MAP)
    status = cuda_driver().cuTensorMapEncodeTiled(
        ctypes.c_void_p(aligned.ctypes.data),
        _DATA_TYPES[dtype],
        2,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 2)(columns, rows),
        (ctypes.c_uint64 * 1)(stride * dtype.itemsize),
        (ctypes.c_uint32 * 2)(BOX_BYTES // dtype.itemsize, box_rows),
        (ctypes.c_uint32 * 2)(1, 1),
        0,  # not interleaved
        _SWIZZLE_128,
        _PROMOTE_256,
        0,  # zeros outside the matrix
    )
    if status:
        raise EngineError(f"the driver refused a tensor map of {rows} x {columns} {dtype}, with status {status}")
    return aligned
