"""Guided decoding on llguidance. Grammars are compiled and advanced on other threads, never on the engine's."""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from tokenizers import Tokenizer

from inflight.errors import RequestError
from inflight.params import GuideType

# Unbounded white space would let a model pad a JSON value for ever.
_JSON_DEFAULTS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
_LIMITS = LLParserLimits(verbose_errors=False)
_ERROR_LENGTH = 400
_END = "<|end of guide|>"


class Guides:
    """Threads and the vocabulary, shared by all guides. Slow guides have threads of their own."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        cores = len(os.sched_getaffinity(0))
        self.compiling, self.quick, self.slow = (
            ThreadPoolExecutor(max(2, min(cores // 2, 8)), f"inflight-guide-{name}")
            for name in ("compile", "quick", "slow")
        )
        self.vocab_size = vocab_size
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                # llguidance wants one end token, but each request has end ids of its own. It gets a made-up one.
                extended = Tokenizer.from_str(self._tokenizer.to_str())
                extended.add_special_tokens([_END])
                size = max(self.vocab_size, extended.get_vocab_size())
                self._vocabulary = LLTokenizer(extended.to_str(), size, extended.token_to_id(_END))
            return self._vocabulary


class Guide:
    def __init__(self, guides: Guides, kind: GuideType, text: str, end_ids: tuple[int, ...]) -> None:
        self._guides = guides
        self._end_ids = end_ids
        self._consumed = 0
        self._seconds = 0.0  # that the last mask took
        self._mask: np.ndarray | None = None
        self.compiled = self._work = guides.compiling.submit(self._compile, kind, text)

    def advance(self, output: list[int], patience: float) -> Future[None] | None:
        """Starts on the mask that follows `output`. Returns the work if it is worth `patience` seconds of waiting."""
        if len(output) == self._consumed:
            return None
        quick = self._seconds < patience
        self._work = (self._guides.quick if quick else self._guides.slow).submit(
            self._consume, output[self._consumed :]
        )
        self._consumed = len(output)
        return self._work if quick else None

    @property
    def ready(self) -> bool:
        return self._work.done()

    def mask(self) -> np.ndarray | None:
        """A bit for each token that may come next, or None if the text is complete. Raises a RequestError."""
        self._work.result()
        return self._mask

    def _compile(self, kind: GuideType, text: str) -> None:
        try:
            if kind in ("json", "json_schema"):
                schema = '{"type": "object"}' if kind == "json" else text
                grammar = LLMatcher.grammar_from_json_schema(schema, _JSON_DEFAULTS)  # type: ignore[arg-type]
            else:
                grammar = grammar_from("regex" if kind == "regex" else "gbnf", text)
            self._matcher = LLMatcher(self._guides.vocabulary(), grammar, log_level=0, limits=_LIMITS)
        except ValueError as error:
            raise _refusal(str(error)) from None
        self._consume([])

    def _consume(self, tokens: list[int]) -> None:
        started, matcher = time.thread_time(), self._matcher
        matcher.consume_tokens(tokens)
        bits = None if matcher.is_stopped() else np.frombuffer(bytearray(matcher.compute_bitmask()), np.uint32)
        may_end = matcher.is_accepting()
        if matcher.is_error() or (matcher.is_stopped() and not may_end):
            raise _refusal(matcher.get_error() or "no token can continue the text")
        self._mask = None
        if bits is not None and not matcher.is_stopped():
            endings = {self._guides.vocabulary().eos_token: False} | dict.fromkeys(self._end_ids, may_end)
            for token, allowed in endings.items():
                bit = np.uint32(1 << token % 32)
                bits[token // 32] = bits[token // 32] | bit if allowed else bits[token // 32] & ~bit
            self._mask = bits[: -(-self._guides.vocab_size // 32)].view(np.int32)
        self._seconds = time.thread_time() - started


def advance_all(guides: list[tuple[Guide, list[int]]], patience: float) -> None:
    """Moves each guide past its output, and waits at most `patience` seconds for their masks."""
    wait([work for guide, output in guides if (work := guide.advance(output, patience))], patience)


def _refusal(message: str) -> RequestError:
    return RequestError(f"the guide cannot be followed: {message[:_ERROR_LENGTH]}")
