"""FP8 weights, with a scale for each output channel."""

import torch
from torch import Tensor

from inflight.errors import OptionError
from inflight.ops.reference.values import quantize_rows

_ALIGNMENT = 16
_SLAB_ELEMENTS = 2**24  # bounds the float32 copies that quantizing needs


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise OptionError(
            f"FP8 weights need compute capability 8.9 or later, which {torch.cuda.get_device_name(device)} lacks. "
            "Give a 16-bit checkpoint, and leave quantization at auto."
        )


def fits(rows: int, inputs: int) -> bool:
    """Whether a GPU's FP8 product takes this shape. A CPU follows the same rule, so that it shows the same error."""
    return rows % _ALIGNMENT == 0 and inputs % _ALIGNMENT == 0


def quantize_into(matrix: Tensor, data: Tensor, scale: Tensor) -> None:
    step = max(1, _SLAB_ELEMENTS // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        slab = quantize_rows(matrix[rows])
        assert slab.row_scale is not None
        data[rows], scale[rows] = slab.data, slab.row_scale


def dequantize(data: Tensor, scale: Tensor) -> Tensor:
    return data.float() * scale[:, None]
