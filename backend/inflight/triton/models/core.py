"""`tensorrt_llm`: token ids in, token ids out. It owns the engine's process."""

import contextlib
import shutil
import time
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from inflight.executor.client import EngineProcess, Listener
from inflight.options import EngineOptions
from inflight.triton import inputs, rendezvous
from inflight.triton.fields import CORE_FIELDS
from inflight.triton.handoff import Handoff, Receipt, ReceiptListener
from inflight.triton.models.base import FINAL, Settings, load_errors
from inflight.triton.models.generating import GeneratingModel, TritonReply, stop_answer
from inflight.triton.models.metrics import Metrics, Usages
from inflight.triton.options import CORE, PREPROCESSING, InertOptions, MetricsOptions, TokenizerOptions
from inflight.triton.outputs import padded
from inflight.triton.reply import Chunk, Track
from inflight_postprocessing import PROMPT_CONTEXT, StreamState


class IdsReply(TritonReply):
    def tensors(self, chunk: Chunk, sequences: list[list[int]], summary: dict[str, int | str]) -> list[Any]:
        ids = [chunk.track.prompt.tolist() + beam for beam in sequences] if chunk.track.echo else sequences
        if len(ids) == 1:
            lengths = self.scalars({"sequence_length": len(ids[0])})
        else:
            lengths = [pb_utils.Tensor("sequence_length", np.array([list(map(len, ids))], np.int32))]
        return [pb_utils.Tensor("output_ids", padded(ids, np.int32)), *lengths, *self.scalars(summary)]


class EnsembleReply(TritonReply):
    """Its responses go on to `postprocessing`, which alone sees whether the client has left."""

    paced = True

    def __init__(self, model: "TritonPythonModel", triton_request: Any, tracks: list[Track], stream: bool) -> None:
        super().__init__(model, triton_request, tracks, stream)
        self._key = model.key
        self._check_period = model.options.cancellation_check_period_ms / 1000
        self._checked = self.arrival
        self._states: dict[Track, StreamState] = {}
        self._sent = tracks[0]  # whose chunk awaits the receipt

    def is_cancelled(self) -> bool:
        self.sees_cancellation = False  # the ensemble passes on only a cancellation that preceded this step
        return super().is_cancelled()

    def tensors(self, chunk: Chunk, sequences: list[list[int]], summary: dict[str, int | str]) -> list[Any]:
        track = self._sent = chunk.track
        now = time.monotonic()
        # The look costs `postprocessing` a round trip, and merged tokens mean that it is the bottleneck.
        check = now - self._checked >= self._check_period and (len(chunk.tokens) <= 1 or self.chunks % 4 == 0)
        if check:
            self._checked = now
        state = self._states.get(track)
        context = [] if state else track.prompt[-PROMPT_CONTEXT:].tolist()
        echoed, stop = track.prompt.tolist() if track.echo else [], track.params.stop
        handoff = Handoff(self._key, self.id, summary, chunk.last, check, stop, sequences, echoed, context, state)
        return [pb_utils.Tensor("handoff", np.frombuffer(msgspec.msgpack.encode(handoff), np.uint8)[None])]

    def resume(self, state: StreamState) -> None:
        if self._sent.params.beam_width == 1:
            self._states[self._sent] = state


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

            self.key = rendezvous.create_folder(settings.name)
            folder = rendezvous.folder_of(self.key)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            self.open_outbox(settings)
            cleanup.callback(self.outbox.close)
            cleanup.callback(ReceiptListener(self.key, self._on_receipt).close)
            usages = Usages()
            listener = Listener(self.outbox.deliver, self.on_interrupt, usages.extend)
            self.engine = EngineProcess(options, folder, listener, stats_period)
            self.vocab_size = self.engine.info.vocab_size
            cleanup.callback(self.engine.close)
            static = options.batching_strategy == "v1"
            cleanup.callback(Metrics(settings, self.engine, usages, static, stats_period).close)
            self._cleanup = cleanup.pop_all()

    def accept(self, triton_request: Any, arrays: inputs.Inputs) -> None:
        from_text = inputs.flag(arrays, "postprocess")
        in_ensemble = from_text and "handoff" in triton_request.requested_output_names()
        if inputs.flag(arrays, "stop"):
            self.stop(self.engine, triton_request)
            if in_ensemble:
                answer = stop_answer()
                EnsembleReply(self, triton_request, [answer.track], False).send(answer)
            else:
                triton_request.get_response_sender().send(pb_utils.InferenceResponse([]), FINAL)
            return
        if not from_text:  # `preprocessing` has checked them against the ensemble's names
            inputs.check_parameters(triton_request.parameters(), arrays, self.fields)
        tracks, stream = self.parse(inputs.core_prompts(arrays), arrays, self.fields, from_text)
        self.submit(self.engine, (EnsembleReply if in_ensemble else IdsReply)(self, triton_request, tracks, stream))

    def _on_receipt(self, receipt: Receipt) -> None:
        reply = self.outbox.get(receipt.id)
        if isinstance(reply, EnsembleReply):
            reply.resume(receipt.state)
            self.outbox.acknowledge(reply)
            if receipt.cancelled:
                self.outbox.cancel(reply)

    def finalize(self) -> None:
        self._cleanup.close()
