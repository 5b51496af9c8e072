#!/usr/bin/env python3
"""Times a decoding step of 64 streams with each request feature, against plain greedy decoding."""

import argparse
import json
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from inflight import SamplingParams
from inflight.bench.shapes import SHAPES, write_shape
from inflight.executor.engine import Engine
from inflight.options import EngineOptions
from inflight.request import Request

STREAMS, PROMPT, WARM_UP = 64, 128, 12
ADAPTERS, RANK = 16, 16

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "tags"],
    "additionalProperties": False,
}
SCHEMA = json.dumps({"type": "array", "items": _PERSON, "minItems": 50})
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.2}

# Each case lists the settings of its requests.
CASES: dict[str, list[dict[str, Any]]] = {
    "greedy": [{}] * STREAMS,
    "top-k, top-p and all penalties": [{"temperature": 0.8, "top_k": 50, "top_p": 0.9} | _PENALTIES] * STREAMS,
    "log-probabilities, top 5": [{"top_log_probs": 5}] * STREAMS,
    "JSON schema": [{"guide_type": "json_schema", "guide": SCHEMA}] * STREAMS,
    "4 beams": [{"beam_width": 4}] * (STREAMS // 4),
}


def adapter_case(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Streams that take turns among random adapters on all seven projections. Each adapter is sent once."""
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    q, kv = heads * head_dim, config["num_key_value_heads"] * head_dim
    sizes = [RANK * (hidden + width) for width in (q, kv, kv, q, inner, inner, inner)] * config["num_hidden_layers"]
    rows = np.array([(1 + row % 7, row // 7, RANK) for row in range(len(sizes))])
    values = np.random.default_rng(0).normal(0, 0.01, max(sizes) + len(sizes) + ADAPTERS).astype(np.float16)
    settings: list[dict[str, Any]] = [{"lora_task_id": stream % ADAPTERS} for stream in range(STREAMS)]
    for adapter in range(ADAPTERS):
        weights = np.zeros((len(sizes), max(sizes)), np.float16)
        for row, size in enumerate(sizes):
            weights[row, :size] = values[adapter + row :][:size]
        settings[adapter] |= {"lora_config": rows, "lora_weights": weights}
    return settings


def seconds_per_token(engine: Engine, settings: list[dict[str, Any]], steps: int) -> float:
    """Wall time for each token of the average stream, so that a token that is put off a step counts twice."""
    prompts = np.random.default_rng().integers(0, engine.info.vocab_size, (len(settings), PROMPT), np.int32)
    # Adapters and grammars are loaded first, so that all streams start together.
    for index, its in enumerate(settings):
        engine.submit(Request(index, prompts[index, :1].tobytes(), SamplingParams(max_tokens=1, **its)))
    while engine.busy:
        engine.step()
    for index, (prompt, its) in enumerate(zip(prompts, settings, strict=True)):
        known = {name: value for name, value in its.items() if name not in ("lora_config", "lora_weights")}
        engine.submit(Request(index, prompt.tobytes(), SamplingParams(max_tokens=4096, end_id=-1, **known)))

    def step() -> None:
        for finish in engine.step().finished:
            raise SystemExit(f"a request ended early: {finish.error or finish.reason}")

    while engine.stats().waiting:
        step()
    for _ in range(WARM_UP):
        step()
    before, start = engine.stats().generated_tokens, time.perf_counter()
    for _ in range(steps):
        step()
    seconds, tokens = time.perf_counter() - start, engine.stats().generated_tokens - before
    for index in range(len(settings)):
        engine.cancel(index)
    while engine.busy:
        engine.step()
    return seconds / tokens * len(settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--steps", type=int, default=120)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = write_shape(arguments.shape, Path(folder))
        adapters = adapter_case(json.loads((checkpoint / "config.json").read_text()))
        cases = CASES | {f"{ADAPTERS} adapters of rank {RANK}": adapters, "greedy again": CASES["greedy"]}
        options = EngineOptions(
            engine_dir=str(checkpoint),
            load_format="random",
            lora_cache_gpu_memory_fraction=0.05,
            lora_cache_host_memory_bytes=2**32,
        )
        with closing(Engine(options)) as engine:
            print(engine.info.device)
            plain = 0.0
            for name, settings in cases.items():
                seconds = seconds_per_token(engine, settings, arguments.steps)
                plain = plain or seconds
                print(f"{name:34} {seconds * 1000:7.3f} ms {seconds / plain - 1:+7.1%}", flush=True)


if __name__ == "__main__":
    main()
