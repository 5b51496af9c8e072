"""Each request's own settings, mixed in one batch."""

import logging
import math
import re

import numpy as np
import pytest
import torch

from checkpoints import tiny_model
from devices import DEVICES
from driving import engine_for, generate
from inflight import OptionError, SamplingParams
from inflight.params import Array

PROMPT = [5, 17, 201, 33, 8, 90]


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, checkpoint):
    with engine_for(checkpoint, device=request.param, dtype="float32", max_seq_len=256) as engine:
        yield engine


def tokens_of(engine, *settings, prompt=PROMPT):
    params = [SamplingParams(**{"max_tokens": 24, "end_id": -1} | its) for its in settings]
    return [finish.token_ids for finish in generate(engine, [prompt] * len(params), params)]


def test_which_settings_are_greedy(engine):
    greedy, *same = tokens_of(
        engine,
        {},
        dict(temperature=0, top_k=40),
        dict(temperature=0.9, top_k=0, top_p=0),
        dict(top_k=1),
        dict(temperature=1e-12),
        dict(temperature=1e-300),
        dict(top_p=1e-6),
    )
    assert all(tokens == greedy for tokens in same)
    sampled = tokens_of(engine, dict(temperature=1), dict(temperature=1), dict(top_k=50), dict(top_p=0.9))
    assert len({tuple(tokens) for tokens in [greedy, *sampled]}) == 5


def test_a_seed_gives_the_same_tokens_in_any_company(engine):
    seeded = dict(temperature=0.8, top_k=10**12, top_p=0.95, seed=2**64 - 1)
    (alone,) = tokens_of(engine, seeded)
    _, again, other, _ = tokens_of(engine, {}, seeded, seeded | dict(seed=7), dict(temperature=1e300))
    assert alone == again != other


def test_end_ids_and_stop_words(engine):
    (free,) = tokens_of(engine, {})
    index = next(i for i in range(4, 24) if free[i] not in free[:i])
    params = [
        SamplingParams(max_tokens=24, end_id=free[index]),
        SamplingParams(max_tokens=24, end_id=-1, stop_token_ids=((299, 298), tuple(free[index - 1 : index + 1]))),
        SamplingParams(max_tokens=24, end_id=-1, stop_token_ids=((PROMPT[-1], free[0], free[1]), ())),
    ]
    assert [(finish.reason, finish.token_ids) for finish in generate(engine, [PROMPT] * 3, params)] == [
        ("end_id", free[:index]),
        ("stop_words", free[: index + 1]),
        ("length", free),
    ]


@pytest.mark.parametrize(
    ("prompt", "settings", "named"),
    [
        ([], {}, "empty"),
        ([1] * 256, {}, "256 tokens.*max_seq_len is 256"),
        ([1, 300], {}, "input_ids.*300"),
        ([-5], {}, "input_ids.*-5"),
        (PROMPT, dict(max_tokens=0), "max_tokens"),
        (PROMPT, dict(top_k=-1), "top_k"),
        (PROMPT, dict(top_p=2), "top_p"),
        (PROMPT, dict(temperature=math.nan), "temperature"),
        (PROMPT, dict(temperature=math.inf), "temperature"),
        (PROMPT, dict(seed=-1), "seed"),
        (PROMPT, dict(end_id=300), "end_id"),
        (PROMPT, dict(stop_token_ids=((4, -5),)), "stop word.*-5"),
        (PROMPT, dict(stop=("a",) * 257), "number of stop words"),
        (PROMPT, dict(stop=("a",)), "tokenizer"),
        (PROMPT, dict(guide_type="json"), "tokenizer"),
        (PROMPT, dict(guide="a+"), "guide_type"),
        (PROMPT, dict(prompt_embedding_table=Array("float16", (2, 128), b"short")), "cannot read"),
        (PROMPT, dict(bad_token_ids=((300,),)), "bad word.*300"),
        (PROMPT, dict(embedding_bias={300: 1.0}), "embedding_bias.*300"),
        (PROMPT, dict(embedding_bias={3: math.nan}), "embedding_bias"),
        (PROMPT, dict(repetition_penalty=0), "repetition_penalty"),
        (PROMPT, dict(top_log_probs=21), "top_log_probs"),
        (PROMPT, dict(beam_width=17), "max_beam_width is 16"),
        (PROMPT, dict(beam_width=2, top_k=5), "top_k.*beam_width"),
        (PROMPT, dict(beam_width=2, num_return_sequences=3), "num_return_sequences"),
        (PROMPT, dict(logits_post_processor="os.system"), "logits_post_processor"),
        (PROMPT, dict(prompt_embedding_table=np.zeros((2, 5))), "prompt_embedding_table"),
        ([302], dict(prompt_embedding_table=np.zeros((2, 128))), "input_ids.*302"),
    ],
)
def test_a_bad_request_is_named_and_fails_alone(engine, prompt, settings, named):
    good, bad = generate(engine, [PROMPT, prompt], [SamplingParams(end_id=-1), SamplingParams(**settings)], 1)
    assert len(good.token_ids) == 16
    assert (bad.reason, bad.error_kind) == ("error", "request")
    assert re.search(named, bad.error)


def test_output_is_cut_to_the_length_limit(engine):
    assert [len(tokens) for tokens in tokens_of(engine, dict(max_tokens=10**15), prompt=[1] * 255)] == [1]


@pytest.mark.parametrize("device", DEVICES)
def test_logits_that_are_not_finite_fail_one_request(device, tmp_path):
    model = tiny_model("llama")
    with torch.no_grad():
        model.model.embed_tokens.weight[299] = torch.inf
    model.save_pretrained(tmp_path)
    params = SamplingParams(end_id=-1, max_tokens=8)
    with engine_for(tmp_path, device=device, dtype="float16", max_num_tokens=128) as engine:
        (before,) = generate(engine, [PROMPT], params)
        broken, beside = generate(engine, [[299] * 70, PROMPT], params)
        (after,) = generate(engine, [PROMPT], params)  # in blocks that now hold NaN
    assert "not finite" in broken.error
    assert before.token_ids == beside.token_ids == after.token_ids


@pytest.mark.parametrize("device", DEVICES)
def test_a_shared_prefix_changes_no_token(device, checkpoint):
    rng = np.random.default_rng(0)
    stem = rng.integers(3, 300, 330).tolist()
    prompts = [stem + rng.integers(3, 300, 1 + i).tolist() for i in range(11)] + [PROMPT]
    outputs = []
    for reuse in (False, True):
        options = dict(dtype="float32", max_num_tokens=400, enable_kv_cache_reuse=reuse, cuda_graph_mode=reuse)
        with engine_for(checkpoint, device=device, **options) as engine:
            outputs.append([finish.token_ids for finish in generate(engine, prompts, SamplingParams(end_id=-1))])
            assert engine.stats().cached_tokens == 10 * 320 * reuse
    assert outputs[0] == outputs[1]


def test_without_chunking_a_long_prompt_is_refused(checkpoint):
    with engine_for(checkpoint, device="cpu", max_num_tokens=8, enable_chunked_context=False) as engine:
        fits, too_long = generate(engine, [[4] * 8, [4] * 9], SamplingParams(end_id=-1))
    assert fits.reason == "length" and "enable_chunked_context" in too_long.error


def test_the_cache_bounds_the_default_length_and_refuses_a_longer_one(checkpoint):
    with engine_for(checkpoint, device="cpu", max_tokens_in_paged_kv_cache=64) as engine:
        assert engine.info.max_seq_len == 64
    with pytest.raises(OptionError, match="64 tokens, too few for max_seq_len 65"):
        engine_for(checkpoint, device="cpu", max_tokens_in_paged_kv_cache=64, max_seq_len=65)


def test_profiled_steps_leave_a_trace(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with caplog.at_level(logging.INFO), engine_for(checkpoint, profile_steps="2-3") as engine:
        generate(engine, [PROMPT], SamplingParams(end_id=-1))
    (trace,) = tmp_path.glob("*.trace.json")
    assert "traceEvents" in trace.read_text() and str(trace) in caplog.text
