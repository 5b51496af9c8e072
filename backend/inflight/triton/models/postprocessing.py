"""`postprocessing`: token ids to text. It keeps nothing between calls; see `inflight.triton.handoff`."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from inflight.errors import RequestError
from inflight.triton.fields import POST_ECHOES
from inflight.triton.handoff import Handoff, Receipt, ReceiptSender
from inflight.triton.inputs import Inputs
from inflight.triton.models.base import (
    FINAL,
    Scalars,
    Settings,
    error_response,
    input_arrays,
    load_decoder,
    load_errors,
    text_tensor,
)
from inflight.triton.options import POSTPROCESSING
from inflight_postprocessing import StreamState, TextStream, decode

_HANDOFF = msgspec.msgpack.Decoder(Handoff)


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with load_errors():
            settings = Settings(args)
            settings.report_unused(POSTPROCESSING)
            self._tokenizer, self._skip = load_decoder(settings)
        self._alone = settings.instances == 1
        self._receipts = ReceiptSender()
        self._scalars = Scalars()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            arrays = input_arrays(request)
            if "HANDOFF" in arrays:
                return self._continue(request, arrays)
            texts = [decode(self._tokenizer, ids, self._skip) for ids in _sequences(arrays)]
            return pb_utils.InferenceResponse([text_tensor("OUTPUT", texts), *_echoes(arrays)])
        except msgspec.DecodeError as error:
            return error_response(RequestError(f"HANDOFF did not come from tensorrt_llm: {error}"))
        except Exception as error:  # whatever went wrong, it concerns this request only
            return error_response(error)

    def _continue(self, request: Any, arrays: Inputs) -> Any:
        """The response, or None if it has been sent."""
        handoff = _HANDOFF.decode(arrays["HANDOFF"].tobytes())
        texts, state = self._decode(handoff)
        summary = [self._scalars.tensor(name, value) for name, value in handoff.summary.items()]
        response = pb_utils.InferenceResponse([text_tensor("OUTPUT", texts), *summary])
        if handoff.last:
            return response
        # A cancelled stream still gets its text: an error here would end the ensemble while `tensorrt_llm` runs on,
        # and Triton would never release the request.
        cancelled = handoff.check_cancelled and request.is_cancelled()
        if not self._alone:  # another instance may get the next chunk, so this one must be out before the receipt
            request.get_response_sender().send(response, FINAL)
        self._receipts.send(handoff.key, Receipt(handoff.id, cancelled, state))
        return response if self._alone else None

    def _decode(self, handoff: Handoff) -> tuple[list[str], StreamState]:
        prefix = decode(self._tokenizer, handoff.echoed, self._skip) if handoff.echoed else ""
        texts = []
        for ids in handoff.sequences:
            stream = TextStream(self._tokenizer, handoff.context, handoff.stop, self._skip)
            if handoff.state:
                stream.state = handoff.state
            texts.append(prefix + stream.push(ids, last=bool(handoff.summary["finish_reason"])))
        return texts, stream.state

    def finalize(self) -> None:
        self._scalars.clear()


def _echoes(arrays: Inputs) -> list[Any]:
    """One that was not sent comes back as a single 0."""
    return [
        pb_utils.Tensor(f"OUT_{name}", np.array(arrays.get(name, 0), np.float32, ndmin=len(dims) + 1))
        for name, _, dims, *_ in POST_ECHOES
    ]


def _sequences(arrays: Inputs) -> list[list[int]]:
    """One list of ids for each beam of each row."""
    if "TOKENS_BATCH" not in arrays:
        raise RequestError("TOKENS_BATCH is required")
    rows, beams, width = arrays["TOKENS_BATCH"].shape
    lengths = arrays["SEQUENCE_LENGTH"] if "SEQUENCE_LENGTH" in arrays else np.full((rows, beams), width)
    if lengths.shape != (rows, beams) or not ((lengths >= 0) & (lengths <= width)).all():
        raise RequestError(f"SEQUENCE_LENGTH must hold {rows} x {beams} lengths of 0 to {width}, to fit TOKENS_BATCH")
    padded = arrays["TOKENS_BATCH"].reshape(rows * beams, width).tolist()
    sequences = [ids[:length] for ids, length in zip(padded, lengths.flat, strict=True)]
    if any(token < 0 for ids in sequences for token in ids):
        raise RequestError("TOKENS_BATCH holds a negative token id")
    return sequences
