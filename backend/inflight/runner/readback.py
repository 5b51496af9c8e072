"""Brings a step's tokens to the host without waiting for later steps, and times the step."""

import time

import numpy as np
import torch
from torch import Tensor


class HostReadback:
    """On a CPU the step is over by the time it is launched."""

    def __init__(self) -> None:
        self._started = time.perf_counter()

    def send(self, tokens: Tensor) -> None:
        self._result = tokens.numpy(), time.perf_counter() - self._started

    def wait(self) -> tuple[np.ndarray, float]:
        return self._result


class CudaReadback:
    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)  # each thread has its own, and the loop's is not the one that loaded the model
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._stream = torch.cuda.current_stream()
        self._start.record(self._stream)

    def send(self, tokens: Tensor) -> None:
        self._tokens = tokens.to("cpu", non_blocking=True)
        self._end.record(self._stream)

    def wait(self) -> tuple[np.ndarray, float]:
        """The tokens, and the step's seconds on the device."""
        self._end.synchronize()
        return self._tokens.numpy(), self._start.elapsed_time(self._end) / 1000


Readback = HostReadback | CudaReadback
