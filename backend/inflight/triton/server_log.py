"""Passes the server's output on to the user, less Triton's noise."""

import re
import sys
import threading
from collections import deque
from typing import IO

from inflight.triton.options import CORE

# What Triton logs when it has no GPU, which it does not need, and its first report of a failure that it repeats.
_HARMLESS = re.compile(
    r"to allocate pinned system memory|CudaDriverHelper has not been initialized|CUDA driver version is insuff"
    r"|no CUDA-capable device|Failed to initialize NVML|DCGM unable to start|Cannot get CUDA device count"
    r"|^Signal \(|Failed to create instance: TritonModelException"
)
_LOAD_FAILURE = re.compile(r"failed to load '([^']*)' version \d+: \w+: (?:\w+\.)?(?:TritonModelException: )?(.*)")
_RECORD = re.compile(r'^[IWE]\d{4} [\d:.]+ \d+ [\w.]+:\d+\] "?(.*?)"?$')


class ServerLog:
    """Copies a pipe to stderr on a thread of its own, and remembers why models failed to load."""

    def __init__(self, pipe: IO[str]) -> None:
        self._failures: dict[str, str] = {}
        self._tail: deque[str] = deque(maxlen=10)
        self._thread = threading.Thread(target=self._copy, args=(pipe,), daemon=True)
        self._thread.start()

    def _copy(self, pipe: IO[str]) -> None:
        with pipe:
            for line in pipe:
                record = _RECORD.match(line)
                if record and (failure := _LOAD_FAILURE.match(_unescape(record[1]).split("\n\nAt:")[0])):
                    self._failures.setdefault(failure[2], failure[1])
                elif not _HARMLESS.search(line) and (not self._failures or line.startswith("inflight")):
                    self._tail.append(line)
                    try:
                        sys.stderr.write(line)
                        sys.stderr.flush()
                    except (OSError, ValueError):  # with our stderr closed, the server must still be able to write
                        continue

    def wait(self) -> None:
        self._thread.join(timeout=5)

    def cause(self) -> str:
        """Why the server ended, as far as its output tells."""
        self.wait()
        if self._failures:
            causes = sorted(self._failures.items(), key=lambda failure: failure[1] != CORE)
            return "\n".join(f"the model {model} did not load: {cause}" for cause, model in causes)
        return "its last output was:\n" + "".join(self._tail).rstrip()


def _unescape(message: str) -> str:
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], message)
