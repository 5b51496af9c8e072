"""How a per-request feature joins the engine."""

from concurrent.futures import Future
from typing import Protocol

import numpy as np

from inflight.params import SamplingParams
from inflight.scheduler.sequence import Sequence


class Feature(Protocol):
    def check(self, prompt: np.ndarray, params: SamplingParams) -> None:
        """Raises a RequestError if the feature cannot serve this request. Any thread may call this."""

    def attach(self, sequence: Sequence) -> Future[None] | None:
        """Gives a checked sequence its salt, leases and state. It is held until a returned future is done, and fails
        if that raises.
        """
