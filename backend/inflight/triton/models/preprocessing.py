"""`preprocessing`: text to token ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from inflight.triton import inputs
from inflight.triton.fields import PRE_FIELDS, TEXT_FIELDS
from inflight.triton.models.base import Settings, error_response, input_arrays, load_errors
from inflight.triton.options import PREPROCESSING, PromptOptions, TokenizerOptions
from inflight_preprocessing import encode, load_tokenizer, named_token_id, pack_words


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with load_errors():
            settings = Settings(args)
            settings.report_unused(PREPROCESSING)
            self._options = settings.options(PromptOptions)
            location = settings.options(TokenizerOptions).tokenizer_dir
            self._tokenizer = load_tokenizer(location)
            end_id, pad_id = (named_token_id(location, self._tokenizer, name) for name in ("eos_token", "pad_token"))
            self._end_id = -1 if end_id is None else end_id
            self._pad_id = max(self._end_id, 0) if pad_id is None else pad_id

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            arrays = input_arrays(request)
            inputs.check_parameters(request.parameters(), arrays, TEXT_FIELDS)
            inputs.refuse_unsupported(arrays, PRE_FIELDS)
            wanted = request.requested_output_names()
            outputs = self._outputs(arrays)
            return pb_utils.InferenceResponse(
                [pb_utils.Tensor(n, array) for n, array in outputs.items() if n in wanted]
            )
        except Exception as error:  # whatever went wrong, it concerns this request only
            return error_response(error)

    def _outputs(self, arrays: inputs.Inputs) -> dict[str, np.ndarray]:
        prompts = inputs.tokenize(self._tokenizer, self._options, arrays["QUERY"])
        rows = len(prompts)
        lengths = np.array([[len(prompt)] for prompt in prompts], np.int32)
        ids = np.full((rows, lengths.max()), self._pad_id, np.int32)
        for row, prompt in zip(ids, prompts, strict=True):
            row[: len(prompt)] = prompt
        no_words = np.empty((rows, 2, 0), np.int32)
        outputs = {
            "INPUT_ID": ids,
            "REQUEST_INPUT_LEN": lengths,
            "STOP_WORDS_IDS": self._word_lists(arrays["STOP_WORDS_DICT"]) if "STOP_WORDS_DICT" in arrays else no_words,
            "BAD_WORDS_IDS": no_words,
            "EMBEDDING_BIAS": np.empty((rows, 0), np.float32),
            "OUT_END_ID": arrays.get("END_ID", np.full((rows, 1), self._end_id, np.int32)),
            "OUT_PAD_ID": arrays.get("PAD_ID", np.full((rows, 1), self._pad_id, np.int32)),
            "POSTPROCESS": np.ones((rows, 1), bool),
        }
        if "REQUEST_OUTPUT_LEN" in arrays:
            outputs["REQUEST_OUTPUT_LEN"] = arrays["REQUEST_OUTPUT_LEN"]
        return outputs

    def _word_lists(self, rows: np.ndarray) -> np.ndarray:
        return pack_words([encode(self._tokenizer, list(inputs.stop_words(row)), False) for row in rows])
