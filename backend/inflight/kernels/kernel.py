"""Launches a kernel through CuPy on torch's current stream, so that CUDA graphs capture it."""

import ctypes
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


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("num_attributes", ctypes.c_uint),
    )


_PROGRAMMATIC_STREAM_SERIALIZATION = _LaunchAttribute(6, (1,))


@functools.cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _can_launch_early() -> bool:
    """Whether a CUDA graph on the current GPU can hold early launches."""
    version = ctypes.c_int()
    cuda_driver().cuDriverGetVersion(ctypes.byref(version))
    return version.value >= 12030 and torch.cuda.get_device_capability() >= (9, 0)


def device_arch() -> str:
    """The compile target of the current GPU."""
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        raise EngineError(f"{torch.cuda.get_device_name()} is sm_{major}{minor}; the kernels need sm_80 or later")
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


class Kernel:
    """An `extern "C"` function of a source file, specialised by macros. It is compiled at its first launch.

    An `early` kernel calls `await_kernel_ahead`, and in a CUDA graph it starts while the one ahead of it still runs.
    Outside a graph that would cost the host more than it saves.
    """

    def __init__(self, file: str, name: str, shared_bytes: int = 0, early: bool = False, /, **defines: object) -> None:
        self.early = early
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
        if self.early and torch.cuda.is_current_stream_capturing() and _can_launch_early():
            self._launch_early(blocks, threads, arguments, stream)
        else:
            self._function(blocks, (threads,), tuple(map(_convert, arguments)), self.shared_bytes, stream)

    def _launch_early(
        self, grid: tuple[int, ...], threads: int, arguments: tuple[Argument, ...], stream: _Stream
    ) -> None:
        """CuPy cannot give a launch attributes, so this goes to the driver."""
        values = [np.asarray(_convert(argument)) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        shape = (*grid, 1, 1)[:3], (threads, 1, 1), self.shared_bytes
        attributes = ctypes.pointer(_PROGRAMMATIC_STREAM_SERIALIZATION)
        config = _LaunchConfig(*shape, stream.ptr, attributes, 1)
        function = ctypes.c_void_p(self._function.ptr)
        if status := cuda_driver().cuLaunchKernelEx(ctypes.byref(config), function, pointers, None):
            raise EngineError(f"the driver refused to launch {self.name}, with status {status}")


def _convert(argument: Argument) -> np.generic | np.ndarray | int:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()  # CuPy passes a Python int as 64 bits
    if argument is None:
        return 0
    if isinstance(argument, np.generic | np.ndarray):
        return argument
    return np.int32(argument) if isinstance(argument, int) else np.float32(argument)
