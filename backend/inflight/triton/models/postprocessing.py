"""`postprocessing`: token ids to text. It keeps nothing between calls; see `inflight.triton.handoff`."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from inflight.errors import OptionError, RequestError
from inflight.triton.handoff import Handoff, Receipt, ReceiptSender
from inflight.triton.inputs import Inputs
from inflight.triton.models.base import (
    Scalars,
    Settings,
    error_response,
    input_arrays,
    load_decoder,
    load_errors,
    text_tensor,
)
from inflight.triton.options import POSTPROCESSING, InertPostprocessingOptions
from inflight_postprocessing import TextStream, decode

_HANDOFF = msgspec.msgpack.Decoder(Handoff)


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with load_errors():
            settings = Settings(args)
            settings.report_unused(POSTPROCESSING, InertPostprocessingOptions)
            if settings.instances != 1:
                raise OptionError(f"{settings.name} must have one instance: with more, Triton can reorder a stream")
            self._tokenizer, self._skip = load_decoder(settings)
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
            return pb_utils.InferenceResponse([text_tensor("OUTPUT", texts)])
        except msgspec.DecodeError as error:
            return error_response(RequestError(f"HANDOFF did not come from tensorrt_llm: {error}"))
        except Exception as error:  # whatever went wrong, it concerns this request only
            return error_response(error)

    def _continue(self, request: Any, arrays: Inputs) -> Any:
        handoff = _HANDOFF.decode(arrays["HANDOFF"].tobytes())
        ids = arrays["TOKENS_BATCH"].ravel().tolist()
        stream = TextStream(self._tokenizer, handoff.context, handoff.stop, self._skip)
        if handoff.state:
            stream.state = handoff.state
        text = decode(self._tokenizer, ids[: handoff.echoed], self._skip) if handoff.echoed else ""
        text += stream.push(ids[handoff.echoed :])
        if handoff.summary.finish_reason:
            text += stream.flush()
        else:
            # A cancelled stream still gets its text: an error here would end the ensemble while `tensorrt_llm` runs
            # on, and Triton would never release the request.
            cancelled = handoff.check_cancelled and request.is_cancelled()
            self._receipts.send(handoff.key, Receipt(handoff.id, cancelled, stream.state))
        summary = [self._scalars.tensor(name, value) for name, value in handoff.summary._asdict().items()]
        return pb_utils.InferenceResponse([text_tensor("OUTPUT", [text]), *summary])

    def finalize(self) -> None:
        self._scalars.clear()


def _sequences(arrays: Inputs) -> list[list[int]]:
    """One list of ids for each beam of each row."""
    rows, beams, width = arrays["TOKENS_BATCH"].shape
    lengths = arrays["SEQUENCE_LENGTH"] if "SEQUENCE_LENGTH" in arrays else np.full((rows, beams), width)
    if lengths.shape != (rows, beams) or not ((lengths >= 0) & (lengths <= width)).all():
        raise RequestError(f"SEQUENCE_LENGTH must hold {rows} x {beams} lengths of 0 to {width}, to fit TOKENS_BATCH")
    padded = arrays["TOKENS_BATCH"].reshape(rows * beams, width).tolist()
    sequences = [ids[:length] for ids, length in zip(padded, lengths.flat, strict=True)]
    if any(token < 0 for ids in sequences for token in ids):
        raise RequestError("TOKENS_BATCH holds a negative token id")
    return sequences
