"""Keeps the rows' block tables and the pool in step: growth, reuse, windows, beams and release."""

from typing import NamedTuple

import numpy as np

from inflight.scheduler.admission import Start
from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.config import SchedulerConfig, blocks_for
from inflight.scheduler.offload import HostCache
from inflight.scheduler.rows import NO_BLOCK, Rows
from inflight.scheduler.sequence import Sequence

_NOTHING = np.zeros(0, np.int64)


class Prefix(NamedTuple):
    """The cached start of a sequence."""

    start: Start
    blocks: list[int]  # one for each column; NO_BLOCK where the window has passed or the host has it
    on_host: dict[int, int]  # host blocks, by column


class BlockTables:
    def __init__(self, config: SchedulerConfig, rows: Rows) -> None:
        self.host = HostCache(config.host_blocks)
        self.pool = BlockPool(config.num_blocks, self.host.offload if config.host_blocks else None)
        self._config = config
        self._rows = rows
        self._changed = [_NOTHING]

    def take_changes(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells that the device has not seen, and their blocks."""
        cells, self._changed = np.concatenate(self._changed), [_NOTHING]
        blocks = self._rows.table.ravel()[cells]
        return cells[blocks != NO_BLOCK], blocks[blocks != NO_BLOCK]

    def find_prefix(self, sequence: Sequence) -> Prefix:
        config = self._config
        # The last token is always computed, for its logits; so is every token whose logits are to be returned.
        reusable = config.reuse and not sequence.params.return_context_logits
        keys = sequence.block_keys((sequence.length - 1) // config.block_size * reusable, config.block_size)
        blocks, on_host = self.pool.match(keys), {}
        for key in keys[len(blocks) :] if config.host_blocks else ():
            if found := self.pool.match([key]):
                blocks += found
            elif found := self.host.pool.match([key]):
                on_host[len(blocks)] = found[0]
                blocks.append(NO_BLOCK)
            else:
                break
        position = len(blocks) * config.block_size
        for column in range(config.sink_blocks, config.sink_blocks + config.passed_blocks(position)):
            blocks[column] = NO_BLOCK
            on_host.pop(column, None)
        users = self.pool.users
        return Prefix(Start(position, sum(block != NO_BLOCK and users[block] > 0 for block in blocks)), blocks, on_host)

    def attach(self, sequence: Sequence, prefix: Prefix) -> None:
        """Starts the tables of a sequence that has just got its rows."""
        state, config, (row, *further) = self._rows, self._config, sequence.rows
        count = len(prefix.blocks)
        state.table[row, :count] = prefix.blocks
        state.num_blocks[row] = state.reused_blocks[row] = count
        state.computed[row] = prefix.start.position
        state.passed[row] = config.passed_blocks(prefix.start.position)
        self.pool.share(state.blocks(row))
        sequence.usage.reused_blocks += count
        if prefix.on_host:
            columns, host_blocks = list(prefix.on_host), list(prefix.on_host.values())
            self.host.pool.share(host_blocks)  # first, or the allocation below could evict into them
            state.table[row, columns] = blocks = self.pool.allocate(len(columns))
            self.host.onboard(blocks, host_blocks)
            self._publish(row, 0, prefix.start.position)
        self._mark(row, np.arange(count))

        full = len(sequence.prompt) // config.block_size
        for beam in further:
            state.table[beam, :full] = NO_BLOCK
            state.num_blocks[beam] = state.passed[beam] = state.reused_blocks[beam] = full
            self._extend(beam, 1)

    def wake_beams(self, sequence: Sequence) -> None:
        """Gives the further beams the first one's full blocks. The device copies the last, partial one to them."""
        state, (first, *further) = self._rows, sequence.rows
        full = len(sequence.prompt) // self._config.block_size
        for beam in further:
            self._adopt(beam, first, full)
            state.passed[beam] = state.passed[first]
            self._mark(beam, np.arange(full))

    def fork(self, child: int, parent: int, length: int) -> None:
        """Follows the device, where one row took over another's first `length` tokens."""
        self._adopt(child, parent, length // self._config.block_size)

    def missing(self, row: int, count: int) -> int:
        """The blocks that a row lacks for its next `count` tokens."""
        state = self._rows
        return blocks_for(int(state.computed[row]) + count, self._config.block_size) - int(state.num_blocks[row])

    def cover(self, row: int, count: int) -> None:
        """Makes room for `count` tokens that the host knows."""
        self._extend(row, self.missing(row, count))
        # Each layer writes all of a step's KV before any of it is read, so this very step may reuse these blocks.
        start = int(self._rows.computed[row])
        self._publish(row, start, start + count)

    def add_block(self, rows: np.ndarray) -> None:
        state = self._rows
        columns = state.num_blocks[rows]
        state.table[rows, columns] = self.pool.allocate(len(rows))
        state.num_blocks[rows] += 1
        self._mark(rows, columns)

    def drop_passed(self, rows: np.ndarray) -> None:
        """Frees the blocks that these rows' windows have left behind."""
        state, sinks = self._rows, self._config.sink_blocks
        passed = self._config.passed_blocks(state.computed[rows])
        for i in (passed > state.passed[rows]).nonzero()[0].tolist():
            row = rows[i]
            behind = state.table[row, sinks + state.passed[row] : sinks + passed[i]]
            self.pool.release(behind.tolist())
            behind[:] = NO_BLOCK
            state.passed[row] = passed[i]

    def release(self, sequence: Sequence, reusable: bool) -> None:
        state = self._rows
        for row in sequence.rows:
            blocks = state.blocks(row)
            sequence.usage.new_blocks += int(state.num_blocks[row] - state.reused_blocks[row])
            if not reusable:
                for block in blocks:
                    self.pool.forget(block)
            elif sequence.output:
                computed = min(int(state.computed[row]), sequence.length)
                self._publish(row, min(int(state.given[row]), computed), computed)
            self.pool.release(blocks)

    def _extend(self, row: int, count: int) -> None:
        held = int(self._rows.num_blocks[row])
        self._rows.table[row, held : held + count] = self.pool.allocate(count)
        self._rows.num_blocks[row] += count
        self._mark(row, np.arange(held, held + count))

    def _adopt(self, row: int, source: int, columns: int) -> None:
        old, new = self._rows.table[row, :columns], self._rows.table[source, :columns]
        differs = old != new
        self.pool.share(new[differs & (new != NO_BLOCK)].tolist())
        self.pool.release(old[differs & (old != NO_BLOCK)].tolist())
        old[:] = new

    def _publish(self, row: int, start: int, end: int) -> None:
        """Puts the blocks that tokens `start` to `end` complete into the prefix cache."""
        if self._config.reuse:
            first, last = start // self._config.block_size, end // self._config.block_size
            keys = self._rows.sequences[row].block_keys(last, self._config.block_size)[first:]
            for block, key in zip(self._rows.table[row, first:last].tolist(), keys, strict=True):
                if block != NO_BLOCK:
                    self.pool.publish(block, key)

    def _mark(self, rows: np.ndarray | int, columns: np.ndarray) -> None:
        self._changed.append(rows * self._rows.table.shape[1] + columns)
