"""Keeps large responses within the shared memory through which they reach the server.

A last response that does not fit cannot be replaced by an error, since the failed call closes the sender. So the room
is checked first.
"""

import contextlib
import shutil
import threading
from collections.abc import Iterator, Mapping

import c_python_backend_utils
import numpy as np

from inflight.errors import RequestError

_FOLDER = "/dev/shm"
_SMALL = 2**18
_RESERVE = 8 * 2**20  # stays free for the other requests


class SharedMemory:
    """The model's pool grows on demand and never shrinks, so the place of an earlier response can be used again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._largest = 0

    @contextlib.contextmanager
    def room_for(self, arrays: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Send the outputs within the block. Raises a RequestError if they do not fit."""
        size = sum(array.nbytes for array in arrays.values())
        if size <= _SMALL:
            yield
            return
        with self._lock:
            in_pool = min(self._largest, c_python_backend_utils.shared_memory.free_memory())
            room = max(in_pool, shutil.disk_usage(_FOLDER).free - _RESERVE)
            if size > room:
                largest = max(arrays, key=lambda name: arrays[name].nbytes)
                raise RequestError(
                    f"with {largest} a response takes {size} bytes, but Triton's shared memory has room for {room}: "
                    f"ask for less, or enlarge {_FOLDER} (--shm-size in Docker)"
                )
            self._largest = max(self._largest, size)
            yield
