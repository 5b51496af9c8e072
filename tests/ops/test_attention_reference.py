"""The reference attention against dense attention, one sequence at a time."""

import pytest
import torch

from inflight.ops.reference.attention import ReferenceAttention
from inflight.ops.reference.values import dense
from inflight.ops.types import AttentionShape
from ops.attention_steps import BLOCK, Step, assert_rows_close, make_layer, make_qkv, run_step

CPU = torch.device("cpu")
STEP = Step(decodes=[1, 33, 40, 45, 170], chunks=[(0, 37), (61, 9)])


def dense_attention(qkv, layer):
    shape, tokens = layer.shape, len(qkv)
    q, k, v = qkv.double().unflatten(1, (-1, shape.head_dim)).split([shape.heads, shape.kv_heads, shape.kv_heads], 1)

    def prepare(x, norm):
        if norm:
            x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight
        if layer.rope is None:
            return x
        half = layer.rope.shape[1] // 2
        turn = torch.complex(layer.rope[:tokens, None, :half], layer.rope[:tokens, None, half:])
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * turn
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    q, k = prepare(q, layer.q_norm), prepare(k, layer.k_norm)
    k, v = (x.repeat_interleave(shape.heads // shape.kv_heads, 1) for x in (k, v))
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    hidden = (distance < 0) | (distance >= (layer.window or tokens))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * layer.scale).masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1).float()


@pytest.mark.parametrize(
    ("cache_type", "settings", "tolerance"),
    [
        ("auto", {}, 1e-5),
        ("auto", {"rotary": 0, "window": 20}, 1e-5),
        ("auto", {"rotary": 8, "normed": True}, 1e-5),
        ("int8", {"sharpness": 1.0}, 0.03),
        ("fp8", {"sharpness": 1.0}, 0.15),
    ],
)
def test_reference_matches_dense_attention(cache_type, settings, tolerance):
    shape = AttentionShape(6, 2, 32, torch.float32, cache_type)
    layer = make_layer(shape, CPU, **settings)
    cached = dense(make_qkv(shape, STEP.history(CPU), 1))[:-1].split([start for start, _ in STEP.spans])
    new = dense(make_qkv(shape, STEP.batch(CPU), 2)).split([end - start for start, end in STEP.spans])
    expected = [dense_attention(torch.cat(parts), layer)[len(parts[0]) :] for parts in zip(cached, new, strict=True)]
    actual = run_step(ReferenceAttention(shape, BLOCK), layer, STEP, CPU)
    assert_rows_close(actual, torch.cat(expected), shape.head_dim, tolerance)
