"""A request as the scheduler holds it, running or not."""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Protocol

import numpy as np

from inflight.params import SamplingParams
from inflight.request import Details, Usage


class Lease(Protocol):
    """Something scarce, other than KV blocks, that a sequence holds while it runs."""

    def acquire(self) -> bool:
        """Returns False to wait for a running sequence's release. With none running it must succeed."""

    def release(self) -> None: ...


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    prompt: np.ndarray  # int32
    params: SamplingParams
    limit: int  # prompt plus output, at most
    seed: int = 0
    stream: bool = False
    end_ids: tuple[int, ...] = ()
    stops_at: Callable[[int], bool] | None = None  # sees each new token once, and says whether a stop word is complete

    # What features attach. The scheduler looks inside none of it.
    salt: bytes = b""  # stands for all but the tokens that its KV depends on, or that must keep it apart
    leases: list[Lease] = field(default_factory=list)
    steering: Any = None  # the sampler's state, if the host has a part in choosing or recording tokens
    report: Callable[[], Details] | None = None  # takes the details that have not been sent

    output: list[int] = field(default_factory=list)  # stays empty in a beam search
    usage: Usage = field(default_factory=Usage)
    rows: list[int] = field(default_factory=list)  # while it runs: one for each beam
    ticket: int = 0  # while it runs; each admission gets a higher one
    cached_tokens: int | None = None  # prompt tokens that it found cached when it first ran
    _tokens: np.ndarray | None = None
    _keys: list[bytes] = field(default_factory=list)

    def mix_salt(self, kind: str, data: bytes) -> None:
        self.salt = sha256(sha256(self.salt + kind.encode()).digest() + data).digest()

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def may_end_early(self) -> bool:
        return (
            bool(self.end_ids) and len(self.prompt) + self.params.min_tokens < self.limit
        ) or self.stops_at is not None

    def tokens(self) -> np.ndarray:
        """The prompt and the output so far."""
        if not self.output:
            return self.prompt
        if self._tokens is None or len(self._tokens) != self.length:
            self._tokens = np.concatenate([self.prompt, np.array(self.output, np.int32)])
        return self._tokens

    def block_keys(self, count: int, block_size: int) -> list[bytes]:
        """Cache keys of the first `count` blocks. Each covers all tokens up to its block's end."""
        keys = self._keys
        if len(keys) < count:
            data = self.tokens()[len(keys) * block_size : count * block_size].tobytes()
            key, size = keys[-1] if keys else sha256(b"salt" + self.salt).digest(), block_size * self.prompt.itemsize
            for start in range(0, len(data), size):
                key = sha256(key + data[start : start + size]).digest()
                keys.append(key)
        return keys[:count]
