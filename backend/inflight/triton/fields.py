"""Every tensor of the five models, declared once. The configurations, the parser and the docs all read this.

To expose a new field of SamplingParams, give its Field a `param` in place of `neutral`.
"""

from dataclasses import dataclass
from typing import NamedTuple

SAME = "="


class Tensor(NamedTuple):
    name: str
    type: str
    dims: tuple[int, ...] = (1,)  # without the batch dimension
    required: bool = False


@dataclass(frozen=True)
class Field:
    """One input of a request.

    Attributes:
        text: Its name in `ensemble` and `tensorrt_llm_bls`.
        core: Its name in `tensorrt_llm`, or SAME.
        pre: Its name in `preprocessing`, if the ensemble sends it there.
        param: The field of SamplingParams that it sets.
        neutral: Set for a feature that inflight lacks: the values that ask for nothing. Others are refused.
    """

    text: str | None
    core: str | None
    type: str
    dims: tuple[int, ...] = (1,)
    pre: str | None = None
    param: str | None = None
    neutral: tuple[object, ...] | None = None
    required: bool = False
    help: str = ""

    @property
    def core_name(self) -> str | None:
        return self.text if self.core == SAME else self.core

    @property
    def accepted(self) -> str:
        """The neutral values, in words."""
        if self.is_word_list:
            return "a list without words"
        return " or ".join('""' if value == b"" else str(value).lower() for value in self.neutral or ())

    @property
    def is_word_list(self) -> bool:
        return self.dims == (2, -1)


_ANY, _TABLE = (-1,), (-1, -1)
_BEAMS_ONLY = "Any value is accepted: it concerns only beam search."
_ALWAYS = "Any value is accepted: the count is always returned."

# fmt: off
FIELDS = (
    Field("text_input", None, "STRING", pre="QUERY", required=True, help="The prompt. No chat template is applied."),
    Field(None, "input_ids", "INT32", _ANY, required=True, help="The prompt's token ids."),
    Field(None, "input_lengths", "INT32", help="How many of `input_ids` count. Default: all."),
    Field("max_tokens", "request_output_len", "INT32", param="max_tokens", required=True, help="New tokens at most."),
    Field("stream", "streaming", "BOOL", help="Send tokens as they come. Needs `decoupled_mode`."),
    Field("temperature", SAME, "FP32", param="temperature", help="Above 0 samples; 0 is greedy."),
    Field("top_k", "runtime_top_k", "INT32", param="top_k", help="Keep the k likeliest tokens; 0 keeps all."),
    Field("top_p", "runtime_top_p", "FP32", param="top_p", help="Then keep this much probability; 0 keeps all."),
    Field("seed", SAME, "UINT64", param="seed", help="Makes sampling repeatable. Default: a fresh one."),
    Field("random_seed", SAME, "UINT64", param="seed", help="The older name of `seed`."),
    Field("end_id", SAME, "INT32", param="end_id", help="Ends generation. Default: the model's EOS ids; -1 for none."),
    Field("stop_words", SAME, "STRING", _ANY, param="stop", help="Strings that end generation. `\"\"` is ignored."),
    Field(None, "stop_words_list", "INT32", (2, -1), param="stop_token_ids", help="Id sequences that end generation."),
    Field("exclude_input_in_output", SAME, "BOOL", help="Overrides the option of this name."),
    Field(None, "stop", "BOOL", help="Cancels the open requests that have this request's id."),
    Field(None, "postprocess", "BOOL", help="Set by `preprocessing`: the responses pass through `postprocessing`."),
    Field("pad_id", SAME, "INT32", help="Any value is accepted: no output is padded."),
    Field("return_num_input_tokens", SAME, "BOOL", help=_ALWAYS),
    Field("return_num_output_tokens", SAME, "BOOL", help=_ALWAYS),
    Field("length_penalty", "len_penalty", "FP32", help=_BEAMS_ONLY),
    Field(None, "early_stopping", "BOOL", help=_BEAMS_ONLY),
    Field(None, "beam_search_diversity_rate", "FP32", help=_BEAMS_ONLY),

    Field("beam_width", SAME, "INT32", neutral=(1,)),
    Field("num_return_sequences", SAME, "INT32", neutral=(1,)),
    Field("repetition_penalty", SAME, "FP32", neutral=(1,)),
    Field("presence_penalty", SAME, "FP32", neutral=(0,)),
    Field("frequency_penalty", SAME, "FP32", neutral=(0,)),
    Field("min_length", SAME, "INT32", neutral=(0, 1)),
    Field("min_tokens", SAME, "INT32", neutral=(0, 1)),
    Field("bad_words", None, "STRING", _ANY, pre="BAD_WORDS_DICT", neutral=(b"",)),
    Field(None, "bad_words_list", "INT32", (2, -1), neutral=(0, -1)),
    Field("embedding_bias_words", None, "STRING", _ANY, pre="EMBEDDING_BIAS_WORDS", neutral=(b"",)),
    Field("embedding_bias_weights", None, "FP32", _ANY, pre="EMBEDDING_BIAS_WEIGHTS", neutral=(0,)),
    Field(None, "embedding_bias", "FP32", _ANY, neutral=(0,)),
    Field(None, "runtime_top_p_decay", "FP32", neutral=(1,)),
    Field(None, "runtime_top_p_min", "FP32", neutral=()),
    Field(None, "runtime_top_p_reset_ids", "INT32", neutral=(-1,)),
    Field("return_log_probs", SAME, "BOOL", neutral=(False,)),
    Field("return_context_logits", SAME, "BOOL", neutral=(False,)),
    Field("return_generation_logits", SAME, "BOOL", neutral=(False,)),
    Field("return_perf_metrics", SAME, "BOOL", neutral=(False,)),
    Field("guided_decoding_guide_type", SAME, "STRING", neutral=(b"",)),
    Field("guided_decoding_guide", SAME, "STRING", neutral=(b"",)),
    Field("lora_task_id", SAME, "UINT64", neutral=()),
    Field("lora_weights", SAME, "FP16", _TABLE, neutral=()),
    Field("lora_config", SAME, "INT32", (-1, 3), neutral=()),
    Field("prompt_embedding_table", SAME, "FP16", _TABLE, neutral=()),
    Field("prompt_vocab_size", SAME, "INT32", neutral=(0,)),
    Field("prompt_table_extra_id", None, "UINT64", pre="PROMPT_TABLE_EXTRA_ID", neutral=(0,)),
    Field(None, "prompt_table_extra_ids", "UINT64", _ANY, neutral=(0,)),
    Field("num_draft_tokens", SAME, "INT32", neutral=(0,)),
    Field("use_draft_logits", SAME, "BOOL", neutral=(False,)),
    Field(None, "draft_input_ids", "INT32", _ANY, neutral=()),
    Field(None, "draft_logits", "FP32", _TABLE, neutral=()),
    Field(None, "draft_acceptance_threshold", "FP32", neutral=()),
)
# fmt: on

TEXT_FIELDS = {field.text: field for field in FIELDS if field.text}
CORE_FIELDS = {field.core_name: field for field in FIELDS if field.core_name}
PRE_FIELDS = {field.pre: field for field in FIELDS if field.pre}


class Summary(NamedTuple):
    """The outputs that every response of the three entry models holds."""

    finish_reason: str  # empty until the last response
    num_input_tokens: int
    num_output_tokens: int  # in this response


SUMMARY_OUTPUTS = tuple(
    Tensor(name, "STRING" if kind is str else "INT32") for name, kind in Summary.__annotations__.items()
)
TEXT_OUTPUTS = (Tensor("text_output", "STRING", _ANY), *SUMMARY_OUTPUTS)
CORE_OUTPUTS = (
    Tensor("output_ids", "INT32", _TABLE),
    Tensor("sequence_length", "INT32", _ANY),
    *SUMMARY_OUTPUTS,
    Tensor("handoff", "UINT8", _ANY),
)

# For callers that chain the three models themselves. The ensemble sends these values straight to `tensorrt_llm`.
PRE_EXTRA_INPUTS = (
    Tensor("REQUEST_OUTPUT_LEN", "INT32"),
    Tensor("STOP_WORDS_DICT", "STRING", _ANY),
    Tensor("END_ID", "INT32"),
    Tensor("PAD_ID", "INT32"),
)
PRE_OUTPUTS = (
    Tensor("INPUT_ID", "INT32", _ANY),
    Tensor("REQUEST_INPUT_LEN", "INT32"),
    Tensor("REQUEST_OUTPUT_LEN", "INT32"),
    Tensor("STOP_WORDS_IDS", "INT32", (2, -1)),
    Tensor("BAD_WORDS_IDS", "INT32", (2, -1)),
    Tensor("EMBEDDING_BIAS", "FP32", _ANY),
    Tensor("OUT_END_ID", "INT32"),
    Tensor("OUT_PAD_ID", "INT32"),
    Tensor("POSTPROCESS", "BOOL"),
)
POST_INPUTS = (
    Tensor("TOKENS_BATCH", "INT32", _TABLE, required=True),
    Tensor("SEQUENCE_LENGTH", "INT32", _ANY),
    Tensor("HANDOFF", "UINT8", _ANY),
)
POST_OUTPUTS = (Tensor("OUTPUT", "STRING", _ANY), *SUMMARY_OUTPUTS)

# The ensemble's inner tensors: one model's output, and the next one's input.
PRE_TO_CORE = {"INPUT_ID": "input_ids", "REQUEST_INPUT_LEN": "input_lengths", "POSTPROCESS": "postprocess"}
CORE_TO_POST = {"output_ids": "TOKENS_BATCH", "handoff": "HANDOFF"}


def tensors(fields: dict[str, Field]) -> list[Tensor]:
    return [Tensor(name, field.type, field.dims, field.required) for name, field in fields.items()]
