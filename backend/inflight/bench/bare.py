"""Runs a workload on an engine in this process, from one thread."""

import time
from collections import deque
from typing import Any

import numpy as np

from inflight.bench.case import Jobs, JobSource, Workload
from inflight.bench.trace import BenchError, Trace
from inflight.executor.engine import Engine
from inflight.params import SamplingParams
from inflight.request import Request, StepOutput

_SUBMITS_PER_STEP = 256  # so that the device starts while the rest of a burst is taken in


def measure(engine: Engine, workload: Workload, jobs_for: JobSource) -> dict[str, Any]:
    if workload.longest > engine.info.max_seq_len:
        raise BenchError(f"requests have up to {workload.longest} tokens, but max_seq_len is {engine.info.max_seq_len}")
    pool = np.arange(engine.info.vocab_size)
    drive(engine, workload, workload.warm_up().jobs(pool))
    jobs = jobs_for(pool)
    before = engine.stats()
    figures = drive(engine, workload, jobs).figures(jobs.outputs, workload.stream)
    after = engine.stats()
    figures |= {"input_tokens": sum(map(len, jobs.prompts)), "device": engine.info.device, "dtype": engine.info.dtype}
    for name in ("steps", "cached_tokens", "preemptions"):
        figures[name] = getattr(after, name) - getattr(before, name)
    if engine.info.device != "cpu":
        figures["idle_share"] = max(0, 1 - (after.device_seconds - before.device_seconds) / figures["seconds"])
    return figures


def drive(engine: Engine, workload: Workload, jobs: Jobs) -> Trace:
    """Outputs are only kept while the clock runs, and counted afterwards."""
    sampling: dict[str, Any] = {"temperature": workload.temperature, "top_p": workload.top_p, "end_id": -1}
    waiting = deque(
        Request(index, prompt.tobytes(), SamplingParams(max_tokens=output, **sampling), workload.stream)
        for index, (prompt, output) in enumerate(zip(jobs.prompts, jobs.outputs, strict=True))
    )
    vacant = deque([0.0] * min(workload.concurrency or len(waiting), len(waiting)))  # since when each place is free
    trace = Trace()
    outputs: list[tuple[float, StepOutput]] = []
    start = time.monotonic()
    while waiting or engine.busy:
        now = time.monotonic() - start
        for _ in range(min(_SUBMITS_PER_STEP, len(waiting), len(vacant))):
            if (arrival := jobs.arrivals[waiting[0].id]) > now:
                break
            trace.sent[waiting[0].id] = max(arrival, vacant.popleft())
            engine.submit(waiting.popleft())
        if not engine.busy:
            time.sleep(jobs.arrivals[waiting[0].id] - now)
            continue
        output = engine.step()
        outputs.append((now := time.monotonic() - start, output))
        vacant.extend([now] * len(output.finished))

    for now, output in outputs:
        for request in output.ids:
            trace.add(request, now, 1)
        for finish in output.finished:
            if finish.error:
                raise BenchError(f"a request failed: {finish.error}")
            trace.add(finish.id, now, len(finish.token_ids))
    return trace
