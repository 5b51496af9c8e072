"""Collects the scheduler's choices for one step and lays them out as a Plan."""

import numpy as np

from inflight.scheduler.config import blocks_for
from inflight.scheduler.groups import MIN_MEMBERS, MIN_SAVED_TOKENS, MIN_SHARED_TOKENS, find_groups
from inflight.scheduler.plan import FROM_DEVICE, Plan
from inflight.scheduler.rows import Rows
from inflight.scheduler.sequence import Sequence
from inflight.scheduler.tables import BlockTables

_NOTHING = np.zeros(0, np.int32)


class PlanBuilder:
    def __init__(self, rows: Rows, block_size: int, generating: np.ndarray) -> None:
        """`generating` are the rows whose one token is on the device."""
        self.num_tokens = len(generating)
        self.num_generating = len(generating)
        self.admitted: list[Sequence] = []
        self._rows = rows
        self._block_size = block_size
        self._generating = generating
        self._fed: list[tuple[int, np.ndarray]] = []

    def feed(self, row: int, tokens: np.ndarray) -> None:
        """Adds a row whose tokens come from the host."""
        self._fed.append((row, tokens))
        self.num_tokens += len(tokens)

    def build(self, tables: BlockTables) -> Plan:
        state, generating = self._rows, self.num_generating
        self._fed.sort(key=lambda entry: len(entry[1]) > 1)
        fed_counts = np.array([len(tokens) for _, tokens in self._fed], np.int64)
        rows = np.concatenate([self._generating, np.array([row for row, _ in self._fed], np.int64)])
        counts = np.ones(len(rows), np.int32)
        sources = np.full(len(rows), FROM_DEVICE, np.int32)
        if self._fed:
            counts[generating:] = fed_counts
            sources[generating:] = fed_counts.cumsum() - fed_counts
        shared_lens = np.zeros(len(rows), np.int32)
        groups = self._arrange_groups(rows[:generating], shared_lens)
        positions = state.computed[rows]
        sampled = (positions + counts == state.known[rows]).nonzero()[0]
        sampled_rows = rows[sampled]
        steered = state.steered[sampled_rows].nonzero()[0]
        cells, blocks = tables.take_changes()
        offloads, onboards = tables.host.take_copies()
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
            table_blocks=blocks,
            sampled=sampled,
            tickets=state.tickets[sampled_rows],
            admitted=self.admitted,
            prompts=list(enumerate(state.sequences[rows[generating:]].tolist(), generating)),
            steered=list(zip(steered.tolist(), state.sequences[sampled_rows[steered]].tolist(), strict=True)),
            offloads=offloads,
            onboards=onboards,
        )

    def _arrange_groups(self, rows: np.ndarray, shared_lens: np.ndarray) -> list[tuple[int, int, int]]:
        """Reorders `rows` so that each group's members are neighbours, and fills in `shared_lens`."""
        state, min_blocks = self._rows, blocks_for(MIN_SHARED_TOKENS, self._block_size)
        if len(rows) < MIN_MEMBERS or state.reused_blocks[rows].max() < min_blocks:
            return []
        groups, first = [], 0
        rank = np.full(len(rows), len(rows))
        usable = np.minimum(state.computed[rows] // self._block_size, state.groupable[rows]) * (state.passed[rows] == 0)
        found = find_groups(state.table, rows, usable, min_blocks)
        if sum(len(members) * blocks for members, blocks in found) * self._block_size < MIN_SAVED_TOKENS:
            return []
        for members, blocks in found:
            rank[members] = first
            shared_lens[first : first + len(members)] = blocks * self._block_size
            groups.append((first, len(members), blocks * self._block_size))
            first += len(members)
        rows[:] = rows[rank.argsort(kind="stable")]
        return groups
