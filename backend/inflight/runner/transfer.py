"""Moves small arrays between the host and the device, without either waiting for the other."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """The integer arrays as int32 tensors, with one copy."""
    sizes = [array.size for array in arrays]
    # torch does not hand out pinned memory again until the copy from it is done.
    packed = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
    np.concatenate(arrays, axis=None, out=packed.numpy())
    parts = packed.to(device, non_blocking=True).split_with_sizes(sizes)
    return [part if array.ndim == 1 else part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def upload_one(device: torch.device, array: np.ndarray) -> Tensor:
    """The array in its own type."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Readback:
    """Spans one step: times it, and brings its results to the host without waiting for later steps."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._readers: list[Callable[[], None]] = []
        if self._on_gpu:
            torch.cuda.set_device(device)  # each thread has its own, and the loop's did not load the model
            self._stream = torch.cuda.current_stream()
            self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._start.record(self._stream)
        self._seconds = -time.perf_counter()

    def fetch(self, tensor: Tensor) -> np.ndarray:
        """An array that holds the tensor's present values once `wait` has returned."""
        return tensor.to("cpu", non_blocking=True, copy=True).numpy()

    def then(self, reader: Callable[[], None]) -> None:
        """Has `wait` call this once the fetched arrays are there."""
        self._readers.append(reader)

    def close(self) -> None:
        """The whole step has been launched."""
        self._seconds += time.perf_counter()
        if self._on_gpu:
            self._end.record(self._stream)

    def wait(self) -> float:
        """Returns the step's seconds on the device."""
        if self._on_gpu:
            self._end.synchronize()
            self._seconds = self._start.elapsed_time(self._end) / 1000
        while self._readers:
            self._readers.pop(0)()
        return self._seconds
