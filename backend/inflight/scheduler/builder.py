"""Collects the scheduler's choices for one step and lays them out as a Plan."""

import numpy as np

from inflight.scheduler.admission import blocks_for
from inflight.scheduler.groups import MIN_MEMBERS, MIN_SHARED_TOKENS, find_groups
from inflight.scheduler.plan import FROM_DEVICE, Plan
from inflight.scheduler.rows import Rows
from inflight.scheduler.sequence import Sequence

_NOTHING = np.zeros(0, np.int32)


class PlanBuilder:
    def __init__(self, rows: Rows, block_size: int, generating: np.ndarray) -> None:
        """`generating` are the rows whose one token is on the device."""
        self.num_tokens = len(generating)
        self.admitted: list[Sequence] = []
        self._rows = rows
        self._block_size = block_size
        self._generating = generating
        self._fed: list[tuple[int, np.ndarray]] = []
        self._cells = [_NOTHING]

    def feed(self, row: int, tokens: np.ndarray) -> None:
        """Adds a row whose tokens come from the host."""
        self._fed.append((row, tokens))
        self.num_tokens += len(tokens)

    def table_changed(self, rows: np.ndarray | int, columns: np.ndarray) -> None:
        self._cells.append(rows * self._rows.table.shape[1] + columns)

    def build(self) -> Plan:
        state = self._rows
        self._fed.sort(key=lambda entry: len(entry[1]) > 1)
        fed_counts = np.array([len(tokens) for _, tokens in self._fed], np.int64)
        rows = np.concatenate([self._generating, np.array([row for row, _ in self._fed], np.int64)])
        counts = np.ones(len(rows), np.int32)
        sources = np.full(len(rows), FROM_DEVICE, np.int32)
        if self._fed:
            counts[len(self._generating) :] = fed_counts
            sources[len(self._generating) :] = fed_counts.cumsum() - fed_counts
        shared_lens = np.zeros(len(rows), np.int32)
        groups = self._arrange_groups(rows[: len(self._generating)], shared_lens)
        positions = state.computed[rows]
        sampled = (positions + counts == state.known[rows]).nonzero()[0]
        cells = np.concatenate(self._cells)
        return Plan(
            num_decodes=int(np.count_nonzero(counts == 1)),
            num_tokens=self.num_tokens,
            rows=rows,
            positions=positions,
            counts=counts,
            sources=sources,
            shared_lens=shared_lens,
            tokens=np.concatenate([_NOTHING, *(tokens for _, tokens in self._fed)]),
            groups=np.array(groups, np.int32).reshape(-1, 3),
            table_cells=cells,
            table_blocks=state.table.ravel()[cells],
            sampled=sampled,
            tickets=state.tickets[rows[sampled]],
            admitted=self.admitted,
        )

    def _arrange_groups(self, rows: np.ndarray, shared_lens: np.ndarray) -> list[tuple[int, int, int]]:
        """Reorders `rows` so that each group's members are neighbours, and fills in `shared_lens`."""
        state, min_blocks = self._rows, blocks_for(MIN_SHARED_TOKENS, self._block_size)
        if len(rows) < MIN_MEMBERS or state.reused_blocks[rows].max() < min_blocks:
            return []
        groups, first = [], 0
        rank = np.full(len(rows), len(rows))
        for members, blocks in find_groups(state.table, rows, state.computed[rows] // self._block_size, min_blocks):
            rank[members] = first
            shared_lens[first : first + len(members)] = blocks * self._block_size
            groups.append((first, len(members), blocks * self._block_size))
            first += len(members)
        rows[:] = rows[rank.argsort(kind="stable")]
        return groups
