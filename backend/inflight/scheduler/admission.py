"""Whether the block pool can take one more sequence, under each scheduling policy."""

from typing import NamedTuple, Protocol

import numpy as np

from inflight.scheduler.config import Count, SchedulerConfig, blocks_for
from inflight.scheduler.rows import Rows
from inflight.scheduler.sequence import Sequence


class Start(NamedTuple):
    """What the prefix cache gives a sequence that is about to be admitted."""

    position: int = 0  # of its first token to compute
    free_of_charge: int = 0  # blocks that it shares with running sequences


class Demand(NamedTuple):
    """A sequence's blocks over time. Time counts in blocks of growth."""

    life: int
    first: int
    growth: int
    further_beams: int  # each starts with one block of its own
    beam_growth: int

    @staticmethod
    def of(sequence: Sequence, final_length: int, position: int, config: SchedulerConfig) -> "Demand":
        length, passed = sequence.length, config.passed_blocks(position)
        # The last token is never fed back, so it takes no slot.
        life = blocks_for(final_length - 1, config.block_size) - blocks_for(length, config.block_size)
        first, last = (config.most_held(end, passed, length - position) for end in (length, final_length - 1))
        beam_growth = config.most_held(life * config.block_size, 0, 1)
        return Demand(life, first, last - first, sequence.params.beam_width - 1, beam_growth)

    def at(self, time: Count) -> Count:
        return (
            self.first + np.minimum(time, self.growth) + self.further_beams * (1 + np.minimum(time, self.beam_growth))
        )

    @property
    def peak(self) -> int:
        return int(self.at(self.life))


class Policy(Protocol):
    def survey(self, rows: Rows, free: int) -> None:
        """Takes stock of the running sequences and the free blocks, before a round of `admits`."""

    def admits(self, sequence: Sequence, start: Start, waiting: int) -> bool:
        """Books the sequence's blocks if they fit. It is the first of `waiting` sequences."""

    def observe(self, sequence: Sequence) -> None:
        """Sees a sequence that ended by itself."""


class GuaranteedNoEvict:
    """Every running sequence can reach its limit at the same time."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        # A window trades a shared block for one of its own as it moves, so under one, sharing saves nothing.
        self._counts_sharing = config.window is None
        self._spare = 0

    def survey(self, rows: Rows, free: int) -> None:
        live = rows.live()
        most = self._config.most_held(rows.limits[live] - 1, rows.passed[live], rows.given[live] - rows.computed[live])
        held = rows.held(live)
        available = free + held.sum() if self._counts_sharing else self._config.num_blocks
        self._spare = int(available - np.maximum(most, held).sum())

    def admits(self, sequence: Sequence, start: Start, waiting: int) -> bool:
        needed = Demand.of(sequence, sequence.limit, start.position, self._config).peak
        needed -= start.free_of_charge * self._counts_sharing
        if needed > self._spare:
            return False
        self._spare -= needed
        return True

    def observe(self, sequence: Sequence) -> None:
        pass


class MaxUtilization:
    """Forecasts the pool's use, and admits a sequence if the peak still fits.

    Running sequences grow at one pace and give their blocks back as they end. Filling the pool with prompts alone would
    admit more, and then pay to recompute many of them.
    """

    _FIRST_GUESS = 256.0
    _LEARNING_RATE = 1 / 32
    # The last few of a queue may overbook this share of the pool. Recomputing them costs less than the steps that they
    # would otherwise run almost alone.
    _OVERBOOKING = 0.05

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._times = np.arange(config.max_blocks + 3)
        self._spare = np.zeros(len(self._times))
        self._typical_output = self._FIRST_GUESS

    def _expected_length(self, prompt: Count, known: Count, limit: Count, may_end_early: Count) -> Count:
        typical = int(self._typical_output)
        guess = np.minimum(limit, np.maximum(prompt + typical, known + typical // 2 + 1))
        return np.where(may_end_early, guess, limit)

    def survey(self, rows: Rows, free: int) -> None:
        config, live, size = self._config, rows.live(), len(self._times)
        given, passed, held = rows.given[live], rows.passed[live], rows.held(live)
        length = self._expected_length(
            rows.prompt_lens[live], rows.known[live], rows.limits[live], rows.may_end_early[live]
        )
        uncomputed = given - rows.computed[live]
        first = np.maximum(config.most_held(given, passed, uncomputed), held)
        last = np.maximum(config.most_held(length - 1, passed, uncomputed), first)
        reached = np.maximum(blocks_for(given, config.block_size), rows.num_blocks[live])
        life = np.maximum(blocks_for(length - 1, config.block_size) - reached, 0)

        stopped_growing = np.bincount(last - first + 1, minlength=size).cumsum()
        grown = (len(live) - stopped_growing).cumsum() - len(live)
        # Sequences cross block borders at different steps, so the blocks of one that ends count as back a tick late.
        own = last - np.maximum(rows.reused_blocks[live] - passed, 0)
        returned = np.bincount(life + 2, own, size).cumsum()
        self._spare = free - (first - held).sum() - grown + returned

    def admits(self, sequence: Sequence, start: Start, waiting: int) -> bool:
        length = self._expected_length(len(sequence.prompt), sequence.length, sequence.limit, sequence.may_end_early)
        demand = Demand.of(sequence, int(length), start.position, self._config)
        needed = demand.at(self._times[: demand.life + 2]) - start.free_of_charge
        shortfall = needed - self._spare[: len(needed)]
        allowed = self._OVERBOOKING * self._config.num_blocks
        if sequence.cached_tokens is not None or (waiting - 1) * needed[-1] + shortfall.max() > allowed:
            allowed = 0
        if shortfall[0] > 0 or shortfall.max() > allowed:
            return False
        self._spare[: len(needed)] -= needed
        return True

    def observe(self, sequence: Sequence) -> None:
        if sequence.may_end_early:
            self._typical_output += self._LEARNING_RATE * (sequence.usage.output_tokens - self._typical_output)
