"""The running sequences, as one array for each of their numbers, so that a step handles them all at once."""

import numpy as np

from inflight.scheduler.sequence import Sequence

NO_TOKEN = -2  # equals no sampled token, nor the mark of non-finite logits


class Rows:
    """A sequence keeps its row, here and on the device, from admission to release."""

    def __init__(self, count: int, max_blocks: int, max_end_ids: int) -> None:
        def column(dtype: type = np.int32) -> np.ndarray:
            return np.zeros(count, dtype)

        self.sequences = np.full(count, None, object)
        self.ids = column(np.int64)
        self.tickets = column(np.int64)  # rise with each admission; 0 marks a free row
        self.prompt_lens = column()
        self.given = column()  # tokens that the host had at admission; later ones are sampled on the device
        self.known = column()  # counts a token from the launch of the step that samples it
        self.computed = column()  # tokens whose KV a launched step writes
        self.limits = column()
        self.num_blocks = column()
        self.reused_blocks = column()
        self.streams = column(bool)
        self.watched = column(bool)  # has stop words
        self.may_end_early = column(bool)
        self.end_ids = np.full((count, max_end_ids), NO_TOKEN, np.int32)
        self.table = np.zeros((count, max_blocks), np.int32)
        self.free = list(range(count - 1, -1, -1))
        self._admissions = 0

    def __len__(self) -> int:
        return len(self.tickets) - len(self.free)

    def live(self) -> np.ndarray:
        return self.tickets.nonzero()[0]

    def blocks(self, row: int) -> list[int]:
        return self.table[row, : self.num_blocks[row]].tolist()

    def enter(self, sequence: Sequence, cached_blocks: list[int], block_size: int) -> int:
        row = sequence.row = self.free.pop()
        self._admissions += 1
        self.sequences[row] = sequence
        self.ids[row] = sequence.id
        self.tickets[row] = self._admissions
        self.prompt_lens[row] = len(sequence.prompt)
        self.given[row] = self.known[row] = sequence.length
        self.computed[row] = len(cached_blocks) * block_size
        self.limits[row] = sequence.limit
        self.num_blocks[row] = self.reused_blocks[row] = len(cached_blocks)
        self.streams[row] = sequence.stream
        self.watched[row] = sequence.stops_at is not None
        self.may_end_early[row] = sequence.may_end_early
        self.end_ids[row] = sequence.end_ids + (NO_TOKEN,) * (self.end_ids.shape[1] - len(sequence.end_ids))
        self.table[row, : len(cached_blocks)] = cached_blocks
        return row

    def leave(self, row: int) -> None:
        self.sequences[row].row = None
        self.sequences[row] = None
        self.tickets[row] = 0
        self.free.append(row)
