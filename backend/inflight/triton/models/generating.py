"""What `tensorrt_llm` and `tensorrt_llm_bls` share: `execute` hands requests over, and other threads answer them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from inflight.errors import RequestError
from inflight.executor.client import EngineClient
from inflight.request import FinishReason, Request
from inflight.triton import inputs
from inflight.triton.fields import Field, Summary
from inflight.triton.models.base import FINAL, Scalars, Settings, error_response, input_arrays
from inflight.triton.options import ResponseOptions
from inflight.triton.outbox import Outbox, Reply


class TritonReply(Reply):
    """Answers through a Triton response sender. A subclass makes the outputs that carry the tokens."""

    def __init__(self, triton_request: Any, request: Request, echo: bool) -> None:
        super().__init__(request.id, request.stream)
        self.prompt = np.frombuffer(request.prompt, np.int32)
        self.echo = echo and not request.stream
        self._wanted = set(triton_request.requested_output_names())
        self._sender = triton_request.get_response_sender()
        self._scalars = Scalars()

    @abstractmethod
    def outputs(self, tokens: list[int], summary: Summary) -> list[Any]: ...

    def send(self, tokens: list[int], reason: FinishReason | None) -> None:
        summary = Summary(reason or "", len(self.prompt), len(tokens))
        outputs = self.outputs(tokens, summary) + self.scalars(summary._asdict().items())
        self._sender.send(pb_utils.InferenceResponse(outputs), FINAL if reason else 0)

    def scalars(self, values: Iterable[tuple[str, Any]]) -> list[Any]:
        """The tensors of those outputs that the client asked for."""
        return [self._scalars.tensor(name, value) for name, value in values if name in self._wanted]

    def fail(self, error: Exception) -> None:
        self._sender.send(error_response(error), FINAL)

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()


class GeneratingModel(ABC):
    """One code path serves decoupled and plain mode: in both, a response may follow after `execute` returns."""

    fields: Mapping[str, Field]
    stream_input: str
    engine: EngineClient | None = None

    def open_outbox(self, settings: Settings) -> None:
        self.settings = settings
        self.options = settings.options(ResponseOptions)
        self.outbox = Outbox(self.options, self.cancel)

    @abstractmethod
    def accept(self, triton_request: Any, arrays: inputs.Inputs) -> None:
        """Submits the request, or raises."""

    def execute(self, requests: list[Any]) -> None:
        for triton_request in requests:
            try:
                arrays = input_arrays(triton_request)
                inputs.refuse_unsupported(arrays, self.fields)
                self.accept(triton_request, arrays)
            except Exception as error:  # whatever went wrong, this request gets its one last response
                triton_request.get_response_sender().send(error_response(error), FINAL)

    def parse(self, prompt: np.ndarray, arrays: inputs.Inputs) -> tuple[Request, bool]:
        """The engine's request, and whether the answer repeats the prompt."""
        stream = inputs.flag(arrays, self.stream_input)
        if stream and not self.settings.decoupled:
            raise RequestError(f"streaming needs decoupled_mode to be true in the model {self.settings.name!r}")
        exclude = inputs.flag(arrays, "exclude_input_in_output", self.options.exclude_input_in_output)
        return inputs.engine_request(prompt, arrays, self.fields, stream), not exclude

    def submit(self, engine: EngineClient, request: Request, reply: Reply) -> None:
        self.outbox.add(reply)
        try:
            engine.submit(request)
        except Exception:
            self.outbox.discard(reply)
            raise

    def cancel(self, request_id: int) -> None:
        if self.engine:
            self.engine.cancel(request_id)
