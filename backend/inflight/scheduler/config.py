"""The scheduler's limits, and how many blocks a sequence holds under them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Count = Any  # one number, or an array of them


def blocks_for(tokens: Count, block_size: int) -> Count:
    return (tokens + (block_size - 1)) // block_size


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    block_size: int
    num_blocks: int
    max_seq_len: int  # a sequence of this length fits the pool
    max_batch_size: int  # at most max_num_tokens, so that every running sequence has a token in every step
    max_num_tokens: int
    max_queue_size: int
    max_end_ids: int = 1
    may_evict: bool = True
    chunked: bool = True
    reuse: bool = True
    static: bool = False
    host_blocks: int = 0
    window: int | None = None  # no layer looks at more tokens than this, besides the sinks
    sink_tokens: int = 0

    @property
    def max_blocks(self) -> int:
        return blocks_for(self.max_seq_len, self.block_size)

    @property
    def sink_blocks(self) -> int:
        return blocks_for(self.sink_tokens, self.block_size)

    def passed_blocks(self, position: Count) -> Count:
        """How many blocks, after the sinks, no token from `position` on looks at."""
        if self.window is None:
            return position * 0
        return np.maximum((position + 1 - self.window) // self.block_size - self.sink_blocks, 0)

    def most_held(self, length: Count, passed: Count, uncomputed: Count) -> Count:
        """The most blocks that a sequence holds on its way to `length` tokens in the cache."""
        blocks = blocks_for(length, self.block_size) - passed
        if self.window is None:
            return blocks
        span = self.window - 1 + np.clip(uncomputed, 1, self.max_num_tokens)
        return np.minimum(blocks, self.sink_blocks + blocks_for(span, self.block_size) + 1)
