"""What happened in a run, and the figures that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inflight.errors import InflightError


class BenchError(InflightError):
    """A run failed, or did other work than it was asked to."""


@dataclass
class Trace:
    """Times are seconds from the start. A chunk is a response with at least one token."""

    sent: dict[int, float] = field(default_factory=dict)  # by request; when it was due, if the sender was late
    # One entry for each chunk. A request's chunks are in order.
    requests: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    def add(self, request: int, time: float, tokens: int) -> None:
        if tokens:
            self.requests.append(request)
            self.times.append(time)
            self.sizes.append(tokens)

    def merge(self, other: "Trace") -> None:
        self.sent |= other.sent
        self.requests += other.requests
        self.times += other.times
        self.sizes += other.sizes

    def figures(self, expected: Sequence[int], streamed: bool) -> dict[str, Any]:
        """Fails unless request i got `expected[i]` tokens."""
        requests, times = np.array(self.requests, np.int64), np.array(self.times)
        counts = np.bincount(requests, self.sizes, len(expected)).astype(np.int64)
        if len(wrong := np.flatnonzero(counts != expected)):
            raise BenchError(
                f"{len(wrong)} of {len(expected)} requests got another number of tokens than they asked for: "
                f"the first got {counts[wrong[0]]}, not {expected[wrong[0]]}"
            )
        tokens, seconds = int(counts.sum()), float(times.max())
        figures = {"output_tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}
        order = np.argsort(requests, kind="stable")
        times, starts = times[order], np.diff(requests[order], prepend=-1) > 0
        sent = np.array([self.sent[request] for request in range(len(expected))])
        figures |= _spread("latency", times[np.roll(starts, -1)] - sent)
        if streamed:
            figures |= _spread("first_token", times[starts] - sent)
            figures |= _spread("gap", np.diff(times)[~starts[1:]])
            figures["tokens_per_chunk"] = tokens / len(times)
        return figures


def _spread(name: str, seconds: np.ndarray) -> dict[str, float]:
    if not len(seconds):
        return {}
    median, p99 = np.percentile(seconds * 1000, [50, 99])
    return {f"{name}_ms_median": float(median), f"{name}_ms_p99": float(p99)}
