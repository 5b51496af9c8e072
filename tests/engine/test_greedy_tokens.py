"""In float32, greedy tokens equal transformers' however the engine comes to compute them."""

import numpy as np
import pytest
import torch

from checkpoints import FAMILIES, tiny_checkpoint
from driving import engine_for, generate
from inflight import SamplingParams

REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-14m"]
TEXTS = [
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, wound the clockwork that turned the "
    "lens, and then sat down to write in the log what he had seen of ships, birds and weather. One night",
    "def fibonacci(n):",
    "Hello",
    "Water boils at one hundred degrees at sea level, but on a high mountain",
]
NEW_TOKENS = 20
PARAMS = SamplingParams(max_tokens=NEW_TOKENS, end_id=-1)
CASES = [(name, "cpu") for name in [*REAL, *FAMILIES]]
CASES += [pytest.param((family, "cuda"), marks=pytest.mark.gpu) for family in FAMILIES]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(case))
def case(request, tmp_path_factory):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, device = request.param
    if name in FAMILIES:
        name = tiny_checkpoint(name, tmp_path_factory.mktemp(name))
        prompts = [np.random.default_rng(length).integers(3, 300, length).tolist() for length in (75, 7, 1, 15)]
    else:
        prompts = AutoTokenizer.from_pretrained(name)(TEXTS).input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    expected = [
        model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    return dict(engine_dir=name, device=device, dtype="float32", max_num_tokens=128), prompts, expected


def test_alone_then_from_the_prefix_cache(case):
    options, prompts, expected = case
    with engine_for(**options) as engine:
        cold, warm = (generate(engine, prompts[:1], PARAMS)[0] for _ in range(2))
    assert cold.token_ids == warm.token_ids == expected[0]
    assert cold.num_cached_tokens == 0 and warm.num_cached_tokens >= 32


def test_in_a_mixed_batch(case):
    options, prompts, expected = case
    with engine_for(**options) as engine:
        engine.overlap = True
        assert [finish.token_ids for finish in generate(engine, prompts, PARAMS, steps_between=2)] == expected


def test_chunked(case):
    options, prompts, expected = case
    with engine_for(**options | dict(max_num_tokens=11)) as engine:
        assert [finish.token_ids for finish in generate(engine, prompts, PARAMS)] == expected


def test_after_preemption(case, monkeypatch):
    options, prompts, expected = case
    monkeypatch.setattr("inflight.scheduler.admission.MaxUtilization._FIRST_GUESS", 0)
    params = SamplingParams(max_tokens=NEW_TOKENS, end_id=-1, stop_token_ids=((0, 1, 2, 3),))
    with engine_for(**options, max_tokens_in_paged_kv_cache=128) as engine:
        engine.overlap = True
        assert [finish.token_ids for finish in generate(engine, prompts[::-1] * 2, params)] == expected[::-1] * 2
        assert engine.stats().preemptions > 0
