"""FP8 scales for keys and values that need no calibration, because no input can exceed them.

Before its weight g and bias b, a norm's output has a length of at most sqrt(width). So by Cauchy-Schwarz, element j
of a linear layer after it is at most |W_j * g| * sqrt(width) + |W_j . b + bias_j|. FP8 is a floating format, so a
bound that is some tens of times too high costs no precision.
"""

import math

from inflight.ops.reference.values import MIN_SCALE
from inflight.ops.types import FP8_MAX, AttentionLayer, Norm, Weight
from inflight.quantization.fp8 import dequantize

_ROUNDING = 1.08  # the layer's input may be rounded up: by 1/16 in FP8, and its result again in 16 bits


def safe_scales(layer: AttentionLayer, norm: Norm, qkv: Weight, rope_amplitude: float | None) -> tuple[float, float]:
    """The scales of k and of v, for a `qkv` that reads the output of `norm`."""
    shape = layer.shape
    k_start, v_start = shape.heads * shape.head_dim, (shape.heads + shape.kv_heads) * shape.head_dim
    if layer.k_norm is None:
        k = _largest_output(norm, qkv, slice(k_start, v_start))
    else:
        k = layer.k_norm.weight.abs().max().item() * math.sqrt(shape.head_dim)
    if rope_amplitude is not None:
        k *= max(1, math.sqrt(2) * rope_amplitude)
    v = _largest_output(norm, qkv, slice(v_start, None))
    return max(k * _ROUNDING / FP8_MAX, MIN_SCALE), max(v * _ROUNDING / FP8_MAX, MIN_SCALE)


def _largest_output(norm: Norm, weight: Weight, rows: slice) -> float:
    matrix = weight.data[rows].float() if weight.scale is None else dequantize(weight.data[rows], weight.scale[rows])
    offset = matrix.new_zeros(len(matrix)) if weight.bias is None else weight.bias[rows].float()
    if norm.bias is not None:
        offset = offset + (matrix * norm.bias).sum(1)
    reach = (matrix * norm.weight).norm(dim=1) * math.sqrt(matrix.shape[1])
    return float((reach + offset.abs()).max())
