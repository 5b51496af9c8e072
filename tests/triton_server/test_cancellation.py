"""A request that its client gave up ends, and frees its blocks."""

import random
import time

import pytest
from calls import (
    ENTRY_MODELS,
    TEXT_MODELS,
    Stream,
    gauges,
    generate,
    http_call,
    request_for,
    text_of,
    wait_for_gauges,
    wait_until_idle,
)
from scripted import FOREVER

each_entry_model = pytest.mark.parametrize("model", ENTRY_MODELS)

STOP = {"input_ids": [0], "input_lengths": 0, "request_output_len": 0, "stop": True}


@pytest.fixture(autouse=True)
def idle_before_and_after(server):
    wait_until_idle(server)
    yield
    wait_until_idle(server)


def assert_one_runs(server):
    wait_for_gauges(server, request_active=1, request_scheduled=1, request_waiting=0)
    values = gauges(server)
    assert 0 < values["kv_cache_block_used"] < values["kv_cache_block_max"]


@pytest.mark.parametrize(
    ("model", "streamed"), [(m, s) for m in ENTRY_MODELS for s in (True, False) if s or m != "ensemble"]
)
def test_grpc_cancel(server, stream, model, streamed):
    stream.send(model, request_for(model, max_tokens=FOREVER, stream=streamed))
    assert_one_runs(server)
    stream.cancel()


@each_entry_model
def test_closing_an_http_stream(server, model):
    body = request_for(model, max_tokens=FOREVER, stream=True)
    with http_call(server.http_port, f"/v2/models/{model}/generate_stream", body) as response:
        assert response.readline().startswith(b"data: ")
        assert_one_runs(server)


@each_entry_model
@pytest.mark.parametrize("streamed", [False, True])
def test_the_stop_input_ends_a_request_with_its_tokens_so_far(server, stream, model, streamed):
    stream.send(model, request_for(model, max_tokens=FOREVER, stream=streamed), "mine")
    assert_one_runs(server)
    with Stream(server) as other:
        assert other.call("tensorrt_llm", STOP, request_id="unknown") == [{"final": True}]
        assert_one_runs(server)
        assert other.call("tensorrt_llm", STOP, request_id="mine") == [{"final": True}]
    responses = stream.finish("mine")
    assert responses[-1]["finish_reason"].item() == b"cancelled"
    assert sum(response["num_output_tokens"].item() for response in responses) > 0


@pytest.mark.parametrize("stopper", TEXT_MODELS)
@each_entry_model
def test_a_text_model_takes_the_stop_input_too_and_all_samples_end(server, stream, model, stopper):
    stream.send(model, request_for(model, max_tokens=FOREVER, num_return_sequences=2), "mine")
    wait_for_gauges(server, request_scheduled=2)
    with Stream(server) as other:
        assert text_of(other.call(stopper, request_for(stopper, "", 0, stop=True), request_id="mine")) == ""
    assert [response["finish_reason"].item() for response in stream.finish("mine")] == [b"cancelled"] * 2


def test_the_stop_input_spares_a_later_request_with_the_same_id(server):
    for model in ENTRY_MODELS * 3:
        with Stream(server) as other:
            other.call("tensorrt_llm", STOP, request_id="again")
            other.responses.clear()
            [response] = other.call(model, request_for(model, max_tokens=20), request_id="again")
        assert response["finish_reason"].item() == b"length"


def test_the_stop_input_needs_an_id(stream):
    with pytest.raises(RuntimeError, match="needs the id"):
        stream.call("tensorrt_llm", STOP, request_id="")


@each_entry_model
def test_an_unstreamed_request_has_a_deadline(tight_server, model):
    answer = generate(tight_server, model, **request_for(model, max_tokens=FOREVER))
    assert "unstreamed_timeout_seconds (2)" in answer["error"]
    wait_until_idle(tight_server)


def test_cancels_at_any_moment(server):
    choose = random.Random(0)
    kinds = [{}, {}, {"beam_width": 2}, {"num_return_sequences": 2}, {"return_log_probs": True}]
    for _ in range(24):
        with Stream(server) as stream:
            for model in ENTRY_MODELS * 3:
                prompt = f"{choose.random()}" + " dogs" * choose.choice([0, 600])
                stream.send(
                    model,
                    request_for(model, prompt, choose.choice([1, 3, 20, FOREVER]), stream=True, **choose.choice(kinds)),
                )
            time.sleep(choose.choice([0, 0.005, 0.02, 0.1]))
    assert generate(server, "ensemble", **request_for("ensemble"))["finish_reason"] == "length"
