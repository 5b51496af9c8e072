"""`preprocessing`: text to token ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from inflight.params import MAX_BAD_WORDS, MAX_STOP_WORDS
from inflight.triton import inputs
from inflight.triton.fields import PRE_FIELDS, PRE_TO_CORE, TEXT_FIELDS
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
            wanted = set(request.requested_output_names())
            outputs = self._outputs(arrays)
            if wanted != PRE_TO_CORE.keys():  # the caller is not the ensemble
                outputs = self._chaining_outputs(arrays, outputs["INPUT_ID"]) | outputs
            return pb_utils.InferenceResponse([pb_utils.Tensor(n, outputs[n]) for n in wanted & outputs.keys()])
        except Exception as error:  # whatever went wrong, it concerns this request only
            return error_response(error)

    def _outputs(self, arrays: inputs.Inputs) -> dict[str, np.ndarray]:
        prompts = inputs.tokenize(self._tokenizer, self._options, arrays["QUERY"])
        rows = len(prompts)
        lengths = np.array([[len(prompt)] for prompt in prompts], np.int32)
        ids = np.full((rows, lengths.max()), arrays.get("PAD_ID", self._pad_id), np.int32)
        for row, prompt in zip(ids, prompts, strict=True):
            row[: len(prompt)] = prompt
        outputs = {"INPUT_ID": ids, "REQUEST_INPUT_LEN": lengths, "POSTPROCESS": np.ones((rows, 1), bool)}
        words, weights = arrays.get("EMBEDDING_BIAS_WORDS"), arrays.get("EMBEDDING_BIAS_WEIGHTS")
        bias = inputs.word_bias(self._tokenizer, words, weights)
        return outputs if bias is None else outputs | {"EMBEDDING_BIAS": bias}

    def _chaining_outputs(self, arrays: inputs.Inputs, ids: np.ndarray) -> dict[str, np.ndarray]:
        rows = len(ids)
        outputs = {
            "STOP_WORDS_IDS": self._word_lists(arrays, "STOP_WORDS_DICT", MAX_STOP_WORDS),
            "BAD_WORDS_IDS": self._word_lists(arrays, "BAD_WORDS_DICT", MAX_BAD_WORDS),
            "EMBEDDING_BIAS": np.empty((rows, 0), np.float32),
            "OUT_END_ID": arrays.get("END_ID", np.full((rows, 1), self._end_id, np.int32)),
            "OUT_PAD_ID": arrays.get("PAD_ID", np.full((rows, 1), self._pad_id, np.int32)),
        }
        if "REQUEST_OUTPUT_LEN" in arrays:
            outputs["REQUEST_OUTPUT_LEN"] = arrays["REQUEST_OUTPUT_LEN"]
        if "PROMPT_TABLE_EXTRA_ID" in arrays:
            # Text holds no virtual token, so every token is marked, and the id still keeps prefixes apart.
            outputs["OUT_PROMPT_TABLE_EXTRA_IDS"] = arrays["PROMPT_TABLE_EXTRA_ID"].repeat(ids.shape[1], axis=1)
        return outputs

    def _word_lists(self, arrays: inputs.Inputs, name: str, most: int) -> np.ndarray:
        if name not in arrays:
            return np.empty((len(arrays["QUERY"]), 2, 0), np.int32)
        return pack_words([encode(self._tokenizer, inputs.words(name, row, most), False) for row in arrays[name]])
