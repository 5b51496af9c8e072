"""Windows that free blocks, offload to the host, and salts."""

import numpy as np
import pytest
import torch

from checkpoints import tiny_model
from devices import DEVICES
from driving import engine_for, generate
from inflight import OptionError, SamplingParams

pytestmark = pytest.mark.parametrize("device", DEVICES)

PROMPTS = [np.random.default_rng(seed).integers(3, 300, 200).tolist() for seed in range(3)]
PARAMS = SamplingParams(max_tokens=8, end_id=-1)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_window_lets_a_sequence_outgrow_the_cache(device, tmp_path, beams):
    tiny_model("mistral", sliding_window=None).save_pretrained(tmp_path)
    windowed = tiny_model("mistral", sliding_window=40)
    windowed.generation_config.eos_token_id = None
    options = dict(max_attention_window_size=40, max_num_tokens=24, max_tokens_in_paged_kv_cache=128 * beams)
    with engine_for(tmp_path, device=device, dtype="float32", **options) as engine:
        engine.overlap = True
        finished = generate(engine, PROMPTS[:2], SamplingParams(max_tokens=100, end_id=-1, beam_width=beams))
    for prompt, finish in zip(PROMPTS, finished, strict=False):
        expected = windowed.generate(torch.tensor([prompt]), max_new_tokens=100, do_sample=False, num_beams=beams)
        assert (finish.details.beams[0] if beams > 1 else finish).token_ids == expected[0, 200:].tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_evicted_prefixes_come_back_from_the_host(device, checkpoint, dtype):
    options = dict(dtype=dtype, max_num_tokens=64, max_tokens_in_paged_kv_cache=256, kv_cache_host_memory_bytes=2**21)
    with engine_for(checkpoint, device=device, **options) as engine:
        cold, warm = (generate(engine, PROMPTS, PARAMS) for _ in range(2))
        assert engine.stats().onboarded_blocks
    assert [finish.num_cached_tokens for finish in warm] == [192] * 3
    assert [finish.token_ids for finish in warm] == [finish.token_ids for finish in cold]


def test_only_the_same_salt_finds_a_prefix(device, checkpoint):
    with engine_for(checkpoint, device=device, max_num_tokens=64) as engine:
        finished = generate(engine, PROMPTS[:1] * 4, [SamplingParams(cache_salt=salt) for salt in ("a", "b", "", "a")])
    assert [finish.num_cached_tokens for finish in finished] == [0, 0, 0, 192]


def test_sinks_and_a_window_act_as_one_short_sequence(device, tmp_path):
    """With one layer a token's KV depends on no other token, so transformers can compute the cache afresh."""
    scaling = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=64, rope_scaling=scaling)
    model.save_pretrained(tmp_path)
    options = dict(max_attention_window_size=44, sink_token_length=4, max_seq_len=400, max_num_tokens=24)
    with engine_for(tmp_path, device=device, dtype="float32", max_tokens_in_paged_kv_cache=160, **options) as engine:
        params = SamplingParams(max_tokens=150, end_id=-1, return_context_logits=True, return_generation_logits=True)
        (finish,) = generate(engine, PROMPTS[:1], params)
    tokens = PROMPTS[0] + finish.token_ids
    data = finish.details.context_logits + b"".join(scores.logits for scores in finish.details.scores[1:])
    found = np.frombuffer(data, np.float32).reshape(-1, 300)
    for end in [3, 41, 42, 44, 45, 46, 100, 200, 201, 349]:
        kept = tokens[:end] if end <= 44 else tokens[:4] + tokens[end - 40 : end]
        np.testing.assert_allclose(found[end - 1], model(torch.tensor([kept])).logits[0, -1].detach(), atol=1e-3)
    with pytest.raises(OptionError, match="sink_token_length"):
        engine_for(tmp_path, device=device, sink_token_length=4)
