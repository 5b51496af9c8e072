"""Checks a request and turns it into a sequence. Nothing unchecked reaches the scheduler or a kernel."""

import secrets
from collections import deque
from collections.abc import Callable

import numpy as np
from tokenizers import Tokenizer

from inflight.errors import RequestError
from inflight.request import EngineInfo, Request, SamplingParams
from inflight.scheduler.sequence import Sequence
from inflight_postprocessing import TextStream


class Intake:
    def __init__(self, info: EngineInfo, chunked: bool, tokenizer: Tokenizer | None) -> None:
        self._info = info
        self._chunked = chunked
        self._tokenizer = tokenizer

    def check(self, prompt: np.ndarray, params: SamplingParams) -> None:
        info = self._info
        params.check(info.vocab_size)
        if not len(prompt):
            raise RequestError("the prompt is empty")
        if len(prompt) >= info.max_seq_len:
            raise RequestError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for output: "
                f"max_seq_len is {info.max_seq_len}"
            )
        if not self._chunked and len(prompt) > info.max_num_tokens:
            raise RequestError(
                f"the prompt has {len(prompt)} tokens, but max_num_tokens is {info.max_num_tokens} "
                "and enable_chunked_context is false"
            )
        outside = prompt[(prompt < 0) | (prompt >= info.vocab_size)]
        if len(outside):
            raise RequestError(f"input_ids must be between 0 and {info.vocab_size - 1}, not {outside[0]}")
        if any(params.stop) and self._tokenizer is None:
            raise RequestError("stop words need a tokenizer, and the checkpoint has none: set tokenizer_dir")

    def sequence(self, request: Request) -> Sequence:
        prompt, params = np.frombuffer(request.prompt, np.int32), request.params
        self.check(prompt, params)
        end_ids = self._info.eos_ids if params.end_id is None else (params.end_id,) if params.end_id >= 0 else ()
        return Sequence(
            id=request.id,
            prompt=prompt,
            params=params,
            limit=min(len(prompt) + params.max_tokens, self._info.max_seq_len),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            stream=request.stream,
            end_ids=end_ids,
            stops_at=self._stop_words(prompt, params),
        )

    def _stop_words(self, prompt: np.ndarray, params: SamplingParams) -> Callable[[int], bool] | None:
        words = {word for word in params.stop_token_ids if word}
        text = (
            TextStream(self._tokenizer, prompt.tolist(), params.stop) if self._tokenizer and any(params.stop) else None
        )
        if not words and text is None:
            return None
        lengths, endings = {len(word) for word in words}, {word[-1] for word in words}
        tail: deque[int] = deque(maxlen=max(lengths, default=0))

        def stops_at(token: int) -> bool:
            tail.append(token)
            if token in endings and any(tuple(tail)[-length:] in words for length in lengths):
                return True
            if text is None:
                return False
            text.push([token])
            return text.stopped

        return stops_at
