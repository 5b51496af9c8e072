"""Times a new process, with empty kernel caches, from its start to its first token."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from typing import Any

from inflight.bench.case import Workload
from inflight.bench.trace import BenchError
from inflight.options import EngineOptions


def measure(options: EngineOptions, workload: Workload) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="inflight-kernels-") as empty:
        caches = dict.fromkeys(("INFLIGHT_KERNEL_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"), empty)
        task = json.dumps([asdict(options), asdict(workload), time.monotonic()])
        child = subprocess.run(
            [sys.executable, "-m", __name__], input=task, env=os.environ | caches, capture_output=True, text=True
        )
    if child.returncode:
        raise BenchError(f"the new process failed: {child.stderr.strip()[-2000:]}")
    figures: dict[str, Any] = json.loads(child.stdout.splitlines()[-1])
    return figures


def _child() -> None:
    import numpy as np

    from inflight.bench.bare import drive
    from inflight.executor.engine import Engine

    options, settings, started = json.load(sys.stdin)
    imported = time.monotonic() - started
    engine, workload = Engine(EngineOptions(**options)), Workload(**settings)
    jobs = workload.jobs(np.arange(engine.info.vocab_size))
    ready = time.monotonic() - started
    trace = drive(engine, workload, jobs)
    tokens = trace.figures(jobs.outputs, workload.stream)["output_tokens"]
    figures = {"seconds": ready + min(trace.times), "import_seconds": imported, "load_seconds": ready - imported}
    print(json.dumps(figures | {"output_tokens": tokens, "device": engine.info.device, "dtype": engine.info.dtype}))


if __name__ == "__main__":
    _child()
