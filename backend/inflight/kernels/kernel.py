"""Launches a kernel through CuPy on torch's current stream, so that CUDA graphs capture it."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from inflight.errors import EngineError
from inflight.kernels.compiler import compile_cubin

# The names that common.cuh gives these types.
C_TYPES = {
    torch.float32: "float",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.int8: "i8",
}

Argument = torch.Tensor | int | float | np.generic | np.ndarray | None


class _Stream(NamedTuple):
    ptr: int


def device_arch() -> str:
    """The compile target of the current GPU."""
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        raise EngineError(f"{torch.cuda.get_device_name()} is sm_{major}{minor}; the kernels need sm_80 or later")
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


class Kernel:
    """An `extern "C"` function of a source file, specialised by macros. It is compiled at its first launch."""

    def __init__(self, file: str, name: str, shared_bytes: int = 0, **defines: object) -> None:
        self.file = file
        self.name = name
        self.shared_bytes = shared_bytes  # dynamic shared memory
        self.defines = {key: C_TYPES[v] if isinstance(v, torch.dtype) else v for key, v in defines.items()}

    def compile(self, arch: str) -> bytes:
        return compile_cubin(self.file, arch, self.defines)

    @functools.cached_property
    def _function(self) -> Any:
        cubin = self.compile(device_arch())
        from cupy.cuda import driver, function

        module = function.Module()
        module.load(cubin)
        loaded = module.get_function(self.name)
        driver.funcSetAttribute(loaded.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes)
        return loaded

    def __call__(self, grid: int | tuple[int, ...], threads: int, *arguments: Argument) -> None:
        """Tensors go as pointers, None as a null pointer, ints as int, floats as float, NumPy values as they are."""
        stream = _Stream(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))
        blocks = grid if isinstance(grid, tuple) else (grid,)
        self._function(blocks, (threads,), tuple(map(_convert, arguments)), self.shared_bytes, stream)


def _convert(argument: Argument) -> np.generic | np.ndarray | int:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()  # CuPy passes a Python int as 64 bits
    if argument is None:
        return 0
    if isinstance(argument, np.generic | np.ndarray):
        return argument
    return np.int32(argument) if isinstance(argument, int) else np.float32(argument)
