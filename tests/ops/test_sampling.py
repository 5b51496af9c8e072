import numpy as np
import pytest
import torch

from devices import DEVICES
from inflight.ops import ops_for
from inflight.ops.reference import ReferenceOps
from inflight.ops.types import NOT_FINITE


def draws_for(rows, device, temperature=1.0, top_k=0, top_p=1.0, seed=7, position=None):
    table = np.zeros((rows, 7), np.int32)
    table[:, 0] = np.arange(rows)[::-1]
    table[:, 1] = np.arange(rows) if position is None else position
    table.view(np.float32)[:, 2] = temperature
    table[:, 3] = top_k
    table.view(np.float32)[:, 4] = top_p
    table[:, 5:] = np.broadcast_to(np.asarray(seed, np.uint64), rows).copy().view(np.int32).reshape(rows, 2)
    return torch.from_numpy(table).to(device)


def sample(logits, ops=None, **settings):
    rows, vocab = logits.shape
    padded = torch.full((rows, vocab + 64 - vocab % 64), torch.nan, dtype=logits.dtype, device=logits.device)
    padded[:, :vocab] = logits
    last = torch.full((rows,), -7, dtype=torch.int32, device=logits.device)
    ops = ops or ops_for(logits.device, logits.dtype)
    tokens = ops.sample(padded[:, :vocab], draws_for(rows, logits.device, **settings), last)
    assert torch.equal(last.flip(0), tokens.clamp_min(0))
    return tokens.cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (1, 5, 1), (1, 0, 0.7), (2, 9, 0.6), (1e6, 3, 1)]
)
def test_frequencies_fit_the_distribution_of_transformers(device, temperature, top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    count = 4000
    logits = torch.randn(1, 37, generator=torch.Generator().manual_seed(0)) * 1.5
    scores = TopKLogitsWarper(top_k or 37)(None, logits.double() / temperature)
    expected = TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0] * count
    tokens = sample(logits.to(device).expand(count, -1), temperature=temperature, top_k=top_k, top_p=top_p)
    observed = torch.bincount(tokens, minlength=37)
    assert observed[expected == 0].sum() == 0
    assert ((observed - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("device", DEVICES)
def test_extreme_settings_and_broken_rows_leave_the_others_alone(device):
    logits = torch.randn(8, 1001, generator=torch.Generator().manual_seed(1))
    logits[0, [900, 17, 400]] = 9.0
    logits[4, 1000], logits[5, 3], logits[6] = torch.nan, torch.inf, -torch.inf
    logits[7, 1:] = -torch.inf
    settings = dict(temperature=[0, 1e-30, 1e-4, 0.8, 0, 1, 1, 1e30], top_p=[1, 0.5, 1, 1e-9, 1, 0.9, 1, 0.9])
    tokens = sample(logits.to(device), **settings).tolist()
    assert tokens == [17, *logits[1:4].argmax(-1).tolist(), NOT_FINITE, NOT_FINITE, NOT_FINITE, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_draw_depends_on_seed_and_position_alone(device):
    flat = torch.zeros(5, 50000, device=device)
    a, b, other_seed, high_bits, other_position = sample(flat, seed=[1, 1, 2, 2**40 + 1, 1], position=[9, 9, 9, 9, 10])
    assert a == b == sample(flat[:1], seed=1, position=9)[0]
    assert len({int(a), int(other_seed), int(high_bits), int(other_position)}) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocab", [5, 50257, 128256])
def test_the_kernel_draws_what_the_reference_draws(dtype, vocab):
    rng, rows = np.random.default_rng(vocab), 48
    logits = (torch.from_numpy(rng.standard_normal((rows, vocab))) * 3).to("cuda", dtype)
    settings = dict(
        temperature=rng.choice([0, 0.3, 1, 1.7], rows),
        top_k=rng.choice([0, 2, 50, 5000], rows),
        top_p=rng.choice([1, 0.95, 0.4], rows),
        seed=rng.integers(0, 2**64, rows, np.uint64),
    )
    expected = sample(logits, ReferenceOps(logits.device, dtype), **settings)
    assert sample(logits, **settings).tolist() == expected.tolist()
