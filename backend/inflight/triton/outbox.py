"""Sends the engine's tokens to Triton's clients, without ever making the engine wait."""

import itertools
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from inflight.errors import EngineError, InflightError, OverloadError, RequestError
from inflight.request import Finish, FinishReason, StepOutput
from inflight.triton.options import ResponseOptions

logger = logging.getLogger("inflight")

MERGE_ABOVE = 64  # with more streamed tokens than this waiting in all, a stream's tokens leave as one response
WINDOW = 32  # chunks that may await a receipt; a first token queues behind at most these in `postprocessing`
RECEIPT_TIMEOUT = 30.0
CHECKS_PER_PERIOD = 256  # a look at a request's cancellation is a round trip to the server

_ERRORS: dict[str | None, type[InflightError]] = {"request": RequestError, "overload": OverloadError}


class Reply(ABC):
    """The answering side of one open request. The outbox calls `send` and `fail` from one thread at a time."""

    paced = False  # after each chunk but the last, the next waits for `Outbox.acknowledge`
    sees_cancellation = True

    def __init__(self, request_id: int, stream: bool) -> None:
        self.id = request_id
        self.stream = stream
        self.chunks = 0  # taken for sending so far
        self.arrival = time.monotonic()
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.error: Exception | None = None
        self.holds = 0  # what must happen before it is queued again: a send returns, a receipt comes
        self.closed = False
        self.closing = threading.Lock()  # Triton frees a request at its last response, after which no call is safe

    @abstractmethod
    def send(self, tokens: list[int], reason: FinishReason | None) -> None:
        """Sends one response, which is the last if there is a reason."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """Sends an error as the last response."""

    @abstractmethod
    def is_cancelled(self) -> bool: ...


class Outbox:
    """The open replies, the threads that send their responses, and the timer that looks for abandoned ones."""

    def __init__(self, options: ResponseOptions, cancel: Callable[[int], None]) -> None:
        self._options = options
        self._cancel = cancel
        self._replies: dict[int, Reply] = {}
        self._first: deque[Reply] = deque()  # have sent nothing yet, and go before the others
        self._later: deque[Reply] = deque()
        self._backlog = 0
        self._unacknowledged: dict[int, float] = {}  # when each chunk left
        self._window: set[int] = set()
        self._to_check: deque[int] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = threading.Event()
        count = options.response_threads or min(max(len(os.sched_getaffinity(0)) // 4, 1), 4)
        jobs = [self._watch, *[self._work] * count]
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def add(self, reply: Reply) -> None:
        with self._changed:
            self._replies[reply.id] = reply

    def discard(self, reply: Reply) -> None:
        """Takes back a reply whose request never reached the engine."""
        with reply.closing:
            reply.closed = True
        with self._changed:
            del self._replies[reply.id]

    def get(self, request_id: int) -> Reply | None:
        return self._replies.get(request_id)

    def replies(self) -> list[Reply]:
        """Oldest first."""
        with self._changed:
            return list(self._replies.values())

    def deliver(self, output: StepOutput) -> None:
        with self._changed:
            for request_id, token in zip(output.ids, output.token_ids, strict=True):
                reply = self._replies[request_id]
                reply.tokens.append(token)
                if not reply.holds:
                    self._queue(reply)
            self._backlog += len(output.ids)
            for finish in output.finished:
                reply = self._replies[finish.id]
                reply.finish = finish
                reply.tokens += finish.token_ids
                if reply.stream:
                    self._backlog += len(finish.token_ids)
                if finish.reason == "error":
                    reply.error = _ERRORS.get(finish.error_kind, EngineError)(finish.error)
                if not reply.holds:
                    self._queue(reply)
            self._changed.notify(len(self._first) + len(self._later))

    def acknowledge(self, reply: Reply) -> None:
        with self._changed:
            if self._unacknowledged.pop(reply.id, None) is not None:
                self._window.discard(reply.id)
                self._release(reply)
                if self._first or self._later:
                    self._changed.notify()

    def close(self) -> None:
        """Sends what is left. Call it once the engine has ended every request."""
        self._closed.set()
        for reply in self.replies():
            if reply.paced:
                self._abort(reply, EngineError("the server is shutting down"))
        with self._changed:
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _queue(self, reply: Reply) -> None:
        reply.holds = 1
        (self._later if reply.chunks else self._first).append(reply)

    def _release(self, reply: Reply) -> None:
        reply.holds -= 1
        if not reply.holds and (reply.tokens or reply.finish):
            self._queue(reply)

    def _work(self) -> None:
        reply = None
        while True:
            with self._changed:
                if reply is not None and not reply.closed:
                    self._release(reply)
                reply = None  # Triton keeps a request's resources while Python holds its sender
                while not (self._first or (self._later and len(self._window) < WINDOW)):
                    if self._closed.is_set():
                        return
                    self._changed.wait()
                reply = (self._first or self._later).popleft()
                tokens, finish = self._take(reply)
                error = reply.error
            self._send(reply, tokens, finish, error)

    def _take(self, reply: Reply) -> tuple[list[int], Finish | None]:
        """The next response's tokens, and the Finish if it is the last."""
        singly = reply.stream and self._backlog <= MERGE_ABOVE and not reply.error
        count = 1 if singly else len(reply.tokens)
        tokens, reply.tokens = reply.tokens[:count], reply.tokens[count:]
        reply.chunks += 1
        if reply.stream:
            self._backlog -= len(tokens)
        if reply.finish and not reply.tokens:
            del self._replies[reply.id]
            return tokens, reply.finish
        if reply.paced and not reply.error:
            reply.holds += 1
            self._unacknowledged[reply.id] = time.monotonic()
            self._window.add(reply.id)
        return tokens, None

    def _send(self, reply: Reply, tokens: list[int], finish: Finish | None, error: Exception | None) -> None:
        if finish:
            with reply.closing:
                reply.closed = True
        try:
            if not error:
                reply.send(tokens, finish.reason if finish else None)
            elif finish:
                reply.fail(error)
        except Exception as failure:  # one request's failure must not end a thread that serves the others
            logger.warning("Could not send a response: %s", failure)
            if not finish:
                self._abort(reply, failure)
            elif not error:
                self._send(reply, [], finish, failure)

    def _abort(self, reply: Reply, error: Exception) -> None:
        """The error goes out once the engine has let go of the request."""
        with self._changed:
            reply.error = reply.error or error
        self._cancel(reply.id)
        self.acknowledge(reply)

    def _watch(self) -> None:
        while not self._closed.wait(self._options.cancellation_check_period_ms / 1000):
            self._expire()
            self._check_cancellations()

    def _expire(self) -> None:
        now = time.monotonic()
        timeout = self._options.unstreamed_timeout_seconds
        with self._changed:
            if self._window:  # a receipt that never comes must not hold up the other streams
                self._window.clear()
                self._changed.notify_all()
            lost = [self._replies[id] for id, left in self._unacknowledged.items() if now - left > RECEIPT_TIMEOUT]
            old = itertools.takewhile(lambda reply: 0 < timeout < now - reply.arrival, self._replies.values())
            late = [reply for reply in old if not (reply.stream or reply.finish or reply.error)]
        for reply in lost:
            self._abort(reply, EngineError(f"postprocessing did not answer within {RECEIPT_TIMEOUT:g} s"))
        for reply in late:
            self._abort(reply, OverloadError(f"the request took longer than unstreamed_timeout_seconds ({timeout:g})"))

    def _check_cancellations(self) -> None:
        if not self._to_check:
            self._to_check.extend(reply.id for reply in self.replies() if reply.sees_cancellation)
        for _ in range(min(len(self._to_check), CHECKS_PER_PERIOD)):
            if reply := self.get(self._to_check.popleft()):
                with reply.closing:
                    cancelled = not reply.closed and reply.is_cancelled()
                if cancelled:
                    self._cancel(reply.id)
