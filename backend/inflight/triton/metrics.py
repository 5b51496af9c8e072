"""The metrics and their values, under tensorrtllm_backend's names where it has them."""

from typing import NamedTuple

from inflight.request import EngineInfo, Stats, Usage


class Family(NamedTuple):
    name: str
    label: str  # tells its metrics apart
    description: str


_REQUESTS = Family("nv_trt_llm_request_metrics", "request_type", "Requests in the engine")
_MEMORY = Family("nv_trt_llm_runtime_memory_metrics", "memory_type", "Bytes that the engine holds")
_BLOCKS = Family("nv_trt_llm_kv_cache_block_metrics", "kv_cache_block_type", "Blocks of the KV cache")
_INFLIGHT = Family("nv_trt_llm_inflight_batcher_metrics", "inflight_batcher_specific_metric", "The last step")
_STATIC = Family("nv_trt_llm_v1_metrics", "v1_specific_metric", "The last step of static batching")
_GENERAL = Family("nv_trt_llm_general_metrics", "general_type", "The engine's steps")
DISAGGREGATED = Family("nv_trt_llm_disaggregated_serving_metrics", "disaggregated_serving_type", "KV transfers")

_INPUT = Family("nv_llm_input_token_len", "response_metric_type", "Tokens in a prompt")
_OUTPUT = Family("nv_llm_output_token_len", "response_metric_type", "Tokens generated for a prompt")
_QUEUE = Family("inflight_queue_seconds", "", "From a request's arrival in the engine to its first step")
_FIRST_TOKEN = Family("inflight_first_token_seconds", "", "From a request's arrival in the engine to its first token")
_PER_TOKEN = Family("inflight_time_per_token_seconds", "", "A request's mean time between tokens")

_LENGTHS = [10, 50, 100, 500, 1000]
_WAITS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
_GAPS = [0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1]

# Each one's label value and buckets.
HISTOGRAMS: dict[Family, tuple[str, list]] = {
    _INPUT: ("total_input_tokens", _LENGTHS),
    _OUTPUT: ("total_output_tokens", _LENGTHS),
    _QUEUE: ("", _WAITS),
    _FIRST_TOKEN: ("", _WAITS),
    _PER_TOKEN: ("", _GAPS),
}


def gauge_values(info: EngineInfo, stats: Stats, static: bool, stepped_us: int) -> dict[Family, dict[str, float]]:
    used = stats.total_blocks - stats.free_blocks
    # An idle engine plans no step, so its last one would stay on show.
    prompts, prompt_tokens, decodes = (
        (stats.step_prompts, stats.step_prompt_tokens, stats.step_decodes) if stats.running else (0, 0, 0)
    )
    values: dict[Family, dict[str, float]] = {
        _REQUESTS: {
            "active": stats.running + stats.waiting,
            "max": info.max_batch_size,
            "scheduled": stats.running,
            "context": prompts,
            "waiting": stats.waiting,
        },
        _MEMORY: {"cpu": stats.cpu_bytes, "gpu": stats.gpu_bytes, "pinned": stats.pinned_bytes},
        _BLOCKS: {
            "max": stats.total_blocks,
            "free": stats.free_blocks,
            "used": used,
            "fraction": used / stats.total_blocks,
            "tokens_per": info.tokens_per_block,
            "reused": stats.cached_tokens // info.tokens_per_block,
        },
        _GENERAL: {"iteration_counter": stats.steps, "timestamp": stepped_us},
    }
    if static:
        empty = info.max_batch_size - decodes if decodes else 0
        step = {"total_generation_tokens": decodes, "empty_generation_slots": empty}
    else:
        step = {"generation_requests": decodes, "micro_batch_id": 0, "paused_requests": stats.paused}
    values[_STATIC if static else _INFLIGHT] = {"total_context_tokens": prompt_tokens, **step}
    return values


def observations(usage: Usage) -> dict[Family, float]:
    """What an ended request adds to the histograms."""
    values: dict[Family, float] = {_INPUT: usage.input_tokens, _OUTPUT: usage.output_tokens}
    if usage.first_scheduled_ns:
        values[_QUEUE] = (usage.first_scheduled_ns - usage.arrival_ns) / 1e9
    if usage.first_token_ns:
        values[_FIRST_TOKEN] = (usage.first_token_ns - usage.arrival_ns) / 1e9
    if usage.output_tokens > 1:
        values[_PER_TOKEN] = (usage.last_token_ns - usage.first_token_ns) / 1e9 / (usage.output_tokens - 1)
    return values
