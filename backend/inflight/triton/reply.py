"""The answering side of one open Triton request, which is one engine request for each prompt and sample."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from inflight.params import SamplingParams
from inflight.request import Details, Finish


@dataclass(slots=True, eq=False)
class Track:
    """One engine request: a sample of a prompt, or all its beams."""

    id: int
    prompt: np.ndarray
    params: SamplingParams
    echo: bool = False  # the answer repeats the prompt
    perf_metrics: bool = False
    indices: dict[str, int] = field(default_factory=dict)  # the outputs that tell it from the request's others

    # What has come from the engine and has not been sent.
    tokens: list[int] = field(default_factory=list)
    details: Details | None = None
    finish: Finish | None = None

    @property
    def label(self) -> str:
        """Goes in front of its error."""
        return f"row {self.indices['batch_index']}: " if "batch_index" in self.indices else ""


class Chunk(NamedTuple):
    """What one response holds."""

    track: Track
    tokens: list[int]
    details: Details | None
    finish: Finish | None  # if it is the track's last
    last: bool  # of the whole request

    @property
    def sequences(self) -> list[list[int]]:
        """The generated ids of each beam. Without beams, the ids that are new."""
        if self.details and self.details.beams:
            return [beam.token_ids for beam in self.details.beams]
        return [self.tokens]


class Reply(ABC):
    """The outbox calls `send` and `fail` from one thread at a time."""

    paced = False  # after each chunk but the last, the next waits for `Outbox.acknowledge`
    sees_cancellation = True

    def __init__(self, tracks: list[Track], stream: bool, name: str = "") -> None:
        self.id = tracks[0].id
        self.name = name  # the client's id of the request
        self.tracks = tracks
        self.stream = stream
        self.arrival = time.monotonic()
        self.news: deque[Track] = deque()  # the tracks that have something to send
        self.unfinished = len(tracks)  # those whose last chunk has not been taken for sending
        self.chunks = 0  # taken for sending so far
        self.error: Exception | None = None
        self.cancelled = False
        self.holds = 0  # what must happen before it is queued again: a send returns, a receipt comes
        self.closed = False
        self.closing = threading.Lock()  # Triton frees a request at its last response, after which no call is safe

    @property
    def running(self) -> bool:
        """Whether the engine still works on it."""
        return not all(track.finish for track in self.tracks)

    @abstractmethod
    def send(self, chunk: Chunk) -> None:
        """Sends one response."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """Sends an error as the last response."""

    @abstractmethod
    def is_cancelled(self) -> bool: ...
