"""The order and size of responses when the receiving side is slow."""

import queue
import threading

import pytest
from calls import PATIENCE

from inflight import SamplingParams
from inflight.request import Finish, StepOutput
from inflight.triton import outbox as module
from inflight.triton.options import ResponseOptions
from inflight.triton.outbox import MERGE_ABOVE, WINDOW, Outbox
from inflight.triton.reply import Reply, Track


class Recorder(Reply):
    paced = True

    def __init__(self, id, sent, samples=1):
        super().__init__([Track(id + i, [], SamplingParams()) for i in range(samples)], stream=True)
        self.sent = sent

    def send(self, chunk):
        self.sent.put((chunk.track.id, chunk.tokens, chunk.finish and chunk.finish.reason))

    def fail(self, error):
        self.sent.put((self.id, str(error)))

    def is_cancelled(self):
        return False


class Rig:
    """An outbox whose engine ends a request as soon as it is cancelled."""

    def __init__(self, period_ms):
        options = ResponseOptions(response_threads=1, cancellation_check_period_ms=period_ms)
        self.outbox = Outbox(options, self.cancel)
        self.sent = queue.SimpleQueue()

    def cancel(self, ids):
        running = [track.id for track in self.outbox.get(ids[0]).tracks if not track.finish]
        self.outbox.deliver(StepOutput(finished=[Finish(id, "cancelled", []) for id in running]))

    def open(self, id, *tokens):
        self.outbox.add(reply := Recorder(id, self.sent))
        self.give(id, *tokens)
        return reply

    def give(self, id, *tokens):
        self.outbox.deliver(StepOutput([id] * len(tokens), list(tokens)))

    def next(self):
        return self.sent.get(timeout=PATIENCE)


@pytest.fixture
def rig(request):
    made = Rig(getattr(request, "param", 10000))
    yield made
    made.outbox.close()


def test_tokens_leave_singly_until_many_wait(rig):
    reply = rig.open(1, 0, 1, 2)
    for token in range(3):
        assert rig.next() == (1, [token], None)
        if token == 2:
            rig.give(1, *range(MERGE_ABOVE + 1))
        rig.outbox.acknowledge(reply)
    assert rig.next() == (1, list(range(MERGE_ABOVE + 1)), None)
    rig.outbox.deliver(StepOutput(finished=[Finish(1, "length", [7])]))
    rig.outbox.acknowledge(reply)
    assert (rig.next(), rig.outbox.replies()) == ((1, [7], "length"), [])


def test_a_first_token_passes_a_full_window(rig):
    replies = [rig.open(id, 5) for id in range(WINDOW + 1)]
    assert [rig.next()[0] for _ in replies] == list(range(WINDOW + 1))
    rig.give(0, 6)
    rig.outbox.acknowledge(replies[0])
    rig.open(99, 5)
    assert rig.next() == (99, [5], None)
    for reply in replies[1:3]:
        rig.outbox.acknowledge(reply)
    assert rig.next() == (0, [6], None)


def test_a_blocked_send_does_not_block_delivery(rig):
    entered, gate = threading.Event(), threading.Event()
    slow = Recorder(1, rig.sent)
    slow.paced = False
    slow.send = lambda chunk: (entered.set(), gate.wait(PATIENCE), Recorder.send(slow, chunk))
    rig.outbox.add(slow)
    rig.give(1, 0)
    assert entered.wait(PATIENCE)
    rig.give(1, *range(1000))
    gate.set()
    assert [len(rig.next()[1]) for _ in range(2)] == [1, 1000]


@pytest.mark.parametrize("rig", [10], indirect=True)
def test_a_lost_receipt_ends_the_request(rig, monkeypatch):
    monkeypatch.setattr(module, "RECEIPT_TIMEOUT", 0.01)
    rig.open(1, 5, 6)
    assert rig.next() == (1, [5], None)
    assert rig.next()[1].startswith("postprocessing did not answer within 0.01 s")


def test_samples_take_turns_and_one_error_ends_them_all(rig):
    rig.outbox.add(reply := Recorder(1, rig.sent, samples=3))
    rig.outbox.deliver(StepOutput([1, 1, 2], [5, 6, 7]))
    assert rig.next() == (1, [5], None)
    for expected in [(2, [7], None), (1, [6], None)]:
        rig.outbox.acknowledge(reply)
        assert rig.next() == expected
    rig.outbox.deliver(StepOutput(finished=[Finish(2, "error", [], error="bad")]))
    rig.outbox.acknowledge(reply)
    assert (rig.next(), rig.outbox.replies()) == ((1, "bad"), [])


def test_a_failed_send_ends_that_request_only(rig):
    broken = Recorder(1, rig.sent)
    broken.send = lambda chunk: 1 / 0
    rig.outbox.add(broken)
    rig.give(1, 5)
    assert rig.next() == (1, "division by zero")
    rig.open(2, 5)
    assert rig.next() == (2, [5], None)
