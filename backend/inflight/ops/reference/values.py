"""Conversions between plain tensors and scaled ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from inflight.ops.types import FP8, FP8_MAX, Norm, Scaled

MIN_SCALE = 1e-12


def dense(x: Scaled) -> Tensor:
    """What `x` stands for, in float32."""
    value = x.data.float()
    if x.row_scale is not None:
        value = value * x.row_scale[:, None]
    if x.col_scale is not None:
        value = value * x.col_scale
    return value if x.bias is None else value + x.bias


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantize_rows(x: Tensor) -> Scaled:
    """FP8, with each row's largest magnitude at the top of the range."""
    x = x.float()
    scale = (x.abs().amax(-1) / FP8_MAX).clamp_min(MIN_SCALE)
    return Scaled(to_fp8(x / scale[:, None]), row_scale=scale)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """The norm over the last dimension, in float32."""
    x, weight = x.float(), norm.weight.float()
    if norm.centered:
        return F.layer_norm(x, weight.shape, weight, None if norm.bias is None else norm.bias.float(), norm.eps)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * weight
