"""A request as the scheduler holds it, running or not."""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256

import numpy as np

from inflight.request import SamplingParams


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

    output: list[int] = field(default_factory=list)
    row: int | None = None  # while it runs
    cached_tokens: int | None = None  # prompt tokens that it found cached when it first ran
    _tokens: np.ndarray | None = None
    _keys: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def may_end_early(self) -> bool:
        return bool(self.end_ids) or self.stops_at is not None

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
            key, size = keys[-1] if keys else b"", block_size * self.prompt.itemsize
            for start in range(0, len(data), size):
                key = sha256(key + data[start : start + size]).digest()
                keys.append(key)
        return keys[:count]
