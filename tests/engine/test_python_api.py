import re
import threading

import pytest

from inflight import LLM, EngineError, Executor, OptionError, OverloadError, RequestError, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = SamplingParams(max_tokens=400, end_id=-1)


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, dtype="float32", device="cpu") as llm:
        yield llm


def test_chat_ends_at_the_models_own_end_token(llm):
    result = llm.chat([{"role": "user", "content": "What is the capital of France?"}], SamplingParams(max_tokens=200))
    assert result.finish_reason == "end_id"
    assert "Paris" in result.text and "<|" not in result.text


def test_chunks_join_to_the_whole_text(llm):
    params = SamplingParams(max_tokens=14)
    (whole,) = llm.generate("鑫🙂é鑫🙂é鑫🙂é", params)
    chunks = list(llm.submit("鑫🙂é鑫🙂é鑫🙂é", params, stream=True))
    assert len(chunks) > 1 and "".join(chunk.text for chunk in chunks) == whole.text
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_a_stop_string_ends_the_text_even_inside_a_token(llm):
    prompt = "The days of the week are Monday,"
    (free,) = llm.generate(prompt)
    stopped, unaffected = llm.generate(
        [prompt] * 2, [SamplingParams(stop="Wedn"), SamplingParams(stop=["Monday,!", ""])]
    )
    assert (stopped.text, stopped.finish_reason) == (free.text[: free.text.index("Wedn") + 4], "stop_words")
    assert unaffected.text == free.text


def test_bad_words_and_a_guide_with_a_real_tokenizer(llm):
    every = [SamplingParams(bad_words=" Paris"), SamplingParams(max_tokens=30, guide_type="regex", guide="é[0-9]鑫")]
    banned, guided = llm.generate(["The capital of France is"] * 2, every)
    assert "Paris" not in banned.text and re.fullmatch("é[0-9]鑫", guided.text)


def test_a_short_request_overtakes_a_long_one_whose_cancel_frees_its_blocks(llm):
    long = llm.submit("Once upon a time", LONG, stream=True)
    next(iter(long))
    assert llm.submit("Hello", SamplingParams(max_tokens=2)).result().finish_reason == "length"
    assert not long.done and llm.stats().running == 1
    long.cancel()
    result = long.result()
    assert result.finish_reason == "cancelled" and 0 < len(result.token_ids) < 400
    assert llm.stats().free_blocks == llm.stats().total_blocks


@pytest.mark.parametrize(
    ("prompt", "settings", "named"),
    [
        ("Hi", dict(max_tokens="3"), "max_tokens"),
        ([1.5], {}, "token ids"),
        ([2**40], {}, "input_ids"),
        ("", {}, "empty"),
    ],
)
def test_bad_input_raises_at_submit(llm, prompt, settings, named):
    with pytest.raises(RequestError, match=named):
        llm.submit(prompt, SamplingParams(**settings))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (dict(max_seqlen=8), "did you mean 'max_seq_len'"),
        (dict(dtype="fp33"), "dtype"),
        (dict(profile_steps="x"), "FIRST"),
    ],
)
def test_bad_options_are_named(checkpoint, options, named):
    with pytest.raises(OptionError, match=named):
        Executor(checkpoint, **options)


def test_generate_never_overloads_the_queue_but_submit_can(checkpoint):
    with LLM(checkpoint, device="cpu", max_batch_size=1, max_queue_size=2) as llm:
        prompts = [[token] for token in range(9)]
        results = llm.generate(prompts, SamplingParams(max_tokens=3, end_id=-1))
        assert [result.token_ids for result in results] == [
            llm.submit(prompt, SamplingParams(max_tokens=3, end_id=-1)).result().token_ids for prompt in prompts
        ]
        handles = llm.start([llm.prepare(prompt, LONG) for prompt in prompts])
        with pytest.raises(OverloadError, match="max_queue_size"):
            handles[-1].result()


def test_closing_fails_open_requests_and_leaves_no_thread(checkpoint):
    before = set(threading.enumerate())
    with Executor(checkpoint, device="cpu", max_batch_size=1) as executor:
        handles = [executor.submit([1], LONG) for _ in range(20)]
    with pytest.raises(EngineError, match="closed"):
        handles[-1].result()
    with pytest.raises(EngineError, match="closed"):
        executor.submit([1])
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "inflight-engine"]


def test_a_failing_step_reaches_every_open_request(checkpoint, monkeypatch):
    with Executor(checkpoint, device="cpu") as executor:
        monkeypatch.setattr("inflight.runner.runner.Runner.forward", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="division by zero"):
            executor.submit([1]).result()
