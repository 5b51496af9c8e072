"""Drives an engine step by step, so that a test decides what shares a batch."""

from contextlib import closing

import numpy as np

from inflight.declare import parse
from inflight.executor.engine import Engine
from inflight.options import EngineOptions
from inflight.request import Request


def engine_for(engine_dir, **options):
    small = {"max_tokens_in_paged_kv_cache": 8192, "max_batch_size": 16}
    return closing(Engine(parse(EngineOptions, {"engine_dir": engine_dir} | small | options)))


def generate(engine, prompts, params, steps_between=0):
    """Each prompt's Finish. `params` is one for all, or a list."""
    finished = []
    for index, prompt in enumerate(prompts):
        its = params[index] if isinstance(params, list) else params
        engine.submit(Request(index, np.array(prompt, np.int32).tobytes(), its))
        for _ in range(steps_between):
            finished += engine.step().finished
    while engine.busy:
        finished += engine.step().finished
    stats = engine.stats()
    assert stats.free_blocks == stats.total_blocks
    finished.sort(key=lambda finish: finish.id)
    assert [finish.id for finish in finished] == list(range(len(prompts)))
    return finished
