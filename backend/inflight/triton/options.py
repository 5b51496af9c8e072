"""The options of the five Triton models, beside the engine's own."""

import os
from dataclasses import dataclass
from typing import Literal

from inflight.declare import Option, declared, option, unknown_option
from inflight.errors import OptionError
from inflight.options import EngineOptions

PREPROCESSING, CORE, POSTPROCESSING = "preprocessing", "tensorrt_llm", "postprocessing"
ENSEMBLE, BLS = "ensemble", "tensorrt_llm_bls"


@dataclass(frozen=True, kw_only=True)
class StructureOptions:
    """Values that Triton itself reads from config.pbtxt."""

    triton_max_batch_size: int = option(
        64, low=1, high=2**31 - 1, help="Triton's limit on a request's first dimension. It does not limit the engine."
    )
    decoupled_mode: bool = option(False, help="Allows streaming, and rules out Triton's plain `infer` calls.")
    preprocessing_instance_count: int = option(1, low=1, high=256, help="Processes that tokenize for `ensemble`.")
    postprocessing_instance_count: int = option(
        1, low=1, high=256, help="Processes that decode for `ensemble`. A stream keeps its order with any number."
    )
    bls_instance_count: int = option(
        1, low=1, high=256, help="Processes of `tensorrt_llm_bls`. Each serves any number of requests at once."
    )
    logits_datatype: Literal["type_fp32", "type_fp16"] = option(
        "type_fp32", help="Type of the logits that are returned. `ensemble` and `tensorrt_llm` need the same."
    )
    prompt_embedding_table_data_type: Literal["type_fp16", "type_fp32"] = option(
        "type_fp16", help="Type of `prompt_embedding_table`. `ensemble` and `tensorrt_llm` need the same."
    )


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions:
    tokenizer_dir: str = option(help="The tokenizer: a folder or a hub name.")


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    add_special_tokens: bool = option(True, help="Add the tokens, such as BOS, that the tokenizer puts around a text.")
    max_prompt_bytes: int = option(2**21, low=1, help="A longer text is refused before it is tokenized.")


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    skip_special_tokens: bool = option(True, help="Leave special tokens out of the text.")


@dataclass(frozen=True, kw_only=True)
class ResponseOptions:
    exclude_input_in_output: bool = option(
        False, help="Leave the prompt out of answers that are not streamed. A request can override it."
    )
    cancellation_check_period_ms: int = option(100, low=1, high=10000, help="How often to look for cancelled requests.")
    unstreamed_timeout_seconds: float = option(
        900, low=0, help="A request that is not streamed fails after this long, waiting included. 0 means never."
    )
    response_threads: int | None = option(
        None, low=1, high=16, help="Threads that send responses. Default: one for every four CPU cores, from 1 to 4."
    )


@dataclass(frozen=True, kw_only=True)
class MetricsOptions:
    stats_check_period_ms: int = option(100, low=1, help="How often the engine reports the values of the metrics.")


@dataclass(frozen=True, kw_only=True)
class BlsOptions:
    accumulate_tokens: bool = option(False, help="Each streamed response holds all the text so far.")
    tensorrt_llm_model_name: str = option(CORE, help="The model whose engine answers.")


_NO_TRT = "Tunes TensorRT."
_LLGUIDANCE = "Guides always run on llguidance, which reads the tokenizer."
_NO_WORKERS = "The engine starts its own process."


@dataclass(frozen=True, kw_only=True)
class InertOptions:
    """Keys of tensorrtllm_backend that are checked and reported, and change nothing."""

    triton_backend: Literal["tensorrtllm", "python"] | None = option(None, help="The Python backend is always used.")
    max_queue_delay_microseconds: int | None = option(None, low=0, help="A request joins the next step at once.")
    decoding_mode: Literal["auto", "top_k_top_p", "top_k", "top_p", "beam_search"] | None = option(
        None, help="Each request picks its own way of decoding."
    )
    encoder_input_features_data_type: Literal["type_fp32", "type_fp16", "type_bf16"] | None = option(
        None, help="The input that it types is refused."
    )
    enable_trt_overlap: bool | None = option(None, help=_NO_TRT)
    multi_block_mode: bool | None = option(None, help=_NO_TRT)
    enable_context_fmha_fp32_acc: bool | None = option(None, help=_NO_TRT)
    cuda_graph_cache_size: int | None = option(None, low=0, help=_NO_TRT)
    kv_cache_onboard_blocks: bool | None = option(None, help="Offloaded blocks are always copied back.")
    worker_path: str | None = option(None, help=_NO_WORKERS)
    executor_worker_path: str | None = option(None, help=_NO_WORKERS)
    iter_stats_max_iterations: int | None = option(None, help="No history of statistics is kept.")
    request_stats_max_iterations: int | None = option(None, help="No history of statistics is kept.")
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = option(None, help=_LLGUIDANCE)
    xgrammar_tokenizer_info_path: str | None = option(None, help=_LLGUIDANCE)


# Keys of tensorrtllm_backend that switch on a feature which inflight lacks, each with the value that leaves it off.
UNSUPPORTED = dict.fromkeys(
    (
        "cross_kv_cache_fraction",
        "eagle_choices",
        "encoder_engine_dir",
        "lookahead_ngram_size",
        "lookahead_verification_set_size",
        "lookahead_window_size",
        "max_num_images",
        "medusa_choices",
        "multimodal_encoders_name",
        "multimodal_model_path",
        "participant_ids",
        "tensorrt_llm_draft_model_name",
    ),
    "",
) | {
    "gpu_weights_percent": "1",
    "num_nodes": "1",
    "speculative_decoding_fast_logits": "false",
}

# The options that each model reads from the `parameters` of its config.pbtxt.
PARAMETERS: dict[str, tuple[type, ...]] = {
    PREPROCESSING: (TokenizerOptions, PromptOptions),
    CORE: (EngineOptions, ResponseOptions, MetricsOptions, InertOptions),
    POSTPROCESSING: (TokenizerOptions, TextOptions),
    ENSEMBLE: (),
    BLS: (BlsOptions, TokenizerOptions, PromptOptions, TextOptions, ResponseOptions),
}

# The parameters whose key in config.pbtxt is not the option's name.
PARAMETER_KEYS = {"engine_dir": "gpt_model_path", "batching_strategy": "gpt_model_type"}


def usual_parallelism() -> int:
    """How many threads or processes should carry responses on this machine."""
    return min(max(len(os.sched_getaffinity(0)) // 4, 1), 4)


def options_of(*groups: type) -> dict[str, Option]:
    return {name: declaration for group in groups for name, declaration in declared(group).items()}


ALL_OPTIONS = options_of(StructureOptions, *(group for groups in PARAMETERS.values() for group in groups))


def check_value(name: str, value: object) -> object:
    """The value of any key that a user may give, in its declared type. None means the default."""
    if name in UNSUPPORTED:
        if value is not None and str(value).lower().removesuffix(".0") not in ("", UNSUPPORTED[name]):
            raise OptionError(f"{name} is not supported; leave it out")
        return None
    if name not in ALL_OPTIONS:
        raise unknown_option(name, [*ALL_OPTIONS, *UNSUPPORTED])
    return None if value is None or value == "" else ALL_OPTIONS[name].parse(value)
