"""The running sequences, as one array for each of their numbers, so that a step handles them all at once."""

import numpy as np

from inflight.scheduler.config import SchedulerConfig
from inflight.scheduler.sequence import Sequence

NO_BLOCK = -1
_NO_END_ID = np.iinfo(np.int32).min


class Rows:
    """A sequence keeps its row, here and on the device, from admission to release. A beam search has one per beam."""

    def __init__(self, config: SchedulerConfig) -> None:
        count = config.max_batch_size

        def column(dtype: type = np.int32) -> np.ndarray:
            return np.zeros(count, dtype)

        self.sequences = np.full(count, None, object)
        self.ids = column(np.int64)
        self.tickets = column(np.int64)  # 0 marks a free row
        self.prompt_lens = column()
        self.given = column()  # tokens that the host had at admission; later ones are sampled on the device
        self.known = column()  # counts a token from the launch of the step that samples it
        self.computed = column()  # tokens whose KV a launched step writes
        self.limits = column()
        self.dormant = column(bool)  # a further beam, until the first has computed the prompt
        self.streams = column(bool)
        self.watched = column(bool)  # has stop words
        self.steered = column(bool)
        self.reports = column(bool)
        self.may_end_early = column(bool)
        self.end_ids = np.full((count, config.max_end_ids), _NO_END_ID, np.int32)

        self.table = np.zeros((count, config.max_blocks), np.int32)
        self.num_blocks = column()  # columns of the table in use
        self.passed = column()  # of those, the ones that hold NO_BLOCK because the window has left them behind
        self.reused_blocks = column()
        self.groupable = column()  # the leading columns that are sure to read the same on the device

        self.free = list(range(count - 1, -1, -1))
        self._config = config
        self._admissions = 0

    def __len__(self) -> int:
        return len(self.tickets) - len(self.free)

    def live(self) -> np.ndarray:
        return self.tickets.nonzero()[0]

    def held(self, rows: np.ndarray) -> np.ndarray:
        return self.num_blocks[rows] - self.passed[rows]

    def blocks(self, row: int) -> list[int]:
        entries = self.table[row, : self.num_blocks[row]]
        return entries[entries != NO_BLOCK].tolist()

    def enter(self, sequence: Sequence) -> None:
        """Gives the sequence its rows, with no blocks yet."""
        self._admissions += 1
        sequence.ticket = self._admissions
        sequence.rows = [self.free.pop() for _ in range(sequence.params.beam_width)]
        # Beams trade blocks on the device a step before the host hears of it.
        settled = len(sequence.prompt) if len(sequence.rows) > 1 else sequence.limit
        for row in sequence.rows:
            self.sequences[row] = sequence
            self.ids[row] = sequence.id
            self.tickets[row] = sequence.ticket
            self.prompt_lens[row] = len(sequence.prompt)
            self.given[row] = self.known[row] = sequence.length
            self.limits[row] = sequence.limit
            self.dormant[row] = row != sequence.rows[0]
            self.streams[row] = sequence.stream
            self.watched[row] = sequence.stops_at is not None
            self.steered[row] = sequence.steering is not None
            self.reports[row] = sequence.report is not None
            self.may_end_early[row] = sequence.may_end_early
            self.end_ids[row] = sequence.end_ids + (_NO_END_ID,) * (self.end_ids.shape[1] - len(sequence.end_ids))
            self.computed[row] = self.num_blocks[row] = self.passed[row] = self.reused_blocks[row] = 0
            self.groupable[row] = settled // self._config.block_size

    def leave(self, sequence: Sequence) -> None:
        for row in sequence.rows:
            self.sequences[row] = None
            self.tickets[row] = 0
        self.free += sequence.rows
        sequence.rows, sequence.ticket = [], 0
