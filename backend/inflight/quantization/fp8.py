"""FP8 weights, with a scale for each output channel."""

from torch import Tensor

from inflight.ops.reference.values import quantize_rows

_ALIGNMENT = 16
_SLAB_ELEMENTS = 2**24  # bounds the float32 copies that quantizing needs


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
