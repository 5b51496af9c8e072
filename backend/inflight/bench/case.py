"""One measurement's settings, and the requests that they stand for."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from inflight.declare import option
from inflight.errors import OptionError

_WARM_UP_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: str = option(help="A checkpoint (folder or hub name), or a named shape, which gets random weights.")
    requests: int = option(64, low=1, help="Number of requests.")
    input: str = option("128", help="Prompt tokens after the shared prefix: N, or LOW-HIGH for mixed lengths.")
    output: str = option("128", help="New tokens: N, or LOW-HIGH.")
    shared_prefix: int = option(0, low=0, help="Tokens that every prompt starts with.")
    concurrency: int | None = option(None, low=1, help="Most requests open at once. Default: all.")
    rate: float | None = option(None, low=1e-3, high=1e9, help="Poisson arrivals a second. Default: all at once.")
    temperature: float | None = option(None, low=0, high=1e9, help="Sampling temperature. Default: greedy.")
    top_p: float | None = option(None, low=0, high=1, help="Nucleus sampling.")
    stream: bool = option(False, help="Stream, and measure the first token and the gaps between chunks.")
    seed: int = option(0, low=0, help="Decides lengths and arrival times. The tokens are always fresh.")
    through: Literal["engine", "ensemble", "tensorrt_llm_bls", "tensorrt_llm", "transformers"] = option(
        "engine", help="The bare engine, a Triton model, or transformers' batched generate."
    )
    protocol: Literal["grpc", "http"] = option("grpc", help="How to reach Triton.")
    clients: int | None = option(None, low=1, help="Client processes for Triton. Default: half the cores, at most 8.")
    timeout: float = option(120, low=0.1, high=1e9, help="A row fails if Triton is silent for this many seconds.")
    against: Literal["engine", "transformers"] | None = option(None, help="Also run this, and give the rates' ratio.")
    threads: int | None = option(None, low=1, help="torch's CPU threads, for the bare engine and transformers.")
    cold_start: bool = option(False, help="Time a new process with an empty kernel cache, to its first token.")

    def __post_init__(self) -> None:
        _span("input", self.input)
        _span("output", self.output)
        if self.cold_start and (self.through != "engine" or self.against):
            raise OptionError("cold_start measures the bare engine only")
        if self.against and self.through in (self.against, "transformers"):
            raise OptionError(f"a run through {self.through} cannot be set against {self.against}")
        if self.through == "transformers" and (self.stream or self.rate or self.concurrency):
            raise OptionError("transformers runs one batch: it takes no stream, rate or concurrency")

    @property
    def served(self) -> bool:
        return self.through not in ("engine", "transformers")

    @property
    def longest(self) -> int:
        return self.shared_prefix + _span("input", self.input)[1] + _span("output", self.output)[1]

    def describe(self) -> str:
        prompt = f"({self.shared_prefix}+{self.input})" if self.shared_prefix else self.input
        words = [f"{self.requests} x {prompt}/{self.output}"]
        for name in ("concurrency", "rate", "temperature", "top_p"):
            if (value := getattr(self, name)) is not None:
                words.append(f"{name} {value:g}")
        return ", ".join(words + ["streamed"] * self.stream + ["cold start"] * self.cold_start)

    def jobs(self, pool: np.ndarray) -> "Jobs":
        """Requests with tokens from `pool` that no earlier run had, so that the prefix cache cannot help."""
        shape, fresh = np.random.default_rng(self.seed), np.random.default_rng()
        inputs = shape.integers(*_span("input", self.input), self.requests, endpoint=True)
        outputs = shape.integers(*_span("output", self.output), self.requests, endpoint=True)
        gaps = shape.exponential(1 / self.rate, self.requests) if self.rate else np.zeros(self.requests)
        pool = pool.astype(np.int32)
        prefix = fresh.choice(pool, self.shared_prefix)
        prompts = [np.concatenate([prefix, fresh.choice(pool, length)]) for length in inputs]
        return Jobs(prompts, outputs.tolist(), (gaps.cumsum() - gaps[0]).tolist())

    def warm_up(self, requests: int = 2) -> "Workload":
        """A short run down the same paths."""
        output = min(_WARM_UP_TOKENS, _span("output", self.output)[1])
        return dataclasses.replace(self, requests=requests, output=str(output), rate=None)


@dataclass(frozen=True)
class Jobs:
    prompts: list[np.ndarray]
    outputs: list[int]
    arrivals: list[float]  # seconds from the start, ascending


JobSource = Callable[[np.ndarray], Jobs]  # given the tokens that prompts may have


@dataclass(eq=False)
class Case:
    name: str
    workload: Workload
    engine_values: dict[str, Any]
    triton_values: dict[str, Any]  # options of Triton's models
    baseline: "Case | None" = None

    @property
    def values(self) -> dict[str, Any]:
        """The options that bear on this case."""
        return self.engine_values | (self.triton_values if self.workload.served else {})


def _span(name: str, text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"(\d+)(?:-(\d+))?", text.strip()):
        low, high = int(found[1]), int(found[2] or found[1])
        if 1 <= low <= high:
            return low, high
    raise OptionError(f"{name} must be a length of at least 1, or a range such as 64-512, not {text!r}")
