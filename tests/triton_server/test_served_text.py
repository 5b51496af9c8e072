"""What the entry models answer."""

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from calls import (
    ENTRY_MODELS,
    TEXT_MODELS,
    Stream,
    generate,
    generate_stream,
    ids_of,
    infer_inputs,
    request_for,
    text_of,
)
from scripted import ANSWER, CYCLE, EOS, FOREVER, QUESTION, cycle_ids
from tritonclient.utils import InferenceServerException

from inflight.triton.outbox import MERGE_ABOVE
from inflight_preprocessing import encode, load_tokenizer, pack_words

each_text_model = pytest.mark.parametrize("model", TEXT_MODELS)
each_entry_model = pytest.mark.parametrize("model", ENTRY_MODELS)


@pytest.fixture(params=["sentencepiece", "byte_level"])
def either(request, checkpoint, split_checkpoint):
    """A server, and the number of tokens in its cycle."""
    name, folder = ("server", checkpoint) if request.param == "sentencepiece" else ("tight_server", split_checkpoint[1])
    return request.getfixturevalue(name), len(cycle_ids(load_tokenizer(folder)))


@each_text_model
def test_chunks_join_to_the_unstreamed_text_wherever_it_ends(either, model):
    server, length = either
    texts = []
    with Stream(server) as stream:
        for count in range(1, length + 1):
            request = request_for(model, max_tokens=count)
            texts.append(generate(server, model, **request)["text_output"])
            assert "".join(chunk["text_output"] for chunk in generate_stream(server, model, **request)) == texts[-1]
            assert text_of(stream.call(model, request | {"stream": True})) == texts[-1]
    assert texts[-1] == CYCLE
    assert " quick brown鑫\ufffd" in texts


@each_text_model
@pytest.mark.parametrize("word", ["bro", "ck br", "\n", ",", "🙂"])
def test_stop_words_end_the_text(either, model, word):
    server, _ = either
    request = request_for(model, f"{word} The", 200, stop_words=["", "absent", word])
    expected = CYCLE[: CYCLE.index(word) + len(word)]
    answer, chunks = generate(server, model, **request), generate_stream(server, model, **request)
    assert (answer["text_output"], answer["finish_reason"]) == (expected, "stop_words")
    assert "".join(chunk["text_output"] for chunk in chunks) == expected
    assert [chunk["finish_reason"] for chunk in chunks] == [""] * (len(chunks) - 1) + ["stop_words"]


def test_stop_word_ids_stay_in_the_output(stream, tokenizer):
    cycle = cycle_ids(tokenizer)
    request = request_for("tensorrt_llm", max_tokens=50) | {"stop_words_list": pack_words([[[7], cycle[2:4]]])}
    [response] = stream.call("tensorrt_llm", request)
    assert (ids_of([response]), response["finish_reason"].item()) == (cycle[:4], b"stop_words")


@each_text_model
def test_eos_ends_the_text_and_leaves_no_mark(server, model):
    request = request_for(model, f"</s>{QUESTION}", 200)
    answer, chunks = generate(server, model, **request), generate_stream(server, model, **request)
    assert (answer["text_output"], answer["finish_reason"]) == (ANSWER, "end_id")
    assert ("".join(chunk["text_output"] for chunk in chunks), chunks[-1]["finish_reason"]) == (ANSWER, "end_id")
    assert sum(chunk["num_output_tokens"] for chunk in chunks) == answer["num_output_tokens"]
    assert generate(server, model, **request, end_id=-1)["text_output"].startswith(ANSWER + CYCLE)


@each_text_model
def test_special_tokens_can_be_kept(tight_server, model):
    assert generate(tight_server, model, **request_for(model, QUESTION, end_id=-1))["text_output"].startswith(
        f"{ANSWER}</s>"
    )


@each_entry_model
@pytest.mark.parametrize("streamed", [False, True])
def test_an_answer_may_be_empty(stream, tokenizer, model, streamed):
    [response] = stream.call(model, request_for(model, end_id=cycle_ids(tokenizer)[0], stream=streamed))
    assert (response["num_output_tokens"].item(), response["finish_reason"].item()) == (0, b"end_id")


@each_text_model
def test_the_prompt_is_repeated_on_request_but_never_in_a_stream(server, tokenizer, model):
    request = request_for(model, "qui The", 50, exclude_input_in_output=False, stop_words="qui")
    answer = generate(server, model, **request)
    assert answer["text_output"] == "qui The qui"
    assert answer["num_input_tokens"] == len(encode(tokenizer, ["qui The"])[0])
    assert "".join(chunk["text_output"] for chunk in generate_stream(server, model, **request)) == " qui"


def test_core_cuts_padding_and_counts_what_it_returns(stream, tokenizer):
    request = {"input_ids": [1, 5, 6, -1], "input_lengths": 3, "request_output_len": 2}
    [response] = stream.call("tensorrt_llm", request | {"exclude_input_in_output": False})
    assert response["output_ids"].tolist() == [[[1, 5, 6, *cycle_ids(tokenizer)[:2]]]]
    counts = [response[name].tolist() for name in ("sequence_length", "num_input_tokens", "num_output_tokens")]
    assert counts == [[[5]], [[3]], [[2]]]
    assert "handoff" not in response


@each_entry_model
def test_sampling_inputs_have_their_effect(stream, model):
    def answers(**values):
        ids = [stream.send(model, request_for(model, max_tokens=12, end_id=-1, **values)) for _ in range(3)]
        return {str((ids_of if model == "tensorrt_llm" else text_of)(stream.finish(id))) for id in ids}

    greedy, seeded = answers(), answers(temperature=50, seed=7)
    assert len(greedy) == len(seeded) == 1
    assert len(answers(temperature=50) | greedy | seeded) == 5
    assert answers(temperature=50, random_seed=7) == seeded != answers(temperature=50, seed=2**64 - 1)
    for narrowing in ({"top_k": 1}, {"top_p": 1e-6}, {"top_k": 0, "top_p": 0}):
        assert answers(temperature=50, **narrowing) == greedy


@each_text_model
def test_concurrent_streams_keep_their_order_and_end_once(stream, tokenizer, model):
    rounds = 12
    words = ["The", "The quick", "The quick brown", "The quick brown鑫"] * 4
    count = rounds * len(cycle_ids(tokenizer))
    ids = [stream.send(model, request_for(model, word, count, stream=True)) for word in words]
    for word, id in zip(words, ids, strict=True):
        responses = stream.finish(id)
        start = len(word) - len("The")
        assert text_of(responses) == (CYCLE[start:] + CYCLE[:start]) * rounds
        assert sum(response["num_output_tokens"].item() for response in responses) == count
    assert sum(final for _, final in stream.order) == len(ids)


@each_entry_model
def test_with_eight_streams_each_chunk_is_one_token(stream, model):
    count = MERGE_ABOVE // 8
    ids = [stream.send(model, request_for(model, max_tokens=count, stream=True)) for _ in range(8)]
    for id in ids:
        assert [response["num_output_tokens"].item() for response in stream.finish(id)] == [1] * count


@each_entry_model
def test_short_requests_overtake_long_ones(stream, model):
    long = [stream.send(model, request_for(model, max_tokens=FOREVER, stream=True)) for _ in range(8)]
    while not all(stream.responses[id] for id in long):
        stream.receive()
    assert len(stream.call(model, request_for(model))) == 1
    assert not any(final for id, final in stream.order if id in long)


def test_the_entry_models_share_one_engine_at_once(stream, tokenizer):
    cycle = cycle_ids(tokenizer)
    ids = [stream.send(model, request_for(model, max_tokens=9 * len(cycle), stream=True)) for model in ENTRY_MODELS]
    ensemble, bls, core = map(stream.finish, ids)
    assert (text_of(ensemble), text_of(bls), ids_of(core)) == (CYCLE * 9, CYCLE * 9, cycle * 9)


@each_text_model
@pytest.mark.parametrize("output", ["text_output", "num_output_tokens"])
def test_a_client_may_ask_for_one_output(stream, model, output):
    responses = stream.call(model, request_for(model, max_tokens=3, stream=True), outputs=[output])
    assert [set(response) - {"final"} for response in responses if len(response) > 1] == [{output}] * 3


def test_the_three_models_can_be_chained_by_hand(server, stream, tokenizer):
    def infer(model, **arrays):
        return stream.client.infer(model, infer_inputs(model, arrays))

    texts = np.array([["The"], ["The quick brown fox"]], object)
    limits = np.array([[50], [50]], np.int32)
    pre = infer(
        "preprocessing", QUERY=texts, REQUEST_OUTPUT_LEN=limits, STOP_WORDS_DICT=np.array([["brown"], [""]], object)
    )
    assert pre.as_numpy("OUT_END_ID").tolist() == [[EOS], [EOS]]
    post = infer(
        "postprocessing",
        TOKENS_BATCH=pre.as_numpy("INPUT_ID")[:, None],
        SEQUENCE_LENGTH=pre.as_numpy("REQUEST_INPUT_LEN"),
    )
    assert post.as_numpy("OUTPUT").tolist() == [b"The", b"The quick brown fox"]

    names = {
        "input_ids": "INPUT_ID",
        "input_lengths": "REQUEST_INPUT_LEN",
        "request_output_len": "REQUEST_OUTPUT_LEN",
        "stop_words_list": "STOP_WORDS_IDS",
        "bad_words_list": "BAD_WORDS_IDS",
        "embedding_bias": "EMBEDDING_BIAS",
        "end_id": "OUT_END_ID",
        "pad_id": "OUT_PAD_ID",
    }
    responses = stream.call("tensorrt_llm", {name: pre.as_numpy(output)[:1] for name, output in names.items()})
    assert tokenizer.decode(ids_of(responses)) == "quick brown"


@each_entry_model
def test_triton_refuses_plain_infer_on_decoupled_models(server, model):
    with (
        grpcclient.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client,
        pytest.raises(InferenceServerException, match="decoupled"),
    ):
        client.infer(model, infer_inputs(model, request_for(model)))
