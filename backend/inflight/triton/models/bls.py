"""`tensorrt_llm_bls`: text in, text out. It talks to the engine's process directly, with no Triton hop per token."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from inflight.errors import EngineError
from inflight.executor.client import EngineClient
from inflight.request import Request
from inflight.triton import inputs, rendezvous
from inflight.triton.fields import TEXT_FIELDS, Summary
from inflight.triton.models.base import Settings, load_decoder, load_errors, text_tensor
from inflight.triton.models.generating import GeneratingModel, TritonReply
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
from inflight_postprocessing import PROMPT_CONTEXT, TextStream, decode


class TextReply(TritonReply):
    def __init__(self, triton_request: Any, request: Request, echo: bool, model: "TritonPythonModel") -> None:
        super().__init__(triton_request, request, echo)
        tokenizer, skip = model.tokenizer, model.skip_special_tokens
        self._stream = TextStream(tokenizer, self.prompt[-PROMPT_CONTEXT:].tolist(), request.params.stop, skip)
        self._accumulate = model.bls_options.accumulate_tokens
        self._prefix = decode(tokenizer, self.prompt.tolist(), skip) if self.echo else ""

    def outputs(self, tokens: list[int], summary: Summary) -> list[Any]:
        text = self._prefix + self._stream.push(tokens) + (self._stream.flush() if summary.finish_reason else "")
        if self._accumulate:
            self._prefix = text
        return [text_tensor("text_output", [text])]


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
        inputs.check_parameters(triton_request.parameters(), arrays, self.fields)
        inputs.require_one_row(arrays["text_input"])
        [prompt] = inputs.tokenize(self.tokenizer, self.prompt_options, arrays["text_input"])
        request, echo = self.parse(np.array(prompt, np.int32), arrays)
        self.submit(self._connected_engine(), request, TextReply(triton_request, request, echo, self))

    def _connected_engine(self) -> EngineClient:
        """Connects at the first request, since models load in any order, and again after the core is reloaded."""
        if self.engine:
            if not self.engine.failure:
                return self.engine
            self.engine.close()
        name = self.bls_options.tensorrt_llm_model_name
        for folder in rendezvous.model_folders(name):
            with contextlib.suppress(OSError):
                self.engine = EngineClient.connect(folder, self.outbox.deliver)
                return self.engine
        raise EngineError(f"the engine of the model {name!r} (tensorrt_llm_model_name) is not running")

    def finalize(self) -> None:
        if self.engine:
            self.engine.close()
        self.outbox.close()
