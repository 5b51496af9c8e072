"""`tensorrt_llm_bls`: text in, text out. It talks to the engine's process directly, with no Triton hop per token."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from inflight.errors import EngineError
from inflight.executor.client import EngineClient, Listener
from inflight.triton import inputs, rendezvous
from inflight.triton.fields import CORE_FIELDS, TEXT_FIELDS
from inflight.triton.models.base import Settings, load_decoder, load_errors, text_tensor
from inflight.triton.models.generating import GeneratingModel, TritonReply, stop_answer
from inflight.triton.options import (
    BLS,
    POSTPROCESSING,
    PREPROCESSING,
    BlsOptions,
    PromptOptions,
    ResponseOptions,
    TextOptions,
    TokenizerOptions,
)
from inflight.triton.reply import Chunk, Track
from inflight_postprocessing import PROMPT_CONTEXT, TextStream, decode

_BIAS = "embedding_bias"
_FIELDS = TEXT_FIELDS | {_BIAS: CORE_FIELDS[_BIAS]}


class TextReply(TritonReply):
    def __init__(self, model: "TritonPythonModel", triton_request: Any, tracks: list[Track], stream: bool) -> None:
        super().__init__(model, triton_request, tracks, stream)
        self._tokenizer, self._skip = model.tokenizer, model.skip_special_tokens
        self._accumulate = model.bls_options.accumulate_tokens
        self._streams: dict[Track, TextStream] = {}
        self._prefixes: dict[Track, str] = {}

    def tensors(self, chunk: Chunk, sequences: list[list[int]], summary: dict[str, int | str]) -> list[Any]:
        track = chunk.track
        prefix = decode(self._tokenizer, track.prompt.tolist(), self._skip) if track.echo else ""
        if track.params.beam_width > 1:
            texts = [prefix + self._new_stream(track).push(ids, bool(chunk.finish)) for ids in sequences]
        else:
            if track not in self._streams:
                self._streams[track] = self._new_stream(track)
            texts = [self._prefixes.get(track, prefix) + self._streams[track].push(chunk.tokens, bool(chunk.finish))]
            if self._accumulate:
                self._prefixes[track] = texts[0]
        return [text_tensor("text_output", texts), *self.scalars(summary)]

    def _new_stream(self, track: Track) -> TextStream:
        return TextStream(self._tokenizer, track.prompt[-PROMPT_CONTEXT:].tolist(), track.params.stop, self._skip)


class TritonPythonModel(GeneratingModel):
    fields = TEXT_FIELDS
    stream_input = "stream"

    def initialize(self, args: Mapping[str, str]) -> None:
        with load_errors():
            settings = Settings(args)
            settings.report_unused(BLS)
            self.bls_options = settings.options(BlsOptions)
            settings.inherit(PREPROCESSING, TokenizerOptions, PromptOptions)
            settings.inherit(POSTPROCESSING, TextOptions)
            settings.inherit(self.bls_options.tensorrt_llm_model_name, ResponseOptions)
            self.prompt_options = settings.options(PromptOptions)
            self.tokenizer, self.skip_special_tokens = load_decoder(settings)
            self.open_outbox(settings)

    def accept(self, triton_request: Any, arrays: inputs.Inputs) -> None:
        if inputs.flag(arrays, "stop"):
            self.stop(self._connected_engine(), triton_request)
            answer = stop_answer()
            TextReply(self, triton_request, [answer.track], False).send(answer)
            return
        inputs.check_parameters(triton_request.parameters(), arrays, self.fields)
        prompts = inputs.tokenize(self.tokenizer, self.prompt_options, arrays["text_input"])
        bias = inputs.word_bias(self.tokenizer, arrays.get(f"{_BIAS}_words"), arrays.get(f"{_BIAS}_weights"))
        if bias is not None:
            arrays = {**arrays, _BIAS: bias}
        engine = self._connected_engine()
        tracks, stream = self.parse([np.array(ids, np.int32) for ids in prompts], arrays, _FIELDS, from_text=True)
        self.submit(engine, TextReply(self, triton_request, tracks, stream))

    def _connected_engine(self) -> EngineClient:
        """Connects at the first request, since models load in any order, and again after the core is reloaded."""
        if self.engine:
            if not self.engine.failure:
                return self.engine
            self.engine.close()
        name = self.bls_options.tensorrt_llm_model_name
        for folder in rendezvous.model_folders(name):
            with contextlib.suppress(OSError):
                self.engine = EngineClient.connect(folder, Listener(self.outbox.deliver, self.on_interrupt))
                self.vocab_size = self.engine.info.vocab_size
                return self.engine
        raise EngineError(f"the engine of the model {name!r} (tensorrt_llm_model_name) is not running")

    def finalize(self) -> None:
        if self.engine:
            self.engine.close()
        self.outbox.close()
