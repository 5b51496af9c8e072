"""The CUDA attention against the reference. `-k small` selects a few cases that suit compute-sanitizer."""

import dataclasses
import random

import pytest
import torch

from inflight.errors import CheckpointError
from inflight.ops.cuda.attention import CudaAttention
from inflight.ops.reference.attention import ReferenceAttention
from inflight.ops.types import AttentionShape, Scaled
from ops.attention_steps import BLOCK, Step, assert_rows_close, cache_with_history, make_layer, make_qkv, run_step

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The card's own kernels, and the portable ones.
ARCHS = pytest.mark.parametrize("arch", [None, "sm_80"], ids=["native", "portable"])

SMALL = Step([1, 300, 290, 17], [(0, 45), (700, 7)], [(1, 2, 256)])
STEPS = {
    "decodes": Step([1, 2, 15, 16, 17, 31, 32, 33, 127, 129, 640, 1000, 4099]),
    "many decodes": Step([random.Random(i).randint(1, 90) for i in range(1100)] + [3000]),
    "long decode": Step([40_001]),
    "prompts": Step(chunks=[(0, n) for n in (2, 3, 31, 32, 33, 127, 128, 129, 300, 1111)]),
    "many prompts": Step(chunks=[(i % 3 * 20, 2 + i % 41) for i in range(300)]),
    "chunk over long context": Step(chunks=[(4100, 63)]),
    "mixed": Step([5, 700, 64], [(0, 200), (333, 130), (2048, 2), (95, 1)]),
    "groups": Step([9, *range(513, 583), 77, *range(2049, 2058)], [(10, 50)], [(1, 70, 512), (72, 9, 2048)]),
    "group with long tails": Step([300, 2500, 257, 900], groups=[(0, 4, 256)]),
}


def name(value):
    return (
        "-".join(map(str, dataclasses.astuple(value))).replace("torch.", "")
        if dataclasses.is_dataclass(value)
        else None
    )


def tolerance(layer):
    if layer.out_scale:
        return 0.12 if layer.shape.sink_tokens else 0.08  # sinks round the output a second time
    # In an 8-bit cache, an element that lies halfway may be rounded the other way.
    return 0.02 if layer.shape.cache_type != "auto" else {F32: 5e-5, F16: 4e-3, BF16: 0.02}[layer.shape.dtype]


def check(layer, step, arch=None, scaled=False):
    expected = run_step(ReferenceAttention(layer.shape, BLOCK), layer, step, CUDA, scaled)
    # Scratch memory and the output start as NaN.
    poison = [torch.full((size,), 255, dtype=torch.uint8, device=CUDA) for size in [2**19] * 16 + [2**27]]
    del poison
    actual = run_step(CudaAttention(layer.shape, CUDA, arch), layer, step, CUDA, scaled)
    assert_rows_close(actual, expected, layer.shape.head_dim, tolerance(layer))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(32, 8, 128, BF16, "fp8"),
        AttentionShape(9, 3, 64, BF16),
        AttentionShape(71, 1, 80, F16, "int8", sink_tokens=4),
        AttentionShape(4, 4, 32, F32),
    ],
    ids=name,
)
def test_kernels_compile(shape, arch):
    fp8 = shape.cache_type == "fp8"
    layer = make_layer(shape, CPU, rotary=None if fp8 else 20, normed=not fp8, out_scale=1.0 if fp8 else None)
    for kernel in CudaAttention(shape, CPU, arch).kernels(layer, scaled=fp8, biased=fp8):
        assert kernel.name.encode() in kernel.compile(arch)


@pytest.mark.parametrize("head_dim", [48, 128, 256])
@pytest.mark.parametrize(("arch", "limit"), [("sm_80", 163), ("sm_89", 99), ("sm_90a", 227)])
def test_kernels_fit_in_shared_memory(arch, limit, head_dim):
    shape = AttentionShape(16, 1, head_dim, F16)
    kernels = CudaAttention(shape, CPU, arch).kernels(make_layer(shape, CPU, rotary=0))
    assert max(kernel.shared_bytes for kernel in kernels) <= limit * 1024


@pytest.mark.parametrize(
    ("heads", "head_dim", "cause"), [(8, 100, "head size 100"), (8, 512, "head size 512"), (7, 64, "7 query heads")]
)
def test_unsupported_shapes_are_refused(heads, head_dim, cause):
    with pytest.raises(CheckpointError, match=cause):
        CudaAttention(AttentionShape(heads, 2, head_dim, F16), CPU, "sm_90a")


@pytest.mark.gpu
@ARCHS
@pytest.mark.parametrize("cache_type", ["auto", "fp8", "int8"])
def test_small(cache_type, arch):
    check(make_layer(AttentionShape(8, 2, 128, F16, cache_type), CUDA), SMALL, arch)


@pytest.mark.gpu
@ARCHS
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "shape",
    [AttentionShape(32, 8, 128, BF16), AttentionShape(28, 4, 128, BF16, "fp8"), AttentionShape(9, 3, 64, F16)],
    ids=name,
)
def test_steps(shape, step, arch):
    check(make_layer(shape, CUDA), STEPS[step], arch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(4, 2, 16, F16),
        AttentionShape(4, 2, 16, F16, "fp8"),
        AttentionShape(4, 4, 32, BF16),
        AttentionShape(71, 1, 64, F16),
        AttentionShape(12, 12, 64, F16, "fp8"),
        AttentionShape(12, 1, 64, BF16, "int8"),
        AttentionShape(6, 2, 80, F16),
        AttentionShape(6, 2, 80, F16, "int8"),
        AttentionShape(5, 5, 96, F16, "fp8"),
        AttentionShape(32, 2, 128, F16),
        AttentionShape(4, 2, 256, F16),
        AttentionShape(4, 2, 256, BF16, "fp8"),
        AttentionShape(4, 2, 16, F32),
        AttentionShape(6, 2, 80, F32),
        AttentionShape(4, 4, 64, F32, "fp8"),
        AttentionShape(4, 1, 128, F32, "int8"),
    ],
    ids=name,
)
def test_shapes(shape):
    for step in ("mixed", "groups"):
        check(make_layer(shape, CUDA), STEPS[step])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("head_dim", "dtype", "arch"), [(128, F16, None), (64, F16, None), (128, F16, "sm_80"), (128, F32, None)]
)
@pytest.mark.parametrize("window", [1, 50, 129, 1000])
def test_windows(window, head_dim, dtype, arch):
    layer = make_layer(AttentionShape(8, 2, head_dim, dtype), CUDA, window=window)
    for step in ("decodes", "prompts", "chunk over long context", "groups", "group with long tails"):
        check(layer, STEPS[step], arch)


@pytest.mark.gpu
@ARCHS
@pytest.mark.parametrize("head_dim", [64, 128])
def test_scores_far_apart(head_dim, arch):
    layer = make_layer(AttentionShape(8, 2, head_dim, F16), CUDA, rotary=0, sharpness=30.0)
    for step in ("decodes", "prompts", "chunk over long context", "groups"):
        check(layer, STEPS[step], arch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (AttentionShape(4, 4, 32, F16), {"rotary": 8}),
        (AttentionShape(4, 4, 80, F32), {"rotary": 20, "normed": True}),
        (AttentionShape(4, 2, 128, F16), {"rotary": 32}),
        (AttentionShape(9, 3, 64, F16), {"rotary": 0}),
        (AttentionShape(8, 2, 128, BF16), {"normed": True}),
        (AttentionShape(8, 2, 128, BF16, "fp8"), {"out_scale": 0.02}),
        (AttentionShape(6, 2, 80, F16, "int8"), {"out_scale": 0.02}),
        (AttentionShape(4, 2, 64, F32), {"out_scale": 0.02}),
    ],
    ids=name,
)
def test_scaled_input_and_layer_settings(shape, settings):
    for step in (SMALL, STEPS["groups"]):
        check(make_layer(shape, CUDA, **settings), step, scaled=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "arch"), [(F16, None), (F16, "sm_80"), (F32, None)])
def test_one_graph_serves_any_batch(dtype, arch):
    shape, room = AttentionShape(8, 2, 128, dtype), (400, 90, 140)
    attention, layer = CudaAttention(shape, CUDA, arch), make_layer(shape, CUDA)
    steps = [STEPS[step] for step in ("groups", "decodes", "chunk over long context", "mixed")]
    cache = torch.zeros(max(step.blocks for step in steps), attention.block_bytes, dtype=torch.uint8, device=CUDA)
    batch = Step().batch(CUDA, room)
    qkv = make_qkv(shape, batch, 2).data

    def two_layers():
        plan = attention.plan(batch)
        q = attention.write(Scaled(qkv.clone()), layer, cache, batch)
        return [attention.attend(q, layer, cache, batch, plan).data for _ in range(2)]

    two_layers()
    assert not cache.any(), "an empty batch wrote to the cache"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = two_layers()
    for step in steps:
        for field, value in dataclasses.asdict(step.batch(CUDA, room)).items():
            if isinstance(value, torch.Tensor):
                getattr(batch, field).copy_(value)
        cache_with_history(attention, layer, step, CUDA, cache=cache)
        graph.replay()
        expected = run_step(ReferenceAttention(shape, BLOCK), layer, step, CUDA, room=room)
        assert_rows_close(outputs[0][: step.tokens], expected, shape.head_dim, tolerance(layer))
        assert torch.equal(outputs[0][: step.tokens], outputs[1][: step.tokens])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "cache_type", "arch"),
    [(F16, "auto", None), (F16, "fp8", None), (F16, "auto", "sm_80"), (F32, "fp8", None)],
)
def test_last_blocks_of_a_large_cache(dtype, cache_type, arch):
    shape = AttentionShape(8, 2, 128, dtype, cache_type)
    attention, layer = CudaAttention(shape, CUDA, arch), make_layer(shape, CUDA)
    skipped = 2**32 // attention.block_bytes
    far = dataclasses.replace(SMALL)
    far.pages = [[block + skipped for block in pages] for pages in far.pages]
    far.blocks += skipped
    assert torch.equal(run_step(attention, layer, far, CUDA), run_step(attention, layer, SMALL, CUDA))


@pytest.mark.gpu
@ARCHS
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (AttentionShape(8, 2, 128, BF16, sink_tokens=4), {"window": 60}),
        (AttentionShape(6, 2, 64, F16, "int8", sink_tokens=45), {"window": 700, "rotary": 16}),
        (AttentionShape(8, 2, 128, BF16, "fp8", sink_tokens=4), {"window": 60, "out_scale": 0.02}),
        (AttentionShape(2, 2, 32, F32, sink_tokens=33), {"window": 1, "rotary": 0}),
    ],
    ids=name,
)
def test_sinks(shape, settings, arch):
    layer = make_layer(shape, CUDA, **settings)
    if layer.rope is not None:
        layer.rope[0, 0] = 1  # as in a real table
    for step in ("decodes", "mixed", "group with long tails"):
        check(layer, STEPS[step], arch)
