"""Runs an engine's loop on a thread of this process."""

import logging
import threading

from inflight.errors import EngineError
from inflight.executor.engine import Engine
from inflight.executor.handle import Handle
from inflight.executor.loop import run_loop
from inflight.request import Cancel, Finish, Request, StepOutput

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.stats = engine.stats()
        self._engine = engine
        self._arrived = threading.Condition()
        self._inbox: list[Request | Cancel] = []
        self._handles: dict[int, tuple[Handle, int]] = {}  # with the request's index among the handle's samples
        self._stopped: str | None = None  # why no request is taken any more
        self._thread = threading.Thread(target=self._run, name="inflight-engine", daemon=True)
        self._thread.start()

    def submit(self, entries: list[tuple[list[Request], Handle]]) -> None:
        with self._arrived:
            if self._stopped:
                raise EngineError(self._stopped)
            for requests, handle in entries:
                self._handles |= {request.id: (handle, index) for index, request in enumerate(requests)}
                self._inbox += requests
            self._arrived.notify()

    def cancel(self, request_ids: list[int]) -> None:
        with self._arrived:
            self._inbox += [Cancel(request_id) for request_id in request_ids if request_id in self._handles]
            self._arrived.notify()

    def stop(self) -> None:
        self._refuse_more("the executor was closed")
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _refuse_more(self, why: str) -> str:
        with self._arrived:
            self._stopped = self._stopped or why
            self._arrived.notify()
            return self._stopped

    def _run(self) -> None:
        try:
            run_loop(self._engine, self._receive, self._send)
        except Exception as error:
            logger.exception("the engine failed")
            self._refuse_more(f"the engine failed: {error}")
        why = self._refuse_more("the engine stopped")
        for request_id in list(self._handles):
            self._end(Finish(request_id, "error", [], error=why, error_kind="engine"))
        self._engine.close()

    def _receive(self, wait: bool) -> list[Request | Cancel] | None:
        self.stats = self._engine.stats()
        with self._arrived:
            if wait:
                self._arrived.wait_for(lambda: self._inbox or self._stopped)
            messages, self._inbox = self._inbox, []
            return None if self._stopped else messages

    def _send(self, output: StepOutput) -> None:
        self.stats = self._engine.stats()  # first, so that whoever sees a request end sees its blocks freed
        for request_id, token in zip(output.ids, output.token_ids, strict=True):
            handle, index = self._handles[request_id]
            handle.deliver(index, [token], None)
        for update in output.updates:
            handle, index = self._handles[update.id]
            handle.deliver(index, update.token_ids, update.details)
        for finish in output.finished:
            self._end(finish)

    def _end(self, finish: Finish) -> None:
        handle, index = self._handles.pop(finish.id)
        handle.deliver(index, finish.token_ids, finish.details, finish)
