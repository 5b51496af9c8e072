"""What `tensorrt_llm` and `tensorrt_llm_bls` share: `execute` hands requests over, and other threads answer them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from inflight.errors import RequestError
from inflight.executor.client import EngineClient
from inflight.executor.wire import Interrupt
from inflight.params import SamplingParams
from inflight.request import Finish, Request
from inflight.triton import inputs, outputs
from inflight.triton.fields import Field
from inflight.triton.models.base import FINAL, Scalars, Settings, error_response, input_arrays
from inflight.triton.models.shared_memory import SharedMemory
from inflight.triton.options import ResponseOptions
from inflight.triton.outbox import Outbox
from inflight.triton.reply import Chunk, Reply, Track
from inflight.triton.tracks import make_tracks


class TritonReply(Reply):
    """Answers through a Triton response sender. A subclass makes the outputs that carry the tokens."""

    def __init__(self, model: "GeneratingModel", triton_request: Any, tracks: list[Track], stream: bool) -> None:
        super().__init__(tracks, stream, triton_request.request_id())
        self._model = model
        self._wanted = set(triton_request.requested_output_names())
        self._sender = triton_request.get_response_sender()
        self._scalars = Scalars()

    @abstractmethod
    def tensors(self, chunk: Chunk, sequences: list[list[int]], summary: dict[str, int | str]) -> list[Any]: ...

    def send(self, chunk: Chunk) -> None:
        sequences = chunk.sequences
        tensors = self.tensors(chunk, sequences, outputs.summary(chunk, sequences))
        flags = FINAL if chunk.last else 0
        if not (chunk.details or chunk.track.perf_metrics):
            self._sender.send(pb_utils.InferenceResponse(tensors), flags)
            return
        model = self._model
        arrays = outputs.detail_arrays(chunk, model.vocab_size, model.logits_dtype)
        arrays = {name: array for name, array in arrays.items() if name in self._wanted}
        tensors += [pb_utils.Tensor(name, array) for name, array in arrays.items()]
        with model.shared_memory.room_for(arrays):
            self._sender.send(pb_utils.InferenceResponse(tensors), flags)
            tensors.clear()  # they hold their shared memory

    def scalars(self, values: Mapping[str, int | str]) -> list[Any]:
        """The tensors of those outputs that the client asked for."""
        return [self._scalars.tensor(name, value) for name, value in values.items() if name in self._wanted]

    def fail(self, error: Exception) -> None:
        self._sender.send(error_response(error), FINAL)

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()


class GeneratingModel(ABC):
    """One code path serves decoupled and plain mode: in both, a response may follow after `execute` returns."""

    fields: Mapping[str, Field]
    stream_input: str
    engine: EngineClient | None = None
    vocab_size: int

    def open_outbox(self, settings: Settings) -> None:
        self.settings = settings
        self.options = settings.options(ResponseOptions)
        self.logits_dtype = np.float16 if settings.output_types.get("context_logits") == "TYPE_FP16" else np.float32
        self.shared_memory = SharedMemory()
        self.outbox = Outbox(self.options, self._cancel)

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

    def parse(
        self, prompts: list[np.ndarray], arrays: inputs.Inputs, fields: Mapping[str, Field], from_text: bool
    ) -> tuple[list[Track], bool]:
        """The request's tracks, and whether it streams."""
        stream = inputs.flag(arrays, self.stream_input)
        echo = not self.options.exclude_input_in_output
        tracks = make_tracks(prompts, arrays, fields, echo, self.vocab_size if from_text else None)
        if not self.settings.decoupled and (stream or len(tracks) > 1):
            cause = "streaming" if stream else "a batch of prompts" if len(prompts) > 1 else "num_return_sequences"
            raise RequestError(f"{cause} needs decoupled_mode to be true in the model {self.settings.name!r}")
        if stream:
            for track in tracks:
                track.echo = False
        return tracks, stream

    def submit(self, engine: EngineClient, reply: Reply) -> None:
        self.outbox.add(reply)
        try:
            engine.submit([Request(t.id, t.prompt.tobytes(), t.params, reply.stream) for t in reply.tracks])
        except Exception:
            self.outbox.discard(reply)
            raise

    def stop(self, engine: EngineClient, triton_request: Any) -> None:
        """Cancels the requests that have this one's id, whichever model they came through."""
        if not (name := triton_request.request_id()):
            raise RequestError("a request with stop set needs the id of the request to cancel")
        engine.interrupt(name)

    def on_interrupt(self, interrupt: Interrupt) -> None:
        for reply in self.outbox.replies():
            if reply.name == interrupt.name and reply.arrival <= interrupt.time:
                self.outbox.cancel(reply)

    def _cancel(self, request_ids: list[int]) -> None:
        if self.engine:
            self.engine.cancel(request_ids)


def stop_answer() -> Chunk:
    """What a text model sends for a request with `stop` set: no text."""
    return Chunk(Track(0, np.empty(0, np.int32), SamplingParams()), [], None, Finish(0, "cancelled", []), True)
