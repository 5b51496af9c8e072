"""Sends the engine's tokens to Triton's clients, without ever making the engine wait."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from inflight.errors import EngineError, InflightError, OverloadError, RequestError
from inflight.request import Details, StepOutput
from inflight.triton.options import ResponseOptions, usual_parallelism
from inflight.triton.reply import Chunk, Reply, Track

logger = logging.getLogger("inflight")

MERGE_ABOVE = 64  # with more streamed tokens than this waiting in all, a stream's tokens leave as one response
WINDOW = 32  # chunks that may await a receipt; a first token queues behind at most these in `postprocessing`
RECEIPT_TIMEOUT = 30.0
CHECKS_PER_PERIOD = 256  # a look at a request's cancellation is a round trip to the server

_SKIPPED = "a request that names its outputs must name text_output, or Triton may skip that step"
_ERRORS: dict[str | None, type[InflightError]] = {"request": RequestError, "overload": OverloadError}


class Outbox:
    """The open replies, the threads that send their responses, and the timer that looks for abandoned ones."""

    def __init__(self, options: ResponseOptions, cancel: Callable[[list[int]], None]) -> None:
        self._options = options
        self._cancel = cancel
        self._replies: dict[int, Reply] = {}
        self._tracks: dict[int, tuple[Track, Reply]] = {}  # those that the engine has not ended
        self._first: deque[Reply] = deque()  # have sent nothing yet, and go before the others
        self._later: deque[Reply] = deque()
        self._backlog = 0
        self._unacknowledged: dict[int, float] = {}  # when each chunk left
        self._window: set[int] = set()
        self._to_check: deque[int] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = threading.Event()
        count = options.response_threads or usual_parallelism()
        jobs = [self._watch, *[self._work] * count]
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def add(self, reply: Reply) -> None:
        with self._changed:
            self._replies[reply.id] = reply
            for track in reply.tracks:
                self._tracks[track.id] = track, reply

    def discard(self, reply: Reply) -> None:
        """Takes back a reply whose requests never reached the engine."""
        with reply.closing:
            reply.closed = True
        with self._changed:
            del self._replies[reply.id]
            for track in reply.tracks:
                del self._tracks[track.id]

    def get(self, request_id: int) -> Reply | None:
        return self._replies.get(request_id)

    def replies(self) -> list[Reply]:
        """Oldest first."""
        with self._changed:
            return list(self._replies.values())

    def deliver(self, output: StepOutput) -> None:
        with self._changed:
            for request_id, token in zip(output.ids, output.token_ids, strict=True):
                track, reply = self._tracks[request_id]
                if not track.tokens:
                    self._announce(track, reply)
                track.tokens.append(token)
            self._backlog += len(output.ids)
            for update in output.updates:
                self._extend(*self._tracks[update.id], update.token_ids, update.details)
            for finish in output.finished:
                track, reply = self._tracks.pop(finish.id)
                self._extend(track, reply, finish.token_ids, finish.details)
                track.finish = finish
                if finish.reason == "error" and not reply.error:
                    reply.error = _ERRORS.get(finish.error_kind, EngineError)(track.label + finish.error)
            self._changed.notify(len(self._first) + len(self._later))

    def acknowledge(self, reply: Reply) -> None:
        with self._changed:
            if self._unacknowledged.pop(reply.id, None) is not None:
                self._window.discard(reply.id)
                self._release(reply)
                if self._first or self._later:
                    self._changed.notify()

    def cancel(self, reply: Reply) -> None:
        """Each of its sequences ends with the tokens that it has."""
        if not reply.cancelled:
            reply.cancelled = True
            self._cancel([track.id for track in reply.tracks])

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

    def _extend(self, track: Track, reply: Reply, tokens: list[int], details: Details | None) -> None:
        if not (track.tokens or track.details):
            self._announce(track, reply)
        track.tokens += tokens
        if reply.stream:
            self._backlog += len(tokens)
        if track.details and details:
            track.details.extend(details)
        track.details = track.details or details

    def _announce(self, track: Track, reply: Reply) -> None:
        """Notes that a track which had nothing to send now has."""
        reply.news.append(track)
        if not reply.holds:
            self._queue(reply)

    def _queue(self, reply: Reply) -> None:
        reply.holds = 1
        (self._later if reply.chunks else self._first).append(reply)

    def _release(self, reply: Reply) -> None:
        reply.holds -= 1
        if not reply.holds and reply.news:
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
                chunk, error = self._take(reply), reply.error
            self._send(reply, chunk, error)
            del chunk  # it may hold logits

    def _take(self, reply: Reply) -> Chunk:
        track = reply.news.popleft()
        singly = reply.stream and self._backlog <= MERGE_ABOVE and not (reply.error or track.details)
        count = 1 if singly else len(track.tokens)
        tokens, track.tokens = track.tokens[:count], track.tokens[count:]
        details, track.details = track.details, None
        reply.chunks += 1
        if reply.stream:
            self._backlog -= len(tokens)
        finish = None if track.tokens else track.finish
        if track.tokens:
            reply.news.append(track)
        elif finish:
            reply.unfinished -= 1
        if not reply.unfinished:
            del self._replies[reply.id]
        elif reply.paced and not reply.error:
            reply.holds += 1
            self._unacknowledged[reply.id] = time.monotonic()
            self._window.add(reply.id)
        return Chunk(track, tokens, details, finish, not reply.unfinished)

    def _send(self, reply: Reply, chunk: Chunk, error: Exception | None) -> None:
        if chunk.last:
            with reply.closing:
                reply.closed = True
        try:
            if not error:
                reply.send(chunk)
            elif chunk.last:
                reply.fail(error)
            else:
                self._abort(reply, error)
        except Exception as failure:  # one request's failure must not end a thread that serves the others
            logger.warning("Could not send a response: %s", failure)
            if not chunk.last:
                self._abort(reply, failure)
            elif not error:
                self._send(reply, chunk, failure)

    def _abort(self, reply: Reply, error: Exception) -> None:
        """The error goes out once the engine has let go of all the request's sequences."""
        with self._changed:
            reply.error = reply.error or error
        self.cancel(reply)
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
            late = [reply for reply in old if not (reply.stream or reply.error) and reply.running]
        for reply in lost:
            self._abort(reply, EngineError(f"postprocessing did not answer within {RECEIPT_TIMEOUT:g} s; {_SKIPPED}"))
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
                    self.cancel(reply)
