"""The scheduler against a device of plain Python, whose tokens depend on every KV slot that it is told to read."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inflight.params import SamplingParams
from inflight.scheduler import builder, groups
from inflight.scheduler.config import SchedulerConfig
from inflight.scheduler.scheduler import Scheduler
from inflight.scheduler.sequence import Sequence

VOCAB = 11


def visible(length, config):
    """The positions that the last of `length` tokens looks at."""
    return [p for p in range(length) if p < config.sink_tokens or p >= length - (config.window or length)]


def next_token(tokens):
    return hash(tuple(map(int, tokens))) % VOCAB


def expected_output(sequence, config):
    tokens = sequence.prompt.tolist()
    while len(tokens) < sequence.limit:
        token = next_token(tokens[p] for p in visible(len(tokens), config))
        if token in sequence.end_ids:
            return tokens[len(sequence.prompt) :], "end_id"
        tokens.append(token)
    return tokens[len(sequence.prompt) :], "length"


class Harness:
    def __init__(self, overlap=True, **config):
        defaults = dict(
            block_size=4, num_blocks=64, max_seq_len=64, max_batch_size=8, max_num_tokens=32, max_queue_size=1000
        )
        self.config = SchedulerConfig(**defaults | config)
        self.scheduler = Scheduler(self.config)
        self.overlap = overlap
        self.table = np.full((self.config.max_batch_size, self.config.max_blocks), -1)
        self.kv, self.host, self.last = {}, {}, {}
        self.in_flight = None
        self.sequences, self.plans = [], []
        self.received, self.finished = defaultdict(list), {}
        self.poisoned = set()

    def add(self, prompt, max_tokens, **fields):
        limit = min(len(prompt) + max_tokens, self.config.max_seq_len)
        sequence = Sequence(len(self.sequences), np.array(prompt, np.int32), SamplingParams(), limit, **fields)
        self.sequences.append(sequence)
        self.scheduler.add(sequence)
        return sequence.id

    def step(self):
        plan = self.scheduler.schedule()
        launched = plan and (plan, self.execute(plan))
        if self.overlap:
            launched, self.in_flight = self.in_flight, launched
        if launched:
            self.scheduler.commit(*launched)
        output = self.scheduler.take_output()
        for request, token in zip(output.ids, output.token_ids, strict=True):
            assert request not in self.finished
            self.received[request].append(token)
        for finish in output.finished:
            assert finish.id not in self.finished
            self.finished[finish.id] = finish
            self.received[finish.id] += finish.token_ids
        self.audit()

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.busy and not self.in_flight:
                assert self.scheduler.pool.free == self.config.num_blocks
                assert len(self.finished) == len(self.sequences)
                return
            self.step()
        pytest.fail("the scheduler makes no progress")

    def execute(self, plan):
        size = self.config.block_size
        self.plans.append(plan)
        assert plan.counts.sum() == plan.num_tokens <= self.config.max_num_tokens
        assert (plan.counts[: plan.num_decodes] == 1).all() and (plan.counts[plan.num_decodes :] > 1).all()
        assert len(set(plan.table_cells)) == len(plan.table_cells)
        self.table.ravel()[plan.table_cells] = plan.table_blocks
        for block, host in plan.offloads:
            self.host[host] = [self.kv[block, offset] for offset in range(size)]
        for block, host in plan.onboards:
            self.kv |= {(block, offset): entry for offset, entry in enumerate(self.host[host])}
        writers = {}
        for row, start, count, source in zip(plan.rows, plan.positions, plan.counts, plan.sources, strict=True):
            tokens = [self.last[row]] if source < 0 else plan.tokens[source : source + count]
            for position, token in enumerate(tokens, start):
                block = self.table[row, position // size]
                assert writers.setdefault(block, row) == row, "a block has two writers"
                self.kv[block, position % size] = (position, token)
        newcomers = {sequence.rows[0] for sequence in plan.admitted}
        for row in set(self.scheduler.rows.live()) - newcomers:
            assert all(writers.get(block, row) == row for block in self.scheduler.rows.blocks(row))

        reads_from = {}
        for first, count, shared in plan.groups:
            assert first + count <= plan.num_decodes and (plan.shared_lens[first : first + count] == shared).all()
            assert (plan.positions[first : first + count] >= shared).all()
            reads_from |= dict.fromkeys(range(first, first + count), plan.rows[first])
        sampled = []
        for i in plan.sampled:
            row, context = plan.rows[i], []
            for position in visible(plan.positions[i] + plan.counts[i], self.config):
                reader = reads_from[i] if position < plan.shared_lens[i] else row
                written_at, token = self.kv[self.table[reader, position // size], position % size]
                assert written_at == position
                context.append(token)
            self.last[row] = next_token(context)
            sampled.append(-1 if self.scheduler.rows.ids[row] in self.poisoned else self.last[row])
        return np.array(sampled, np.int32)

    def audit(self):
        rows, pool = self.scheduler.rows, self.scheduler.pool
        held = Counter(block for row in rows.live() for block in rows.blocks(row))
        assert [held[block] for block in range(pool.size)] == pool.users
        assert pool.free == pool.size - len(held)
        assert not any(self.scheduler.tables.host.pool.users)


@st.composite
def scenarios(draw):
    block_size = draw(st.sampled_from([1, 2, 4]))
    max_seq_len = draw(st.integers(8, 40))
    max_num_tokens = draw(st.integers(1, 30))
    config = dict(
        overlap=draw(st.booleans()),
        block_size=block_size,
        max_seq_len=max_seq_len,
        num_blocks=-(-max_seq_len // block_size) + draw(st.sampled_from([0, 1, 5, 40])),
        max_num_tokens=max_num_tokens,
        max_batch_size=draw(st.integers(1, min(8, max_num_tokens))),
        max_queue_size=draw(st.sampled_from([3, 100])),
        may_evict=draw(st.booleans()),
        chunked=draw(st.booleans()),
        reuse=draw(st.sampled_from([True, True, False])),
        static=draw(st.sampled_from([False, False, False, True])),
        host_blocks=draw(st.sampled_from([0, 2, 30])),
    )
    if window := draw(st.sampled_from([None, None, 1, 7])):
        config |= dict(window=window, sink_tokens=draw(st.sampled_from([0, 3])))
        most = SchedulerConfig(**{k: v for k, v in config.items() if k != "overlap"}).most_held(
            max_seq_len, 0, max_seq_len
        )
        config["num_blocks"] = int(most) + draw(st.sampled_from([0, 1, 5, 40]))
    longest = max_seq_len - 1 if config["chunked"] else min(max_seq_len - 1, max_num_tokens)
    prompts = st.builds(
        lambda stem, length, tail: ([stem] * length + tail)[:longest],
        st.integers(0, 1),
        st.integers(1, longest),
        st.lists(st.integers(0, 2), max_size=6),
    )
    add = st.tuples(st.just("add"), prompts, st.integers(1, 40), st.sampled_from([(), (3,)]), st.booleans())
    other = st.tuples(st.sampled_from(["step", "step", "step", "cancel"]), st.integers(0, 12))
    return config, draw(st.integers(0, 3)), draw(st.lists(add | other, min_size=8, max_size=50))


@settings(max_examples=400)
@given(scenarios())
def test_every_request_ends_once_with_its_own_answer_and_no_block_leaks(scenario):
    config, typical_output, actions = scenario
    with pytest.MonkeyPatch.context() as patch:
        for module in (builder, groups):
            patch.setattr(module, "MIN_MEMBERS", 2)
        patch.setattr(builder, "MIN_SHARED_TOKENS", 2)
        patch.setattr("inflight.scheduler.admission.MaxUtilization._FIRST_GUESS", typical_output)
        harness, cancelled = Harness(**config), set()
        for name, *arguments in actions:
            if name == "add":
                harness.add(arguments[0], arguments[1], end_ids=arguments[2], stream=arguments[3])
            elif name == "cancel":
                cancelled.add(arguments[0])
                harness.scheduler.cancel(arguments[0])
            else:
                for _ in range(arguments[0] // 4 + 1):
                    harness.step()
        harness.drain()

    for sequence in harness.sequences:
        tokens, reason = expected_output(sequence, harness.config)
        finish, received = harness.finished[sequence.id], harness.received[sequence.id]
        if finish.reason == "cancelled":
            assert sequence.id in cancelled and received == tokens[: len(received)]
        elif finish.reason == "error":
            assert finish.error_kind == "overload" and config["max_queue_size"] == 3 and not received
        else:
            assert (received, finish.reason) == (tokens, reason)
    assert config["may_evict"] or not harness.scheduler.counters.preemptions


def test_requests_that_outlive_the_forecast_are_preempted_and_resumed(monkeypatch):
    monkeypatch.setattr("inflight.scheduler.admission.MaxUtilization._FIRST_GUESS", 1)
    harness = Harness(num_blocks=20)
    for stem in range(6):
        harness.add([stem] * 5, 40, end_ids=(VOCAB,))
    harness.drain()
    assert harness.scheduler.counters.preemptions > 0
    assert all(harness.received[s.id] == expected_output(s, harness.config)[0] for s in harness.sequences)


def test_known_lengths_fill_the_pool_exactly_and_never_preempt():
    harness = Harness(num_blocks=30, max_num_tokens=64)
    for stem in range(7):
        harness.add([stem] * 4, 37)
    harness.drain()
    assert len(harness.plans[0].rows) == 3
    assert harness.scheduler.counters.preemptions == 0


@pytest.mark.parametrize(("may_evict", "running"), [(True, 3), (False, 1)])
def test_max_utilization_counts_on_blocks_that_short_requests_give_back(may_evict, running):
    harness = Harness(num_blocks=16, may_evict=may_evict)
    for stem, max_tokens in enumerate([60, 4, 4]):
        harness.add([stem] * 4, max_tokens)
    harness.drain()
    assert len(harness.plans[0].rows) == running


def test_prompts_that_arrive_together_compute_their_shared_start_once():
    harness = Harness(block_size=16, num_blocks=200, max_seq_len=512, max_batch_size=16, max_num_tokens=512)
    for tail in range(10):
        harness.add([1] * 320 + [tail], 3)
    harness.drain()
    assert harness.plans[0].num_tokens == 321 + 9
    assert harness.plans[1].groups.tolist() == [[0, 10, 320]]


def test_groups_follow_the_longer_prefixes_when_those_save_more():
    table = np.array([[0, *range(10 + 10 * (row % 2), 18 + 10 * (row % 2)), 100 + row] for row in range(16)])
    found = groups.find_groups(table, np.arange(16), np.full(16, 10), min_blocks=1)
    assert [(group.members.tolist(), group.blocks) for group in found] == [
        (list(range(0, 16, 2)), 9),
        (list(range(1, 16, 2)), 9),
    ]


def test_an_answer_is_cached_for_the_next_turn():
    harness = Harness()
    harness.add([1, 2, 3], 14)
    harness.drain()
    second = harness.add([1, 2, 3, *harness.received[0], 5], 1)
    harness.drain()
    assert harness.finished[second].num_cached_tokens == 16


def test_blocks_of_a_request_with_broken_logits_are_not_reused():
    harness = Harness()
    harness.poisoned.add(harness.add([1] * 20, 5))
    good = harness.add([2] * 5, 5)
    harness.drain()
    again = harness.add([1] * 20, 5)
    harness.drain()
    assert "not finite" in harness.finished[0].error
    assert harness.finished[good].reason == "length"
    assert harness.finished[again].num_cached_tokens == 0


def test_a_full_queue_refuses_the_newest_at_once():
    harness = Harness(max_batch_size=1, max_queue_size=2)
    for stem in range(10):
        harness.add([stem], 20)
    harness.step()
    assert sorted(harness.finished) == list(range(3, 10))
    assert all("max_queue_size" in finish.error for finish in harness.finished.values())


def test_the_last_of_a_queue_overbooks_rather_than_run_alone():
    harness = Harness(num_blocks=395, max_batch_size=64, max_num_tokens=256)
    for stem in range(40):
        harness.add([stem] * 4, 37)
    harness.drain()
    assert len(harness.plans[0].rows) == 40 and len(harness.plans) < 45


def test_a_window_frees_blocks_so_that_a_sequence_can_outgrow_the_pool():
    harness = Harness(num_blocks=6, max_seq_len=200, max_batch_size=2, max_num_tokens=8, window=10)
    harness.add(list(range(50)), 150)
    harness.drain()
    assert harness.received[0] == expected_output(harness.sequences[0], harness.config)[0]


def test_a_static_batch_admits_nobody_until_it_has_ended():
    harness = Harness(static=True)
    harness.add([1], 10), harness.add([2], 2)
    harness.step()
    harness.add([3], 1)
    harness.drain()
    assert list(harness.finished) == [1, 0, 2]


def test_a_salt_keeps_prefixes_apart():
    harness = Harness()
    for salt in (b"a", b"b", b"", b"a"):
        harness.add([1] * 9, 1, salt=salt)
        harness.drain()
    assert [finish.num_cached_tokens for finish in harness.finished.values()] == [0, 0, 0, 8]
