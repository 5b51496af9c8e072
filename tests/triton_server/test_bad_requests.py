"""A bad request gets an error that names the cause, and hurts no other."""

import numpy as np
import pytest
from calls import (
    ENTRY_MODELS,
    TEXT_MODELS,
    Stream,
    batch,
    generate,
    http_call,
    infer_inputs,
    request_for,
    text_of,
    wait_for_gauges,
    wait_until_idle,
)
from scripted import CYCLE, FOREVER, MAX_SEQ_LEN, cycle_ids
from tritonclient.utils import InferenceServerException

each_text_model = pytest.mark.parametrize("model", TEXT_MODELS)
each_entry_model = pytest.mark.parametrize("model", ENTRY_MODELS)


def assert_refused(stream, model, values, cause):
    with pytest.raises(RuntimeError, match=cause):
        stream.call(model, values)


@each_entry_model
def test_bad_values_are_named_while_a_good_stream_completes(server, stream, tokenizer, model):
    cases = [
        ({"top_k": -1}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"end_id": tokenizer.get_vocab_size()}, "end_id"),
        ({"end_id": -5}, "end_id"),
        ({"seed": 1, "random_seed": 2}, "seed.* differ"),
        ({"stop_words": ["a"] * 257}, "stop_words holds 257 words"),
        ({"stop_words": "a" * 257}, "stop_words .* 257 characters"),
        ({"stop_words": b"\xff"}, "stop_words is not valid UTF-8"),
        ({"bad_words": ["a"] * 4097}, "bad_words holds 4097 words"),
        ({"min_length": 1, "min_tokens": 2}, "min_.* differ"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"num_return_sequences": 0}, "num_return_sequences"),
        ({"beam_width": 17}, "max_beam_width is 16"),
        ({"beam_width": 2, "top_k": 5}, "top_k cannot be used"),
        ({"beam_width": 2, "num_return_sequences": 3}, "num_return_sequences"),
        ({"num_top_log_probs": 21}, "top_log_probs"),
        ({"guided_decoding_guide_type": "yaml"}, "guided_decoding_guide_type must be one of"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}, "guide cannot be followed"),
        ({"logits_post_processor_name": "absent"}, "'absent' is not among"),
        ({"cache_salt": b"\xff"}, "cache_salt is not valid UTF-8"),
        ({"prompt_embedding_table": [[1, 2]]}, "prompt_embedding_table must have"),
        ({"prompt_vocab_size": 2}, "prompt_vocab_size is 2"),
    ]
    with Stream(server) as other:
        good = other.send("ensemble", request_for("ensemble", "The", 20 * len(cycle_ids(tokenizer)), stream=True))
        for streamed in (False, True):
            for values, cause in cases:
                assert_refused(stream, model, request_for(model, **values, stream=streamed), cause)
        assert text_of(other.finish(good)) == CYCLE * 20


@each_text_model
def test_bad_prompts_are_named(server, stream, model):
    assert_refused(stream, model, request_for(model, " fox" * 70000), rf"\d+ tokens.* {MAX_SEQ_LEN}")
    assert_refused(stream, model, request_for(model, "a" * 400001), "400001 bytes, and max_prompt_bytes is 400000")
    assert_refused(stream, model, request_for(model, b"\xff"), "text_input is not valid UTF-8")
    assert generate(server, model, **request_for(model))["status"] == 200


@each_text_model
def test_an_empty_prompt_needs_a_bos(server, tight_server, model):
    assert generate(server, model, **request_for(model, ""))["text_output"].startswith("quick")
    assert "the prompt is empty" in generate(tight_server, model, **request_for(model, ""))["error"]


def test_bad_ids_are_named(stream, tokenizer):
    size = tokenizer.get_vocab_size()
    for values, cause in [
        ({"input_ids": [size]}, f"input_ids .* not {size}"),
        ({"input_ids": [-5]}, "input_ids .* not -5"),
        ({"input_lengths": 2}, "input_lengths is 2"),
        ({"input_lengths": -1}, "input_lengths is -1"),
        ({"stop_words_list": [[size], [1]]}, "stop word"),
        ({"bad_words_list": [[size], [1]]}, "bad word"),
        ({"bad_words_list": [[-5], [1]]}, "bad word"),
        ({"embedding_bias": [0] * size + [1]}, f"embedding_bias .* not {size}"),
        ({"stop_words_list": [[5], [2]]}, "stop_words_list is malformed"),
    ]:
        assert_refused(stream, "tensorrt_llm", request_for("tensorrt_llm") | values, cause)


@each_text_model
def test_bias_words_need_their_weights(stream, model):
    for values in (
        {"embedding_bias_words": "fox"},
        {"embedding_bias_weights": 1},
        {"embedding_bias_words": ["a", "b"], "embedding_bias_weights": 1},
    ):
        assert_refused(stream, model, request_for(model) | values, "must both be sent, and be equally long")
    values = {"embedding_bias_words": "fox", "embedding_bias_weights": float("nan")}
    assert_refused(stream, model, request_for(model) | values, "embedding_bias .* NaN")


@each_entry_model
def test_one_bad_row_fails_its_request_and_frees_the_others(server, stream, model):
    rows = [request_for(model, max_tokens=FOREVER, top_k=k, stream=True) for k in (1, -1, 1)]
    assert_refused(stream, model, batch(model, rows), "row 1: top_k")
    wait_until_idle(server)
    rows = [request_for(model, num_return_sequences=128)] * 33
    assert_refused(stream, model, batch(model, rows), "num_return_sequences must be at most 4096")
    heavy = request_for(model, num_return_sequences=128, lora_weights=np.zeros((1, 1, 2**22), np.float16))
    assert_refused(stream, model, heavy, r"\d+ bytes, which times num_return_sequences")


@each_text_model
@pytest.mark.parametrize(
    "values",
    [
        {"top_k": 1, "top_p": 0, "temperature": 1, "length_penalty": 1, "repetition_penalty": 1, "beam_width": 1},
        {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "return_num_input_tokens": True},
        {"bad_words": "", "stop_words": "", "pad_id": 2, "end_id": 2, "random_seed": 0},
        {"bad_words": [], "stop_words": [], "parameters": {"temperature": 0, "trace_id": "a"}},
    ],
)
def test_what_common_clients_always_send_is_answered(server, model, values):
    assert generate(server, model, **request_for(model), **values)["text_output"].startswith(" quick")


@each_entry_model
def test_a_misspelt_json_key_is_an_error(server, model):
    answer = generate(server, model, **request_for(model), temprature=2)
    assert answer["status"] == 400
    assert "did you mean 'temperature'" in answer["error"]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"SEQUENCE_LENGTH": np.array([[3]], np.int32)}, "SEQUENCE_LENGTH"),
        ({"TOKENS_BATCH": np.array([[[-1]]], np.int32)}, "negative"),
        ({"HANDOFF": np.array([[1, 2]], np.uint8)}, "HANDOFF"),
    ],
)
def test_postprocessing_checks_its_inputs(stream, extra, cause):
    arrays = {"TOKENS_BATCH": np.array([[[5, 6]]], np.int32)} | extra
    with pytest.raises(InferenceServerException, match=cause):
        stream.client.infer("postprocessing", infer_inputs("postprocessing", arrays))


def test_postprocessing_needs_tokens(stream):
    arrays = {"SEQUENCE_LENGTH": np.array([[1]], np.int32)}
    with pytest.raises(InferenceServerException, match="TOKENS_BATCH is required"):
        stream.client.infer("postprocessing", infer_inputs("postprocessing", arrays))


@each_entry_model
def test_a_full_queue_answers_at_once(tight_server, model):
    with Stream(tight_server) as stream:
        for active in (1, 2, 3):
            stream.send("tensorrt_llm", request_for("tensorrt_llm", max_tokens=FOREVER, stream=True))
            wait_for_gauges(tight_server, request_active=active, request_scheduled=1)
        answer = generate(tight_server, model, **request_for(model))
    assert "max_queue_size" in answer["error"]
    wait_until_idle(tight_server)


def test_the_shared_memory_api_is_closed(server, stream):
    with http_call(server.http_port, "/v2/systemsharedmemory/status") as response:
        assert response.status == 403
    with pytest.raises(InferenceServerException, match="restricted"):
        stream.client.get_system_shared_memory_status()
