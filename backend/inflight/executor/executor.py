"""The engine in this process: submit, stream, cancel and read statistics, from any thread."""

import itertools
import os
import weakref
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import msgspec
import numpy as np

from inflight.declare import parse
from inflight.errors import RequestError
from inflight.executor.engine import Engine
from inflight.executor.handle import Handle
from inflight.executor.worker import Worker
from inflight.options import EngineOptions
from inflight.params import SamplingParams
from inflight.request import EngineInfo, Request, Stats
from inflight_postprocessing import TextStream
from inflight_preprocessing import encode

Prompt = str | Sequence[int] | np.ndarray
_Self = TypeVar("_Self", bound="Executor")


class Executor:
    """`model` is a checkpoint's folder or hub name; the keywords are the engine's options."""

    def __init__(self, model: str | os.PathLike[str], **options: object) -> None:
        self.options = parse(EngineOptions, {"engine_dir": model, **options})
        engine = Engine(self.options)
        self.info: EngineInfo = engine.info
        self._tokenizer = engine.tokenizer
        self._intake = engine.intake
        self._ids = itertools.count()
        self._worker = Worker(engine)
        self._stop = weakref.finalize(self, self._worker.stop)

    def submit(self, prompt: Prompt, params: SamplingParams | None = None, *, stream: bool = False) -> Handle:
        """Queues text or token ids, or raises a RequestError. With `stream`, tokens reach the handle as they come."""
        return self.start([self.prepare(prompt, params, stream=stream)])[0]

    def prepare(
        self, prompt: Prompt, params: SamplingParams | None, *, stream: bool = False, add_special_tokens: bool = True
    ) -> list[Request]:
        """The first half of `submit`: tokenizes and checks. Each sample of the prompt is a request to the engine."""
        try:
            params = msgspec.convert(msgspec.structs.asdict(params or SamplingParams()), SamplingParams)
        except msgspec.ValidationError as error:
            raise RequestError(f"bad sampling parameter: {error}") from None
        if isinstance(prompt, str):
            if self._tokenizer is None:
                raise RequestError("the checkpoint has no tokenizer: set tokenizer_dir, or send token ids")
            prompt = encode(self._tokenizer, [prompt], add_special_tokens)[0]
        ids = np.asarray(prompt)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise RequestError("a prompt is a string or a flat list of token ids")
        samples = params.split()
        self._intake.check(ids, samples[0])
        data = ids.astype(np.int32).tobytes()
        return [Request(next(self._ids), data, sample, stream) for sample in samples]

    def start(self, prepared: Sequence[list[Request]]) -> list[Handle]:
        """The second half of `submit`: the requests reach the engine together."""
        entries = [(requests, self._handle(requests)) for requests in prepared]
        self._worker.submit(entries)
        return [handle for _, handle in entries]

    def stats(self) -> Stats:
        return self._worker.stats

    def close(self) -> None:
        """Ends open requests with an EngineError, and gives the memory back."""
        self._stop()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _handle(self, requests: list[Request]) -> Handle:
        prompt, samples = np.frombuffer(requests[0].prompt, np.int32), [request.params for request in requests]

        def new_text() -> TextStream | None:
            return self._tokenizer and TextStream(self._tokenizer, prompt.tolist(), samples[0].stop)

        return Handle(
            len(prompt), samples, new_text, partial(self._worker.cancel, [request.id for request in requests])
        )
