"""Watches generated tokens for stop words, given as token ids or as text."""

import copy

import numpy as np
from tokenizers import Tokenizer

from inflight.params import SamplingParams
from inflight_postprocessing import PROMPT_CONTEXT, TextStream


class StopWords:
    def __init__(self, prompt: np.ndarray, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self._words = {word for word in params.stop_token_ids if word}
        self._lengths = {len(word) for word in self._words}
        self._reach = max(self._lengths, default=0)
        self._tail: tuple[int, ...] = ()
        self._text = None
        if tokenizer and any(params.stop):
            self._text = TextStream(tokenizer, prompt[-PROMPT_CONTEXT:].tolist(), params.stop)

    def __call__(self, token: int) -> bool:
        """Takes the next token, and says whether it completes a word."""
        if self._words:
            self._tail = (*self._tail, token)[-self._reach :]
            if any(self._tail[-length:] in self._words for length in self._lengths):
                return True
        if self._text is None:
            return False
        self._text.push([token])
        return self._text.stopped

    def fork(self) -> "StopWords":
        twin = copy.copy(self)
        twin._text = copy.copy(self._text)
        return twin
