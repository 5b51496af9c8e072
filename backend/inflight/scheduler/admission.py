"""Whether the block pool can take one more sequence, under each scheduling policy."""

from typing import Any, Protocol

import numpy as np

from inflight.scheduler.rows import Rows
from inflight.scheduler.sequence import Sequence

Count = Any  # one number, or an array of them


def blocks_for(tokens: Count, block_size: int) -> Count:
    return (tokens + (block_size - 1)) // block_size


class Policy(Protocol):
    def survey(self, rows: Rows, free: int) -> None:
        """Takes stock of the running sequences and the free blocks, before a round of `admits`."""

    def admits(self, sequence: Sequence, reused: int, revived: int) -> bool:
        """Books the sequence's blocks if they fit. It reuses `reused` blocks, `revived` of which count as free."""

    def observe(self, sequence: Sequence) -> None:
        """Sees a sequence that ended by itself."""


class GuaranteedNoEvict:
    """Every running sequence can reach its limit at the same time."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._spare = 0

    def survey(self, rows: Rows, free: int) -> None:
        live = rows.live()
        # The last token is never fed back, so it takes no slot.
        self._spare = free - int((blocks_for(rows.limits[live] - 1, self._block_size) - rows.num_blocks[live]).sum())

    def admits(self, sequence: Sequence, reused: int, revived: int) -> bool:
        needed = blocks_for(sequence.limit - 1, self._block_size) - reused + revived
        if needed > self._spare:
            return False
        self._spare -= needed
        return True

    def observe(self, sequence: Sequence) -> None:
        pass


class MaxUtilization:
    """Forecasts the pool's use, and admits a sequence if the peak still fits.

    Running sequences grow at one pace and give their blocks back as they end, so the forecast counts time in blocks
    of growth. Filling the pool with prompts alone would admit more, and then pay to recompute many of them.
    """

    _FIRST_GUESS = 256.0
    _LEARNING_RATE = 1 / 32

    def __init__(self, block_size: int, max_blocks: int) -> None:
        self._block_size = block_size
        self._times = np.arange(max_blocks + 2)
        self._spare = np.zeros(len(self._times))
        self._typical_output = self._FIRST_GUESS

    def _expected_length(self, prompt: Count, known: Count, limit: Count, may_end_early: Count) -> Count:
        typical = int(self._typical_output)
        guess = np.minimum(limit, np.maximum(prompt + typical, known + typical // 2 + 1))
        return np.where(may_end_early, guess, limit)

    def survey(self, rows: Rows, free: int) -> None:
        live, size = rows.live(), len(self._times)
        known, held = rows.known[live], rows.num_blocks[live]
        length = self._expected_length(rows.prompt_lens[live], known, rows.limits[live], rows.may_end_early[live])
        now = np.maximum(blocks_for(rows.given[live], self._block_size), held)
        final = np.maximum(blocks_for(length - 1, self._block_size), now)
        growth = final - now
        stopped_growing = np.bincount(growth + 1, minlength=size).cumsum()
        # Sequences cross block borders at different steps, so the blocks of one that ends count as back a tick late.
        returned = np.bincount(growth + 2, final - rows.reused_blocks[live], size)[:size].cumsum()
        grown = (len(live) - stopped_growing).cumsum() - len(live)
        self._spare = free - (now - held).sum() - grown + returned

    def admits(self, sequence: Sequence, reused: int, revived: int) -> bool:
        length = self._expected_length(len(sequence.prompt), sequence.length, sequence.limit, sequence.may_end_early)
        now = blocks_for(sequence.length, self._block_size)
        growth = blocks_for(int(length) - 1, self._block_size) - now
        needed = np.minimum(self._times[: growth + 2], growth) + (now - reused + revived)
        if (needed > self._spare[: growth + 2]).any():
            return False
        self._spare[: growth + 2] -= needed
        return True

    def observe(self, sequence: Sequence) -> None:
        if sequence.may_end_early:
            self._typical_output += self._LEARNING_RATE * (len(sequence.output) - self._typical_output)
