"""Rows of vocabulary size on the device, which requests with penalties or a bias lease while they run."""

import numpy as np
import torch
from torch import Tensor

from inflight.ops.types import MAX_COUNT
from inflight.runner.transfer import upload
from inflight.scheduler.sequence import Sequence

MAX_PENALIZED = 1024
MAX_BIASED = 256


class Table:
    def __init__(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.values = torch.empty(rows, width, dtype=dtype, device=device)
        self.free = list(range(rows))

    def write(self, entries: list[tuple[int, np.ndarray, np.ndarray]]) -> None:
        """For each (row, ids, values), makes the row hold these values and zeros. Floats come as their bits."""
        if entries:
            rows, ids, values = zip(*entries, strict=True)
            cells = np.concatenate([row * self.values.shape[1] + its for row, its in zip(rows, ids, strict=True)])
            sent_rows, sent_cells, sent = upload(self.values.device, np.array(rows), cells, np.concatenate(values))
            sent = sent.view(torch.float32) if self.values.is_floating_point() else sent.to(self.values.dtype)
            self.values.index_fill_(0, sent_rows.long(), 0).view(-1).index_copy_(0, sent_cells.long(), sent)


class _Rows:
    """A lease on some rows of a table."""

    def __init__(self, table: Table, count: int) -> None:
        self.rows: list[int] = []
        self.written = False
        self._table = table
        self._count = count

    def acquire(self) -> bool:
        if len(self._table.free) < self._count:
            return False
        self.rows, self.written = [self._table.free.pop() for _ in range(self._count)], False
        return True

    def release(self) -> None:
        self._table.free += self.rows


class Bias(_Rows):
    def __init__(self, table: Table, bias: dict[int, float]) -> None:
        super().__init__(table, 1)
        self.ids = np.fromiter(bias, np.int64)
        with np.errstate(over="ignore"):  # what is too negative for float32 bans its token
            self.bits = np.fromiter(bias.values(), float).astype(np.float32).view(np.int32)


class Counts(_Rows):
    """How often each token occurs in the prompt and output: one row for each beam."""

    counted = 0  # tokens of the output


class Tables:
    def __init__(self, max_rows: int, vocab_size: int, width: int, device: torch.device) -> None:
        self.counts = Table(min(max_rows, MAX_PENALIZED), width, torch.int16, device)
        self.biases = Table(min(max_rows, MAX_BIASED), width, torch.float32, device)
        self._vocab_size = vocab_size

    def prepare(self, sequences: list[Sequence]) -> None:
        """Fills the rows of newly admitted sequences, and has those of beams follow their parents."""
        counts, biases, forks = [], [], []
        for sequence in sequences:
            bias, counter, beams = sequence.steering.bias, sequence.steering.counts, sequence.steering.beams
            if bias and not bias.written:
                bias.written = True
                biases.append((bias.rows[0], bias.ids, bias.bits))
            if counter and not counter.written:
                counter.written, counter.counted = True, len(sequence.output)
                tokens = sequence.tokens()
                ids, times = np.unique(tokens[tokens < self._vocab_size], return_counts=True)
                counts += [(row, ids, times.clip(max=MAX_COUNT)) for row in counter.rows]
            elif counter and beams:
                forks += [(counter.rows[child], counter.rows[parent]) for child, parent in beams.forks]
        self.counts.write(counts)
        self.biases.write(biases)
        if forks:
            values: Tensor = self.counts.values
            children, parents = upload(values.device, *np.array(forks).T)
            values.index_copy_(0, children.long(), values.index_select(0, parents))
