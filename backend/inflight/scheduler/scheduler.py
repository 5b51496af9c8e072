"""Spends each step's token budget on "known minus computed" tokens, and ends every request exactly once."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from inflight.request import ErrorKind, Finish, FinishReason, StepOutput
from inflight.scheduler.admission import GuaranteedNoEvict, MaxUtilization, Policy, blocks_for
from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.builder import PlanBuilder
from inflight.scheduler.plan import Plan
from inflight.scheduler.rows import Rows
from inflight.scheduler.sequence import Sequence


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

    @property
    def max_blocks(self) -> int:
        return blocks_for(self.max_seq_len, self.block_size)


@dataclass
class Totals:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    """Call `schedule` for a plan, and `commit` with the tokens that it sampled.

    The next plan may be made before the last is committed. A sequence that turns out to have ended has then been given
    one token too many, which is dropped. Its blocks can be reused at once, since the device runs steps in order.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.pool = BlockPool(config.num_blocks)
        self.rows = Rows(config.max_batch_size, config.max_blocks, config.max_end_ids)
        self.open: dict[int, Sequence] = {}
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.totals = Totals()
        self._policy: Policy = (
            MaxUtilization(config.block_size, config.max_blocks)
            if config.may_evict
            else GuaranteedNoEvict(config.block_size)
        )
        self._output = StepOutput()

    @property
    def busy(self) -> bool:
        return bool(self.open or self._output.finished)

    def add(self, sequence: Sequence) -> None:
        self.open[sequence.id] = self.waiting[sequence.id] = sequence

    def refuse(self, request_id: int, error: str, kind: ErrorKind) -> None:
        """Ends a request that was never added."""
        self._output.finished.append(Finish(request_id, "error", [], error=error, error_kind=kind))

    def cancel(self, request_id: int) -> None:
        if request_id in self.open:
            self._finish(self.open[request_id], "cancelled")

    def take_output(self) -> StepOutput:
        output, self._output = self._output, StepOutput()
        return output

    def schedule(self) -> Plan | None:
        preemptions = self.totals.preemptions
        builder = self._continue_running()
        if self.waiting and self.totals.preemptions == preemptions:
            self._admit(builder)
        self._shed_overload()
        if not builder.num_tokens:
            return None
        plan = builder.build()
        self.rows.computed[plan.rows] += plan.counts
        self.rows.known[plan.rows[plan.sampled]] += 1
        self.totals.steps += 1
        return plan

    def commit(self, plan: Plan, tokens: np.ndarray) -> None:
        """Takes the plan's sampled tokens. A negative one stands for logits that were not finite."""
        state, rows = self.rows, plan.rows[plan.sampled]
        current = state.tickets[rows] == plan.tickets
        sampled, rows, tokens = plan.sampled[current], rows[current], tokens[current]
        broken = tokens < 0
        at_end_id = (state.end_ids[rows] == tokens[:, None]).any(1)
        kept = ~(broken | at_end_id)
        for sequence, token in zip(state.sequences[rows[kept]].tolist(), tokens[kept].tolist(), strict=True):
            sequence.output.append(token)
        self.totals.generated_tokens += int(np.count_nonzero(kept))

        at_stop_word = state.watched[rows] & kept
        for i in at_stop_word.nonzero()[0].tolist():
            at_stop_word[i] = state.sequences[rows[i]].stops_at(int(tokens[i]))
        ended = ~kept | at_stop_word | (plan.positions[sampled] + plan.counts[sampled] + 1 == state.limits[rows])

        streamed = state.streams[rows] & ~ended
        self._output.ids += state.ids[rows[streamed]].tolist()
        self._output.token_ids += tokens[streamed].tolist()
        for i in ended.nonzero()[0].tolist():
            sequence = state.sequences[rows[i]]
            if broken[i]:
                message = "the model's logits are not finite; if its activations overflow float16, use bfloat16"
                self._finish(sequence, "error", error=message, kind="engine")
            else:
                reason: FinishReason = "end_id" if at_end_id[i] else "stop_words" if at_stop_word[i] else "length"
                self._policy.observe(sequence)
                self._finish(sequence, reason, unsent=int(kept[i]))

    def _continue_running(self) -> PlanBuilder:
        """Gives each running sequence its next tokens, after preempting the newest if blocks are short."""
        state, block_size = self.rows, self.config.block_size
        while True:
            rows = state.live()
            rows = rows[state.known[rows] < state.limits[rows]]  # the others wait for their last token
            computed = state.computed[rows]
            in_prompt = computed < state.given[rows]
            generating = rows[~in_prompt]
            full = rows[~in_prompt & (computed == state.num_blocks[rows] * block_size)]
            # A prompt is cut only where the budget ends, so at most one is unfinished.
            chunks = [(row, self._chunk(row, len(generating))) for row in rows[in_prompt].tolist()]
            if len(full) + sum(self._missing_blocks(row, count) for row, count in chunks) <= self.pool.free:
                break
            self._preempt(state.sequences[rows[state.tickets[rows].argmax()]])

        builder = PlanBuilder(state, block_size, generating)
        if len(full):
            columns = state.num_blocks[full]
            state.table[full, columns] = self.pool.allocate(len(full))
            state.num_blocks[full] += 1
            builder.table_changed(full, columns)
        for row, count in chunks:
            self._feed(builder, row, count)
        return builder

    def _admit(self, builder: PlanBuilder) -> None:
        config, state = self.config, self.rows
        if not state.free or builder.num_tokens == config.max_num_tokens:
            return
        self._policy.survey(state, self.pool.free)
        while self.waiting and state.free and builder.num_tokens < config.max_num_tokens:
            sequence = next(iter(self.waiting.values()))
            # The last token is always computed, for its logits.
            reusable = (sequence.length - 1) // config.block_size if config.reuse else 0
            cached = self.pool.match(sequence.block_keys(reusable, config.block_size))
            uncached = sequence.length - len(cached) * config.block_size
            if not config.chunked and not sequence.output and builder.num_tokens + uncached > config.max_num_tokens:
                return
            if not self._policy.admits(sequence, len(cached), self.pool.count_idle(cached)):
                return
            del self.waiting[sequence.id]
            self.pool.share(cached)
            row = state.enter(sequence, cached, config.block_size)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = len(cached) * config.block_size
                self.totals.cached_tokens += sequence.cached_tokens
                self.totals.prompt_tokens += len(sequence.prompt)
            builder.admitted.append(sequence)
            builder.table_changed(row, np.arange(len(cached)))
            self._feed(builder, row, self._chunk(row, builder.num_tokens))

    def _chunk(self, row: int, spent: int) -> int:
        return min(int(self.rows.given[row] - self.rows.computed[row]), self.config.max_num_tokens - spent)

    def _missing_blocks(self, row: int, count: int) -> int:
        return blocks_for(int(self.rows.computed[row]) + count, self.config.block_size) - int(self.rows.num_blocks[row])

    def _feed(self, builder: PlanBuilder, row: int, count: int) -> None:
        state = self.rows
        start, held, missing = int(state.computed[row]), int(state.num_blocks[row]), self._missing_blocks(row, count)
        state.table[row, held : held + missing] = self.pool.allocate(missing)
        state.num_blocks[row] += missing
        builder.table_changed(row, np.arange(held, held + missing))
        builder.feed(row, state.sequences[row].tokens()[start : start + count])
        # Each layer writes all of a step's KV before any of it is read, so this very step may reuse these blocks.
        self._publish(row, start, start + count)

    def _publish(self, row: int, start: int, end: int) -> None:
        """Puts the blocks that tokens `start` to `end` complete into the prefix cache."""
        if self.config.reuse:
            first, last = start // self.config.block_size, end // self.config.block_size
            keys = self.rows.sequences[row].block_keys(last, self.config.block_size)[first:]
            for block, key in zip(self.rows.table[row, first:last].tolist(), keys, strict=True):
                self.pool.publish(block, key)

    def _shed_overload(self) -> None:
        limit = self.config.max_queue_size
        while len(self.waiting) > limit:
            newest = next(reversed(self.waiting.values()))
            if newest.cached_tokens is not None:  # it was preempted, as were all before it
                return
            message = f"the server is overloaded: {limit} requests are waiting (max_queue_size)"
            self._finish(newest, "error", error=message, kind="overload")

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence, reusable=True)
        self.waiting[sequence.id] = sequence
        self.waiting.move_to_end(sequence.id, last=False)
        self.totals.preemptions += 1

    def _finish(
        self, sequence: Sequence, reason: FinishReason, unsent: int = 0, error: str = "", kind: ErrorKind | None = None
    ) -> None:
        self._release(sequence, reusable=not error)
        del self.open[sequence.id]
        tokens = sequence.output[len(sequence.output) - unsent :] if sequence.stream else sequence.output
        self._output.finished.append(Finish(sequence.id, reason, tokens, sequence.cached_tokens or 0, error, kind))

    def _release(self, sequence: Sequence, reusable: bool) -> None:
        """The one way out of the queue or a row: stop, cancel, error and preemption all come here."""
        row, state = sequence.row, self.rows
        if row is None:
            del self.waiting[sequence.id]
            return
        blocks = state.blocks(row)
        if reusable:
            computed = min(int(state.computed[row]), sequence.length)
            self._publish(row, min(int(state.given[row]), computed), computed)
        else:
            for block in blocks:
                self.pool.forget(block)
        self.pool.release(blocks)
        state.leave(row)
