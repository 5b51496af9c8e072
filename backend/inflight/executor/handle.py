"""The caller's end of one request."""

import threading
from collections.abc import Callable, Iterator

from inflight.errors import EngineError, InflightError, OverloadError, RequestError
from inflight.request import Finish, Result
from inflight_postprocessing import TextStream

_ERRORS: dict[str | None, type[InflightError]] = {"request": RequestError, "overload": OverloadError}


class Handle:
    """Iterate over it for chunks, or call `result` for the whole answer. Text is decoded on the caller's thread."""

    def __init__(self, num_input_tokens: int, new_text: Callable[[], TextStream | None], cancel: Callable[[], None]):
        self._num_input_tokens = num_input_tokens
        self._new_text = new_text
        self._cancel = cancel
        self._changed = threading.Condition()
        self._tokens: list[int] = []
        self._finish: Finish | None = None

    @property
    def done(self) -> bool:
        return self._finish is not None

    def cancel(self) -> None:
        """Ends the request within a few steps, with the tokens it has and the reason "cancelled"."""
        self._cancel()

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the end. Raises the request's error, or TimeoutError."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.done, timeout):
                raise TimeoutError(f"the request did not end within {timeout} s")
        return self._chunk(self._new_text(), list(self._tokens), self._finish)

    def __iter__(self) -> Iterator[Result]:
        """Chunks that join to the whole answer. Tokens that arrive while the caller is busy come as one chunk."""
        text, seen, finish = self._new_text(), 0, None
        while finish is None:
            with self._changed:
                while len(self._tokens) == seen and not self.done:
                    self._changed.wait()
                tokens, finish = self._tokens[seen:], self._finish
            seen += len(tokens)
            yield self._chunk(text, tokens, finish)

    def deliver(self, tokens: list[int], finish: Finish | None = None) -> None:
        """For the engine's thread."""
        with self._changed:
            self._tokens += tokens
            self._finish = finish
            self._changed.notify_all()

    def _chunk(self, text: TextStream | None, tokens: list[int], finish: Finish | None) -> Result:
        if finish and finish.reason == "error":
            raise _ERRORS.get(finish.error_kind, EngineError)(finish.error)
        return Result(
            text="" if text is None else text.push(tokens) + (text.flush() if finish else ""),
            token_ids=tokens,
            finish_reason=finish.reason if finish else None,
            num_input_tokens=self._num_input_tokens,
            num_cached_tokens=finish.num_cached_tokens if finish else 0,
        )
