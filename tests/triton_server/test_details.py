"""Log-probabilities, logits, times, beams and batches: their names, shapes and values."""

import time

import numpy as np
import pytest
import torch
from calls import (
    ENTRY_MODELS,
    TEXT_MODELS,
    Stream,
    as_served,
    batch,
    generate,
    infer_inputs,
    prompted,
    request_for,
    sequences_of,
)
from scripted import ANSWER, CYCLE, QUESTION, cycle_ids

from inflight import SamplingParams
from inflight.triton.fields import PERF_OUTPUTS
from inflight_preprocessing import encode

each_entry_model = pytest.mark.parametrize("model", ENTRY_MODELS)
streamed_or_not = pytest.mark.parametrize("streamed", [False, True])

PROMPT = "The quick brown fox"
EVERYTHING = {"num_top_log_probs": 3, "return_context_logits": True, "return_generation_logits": True}


def joined(responses, name):
    return np.concatenate([response[name] for response in responses], axis=2)


@each_entry_model
@streamed_or_not
def test_log_probabilities_and_logits_are_those_of_transformers(random_model, model, streamed):
    [prompt] = encode(random_model.tokenizer, [PROMPT])
    with torch.no_grad():
        ids = random_model.reference.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        logits = random_model.reference(ids).logits
    generated = logits[:, None, len(prompt) - 1 : -1]
    top = generated.log_softmax(-1).topk(3)

    request = prompted(model, random_model.tokenizer, PROMPT, stream=streamed, **EVERYTHING)
    responses = random_model.stream.call(model, request)
    assert ["context_logits" in response for response in responses] == [True] + [False] * (len(responses) - 1)
    for found, expected in [
        (responses[0]["context_logits"], logits[:, : len(prompt)]),
        (joined(responses, "generation_logits"), generated),
        (joined(responses, "output_top_ids"), top.indices.int()),
        (joined(responses, "output_top_log_probs"), top.values),
        (joined(responses, "output_log_probs"), top.values[..., 0]),
        (responses[-1]["cum_log_probs"], top.values[..., 0].sum(-1)),
    ]:
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)


@each_entry_model
@streamed_or_not
def test_an_empty_answer_has_empty_scores(stream, tokenizer, model, streamed):
    [response] = stream.call(model, request_for(model, end_id=cycle_ids(tokenizer)[0], stream=streamed, **EVERYTHING))
    shapes = [response[name].shape for name in ("output_log_probs", "output_top_ids", "generation_logits")]
    assert shapes == [(1, 1, 0), (1, 1, 0, 3), (1, 1, 0, tokenizer.get_vocab_size())]


@pytest.mark.parametrize("model", TEXT_MODELS)
def test_scores_travel_as_json_even_for_banned_tokens(server, model):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "\x01{2}"}
    answer = generate(server, model, **request_for(model, num_top_log_probs=3, **guide))
    assert (answer["text_output"], len(answer["output_top_ids"])) == ("\x01\x01", 6)
    assert min(answer["output_top_log_probs"]) < -1e38


@each_entry_model
def test_logits_have_the_configured_type(tight_server, model):
    with Stream(tight_server) as stream:
        [response] = stream.call(model, request_for(model, **EVERYTHING))
    assert response["context_logits"].dtype == response["generation_logits"].dtype == np.float16
    assert (response["generation_logits"].argmax(-1) == response["output_top_ids"][..., 0]).all()


@each_entry_model
@streamed_or_not
def test_perf_metrics_come_with_the_last_response(stream, model, streamed):
    start = time.time_ns()
    *earlier, last = stream.call(model, request_for(model, stream=streamed, return_perf_metrics=True))
    assert not any("arrival_time_ns" in response for response in earlier)
    assert {last[output.name].shape for output in PERF_OUTPUTS} == {(1, 1)}
    times = [last[f"{name}_time_ns"].item() for name in ("arrival", "first_scheduled", "first_token", "last_token")]
    assert start <= times[0] <= times[1] < times[2] < times[3] <= time.time_ns()
    assert last["kv_cache_alloc_total_blocks"] == last["kv_cache_alloc_new_blocks"] > 0


@each_entry_model
@streamed_or_not
def test_beams_of_different_length_are_padded(random_model, model, streamed):
    [plain] = random_model.llm.generate([PROMPT], SamplingParams(max_tokens=8))
    values = {"beam_width": 3, "end_id": plain.token_ids[1], "return_log_probs": True, "return_generation_logits": True}
    [best] = random_model.llm.generate([PROMPT], SamplingParams(max_tokens=8, **values))
    beams = [best, *best.others]
    lengths = [len(beam.token_ids) for beam in beams]
    assert len(set(lengths)) > 1

    responses = random_model.stream.call(
        model, prompted(model, random_model.tokenizer, PROMPT, stream=streamed, **values)
    )
    last = responses[-1]
    assert (sequences_of([last]), len(responses) > 1) == (as_served(model, best), streamed)
    assert last["num_output_tokens"].item() == sum(lengths)
    assert last["generation_logits"].shape == (1, 3, max(lengths), random_model.tokenizer.get_vocab_size())
    np.testing.assert_allclose(last["cum_log_probs"], [[beam.cum_log_prob for beam in beams]], atol=1e-3)
    padded = [[beam.log_probs + [-1] * (max(lengths) - len(beam.log_probs)) for beam in beams]]
    np.testing.assert_allclose(last["output_log_probs"], padded, atol=1e-3)
    if model == "tensorrt_llm":
        assert (last["output_ids"][0] != -1).sum(1).tolist() == lengths


@pytest.mark.parametrize("model", TEXT_MODELS)
def test_each_streamed_response_holds_the_beams_from_their_start(stream, tokenizer, model):
    request = request_for(
        model, max_tokens=len(cycle_ids(tokenizer)), beam_width=3, num_return_sequences=2, stream=True
    )
    texts = [response["text_output"] for response in stream.call(model, request)]
    assert {len(beams) for beams in texts} == {2}
    assert all(CYCLE.startswith(beams[0].decode()) for beams in texts)
    assert texts[-1][0].decode() == CYCLE


@pytest.mark.parametrize("model", TEXT_MODELS)
@streamed_or_not
def test_each_row_and_sample_gets_its_own_text_and_scores(stream, tokenizer, model, streamed):
    count = 3 * len(cycle_ids(tokenizer))
    rows = [
        request_for(
            model, prompt, count, stop_words=stop, num_return_sequences=n, return_log_probs=True, stream=streamed
        )
        for prompt, stop, n in [("The", "", 2), (QUESTION, "", 1), ("The quick", "🙂", 3)]
    ]
    responses = stream.call(model, batch(model, rows))
    expected = {(0, 0): CYCLE * 3, (0, 1): CYCLE * 3, (1, 0): ANSWER} | {(2, i): " brown鑫🙂" for i in range(3)}
    assert sequences_of(responses) == expected
    assert [response["final"] for response in responses] == [False] * (len(responses) - 1) + [True]
    assert sum(response["finish_reason"].item() != b"" for response in responses) == 6
    assert all(response["output_log_probs"].size == response["num_output_tokens"].item() for response in responses)


@streamed_or_not
def test_a_client_of_the_ensemble_may_name_only_scores_and_their_rows(stream, streamed):
    rows = [request_for("ensemble", max_tokens=n, return_log_probs=True, stream=streamed) for n in (2, 5)]
    counts = [0, 0]
    for response in stream.call("ensemble", batch("ensemble", rows), outputs=["output_log_probs", "batch_index"]):
        counts[response["batch_index"].item()] += response["output_log_probs"].size
    assert counts == [2, 5]
    [response] = stream.call("ensemble", rows[0] | {"stream": False}, outputs=["output_log_probs"])
    assert response.keys() == {"output_log_probs", "final"}


@each_entry_model
def test_an_adapter_is_sent_once_and_then_named_by_its_task_id(random_model, model):
    request = prompted(model, random_model.tokenizer, PROMPT, lora_task_id=ENTRY_MODELS.index(model))
    weights = np.random.default_rng(1).normal(0, 0.3, (1, 512)).tolist()
    with pytest.raises(RuntimeError, match="lora_task_id"):
        random_model.stream.call(model, request)
    first = random_model.stream.call(model, request | {"lora_weights": weights, "lora_config": [[4, 0, 2]]})
    plain = random_model.stream.call(model, prompted(model, random_model.tokenizer, PROMPT))
    assert sequences_of(random_model.stream.call(model, request)) == sequences_of(first) != sequences_of(plain)


def test_preprocessing_makes_word_lists_and_bias_for_callers_that_chain(random_model):
    tokenizer, client = random_model.tokenizer, random_model.stream.client
    fox, dogs, quick = (tokenizer.token_to_id(token) for token in ("Ġfox", "Ġdogs", "Ġquick"))
    arrays = {
        "QUERY": np.array([["The fox"], ["The"]], object),
        "BAD_WORDS_DICT": np.array([[" fox dogs", " quick"], ["", ""]], object),
        "EMBEDDING_BIAS_WORDS": np.array([[" fox dogs", " fox"], ["", " quick"]], object),
        "EMBEDDING_BIAS_WEIGHTS": np.array([[1, 2], [9, -4]], np.float32),
        "PAD_ID": np.array([[7], [7]], np.int32),
        "PROMPT_TABLE_EXTRA_ID": np.array([[5], [0]], np.uint64),
    }
    result = client.infer("preprocessing", infer_inputs("preprocessing", arrays))
    assert result.as_numpy("INPUT_ID")[:, 1].tolist() == [fox, 7]
    assert result.as_numpy("BAD_WORDS_IDS").tolist() == [[[fox, dogs, quick], [2, 3, -1]], [[0, 0, 0], [-1, -1, -1]]]
    bias = result.as_numpy("EMBEDDING_BIAS")
    assert [{token: row[token] for token in row.nonzero()[0]} for row in bias] == [{fox: 3, dogs: 1}, {quick: -4}]
    assert result.as_numpy("OUT_PROMPT_TABLE_EXTRA_IDS").tolist() == [[5, 5], [0, 0]]


def test_postprocessing_decodes_beams_and_echoes_scores(random_model):
    [ids] = encode(random_model.tokenizer, ["The fox"])
    arrays = {
        "TOKENS_BATCH": np.array([[ids, [ids[0], -1]]], np.int32),
        "SEQUENCE_LENGTH": np.array([[2, 1]], np.int32),
        "CUM_LOG_PROBS": np.array([[-1, -2]], np.float32),
    }
    result = random_model.stream.client.infer("postprocessing", infer_inputs("postprocessing", arrays))
    assert result.as_numpy("OUTPUT").tolist() == [b"The fox", b"The"]
    assert result.as_numpy("OUT_CUM_LOG_PROBS").tolist() == [[-1, -2]]
    assert result.as_numpy("OUT_GENERATION_LOGITS").tolist() == [[[[0]]]]
