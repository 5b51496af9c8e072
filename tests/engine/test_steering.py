"""Penalties, bans, bias, log-probabilities, logits and prompt tables, against transformers' logits and plain torch."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from devices import DEVICES
from driving import engine_for, generate
from inflight import LLM, OptionError, RequestError, SamplingParams

PROMPT = [5, 17, 201, 33, 8, 90, 17, 17]
OPTIONS = dict(dtype="float32", max_batch_size=16, max_num_tokens=32, max_tokens_in_paged_kv_cache=4096)
PROCESSORS = "even=test_steering.allow_even; broken=test_steering:raise_error"


def allow_even(logits, token_ids):
    logits[1::2] = -torch.inf
    logits[token_ids] = -torch.inf


def raise_error(logits, token_ids):
    raise KeyError("no such thing")


@pytest.fixture(scope="module", params=DEVICES)
def llm(request, checkpoint):
    with LLM(checkpoint, device=request.param, logits_post_processors=PROCESSORS, **OPTIONS) as llm:
        yield llm


def params_for(**settings):
    return SamplingParams(**{"max_tokens": 24, "end_id": -1} | settings)


def scores_after(reference, tokens, generated, params):
    """The documented order: bias, temperature, repetition, presence, frequency, bans."""
    scores = reference(torch.tensor([tokens])).logits[0, -1].double()
    for token, bias in (params.embedding_bias or {}).items():
        scores[token] += bias
    scores /= params.temperature or 1
    for token in set(tokens):
        scores[token] *= params.repetition_penalty if scores[token] < 0 else 1 / params.repetition_penalty
        scores[token] -= params.presence_penalty + params.frequency_penalty * tokens.count(token)
    for *start, last in params.bad_token_ids:
        if tokens[len(tokens) - len(start) :] == start:
            scores[last] = -torch.inf
    if generated < params.min_tokens:
        scores[params.end_id] = -torch.inf
    return scores


def greedy(reference, params, prompt=PROMPT):
    output = []
    while len(output) < params.max_tokens:
        token = int(scores_after(reference, prompt + output, len(output), params).argmax())
        if token == params.end_id:
            break
        output.append(token)
    return output


def mixed_params(reference):
    free = greedy(reference, params_for())
    return [
        params_for(),
        params_for(repetition_penalty=0.4),
        params_for(presence_penalty=-1.5, temperature=0),
        params_for(frequency_penalty=-0.9, presence_penalty=2, repetition_penalty=1.2, temperature=0.5, top_k=1),
        params_for(embedding_bias={free[0]: -np.inf, 7: 2.5, 299: 3}, frequency_penalty=0.7),
        params_for(bad_token_ids=((PROMPT[-1], free[0]), (1, 2, 3))),
        params_for(bad_token_ids=(tuple(free[3:6]), (free[-1],))),
        params_for(end_id=9, embedding_bias={9: 100}, min_tokens=5),
    ]


def test_each_request_of_a_mixed_batch_gets_its_own_rules(llm, reference):
    every = mixed_params(reference)
    expected = [greedy(reference, params) for params in every]
    assert len(set(map(tuple, expected))) == len(every) and len(expected[-1]) == 5
    assert [result.token_ids for result in llm.generate([PROMPT] * len(every), every)] == expected


@pytest.mark.parametrize("device", DEVICES)
def test_rules_and_records_survive_preemption_and_scarce_leases(device, checkpoint, reference, monkeypatch):
    monkeypatch.setattr("inflight.scheduler.admission.MaxUtilization._FIRST_GUESS", 0)
    monkeypatch.setattr("inflight.runner.steering.tables.MAX_PENALIZED", 3)
    settings = dict(max_tokens=60, stop_token_ids=((1, 2, 3),), return_log_probs=True, return_context_logits=True)
    every = [params_for(frequency_penalty=-0.1 * i, **settings) for i in range(5)]
    with engine_for(checkpoint, device=device, **OPTIONS | dict(max_tokens_in_paged_kv_cache=128)) as engine:
        engine.overlap = True
        finished = generate(engine, [PROMPT] * 5, every)
        assert engine.stats().preemptions
    assert [finish.token_ids for finish in finished] == [greedy(reference, params) for params in every]
    assert {(len(f.details.scores), len(f.details.context_logits)) for f in finished} == {(60, len(PROMPT) * 1200)}


def test_a_repetition_penalty_equals_that_of_transformers(llm, reference):
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=24, do_sample=False, repetition_penalty=0.5)
    assert (
        llm.generate([PROMPT], params_for(repetition_penalty=0.5))[0].token_ids == expected[0, len(PROMPT) :].tolist()
    )


def test_sampled_frequencies_fit_the_penalized_distribution(llm, reference):
    params = params_for(
        max_tokens=1,
        temperature=0.7,
        top_k=6,
        seed=3,
        num_return_sequences=128,
        presence_penalty=-3,
        frequency_penalty=-0.5,
        embedding_bias={7: 4},
    )
    best = scores_after(reference, PROMPT, 0, params).topk(6)
    results = llm.generate([PROMPT] * 6, [replace(params, seed=1000 * i) for i in range(6)])
    drawn = [sample.token_ids[0] for result in results for sample in (result, *result.others)]
    observed, expected = torch.tensor([drawn.count(token) for token in best.indices]), best.values.softmax(0) * 768
    assert observed.sum() == 768 and ((observed - expected).abs() <= 4 * expected.sqrt() + 2).all()


def test_sample_i_is_the_request_with_seed_plus_i(llm):
    result = llm.generate([PROMPT], params_for(temperature=1, seed=10, num_return_sequences=3))[0]
    alone = llm.generate([PROMPT] * 3, [params_for(temperature=1, seed=10 + i) for i in range(3)])
    assert [(r.index, r.token_ids) for r in (result, *result.others)] == list(enumerate(r.token_ids for r in alone))
    streamed = [[], [], []]
    for chunk in llm.submit(PROMPT, params_for(temperature=1, seed=10, num_return_sequences=3), stream=True):
        streamed[chunk.index] += chunk.token_ids
    assert streamed == [r.token_ids for r in alone]


def test_top_p_decays_to_greedy_until_it_is_reset(llm, reference):
    settings = dict(temperature=3, seed=1, top_p_decay=1e-6)
    tokens = llm.generate([PROMPT], params_for(**settings))[0].token_ids
    assert tokens[0] != greedy(reference, params_for())[0]
    assert tokens[1:] == greedy(reference, params_for(max_tokens=23), PROMPT + tokens[:1])
    reset = llm.generate([PROMPT], params_for(**settings, top_p_reset_id=tokens[4]))[0].token_ids
    first = tokens.index(tokens[4]) + 1
    assert reset[:first] == tokens[:first] and reset[first] != tokens[first]


@pytest.mark.parametrize("settings", [{}, dict(temperature=0.6, top_k=4, seed=2, presence_penalty=1)])
def test_log_probs_and_logits_are_the_true_ones(llm, reference, settings):
    prompt = list(range(3, 78))
    params = params_for(top_log_probs=3, return_context_logits=True, return_generation_logits=True, **settings)
    _, _, result = llm.generate([prompt, PROMPT, prompt], [params_for(), params_for(), params])
    tokens = result.token_ids
    logits = reference(torch.tensor([prompt + tokens[:-1]])).logits[0].numpy()
    np.testing.assert_allclose(result.context_logits, logits[: len(prompt)], atol=2e-4)
    np.testing.assert_allclose(result.generation_logits, logits[len(prompt) - 1 :], atol=2e-4)
    for i, token in enumerate(tokens):
        expected = scores_after(reference, prompt + tokens[:i], i, params).log_softmax(0)
        assert result.log_probs[i] == pytest.approx(float(expected[token]), abs=5e-4)
        top = expected.topk(3)
        assert result.top_log_probs[i] == pytest.approx(
            dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)), abs=5e-4
        )
    assert result.cum_log_prob == pytest.approx(sum(result.log_probs))

    chunks = list(llm.submit(prompt, params, stream=True))
    assert [value for chunk in chunks for value in chunk.log_probs] == pytest.approx(result.log_probs, abs=5e-4)
    assert [chunk.context_logits is not None for chunk in chunks] == [True] + [False] * (len(chunks) - 1)


def test_an_end_id_has_no_log_prob_and_usage_is_in_order(llm):
    params = params_for(end_id=9, embedding_bias={9: 100}, min_tokens=2, return_log_probs=True)
    (result,) = llm.generate([PROMPT], params)
    usage = result.usage
    assert (len(result.log_probs), usage.input_tokens, usage.output_tokens, usage.new_blocks) == (2, 8, 2, 1)
    assert 0 < usage.arrival_ns <= usage.first_scheduled_ns < usage.first_token_ns < usage.last_token_ns


def test_normalized_log_probs_and_the_limit_on_logits(checkpoint, reference):
    with LLM(checkpoint, device="cpu", normalize_log_probs=True, max_returned_logits_bytes=9000) as llm:
        every = [params_for(max_tokens=1, return_log_probs=True, top_k=k, seed=0) for k in (1, 3)]
        best, drawn = llm.generate([PROMPT] * 2, every)
        with pytest.raises(RequestError, match=r"9600 bytes.*max_returned_logits_bytes is 9000"):
            llm.submit(PROMPT, params_for(return_context_logits=True))
    true = scores_after(reference, PROMPT, 0, params_for()).log_softmax(0)
    assert best.log_probs == [0] and best.cum_log_prob == pytest.approx(float(true.max()), abs=1e-4)
    assert drawn.log_probs[0] == pytest.approx(
        float(true[drawn.token_ids[0]] - true.topk(3).values.logsumexp(0)), abs=1e-4
    )


def test_a_post_processor_changes_one_request_and_its_failure_ends_only_that(llm, reference):
    even, broken, plain = (
        llm.submit(PROMPT, params_for(logits_post_processor=name)) for name in ("even", "broken", None)
    )
    tokens = even.result().token_ids
    assert not any(token % 2 or token in PROMPT for token in tokens) and len(set(tokens)) == 24
    with pytest.raises(RequestError, match=r"broken failed.*no such thing"):
        broken.result()
    assert plain.result().token_ids == greedy(reference, params_for())


@pytest.mark.parametrize("listing", ["nameless", "a=no_such_module.f", "a=math.pi"])
def test_a_bad_post_processor_fails_at_load(checkpoint, listing):
    with pytest.raises(OptionError, match="logits_post_processors"):
        LLM(checkpoint, device="cpu", logits_post_processors=listing)


def test_prompt_tables_act_as_embeddings_and_never_share_a_prefix(llm, reference):
    prompt = [4, *range(339, 299, -1), *PROMPT * 4]
    tables = [np.random.default_rng(seed).normal(0, 0.12, (40, 128)).astype(np.float16) for seed in (0, 1, 0)]
    results = [llm.generate([prompt], params_for(prompt_embedding_table=table))[0] for table in tables]
    for table, result in zip(tables, results, strict=True):
        rows = torch.cat([reference.get_input_embeddings().weight, torch.from_numpy(table).float()])
        expected = reference.generate(inputs_embeds=rows[prompt][None], max_new_tokens=24, do_sample=False)
        assert result.token_ids == expected[0].tolist()
    assert [result.num_cached_tokens for result in results] == [0, 0, 64]
