"""The defaults fill the card, and the heaviest mix of requests still fits. This test needs the GPU to itself."""

import numpy as np
import pytest
import torch

from devices import DEVICES
from driving import engine_for, generate
from inflight import SamplingParams
from inflight.bench.shapes import SHAPES, write_shape


@pytest.mark.parametrize("device", DEVICES)
def test_the_heaviest_mix_fits_under_the_defaults(device, tmp_path):
    shape, count = ("llama-3.2-1b", 2600) if device == "cuda" else ("tiny", 24)
    vocab, hidden = SHAPES[shape]["vocab_size"], SHAPES[shape]["hidden_size"]
    rng = np.random.default_rng(0)
    heavy = dict(temperature=1, top_p=0.9, top_log_probs=20, bad_token_ids=tuple((token,) for token in range(200)))
    kinds = [heavy] * 4 + [{}, dict(beam_width=2, frequency_penalty=1)]
    settings = [
        dict(return_context_logits=True, return_generation_logits=True),
        dict(
            prompt_embedding_table=np.ones((4096, hidden), np.float16), embedding_bias=dict.fromkeys(range(vocab), 1.0)
        ),
        dict(beam_width=16),
        *(kinds[i % len(kinds)] for i in range(count)),
    ]
    stem = rng.integers(0, vocab, 512).tolist()
    prompts = [stem[:400], list(range(vocab, vocab + count)), rng.integers(0, vocab, 10 * count).tolist()]
    prompts += [stem * (i % 2) + rng.integers(0, vocab, rng.integers(1, 9)).tolist() for i in range(count)]
    defaults = dict(max_tokens_in_paged_kv_cache=None, max_batch_size=None)
    with engine_for(write_shape(shape, tmp_path), load_format="random", device=device, **defaults) as engine:
        if device == "cuda":
            free, total = torch.cuda.mem_get_info()
            assert free < 0.05 * total + 2**30
        finished = generate(engine, prompts, [SamplingParams(max_tokens=10, end_id=-1, **its) for its in settings])
    assert {finish.reason for finish in finished} == {"length"}
