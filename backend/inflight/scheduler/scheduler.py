"""Spends each step's token budget on "known minus computed" tokens, and ends every request exactly once."""

import time
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from inflight.request import ErrorKind, Finish, FinishReason, StepOutput, Update
from inflight.scheduler.admission import GuaranteedNoEvict, MaxUtilization, Policy
from inflight.scheduler.builder import PlanBuilder
from inflight.scheduler.config import SchedulerConfig
from inflight.scheduler.plan import NO_TOKEN, Plan
from inflight.scheduler.rows import Rows
from inflight.scheduler.sequence import Sequence
from inflight.scheduler.tables import BlockTables

NOT_FINITE = (
    "the logits are not finite: either every token is banned, or the model's activations overflow "
    "(in float16; then use bfloat16)"
)


@dataclass
class Counters:
    step_prompts: int = 0
    step_prompt_tokens: int = 0
    step_decodes: int = 0
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    offloaded_blocks: int = 0
    onboarded_blocks: int = 0
    paused: int = 0


class Scheduler:
    """Call `schedule` for a plan, and `commit` with the tokens that it sampled.

    The next plan may be made before the last is committed. A sequence that turns out to have ended has then been given
    one token too many, which is dropped. Its blocks can be reused at once, since the device runs steps in order.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.rows = Rows(config)
        self.tables = BlockTables(config, self.rows)
        self.pool = self.tables.pool
        self.open: dict[int, Sequence] = {}
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.held: dict[int, Sequence] = {}  # open, and not ready to wait for a row
        self.counters = Counters()
        self._policy: Policy = MaxUtilization(config) if config.may_evict else GuaranteedNoEvict(config)
        self._output = StepOutput()
        self._batch_is_closed = False  # in static batching

    @property
    def busy(self) -> bool:
        return bool(self.open or self._output)

    def add(self, sequence: Sequence, ready: bool = True) -> None:
        """A sequence that is not `ready` is held until `wake`."""
        sequence.usage.arrival_ns, sequence.usage.input_tokens = time.time_ns(), len(sequence.prompt)
        self.open[sequence.id] = sequence
        (self.waiting if ready else self.held)[sequence.id] = sequence

    def wake(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = self.held.pop(sequence.id)

    def refuse(self, request_id: int, error: str, kind: ErrorKind) -> None:
        """Ends a request that was never added."""
        self._output.finished.append(Finish(request_id, "error", [], error=error, error_kind=kind))

    def cancel(self, request_id: int) -> None:
        if request_id in self.open:
            self._end(self.open[request_id], "cancelled")

    def finish(self, sequence: Sequence, reason: FinishReason, unsent: int = 0) -> None:
        """Ends a sequence that has run its course. If it streams, its last `unsent` tokens go with the news."""
        self._end(sequence, reason, unsent)
        self._policy.observe(sequence)

    def fail(self, sequence: Sequence, error: str, kind: ErrorKind) -> None:
        self._end(sequence, "error", error=error, kind=kind)

    def defer(self, sequence: Sequence) -> None:
        """Takes back the sequence's last token in the newest plan, which the next plan then computes again."""
        self.rows.computed[sequence.rows] -= 1
        self.rows.known[sequence.rows] -= 1

    def send_update(self, sequence: Sequence, tokens: list[int]) -> None:
        if sequence.stream and sequence.report:
            self._output.updates.append(Update(sequence.id, tokens, sequence.report()))

    def take_output(self) -> StepOutput:
        output, self._output = self._output, StepOutput()
        return output

    def schedule(self) -> Plan | None:
        counters, preemptions = self.counters, self.counters.preemptions
        builder = self._continue_running()
        if self.waiting and counters.preemptions == preemptions:
            self._admit(builder)
        self._shed_overload()
        # A static batch takes requests for as long as its prompts fill whole steps.
        self._batch_is_closed |= self.config.static and 0 < builder.num_tokens < self.config.max_num_tokens
        counters.step_decodes = builder.num_generating
        counters.step_prompt_tokens = builder.num_tokens - builder.num_generating
        if not builder.num_tokens:
            counters.step_prompts = 0
            return None
        plan = builder.build(self.tables)
        self.rows.computed[plan.rows] += plan.counts
        self.rows.known[plan.rows[plan.sampled]] += 1
        counters.steps += 1
        counters.step_prompts = len(plan.prompts)
        counters.offloaded_blocks += len(plan.offloads)
        counters.onboarded_blocks += len(plan.onboards)
        return plan

    def commit(self, plan: Plan, tokens: np.ndarray) -> None:
        """Takes the plan's sampled tokens. A negative one other than NO_TOKEN means logits that were not finite."""
        state, rows = self.rows, plan.rows[plan.sampled]
        current = (state.tickets[rows] == plan.tickets) & (tokens != NO_TOKEN)
        sampled, rows, tokens = plan.sampled[current], rows[current], tokens[current]
        lengths = plan.positions[sampled] + plan.counts[sampled] + 1
        broken = tokens < 0
        at_end_id = (state.end_ids[rows] == tokens[:, None]).any(1)
        kept = ~(broken | at_end_id)
        for sequence, token in zip(state.sequences[rows[kept]].tolist(), tokens[kept].tolist(), strict=True):
            sequence.output.append(token)
        for sequence in state.sequences[rows[lengths == state.prompt_lens[rows] + 1]].tolist():
            sequence.usage.first_token_ns = time.time_ns()
        self.counters.generated_tokens += int(np.count_nonzero(kept))

        at_stop_word = state.watched[rows] & kept
        for i in at_stop_word.nonzero()[0].tolist():
            at_stop_word[i] = state.sequences[rows[i]].stops_at(int(tokens[i]))
        ended = ~kept | at_stop_word | (lengths == state.limits[rows])

        streamed = state.streams[rows] & ~ended
        plain = streamed & ~state.reports[rows]
        self._output.ids += state.ids[rows[plain]].tolist()
        self._output.token_ids += tokens[plain].tolist()
        for sequence in state.sequences[rows[streamed & ~plain]].tolist():
            self.send_update(sequence, sequence.output[-1:])
        for i in ended.nonzero()[0].tolist():
            if broken[i]:
                self.fail(state.sequences[rows[i]], NOT_FINITE, "engine")
            else:
                reason: FinishReason = "end_id" if at_end_id[i] else "stop_words" if at_stop_word[i] else "length"
                self.finish(state.sequences[rows[i]], reason, unsent=int(kept[i]))

    def _continue_running(self) -> PlanBuilder:
        """Gives each running sequence its next tokens, after preempting the newest if blocks are short."""
        state, tables = self.rows, self.tables
        while True:
            rows = state.live()
            # The others wait for their last token, or for their first beam.
            rows = rows[(state.known[rows] < state.limits[rows]) & ~state.dormant[rows]]
            if self.config.window is not None:
                tables.drop_passed(rows)
            computed = state.computed[rows]
            in_prompt = computed < state.given[rows]
            full = rows[~in_prompt & (computed == state.num_blocks[rows] * self.config.block_size)]
            chunks, spent = [], len(rows)  # every row has at least one token
            for row in rows[in_prompt].tolist():
                chunks.append((row, self._chunk(row, spent - 1)))
                spent += chunks[-1][1] - 1
            if len(full) + sum(tables.missing(row, count) for row, count in chunks) <= self.pool.free:
                break
            self._preempt(state.sequences[rows[state.tickets[rows].argmax()]])

        builder = PlanBuilder(state, self.config.block_size, rows[~in_prompt])
        if len(full):
            tables.add_block(full)
        for row, count in chunks:
            self._feed(builder, row, count)
        return builder

    def _admit(self, builder: PlanBuilder) -> None:
        config, state = self.config, self.rows
        self._batch_is_closed &= len(state) > 0
        if not state.free or builder.num_tokens == config.max_num_tokens or self._batch_is_closed:
            return
        self._policy.survey(state, self.pool.free)
        while self.waiting and builder.num_tokens < config.max_num_tokens:
            sequence = next(iter(self.waiting.values()))
            if len(state.free) < sequence.params.beam_width:
                return
            prefix = self.tables.find_prefix(sequence)
            uncached = sequence.length - prefix.start.position
            if not config.chunked and not sequence.output and builder.num_tokens + uncached > config.max_num_tokens:
                return
            if not (self._policy.admits(sequence, prefix.start, len(self.waiting)) and _acquire_leases(sequence)):
                return
            self._leave_queue(sequence)
            state.enter(sequence)
            self.tables.attach(sequence, prefix)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = prefix.start.position
                sequence.usage.first_scheduled_ns = time.time_ns()
                self.counters.cached_tokens += sequence.cached_tokens
                self.counters.prompt_tokens += len(sequence.prompt)
            builder.admitted.append(sequence)
            self._feed(builder, sequence.rows[0], self._chunk(sequence.rows[0], builder.num_tokens))

    def _chunk(self, row: int, spent: int) -> int:
        return min(int(self.rows.given[row] - self.rows.computed[row]), self.config.max_num_tokens - spent)

    def _feed(self, builder: PlanBuilder, row: int, count: int) -> None:
        state, sequence, start = self.rows, self.rows.sequences[row], int(self.rows.computed[row])
        self.tables.cover(row, count)
        builder.feed(row, sequence.tokens()[start : start + count])
        if (further := sequence.rows[1:]) and start + count == sequence.length:
            self.tables.wake_beams(sequence)
            state.dormant[further], state.computed[further] = False, sequence.length
            state.known[further] += 1

    def _shed_overload(self) -> None:
        limit = self.config.max_queue_size
        while len(self.waiting) + len(self.held) > limit:
            newest = next(reversed((self.held or self.waiting).values()))
            if newest.cached_tokens is not None:  # it was preempted, as were all before it
                return
            self.fail(newest, f"the server is overloaded: {limit} requests are waiting (max_queue_size)", "overload")

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence, reusable=True)
        self.waiting[sequence.id] = sequence
        self.waiting.move_to_end(sequence.id, last=False)
        self.counters.preemptions += 1
        self.counters.paused += 1

    def _end(
        self, sequence: Sequence, reason: FinishReason, unsent: int = 0, error: str = "", kind: ErrorKind | None = None
    ) -> None:
        self._release(sequence, reusable=kind != "engine")
        del self.open[sequence.id]
        usage, output = sequence.usage, sequence.output
        usage.output_tokens = max(usage.output_tokens, len(output))
        usage.last_token_ns = usage.first_token_ns and time.time_ns()
        tokens = output[len(output) - unsent :] if sequence.stream else output
        details = sequence.report() if sequence.report and not error else None
        self._output.finished.append(
            Finish(sequence.id, reason, tokens, sequence.cached_tokens or 0, error, kind, details, usage)
        )

    def _release(self, sequence: Sequence, reusable: bool) -> None:
        """The one way out of the queue or a row: stop, cancel, error and preemption all come here."""
        if not sequence.rows:
            self._leave_queue(sequence)
            return
        self.tables.release(sequence, reusable)
        self.rows.leave(sequence)
        for lease in sequence.leases:
            lease.release()

    def _leave_queue(self, sequence: Sequence) -> None:
        del (self.held if sequence.id in self.held else self.waiting)[sequence.id]
        self.counters.paused -= sequence.cached_tokens is not None


def _acquire_leases(sequence: Sequence) -> bool:
    """All of them or none."""
    for count, lease in enumerate(sequence.leases):
        if not lease.acquire():
            for acquired in sequence.leases[:count]:
                acquired.release()
            return False
    return True
