"""Turns a checkpoint's tensors into the weights that ops take, on the device and in the model's type."""

from collections.abc import Sequence

import torch
from torch import Tensor

from inflight.errors import CheckpointError
from inflight.models.tensors import Role, Tensors
from inflight.ops.interface import Ops
from inflight.ops.types import FP8, Norm, Weight
from inflight.quantization import fp8

_PLAIN_TYPES = ("F64", "F32", "F16", "BF16")
_FP8_TYPE = "F8_E4M3"
_TABLE_ROWS = 64


class WeightReader:
    def __init__(self, tensors: Tensors, ops: Ops, *, transposed: bool, quantize: bool) -> None:
        """`quantize` makes FP8 of matrices that are not stored so."""
        self.tensors = tensors
        self.bytes = 0  # of all that was read
        self._device, self._dtype = ops.device, ops.dtype
        self._transposed = transposed
        self._quantize = quantize

    def plain(self, name: str, shape: tuple[int, ...], role: Role) -> Tensor:
        return self._empty(shape, self._dtype).copy_(self._read_plain(name, shape, role))

    def table(self, module: str, rows: int, width: int) -> Tensor:
        """An embedding or a head, padded with zeros to a size that suits a matrix product."""
        data, scale = self._matrix(module, (rows, width), "embedding")
        table = self._empty((rows + -rows % _TABLE_ROWS, width), self._dtype)
        table[:rows] = data if scale is None else fp8.dequantize(data, scale)
        table[rows:] = 0
        return table

    def norm(self, module: str, width: int, eps: float, centered: bool) -> Norm:
        weight = self.plain(f"{module}.weight", (width,), "norm")
        return Norm(weight, eps, centered, self.plain(f"{module}.bias", (width,), "bias") if centered else None)

    def linear(self, modules: Sequence[str], sizes: Sequence[int], inputs: int, bias: bool, role: Role) -> Weight:
        """The modules' matrices, each [size, inputs], stacked as one layer."""
        rows = sum(sizes)
        stored_fp8 = all(self.tensors.stored_type(f"{module}.weight") == _FP8_TYPE for module in modules)
        as_fp8 = (stored_fp8 or self._quantize) and fp8.fits(rows, inputs)
        weight = Weight(
            self._empty((rows, inputs), FP8 if as_fp8 else self._dtype),
            self._empty((rows,), self._dtype) if bias else None,
            self._empty((rows,), torch.float32) if as_fp8 else None,
        )
        start = 0
        for module, size in zip(modules, sizes, strict=True):
            part = slice(start, start := start + size)
            data, scale = self._matrix(module, (size, inputs), role, self._transposed)
            if weight.scale is None:
                weight.data[part] = data if scale is None else fp8.dequantize(data, scale)
            elif scale is None:
                fp8.quantize_into(data, weight.data[part], weight.scale[part])
            else:
                weight.data[part], weight.scale[part] = data, scale
            if weight.bias is not None:
                weight.bias[part] = self._read_plain(f"{module}.bias", (size,), "bias")
        return weight

    def scale(self, name: str, counts: tuple[int, ...] | None = None) -> Tensor:
        """Stored scales as a float32 vector, which may have any of `counts` elements."""
        scale = self._read_plain(name, None, "scale").float().flatten()
        if counts is not None and len(scale) not in counts:
            raise CheckpointError(f"Tensor {name} has {len(scale)} scales, not one for the tensor or for each row")
        if not len(scale) or not (scale.isfinite() & (scale >= 0)).all():
            raise CheckpointError(f"Tensor {name} holds a scale that is negative or not finite")
        return scale

    def _matrix(
        self, module: str, shape: tuple[int, int], role: Role, transposed: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The matrix on the device, in its stored type, and if that is FP8, the scale of each row."""
        name, rows = f"{module}.weight", shape[0]
        shape = shape[::-1] if transposed else shape
        if self.tensors.stored_type(name) == _FP8_TYPE:
            data = self.tensors.read(name, shape, role).to(self._device)
            scale = self.scale(f"{module}.weight_scale", (1, rows)).expand(rows)
        else:
            data, scale = self._read_plain(name, shape, role), None
        return data.T if transposed else data, scale

    def _read_plain(self, name: str, shape: tuple[int, ...] | None, role: Role) -> Tensor:
        kind = self.tensors.stored_type(name)
        if kind is not None and kind not in _PLAIN_TYPES:
            raise CheckpointError(f"Tensor {name} has type {kind}, which is not supported there")
        return self.tensors.read(name, shape, role).to(self._device)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self.bytes += tensor.nbytes
        return tensor
