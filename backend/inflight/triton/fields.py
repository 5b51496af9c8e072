"""Every tensor of the five models, declared once. The configurations, the parser and the docs all read this.

To expose a new field of SamplingParams, give its Field a `param` in place of `neutral`.
"""

from dataclasses import dataclass
from typing import NamedTuple

SAME = "="
LOGITS_TYPE, TABLE_TYPE = "${logits_datatype}", "${prompt_embedding_table_data_type}"


class Tensor(NamedTuple):
    name: str
    type: str
    dims: tuple[int, ...] = (1,)  # without the batch dimension
    required: bool = False
    help: str = ""


@dataclass(frozen=True)
class Field:
    """One input of a request.

    Attributes:
        text: Its name in `ensemble` and `tensorrt_llm_bls`.
        core: Its name in `tensorrt_llm`, or SAME.
        type: A Triton type without its TYPE_, or the template variable that holds one.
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
        return " or ".join('""' if value == b"" else str(value).lower() for value in self.neutral or ())


_ANY, _TABLE, _WORDS, _PIXELS = (-1,), (-1, -1), (2, -1), (-1, -1, -1, -1)
_ALWAYS = "Any value is accepted: the count is always returned."

# fmt: off
FIELDS = (
    Field("text_input", None, "STRING", pre="QUERY", required=True, help="The prompt. No chat template is applied."),
    Field(None, "input_ids", "INT32", _ANY, required=True, help="The prompt's token ids."),
    Field(None, "input_lengths", "INT32", help="How many of `input_ids` count. Default: all."),
    Field("pad_id", SAME, "INT32", help="Marks the padding of several rows of `input_ids` without `input_lengths`."),
    Field("max_tokens", "request_output_len", "INT32", param="max_tokens", required=True, help="New tokens at most."),
    Field("stream", "streaming", "BOOL", help="Send tokens as they come. Needs `decoupled_mode`."),
    Field("exclude_input_in_output", SAME, "BOOL", help="Overrides the option of this name."),
    Field("stop", SAME, "BOOL", help="Cancels the open requests that have this request's id."),
    Field(None, "postprocess", "BOOL", help="Set by `preprocessing`: the responses pass through `postprocessing`."),

    Field("temperature", SAME, "FP32", param="temperature", help="Above 0 samples; 0 is greedy."),
    Field("top_k", "runtime_top_k", "INT32", param="top_k", help="Keep the k likeliest tokens; 0 keeps all."),
    Field("top_p", "runtime_top_p", "FP32", param="top_p", help="Then keep this much probability; 0 keeps all."),
    Field("top_p_decay", "runtime_top_p_decay", "FP32", param="top_p_decay",
          help="Multiplies top-p after each token. Default: 1."),
    Field("top_p_min", "runtime_top_p_min", "FP32", param="top_p_min", help="Where the decay ends. Default: 1e-6."),
    Field("top_p_reset_ids", "runtime_top_p_reset_ids", "INT32", param="top_p_reset_id",
          help="The token that restores top-p. Default: -1, for none."),
    Field("seed", SAME, "UINT64", param="seed", help="Makes sampling repeatable. Default: a fresh one."),
    Field("random_seed", SAME, "UINT64", param="seed", help="The older name of `seed`."),
    Field("num_return_sequences", SAME, "INT32", param="num_return_sequences",
          help="Samples to draw, or beams to return. Default: one sample, or all beams."),
    Field("repetition_penalty", SAME, "FP32", param="repetition_penalty",
          help="Above 1 discourages the tokens of the prompt and the output. Default: 1."),
    Field("presence_penalty", SAME, "FP32", param="presence_penalty", help="Is taken off their logits once."),
    Field("frequency_penalty", SAME, "FP32", param="frequency_penalty", help="Is taken off for each occurrence."),
    Field("bad_words", SAME, "STRING", _ANY, param="bad_words", help="Strings whose tokens are never completed."),
    Field(None, "bad_words_list", "INT32", _WORDS, param="bad_token_ids", help="The same as id sequences."),
    Field("embedding_bias_words", None, "STRING", _ANY, pre="EMBEDDING_BIAS_WORDS", help="Words to bias."),
    Field("embedding_bias_weights", None, "FP32", _ANY, pre="EMBEDDING_BIAS_WEIGHTS",
          help="For each word, what to add to the logits of its tokens."),
    Field(None, "embedding_bias", "FP32", _ANY, param="embedding_bias", help="What to add to each token's logit."),
    Field("guided_decoding_guide_type", SAME, "STRING", param="guide_type",
          help="`json`, `json_schema`, `regex` or `ebnf_grammar`."),
    Field("guided_decoding_guide", SAME, "STRING", param="guide", help="The schema, expression or grammar."),
    Field("logits_post_processor_name", SAME, "STRING", param="logits_post_processor",
          help="One of the server's `logits_post_processors`."),

    Field("end_id", SAME, "INT32", param="end_id", help="Ends generation. Default: the model's EOS ids; -1 for none."),
    Field("min_tokens", SAME, "INT32", param="min_tokens", help="No end id is drawn before this many new tokens."),
    Field("min_length", SAME, "INT32", param="min_tokens", help="The older name of `min_tokens`."),
    Field("stop_words", SAME, "STRING", _ANY, param="stop", help="Strings that end generation."),
    Field(None, "stop_words_list", "INT32", _WORDS, param="stop_token_ids", help="Id sequences that end generation."),

    Field("beam_width", SAME, "INT32", param="beam_width", help="Above 1, beam search."),
    Field("length_penalty", "len_penalty", "FP32", param="length_penalty",
          help="Above 0 favours long beams. Default: 0."),
    Field("early_stopping", SAME, "BOOL", param="early_stopping",
          help="End once `beam_width` beams have finished. Default: true."),
    Field("beam_search_diversity_rate", SAME, "FP32", param="beam_search_diversity_rate",
          help="Favours the candidates of weaker beams. Default: 0."),

    Field("lora_name", SAME, "STRING", param="lora_name", help="One of the server's `lora_adapters`."),
    Field("lora_task_id", SAME, "UINT64", param="lora_task_id", help="Names the adapter sent now or earlier."),
    Field("lora_weights", SAME, "FP16", _TABLE, param="lora_weights", help="A and B of each adapted layer."),
    Field("lora_config", SAME, "INT32", (-1, 3), param="lora_config", help="Module id, layer and rank of each row."),
    Field("prompt_embedding_table", SAME, TABLE_TYPE, _TABLE, param="prompt_embedding_table",
          help="The embeddings of virtual tokens."),
    Field("prompt_vocab_size", SAME, "INT32", help="How many of the table's rows count. Default: all."),
    Field("cache_salt", SAME, "STRING", param="cache_salt", help="Only requests with the same salt share KV blocks."),
    Field("prompt_table_extra_id", SAME, "UINT64", help="Other than 0, adds to the salt."),
    Field(None, "prompt_table_extra_ids", "UINT64", _ANY, help="The same, for each token of the prompt."),

    Field("return_log_probs", SAME, "BOOL", param="return_log_probs",
          help="Asks for `cum_log_probs` and `output_log_probs`."),
    Field("num_top_log_probs", SAME, "INT32", param="top_log_probs",
          help="Asks for those, and for this many of the likeliest tokens at each place."),
    Field("return_context_logits", SAME, "BOOL", param="return_context_logits", help="Asks for `context_logits`."),
    Field("return_generation_logits", SAME, "BOOL", param="return_generation_logits",
          help="Asks for `generation_logits`."),
    Field("return_perf_metrics", SAME, "BOOL", help="Asks for the request's times and KV blocks."),
    Field("return_num_input_tokens", SAME, "BOOL", help=_ALWAYS),
    Field("return_num_output_tokens", SAME, "BOOL", help=_ALWAYS),

    Field("num_draft_tokens", SAME, "INT32", neutral=(0,)),
    Field("use_draft_logits", SAME, "BOOL", neutral=(False,)),
    Field(None, "draft_input_ids", "INT32", _ANY, neutral=()),
    Field(None, "draft_logits", LOGITS_TYPE, _TABLE, neutral=()),
    Field(None, "draft_acceptance_threshold", "FP32", neutral=()),
    Field(None, "lookahead_window_size", "INT32", neutral=()),
    Field(None, "lookahead_ngram_size", "INT32", neutral=()),
    Field(None, "lookahead_verification_set_size", "INT32", neutral=()),
    Field(None, "retention_token_range_starts", "INT32", _ANY, neutral=()),
    Field(None, "retention_token_range_ends", "INT32", _ANY, neutral=()),
    Field(None, "retention_token_range_priorities", "INT32", _ANY, neutral=()),
    Field(None, "retention_token_range_durations_ms", "INT32", _ANY, neutral=()),
    Field(None, "retention_decode_priority", "INT32", neutral=()),
    Field(None, "retention_decode_duration_ms", "INT32", neutral=()),
    Field(None, "context_phase_params", "UINT8", _ANY, neutral=()),
    Field("decoder_text_input", None, "STRING", pre="DECODER_QUERY", neutral=(b"",)),
    Field(None, "decoder_input_ids", "INT32", _ANY, neutral=()),
    Field(None, "decoder_input_lengths", "INT32", neutral=(0,)),
    Field(None, "encoder_input_features", "FP16", _TABLE, neutral=()),
    Field(None, "encoder_output_lengths", "INT32", neutral=(0,)),
    Field(None, "cross_attention_mask", "BOOL", _TABLE, neutral=()),
    Field(None, "skip_cross_attn_blocks", "BOOL", neutral=(False,)),
    Field("image_input", None, "FP16", (-1, 3, -1, -1), pre="IMAGE", neutral=()),
    Field("image_bytes_input", None, "UINT8", _PIXELS, pre="IMAGE_BYTES", neutral=()),
    Field("image_url_input", None, "STRING", pre="IMAGE_URL", neutral=(b"",)),
    Field("video_bytes_input", None, "UINT8", _PIXELS, pre="VIDEO_BYTES", neutral=()),
    Field(None, "mrope_rotary_cos_sin", "FP32", _ANY, neutral=()),
    Field(None, "mrope_position_deltas", "INT64", neutral=()),
)
# fmt: on

TEXT_FIELDS = {field.text: field for field in FIELDS if field.text}
CORE_FIELDS = {field.core_name: field for field in FIELDS if field.core_name}
PRE_FIELDS = {field.pre: field for field in FIELDS if field.pre}

_CUBE = (-1, -1, -1)

# These pass through `postprocessing` in the ensemble, where each costs time for every chunk.
SUMMARY_OUTPUTS = (
    Tensor("finish_reason", "STRING", help="`length`, `end_id`, `stop_words` or `cancelled` at the end; else empty."),
    Tensor("num_input_tokens", "INT32", help="Tokens in the prompt."),
    Tensor("num_output_tokens", "INT32", help="Generated tokens in this response, of all its beams."),
    Tensor("batch_index", "INT32", help="The prompt's row, if the request has several."),
    Tensor("sequence_index", "INT32", help="The sample's number, if `num_return_sequences` is above 1."),
)
# These go from `tensorrt_llm` straight to the ensemble's client, and only on request.
SCORE_OUTPUTS = (
    Tensor("cum_log_probs", "FP32", _ANY, help="[1, W]. The log-probability of all that was generated so far."),
    Tensor("output_log_probs", "FP32", _TABLE, help="[1, W, T]. That of each generated token in this response."),
    Tensor("output_top_ids", "INT32", _CUBE, help="[1, W, T, N]. The likeliest tokens at its place, best first."),
    Tensor("output_top_log_probs", "FP32", _CUBE, help="[1, W, T, N]. Their log-probabilities."),
    Tensor("context_logits", LOGITS_TYPE, _TABLE, help="[1, prompt tokens, V]. In the first response only."),
    Tensor("generation_logits", LOGITS_TYPE, _CUBE, help="[1, W, T, V]. The model's own, before any penalty."),
)
_NO_DRAFTS = "0, since nothing is drafted."
PERF_OUTPUTS = (
    Tensor("arrival_time_ns", "INT64", help="When the request reached the engine, since the epoch."),
    Tensor("first_scheduled_time_ns", "INT64", help="When it first ran."),
    Tensor("first_token_time_ns", "INT64", help="When its first token was known."),
    Tensor("last_token_time_ns", "INT64", help="When it ended."),
    Tensor("kv_cache_alloc_new_blocks", "INT32", help="KV blocks that it was given to fill."),
    Tensor("kv_cache_reused_blocks", "INT32", help="KV blocks that it found in the prefix cache."),
    Tensor("kv_cache_alloc_total_blocks", "INT32", help="The sum of those two."),
    Tensor("acceptance_rate", "FP32", help=_NO_DRAFTS),
    Tensor("total_accepted_draft_tokens", "INT32", help=_NO_DRAFTS),
    Tensor("total_draft_tokens", "INT32", help=_NO_DRAFTS),
)
DETAIL_OUTPUTS = SCORE_OUTPUTS + PERF_OUTPUTS
TEXT_OUTPUT = Tensor("text_output", "STRING", _ANY, help="[W]. Text models: the answer, or a stream's next piece.")
ID_OUTPUTS = (
    Tensor("output_ids", "INT32", _TABLE, help="[1, W, length]. `tensorrt_llm`: the same as ids, without the end id."),
    Tensor("sequence_length", "INT32", _ANY, help="[1, W]. `tensorrt_llm`: how many of those ids count."),
)
TEXT_OUTPUTS = (TEXT_OUTPUT, *SUMMARY_OUTPUTS, *DETAIL_OUTPUTS)
CORE_OUTPUTS = (*ID_OUTPUTS, *SUMMARY_OUTPUTS, *DETAIL_OUTPUTS, Tensor("handoff", "UINT8", _ANY))

# For callers that chain the three models themselves. The ensemble sends these values straight to `tensorrt_llm`.
PRE_EXTRA_INPUTS = (
    Tensor("REQUEST_OUTPUT_LEN", "INT32"),
    Tensor("STOP_WORDS_DICT", "STRING", _ANY),
    Tensor("BAD_WORDS_DICT", "STRING", _ANY),
    Tensor("END_ID", "INT32"),
    Tensor("PAD_ID", "INT32"),
    Tensor("PROMPT_TABLE_EXTRA_ID", "UINT64"),
)
PRE_OUTPUTS = (
    Tensor("INPUT_ID", "INT32", _ANY),
    Tensor("REQUEST_INPUT_LEN", "INT32"),
    Tensor("REQUEST_OUTPUT_LEN", "INT32"),
    Tensor("STOP_WORDS_IDS", "INT32", _WORDS),
    Tensor("BAD_WORDS_IDS", "INT32", _WORDS),
    Tensor("EMBEDDING_BIAS", "FP32", _ANY),
    Tensor("OUT_END_ID", "INT32"),
    Tensor("OUT_PAD_ID", "INT32"),
    Tensor("OUT_PROMPT_TABLE_EXTRA_IDS", "UINT64", _ANY),
    Tensor("POSTPROCESS", "BOOL"),
)
# As in version 0.9, `postprocessing` hands these back under the prefix OUT_.
POST_ECHOES = (
    Tensor("CUM_LOG_PROBS", "FP32", _ANY),
    Tensor("OUTPUT_LOG_PROBS", "FP32", _TABLE),
    Tensor("CONTEXT_LOGITS", "FP32", _TABLE),
    Tensor("GENERATION_LOGITS", "FP32", _CUBE),
)
POST_INPUTS = (
    Tensor("TOKENS_BATCH", "INT32", _TABLE),  # required, unless there is a HANDOFF
    Tensor("SEQUENCE_LENGTH", "INT32", _ANY),
    *POST_ECHOES,
    Tensor("HANDOFF", "UINT8", _ANY),
)
POST_OUTPUTS = (
    Tensor("OUTPUT", "STRING", _ANY),
    *(tensor._replace(name=f"OUT_{tensor.name}") for tensor in POST_ECHOES),
    *SUMMARY_OUTPUTS,
)

# The ensemble's inner tensors: one model's output, and the next one's input.
PRE_TO_CORE = {
    "INPUT_ID": "input_ids",
    "REQUEST_INPUT_LEN": "input_lengths",
    "EMBEDDING_BIAS": "embedding_bias",
    "POSTPROCESS": "postprocess",
}
CORE_TO_POST = {"handoff": "HANDOFF"}


def tensors(fields: dict[str, Field]) -> list[Tensor]:
    return [Tensor(name, field.type, field.dims, field.required) for name, field in fields.items()]
