"""The caller's end of one request."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from inflight.errors import EngineError, InflightError, OverloadError, RequestError
from inflight.params import SamplingParams
from inflight.request import Details, Finish, TokenScores
from inflight.result import Result
from inflight_postprocessing import TextStream

_ERRORS: dict[str | None, type[InflightError]] = {"request": RequestError, "overload": OverloadError}


@dataclass
class _Received:
    """All that has come for one sample, or for one beam search."""

    tokens: list[int] = field(default_factory=list)
    details: Details = field(default_factory=Details)
    finish: Finish | None = None
    messages: int = 0


class Handle:
    """Iterate over it for chunks, or call `result` for the whole answer. Text is decoded on the caller's thread."""

    def __init__(
        self,
        num_input_tokens: int,
        samples: list[SamplingParams],
        new_text: Callable[[], TextStream | None],
        cancel: Callable[[], None],
    ) -> None:
        self._num_input_tokens = num_input_tokens
        self._params = samples[0]
        self._new_text = new_text
        self._cancel = cancel
        self._changed = threading.Condition()
        self._received = [_Received() for _ in samples]

    @property
    def done(self) -> bool:
        return all(received.finish for received in self._received)

    def cancel(self) -> None:
        """Ends the request within a few steps, with the tokens it has and the reason "cancelled"."""
        self._cancel()

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the end. Raises the request's error, or TimeoutError."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.done, timeout):
                raise TimeoutError(f"the request did not end within {timeout} s")
        first, *others = (self._chunk(i, self._since(i, 0), self._new_text()) for i in range(len(self._received)))
        return replace(first, others=others) if others else first

    def __iter__(self) -> Iterator[Result]:
        """Chunks that join to the whole answer, for each `index`. What arrives while the caller is busy comes as one.

        Beams are different: each chunk holds all that they have generated so far.
        """
        texts = [self._new_text() for _ in self._received]
        tokens, messages = [0] * len(texts), [0] * len(texts)
        unfinished = set(range(len(texts)))
        while unfinished:
            with self._changed:
                while not (fresh := [i for i in unfinished if self._received[i].messages > messages[i]]):
                    self._changed.wait()
                news = {i: self._since(i, tokens[i], first=not messages[i]) for i in fresh}
            for i, part in news.items():
                tokens[i], messages[i] = tokens[i] + len(part.tokens), part.messages
                unfinished -= {i} if part.finish else set()
                yield self._chunk(i, part, texts[i])

    def deliver(self, index: int, tokens: list[int], details: Details | None, finish: Finish | None = None) -> None:
        """For the engine's thread."""
        received = self._received[index]
        with self._changed:
            received.tokens += tokens
            if details:
                received.details.extend(details)
            received.finish = finish
            received.messages += 1
            self._changed.notify_all()

    def _since(self, index: int, start: int, first: bool = True) -> _Received:
        whole = self._received[index]
        details = whole.details
        part = Details(details.scores[start:], details.cum_log_prob, details.context_logits * first, details.beams)
        return _Received(whole.tokens[start:], part, whole.finish, whole.messages)

    def _chunk(self, index: int, part: _Received, text: TextStream | None) -> Result:
        finish, details = part.finish, part.details
        if finish and finish.reason == "error":
            self.cancel()
            raise _ERRORS.get(finish.error_kind, EngineError)(finish.error)
        common = Result(
            text="",
            token_ids=[],
            finish_reason=finish.reason if finish else None,
            num_input_tokens=self._num_input_tokens,
            num_cached_tokens=finish.num_cached_tokens if finish else 0,
            index=index,
            context_logits=_matrix(details.context_logits, self._num_input_tokens) if details.context_logits else None,
            usage=finish.usage if finish else None,
        )
        if not details.beams:
            return self._with_tokens(common, text, part.tokens, details.scores, details.cum_log_prob)
        best, *others = (
            self._with_tokens(
                replace(common, index=rank, finish_reason=(beam.reason or finish.reason) if finish else None),
                self._new_text(),
                beam.token_ids,
                beam.scores,
                beam.cum_log_prob,
            )
            for rank, beam in enumerate(details.beams)
        )
        return replace(best, others=others)

    def _with_tokens(
        self, result: Result, text: TextStream | None, tokens: list[int], scores: list[TokenScores], total: float
    ) -> Result:
        params = self._params
        tops = [dict(zip(s.top_ids, s.top_log_probs, strict=True)) for s in scores]
        return replace(
            result,
            text="" if text is None else text.push(tokens) + (text.flush() if result.finish_reason else ""),
            token_ids=tokens,
            cum_log_prob=total if params.wants_log_probs or params.beam_width > 1 else None,
            log_probs=[s.log_prob for s in scores] if params.wants_log_probs else None,
            top_log_probs=tops if params.top_log_probs else None,
            generation_logits=(
                _matrix(b"".join(s.logits for s in scores), len(scores)) if params.return_generation_logits else None
            ),
        )


def _matrix(data: bytes, rows: int) -> np.ndarray:
    return np.frombuffer(data, np.float32).reshape(rows, -1 if rows else 0)
