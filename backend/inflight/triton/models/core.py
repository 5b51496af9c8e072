"""`tensorrt_llm`: token ids in, token ids out. It owns the engine's process."""

import contextlib
import shutil
import time
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from inflight.errors import RequestError
from inflight.executor.client import EngineProcess
from inflight.options import EngineOptions
from inflight.request import Request
from inflight.triton import inputs, rendezvous
from inflight.triton.fields import CORE_FIELDS, Summary
from inflight.triton.handoff import Handoff, Receipt, ReceiptListener
from inflight.triton.models.base import FINAL, Settings, load_errors
from inflight.triton.models.generating import GeneratingModel, TritonReply
from inflight.triton.models.metrics import Metrics
from inflight.triton.options import CORE, PREPROCESSING, InertOptions, MetricsOptions, TokenizerOptions
from inflight_postprocessing import PROMPT_CONTEXT, StreamState


class IdsReply(TritonReply):
    def __init__(self, triton_request: Any, request: Request, echo: bool) -> None:
        super().__init__(triton_request, request, echo)
        self.name = triton_request.request_id()

    def outputs(self, tokens: list[int], summary: Summary) -> list[Any]:
        ids = np.array([[self.prompt.tolist() + tokens if self.echo else tokens]], np.int32)
        return [pb_utils.Tensor("output_ids", ids), *self.scalars([("sequence_length", ids.size)])]


class EnsembleReply(IdsReply):
    """Its responses go on to `postprocessing`, which alone sees whether the client has left."""

    paced = True

    def __init__(self, triton_request: Any, request: Request, echo: bool, key: int, check_period: float) -> None:
        super().__init__(triton_request, request, echo)
        self.state: StreamState | None = None
        self._key = key
        self._stop = request.params.stop
        self._check_period = check_period
        self._checked = self.arrival

    def is_cancelled(self) -> bool:
        self.sees_cancellation = False  # the ensemble passes on only a cancellation that preceded this step
        return super().is_cancelled()

    def outputs(self, tokens: list[int], summary: Summary) -> list[Any]:
        now = time.monotonic()
        # The look costs `postprocessing` a round trip, and merged tokens mean that it is the bottleneck.
        check = now - self._checked >= self._check_period and (len(tokens) == 1 or self.chunks % 4 == 0)
        if check:
            self._checked = now
        context = [] if self.state else self.prompt[-PROMPT_CONTEXT:].tolist()
        echoed = len(self.prompt) if self.echo else 0
        handoff = msgspec.msgpack.encode(
            Handoff(self._key, self.id, summary, check, self._stop, echoed, context, self.state)
        )
        return [*super().outputs(tokens, summary), pb_utils.Tensor("handoff", np.frombuffer(handoff, np.uint8)[None])]


class TritonPythonModel(GeneratingModel):
    fields = CORE_FIELDS
    stream_input = "streaming"
    engine: EngineProcess

    def initialize(self, args: Mapping[str, str]) -> None:
        with load_errors(), contextlib.ExitStack() as cleanup:
            settings = Settings(args)
            settings.report_unused(CORE, InertOptions)
            settings.inherit(PREPROCESSING, TokenizerOptions)  # stop words are matched with the prompts' tokenizer
            options = settings.options(EngineOptions)
            stats_period = settings.options(MetricsOptions).stats_check_period_ms / 1000

            self._key = rendezvous.create_folder(settings.name)
            folder = rendezvous.folder_of(self._key)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            self.open_outbox(settings)
            cleanup.callback(self.outbox.close)
            cleanup.callback(ReceiptListener(self._key, self._on_receipt).close)
            self.engine = EngineProcess(options, folder, self.outbox.deliver, stats_period)
            cleanup.callback(self.engine.close)
            cleanup.callback(Metrics(settings, self.engine, stats_period).close)
            self._cleanup = cleanup.pop_all()

    def accept(self, triton_request: Any, arrays: inputs.Inputs) -> None:
        if inputs.flag(arrays, "stop"):
            self._stop(triton_request)
            return
        in_ensemble = inputs.flag(arrays, "postprocess")
        if not in_ensemble:  # `preprocessing` has checked them against the ensemble's names
            inputs.check_parameters(triton_request.parameters(), arrays, self.fields)
        request, echo = self.parse(inputs.core_prompt(arrays), arrays)
        if in_ensemble and "handoff" in triton_request.requested_output_names():
            period = self.options.cancellation_check_period_ms / 1000
            self.submit(self.engine, request, EnsembleReply(triton_request, request, echo, self._key, period))
        else:
            self.submit(self.engine, request, IdsReply(triton_request, request, echo))

    def _stop(self, triton_request: Any) -> None:
        name = triton_request.request_id()
        if not name:
            raise RequestError("a request with stop set needs the id of the request to cancel")
        for reply in self.outbox.replies():
            if isinstance(reply, IdsReply) and reply.name == name:
                self.cancel(reply.id)
        triton_request.get_response_sender().send(pb_utils.InferenceResponse([]), FINAL)

    def _on_receipt(self, receipt: Receipt) -> None:
        reply = self.outbox.get(receipt.id)
        if isinstance(reply, EnsembleReply):
            reply.state = receipt.state
            self.outbox.acknowledge(reply)
            if receipt.cancelled:
                self.cancel(reply.id)

    def finalize(self) -> None:
        self._cleanup.close()
