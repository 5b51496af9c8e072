"""Guided decoding on llguidance. Grammars are compiled and advanced on other threads, never on the engine's."""

import contextlib
import functools
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from inflight.errors import RequestError
from inflight.params import GuideType
from inflight.runner.steering.grammar import LIMITS, safe_grammar

_ERROR_LENGTH = 400
_END = "<|end of guide|>"
_THREADS = 8  # in each pool
# Waking a thread costs about as much as a mask, so a step's masks go to a few threads that take one after another.
_MASKS_PER_THREAD, _THREADS_PER_STEP = 24, 4


class Guides:
    """The threads and the vocabulary that all guides share. Slow guides have threads of their own."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.compiling, self._quick, self._slow = (
            ThreadPoolExecutor(_THREADS, f"inflight-guide-{name}") for name in ("compile", "quick", "slow")
        )
        self.vocab_size = vocab_size
        self._tokenizer = tokenizer
        self._due: deque[Guide] = deque()

    @functools.cached_property
    def vocabulary(self) -> LLTokenizer:
        """Building this holds the GIL for most of a second, so the engine asks for it before it serves."""
        # llguidance wants one end token, but each request has end ids of its own. It gets a made-up one.
        parts = msgspec.json.decode(self._tokenizer.to_str(), type=dict[str, msgspec.Raw])
        end = self._tokenizer.get_vocab_size()
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
        added = [*msgspec.json.decode(parts["added_tokens"]), {"id": end, "content": _END, **flags}]
        extended = msgspec.json.encode({**parts, "added_tokens": added}).decode()
        return LLTokenizer(extended, max(self.vocab_size, end + 1), end)

    def advance(self, guides: list[tuple["Guide", list[int]]], patience: float) -> None:
        """Moves each guide past its output, and waits at most `patience` seconds for the masks of the quick ones."""
        for guide, output in guides:
            if not guide.feed(output):
                continue
            if guide.seconds < patience:
                self._due.append(guide)
            else:
                self._slow.submit(guide.work)
        threads = min(-(-len(self._due) // _MASKS_PER_THREAD), _THREADS_PER_STEP)
        wait([self._quick.submit(self._drain) for _ in range(threads)], patience)

    def _drain(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._due.popleft().work()


class Guide:
    def __init__(self, guides: Guides, kind: GuideType, text: str, end_ids: tuple[int, ...]) -> None:
        self.guides = guides
        self.ready = False  # the mask follows all tokens that were fed
        self.seconds = 0.0  # that the last mask took
        self._end_ids = end_ids
        self._fed = 0
        self._new: list[int] = []
        self._mask: np.ndarray | None = None
        self._error = ""
        self.compiled = guides.compiling.submit(self._compile, kind, text)

    def feed(self, output: list[int]) -> bool:
        """Whether there are new tokens, which `work` must then consume."""
        if len(output) == self._fed:
            return False
        self._new, self._fed, self.ready = output[self._fed :], len(output), False
        return True

    def work(self) -> None:
        started = time.thread_time()
        try:
            self._mask = self._next_mask(self._new)
        except BaseException as error:  # a panic inside llguidance is no Exception
            self._error = str(error) or repr(error)
        self.seconds, self.ready = time.thread_time() - started, True

    def mask(self) -> np.ndarray | None:
        """A bit for each token that may come next, or None if the text is complete. Raises a RequestError."""
        if self._error:
            raise RequestError(f"the guide cannot be followed: {self._error[:_ERROR_LENGTH]}")
        return self._mask

    def _compile(self, kind: GuideType, text: str) -> None:
        try:
            grammar, vocabulary = safe_grammar(kind, text), self.guides.vocabulary
            self._own_end = vocabulary.eos_token
            self._matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        except ValueError as error:
            self._error = str(error)
        else:
            self.work()
        self.mask()

    def _next_mask(self, tokens: list[int]) -> np.ndarray | None:
        matcher = self._matcher
        matcher.consume_tokens(tokens)
        bits = bytearray() if matcher.is_stopped() else bytearray(matcher.compute_bitmask())
        may_end = matcher.is_accepting()
        if matcher.is_error() or (matcher.is_stopped() and not may_end):
            raise ValueError(matcher.get_error() or "no token can continue the text")
        if matcher.is_stopped():
            return None
        for token, allowed in ({self._own_end: False} | dict.fromkeys(self._end_ids, may_end)).items():
            bits[token // 8] = bits[token // 8] & ~(1 << token % 8) | allowed << token % 8
        return np.frombuffer(bits, np.int32, -(-self.guides.vocab_size // 32))
