"""The metrics port."""

import time

from calls import ENTRY_MODELS, Stream, generate, metrics, request_for, wait_for_gauges, wait_until, wait_until_idle
from scripted import FOREVER

COMMON = {
    "request_metrics": {"active", "max", "scheduled", "context", "waiting"},
    "runtime_memory_metrics": {"cpu", "gpu", "pinned"},
    "kv_cache_block_metrics": {"max", "free", "used", "tokens_per", "reused", "fraction"},
    "general_metrics": {"iteration_counter", "timestamp"},
    "disaggregated_serving_metrics": {"kv_cache_transfer_ms", "request_count"},
}
INFLIGHT = {"total_context_tokens", "generation_requests", "micro_batch_id", "paused_requests"}
STATIC = {"total_context_tokens", "total_generation_tokens", "empty_generation_slots"}


def families(server):
    found = {}
    for key in filter(lambda key: key.startswith("nv_trt_llm_"), metrics(server)):
        family, kind = key.removeprefix("nv_trt_llm_").split(":")
        found.setdefault(family, set()).add(kind)
    return found


def test_the_families_are_those_of_tensorrtllm_backend(server, tight_server):
    assert families(server) == COMMON | {"inflight_batcher_metrics": INFLIGHT}
    assert families(tight_server) == COMMON | {"v1_metrics": STATIC}


def test_gauges_follow_the_steps(server, tight_server):
    start = time.time()
    for running, count, gauge in [
        (server, 3, "inflight_batcher_generation_requests"),
        (tight_server, 1, "v1_total_generation_tokens"),
    ]:
        with Stream(running) as stream:
            for model in ENTRY_MODELS[:count]:
                stream.send(model, request_for(model, max_tokens=FOREVER, stream=True))
            wait_for_gauges(running, **{gauge: count})
        wait_for_gauges(running, request_active=0, **{gauge: 0})
        values = metrics(running)
        assert start < values["nv_trt_llm_general_metrics:timestamp"] / 1e6 < time.time()
        assert values["nv_trt_llm_general_metrics:iteration_counter"] > 0
        assert values["nv_trt_llm_runtime_memory_metrics:cpu"] > 2**20


def test_histograms_count_the_requests_of_every_entry_model(server):
    wait_until_idle(server)
    time.sleep(0.5)  # earlier requests reach the histograms
    before = metrics(server)

    def added(key):
        return metrics(server)[key] - before[key]

    assert "error" in generate(server, "ensemble", **request_for("ensemble", top_k=-1))
    answers = [generate(server, model, **request_for(model, max_tokens=20)) for model in ENTRY_MODELS]
    wait_until(lambda: added("inflight_time_per_token_seconds_count") == 3)
    assert added("nv_llm_input_token_len_sum:total_input_tokens") == sum(a["num_input_tokens"] for a in answers)
    assert [added(f"nv_llm_output_token_len_bucket:total_output_tokens:{edge}") for edge in (10, 50)] == [0, 3]
    assert added("inflight_queue_seconds_count") == added("inflight_first_token_seconds_count") == 3
    assert 0 < added("inflight_queue_seconds_sum") < added("inflight_first_token_seconds_sum")
