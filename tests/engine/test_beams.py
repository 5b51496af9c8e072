import itertools

import pytest
import torch

from devices import DEVICES
from driving import engine_for, generate
from inflight import LLM, SamplingParams
from inflight.scheduler.scheduler import Scheduler

OPTIONS = dict(dtype="float32", max_batch_size=24, max_num_tokens=48, max_tokens_in_paged_kv_cache=8192)
PROMPTS = [list(range(3, 3 + length)) for length in (1, 31, 32, 70)]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


def expected_beams(reference, prompt, params):
    """transformers' beams, each without its end id, and their scores."""
    end_id = None if params.end_id < 0 else params.end_id
    found = reference.generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=params.max_tokens,
        num_beams=params.beam_width,
        num_return_sequences=params.num_return_sequences or params.beam_width,
        length_penalty=params.length_penalty,
        early_stopping=params.early_stopping,
        eos_token_id=end_id,
        pad_token_id=end_id,
        return_dict_in_generate=True,
        output_scores=True,
    )
    beams = [[*tokens, end_id] for tokens in found.sequences[:, len(prompt) :].tolist()]
    return [tokens[: tokens.index(end_id)] for tokens in beams], found.sequences_scores.tolist()


def assert_equal_beams(reference, prompt, params, finish):
    tokens, scores = expected_beams(reference, prompt, params)
    beams = finish.details.beams
    assert [beam.token_ids for beam in beams] == tokens
    lengths = [len(beam.token_ids) + (beam.reason == "end_id") for beam in beams]
    ours = [beam.cum_log_prob / length**params.length_penalty for beam, length in zip(beams, lengths, strict=True)]
    assert ours == pytest.approx(scores, rel=1e-4)


def common_token(reference, prompt):
    tokens = [
        t
        for beam in expected_beams(reference, prompt, SamplingParams(beam_width=4, max_tokens=40, end_id=-1))[0]
        for t in beam
    ]
    return max(tokens, key=tokens.count)


def test_searches_of_different_widths_equal_transformers_in_one_batch(device, checkpoint, reference):
    prompts, every = [], []
    for prompt in PROMPTS:
        end_id = common_token(reference, prompt)
        prompts += [prompt] * 4
        every += [
            SamplingParams(max_tokens=40, beam_width=4, end_id=-1),
            SamplingParams(max_tokens=40, beam_width=2, end_id=end_id),
            SamplingParams(max_tokens=40, beam_width=3, end_id=end_id, length_penalty=1.0, early_stopping=False),
            SamplingParams(max_tokens=40, beam_width=5, end_id=end_id, length_penalty=0.6, num_return_sequences=2),
        ]
    with engine_for(checkpoint, device=device, **OPTIONS) as engine:
        engine.overlap = True
        *finished, plain = generate(engine, [*prompts, PROMPTS[1]], [*every, SamplingParams(end_id=-1)], 1)
    for case in zip(prompts, every, finished, strict=True):
        assert_equal_beams(reference, *case)
    assert {finish.reason for finish in finished} == {"length", "end_id"}
    greedy = reference.generate(torch.tensor([PROMPTS[1]]), max_new_tokens=16, do_sample=False)
    assert plain.token_ids == greedy[0, -16:].tolist()


def test_beams_share_a_long_prompt_and_start_again_after_preemption(device, checkpoint, reference, monkeypatch):
    schedule = Scheduler.schedule

    def preempt_now_and_then(scheduler):
        if scheduler.counters.steps in (3, 30) and scheduler.open[0].rows:
            scheduler._preempt(scheduler.open[0])
        return schedule(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", preempt_now_and_then)
    prompts = [[3 + (i * stem) % 290 for i in range(270)] for stem in (7, 11)]
    params = SamplingParams(max_tokens=70, beam_width=8, end_id=-1)
    # Eight beams with prompts of their own would need 2,720 tokens each search.
    with engine_for(checkpoint, device=device, **OPTIONS | dict(max_tokens_in_paged_kv_cache=1088)) as engine:
        engine.overlap = True
        finished = generate(engine, prompts, params)
        (refused,) = generate(engine, prompts[:1], SamplingParams(max_tokens=200, beam_width=8))
        assert engine.stats().preemptions == 2
    for prompt, finish in zip(prompts, finished, strict=True):
        assert_equal_beams(reference, prompt, params, finish)
    assert "beam_width 8" in refused.error and "KV blocks" in refused.error


@pytest.fixture(scope="module")
def llm(device, checkpoint):
    with LLM(checkpoint, device=device, **OPTIONS) as llm:
        yield llm


def search(llm, **settings):
    best = llm.generate([PROMPTS[1]], SamplingParams(**dict(max_tokens=20, beam_width=4, end_id=-1) | settings))[0]
    return [best, *best.others]


def test_each_beam_has_its_own_penalties_and_log_probs(llm, reference):
    for beam in search(llm, frequency_penalty=-0.8, return_log_probs=True):
        tokens = PROMPTS[1] + beam.token_ids
        logits = reference(torch.tensor([tokens])).logits[0]
        counts = torch.nn.functional.one_hot(torch.tensor(tokens), 300).cumsum(0)
        expected = (logits + 0.8 * counts).log_softmax(1)[range(30, 50), beam.token_ids]
        assert beam.log_probs == pytest.approx(expected.tolist(), abs=5e-4)
        assert beam.cum_log_prob == pytest.approx(sum(beam.log_probs))


def test_stop_words_end_a_beam_and_bad_words_keep_it_away(llm):
    word = tuple(search(llm)[0].token_ids[4:6])
    stopped = search(llm, stop_token_ids=(word,))[0]
    assert (stopped.finish_reason, tuple(stopped.token_ids[-2:])) == ("stop_words", word)
    for beam in search(llm, bad_token_ids=(word,)):
        assert word not in itertools.pairwise(beam.token_ids)


def test_diversity_favours_the_children_of_lower_beams(llm):
    starts = [
        {beam.token_ids[0] for beam in search(llm, max_tokens=2, beam_search_diversity_rate=rate)} for rate in (0, 50)
    ]
    fourth = search(llm, max_tokens=1)[3].token_ids
    assert starts[1] == set(fourth) != starts[0]


def test_fewer_possible_tokens_than_beams(llm):
    beams = search(llm, max_tokens=1, bad_token_ids=tuple((token,) for token in range(2, 300)))
    assert sorted(beam.token_ids for beam in beams) == [[0], [1]]
    assert len(search(llm, max_tokens=9, bad_token_ids=tuple((token,) for token in range(1, 300)))) == 1


def test_a_stream_holds_all_beams_so_far_and_a_cancel_frees_them(llm):
    chunks = list(llm.submit(PROMPTS[1], SamplingParams(max_tokens=20, beam_width=4, end_id=-1), stream=True))
    lengths = [len(chunk.token_ids) for chunk in chunks]
    assert lengths == sorted(set(lengths)) and all(len(chunk.others) == 3 for chunk in chunks)
    assert chunks[-1].token_ids == search(llm)[0].token_ids

    handle = llm.submit(PROMPTS[1], SamplingParams(max_tokens=450, beam_width=4, end_id=-1), stream=True)
    next(iter(handle))
    handle.cancel()
    assert handle.result().finish_reason == "cancelled" and handle.result().token_ids
    assert llm.stats().free_blocks == llm.stats().total_blocks
