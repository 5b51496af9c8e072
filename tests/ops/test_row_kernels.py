"""The norm, activation, linear and unpack launchers against the reference ops."""

import dataclasses

import numpy as np
import pytest
import torch

from inflight.kernels.kernel import Kernel
from inflight.ops import ops_for
from inflight.ops.cuda.gemm import gemm_kernel
from inflight.ops.cuda.rows import activation_kernel, norm_kernel
from inflight.ops.reference import ReferenceOps
from inflight.ops.reference.values import dense, quantize_rows
from inflight.ops.types import FP8, Norm, Scaled, Weight
from inflight.runner.inputs import BatchShape, StepInputs

CUDA = torch.device("cuda", 0)
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ROUNDING = {F32: 1e-5, F16: 1e-3, BF16: 8e-3}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_kernels_compile(arch):
    kernels = [
        Kernel("unpack.cu", "unpack"),
        Kernel("copy_blocks.cu", "copy_blocks"),
        Kernel("adjust.cu", "adjust", DTYPE=F16),
        Kernel("sample.cu", "sample", DTYPE=BF16),
        norm_kernel(4096, BF16, BF16, False, True).kernel,
        norm_kernel(100, F32, F32, True, False).kernel,
        activation_kernel(14336, F16, BF16, "silu", True, True).kernel,
        activation_kernel(3072, F16, F16, "gelu_tanh", False, False).kernel,
    ]
    if arch == "sm_90a":
        kernels += [gemm_kernel(BF16, BF16, 4096, 14336, "silu"), gemm_kernel(F16, FP8, 4096, 4096, None)]
    for kernel in kernels:
        assert kernel.name.encode() in kernel.compile(arch)


@pytest.fixture
def poisoned_memory():
    """Whatever a launcher allocates starts as NaN."""
    torch.manual_seed(0)
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device=CUDA) for size in [2**19] * 64 + [2**26]]
    del blocks


def both(dtype):
    return ops_for(CUDA, dtype), ReferenceOps(CUDA, dtype)


def random(*shape, dtype=F32):
    return torch.randn(shape, device=CUDA).to(dtype)


def product(tokens, width, dtype, scaled):
    if not scaled:
        return Scaled(random(tokens, width, dtype=dtype))
    data = (random(tokens, width) * 1e5).to(F32 if dtype == F32 else BF16)
    return Scaled(data, random(tokens).abs() * 1e-2, random(width).abs() * 1e-3, random(width, dtype=dtype))


def assert_close(actual, expected, tolerance):
    actual, expected = (dense(x) if isinstance(x, Scaled) else x.float() for x in (actual, expected))
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("dtype", "width", "centered", "fp8"),
    [
        (BF16, 4096, False, False),
        (BF16, 4096, False, True),
        (F16, 3584, False, True),
        (F16, 128, True, False),
        (BF16, 18432, True, True),
        (F32, 577, True, False),
        (F32, 100, False, True),
    ],
)
def test_add_norm(dtype, width, centered, fp8):
    ops, reference = both(dtype)
    norm = Norm(random(width, dtype=dtype), 1e-5, centered, random(width, dtype=dtype) if centered else None)
    residual = random(37, width, dtype=dtype) + 0.5
    expected = residual.clone()
    for pending in (None, product(37, width, dtype, fp8)):
        actual = ops.add_norm(residual, pending, norm, fp8)
        assert_close(actual, reference.add_norm(expected, pending, norm, fp8), 0.02 if fp8 else ROUNDING[dtype])
        assert_close(residual, expected, ROUNDING[dtype])
    ops.add(residual, pending)
    reference.add(expected, pending)
    assert_close(residual, expected, ROUNDING[dtype])


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("dtype", "width", "function", "gated", "fp8"),
    [
        (BF16, 14336, "silu", True, False),
        (BF16, 14336, "silu", True, True),
        (F16, 18944, "silu", True, True),
        (BF16, 53248, "silu", True, True),
        (F16, 3072, "gelu_tanh", False, False),
        (F32, 4099, "gelu", False, False),
        (F32, 10, "gelu_tanh", True, False),
        (BF16, 520, "relu", False, True),
    ],
)
def test_activate(dtype, width, function, gated, fp8):
    ops, reference = both(dtype)
    x = product(19, width * (1 + gated), dtype, fp8)
    expected = reference.activate(x, function, gated, fp8)
    assert_close(ops.activate(x, function, gated, fp8), expected, 0.02 if fp8 else ROUNDING[dtype])


def operands(tokens, depth, width, dtype, fp8, biased=False):
    x, matrix = Scaled(random(tokens, depth, dtype=dtype)), random(width, depth, dtype=dtype) / depth**0.5
    weight = Weight(matrix * (random(width, 1, dtype=dtype) / 4 + 1), random(width, dtype=dtype) if biased else None)
    if not fp8:
        return x, weight
    packed = quantize_rows(weight.data)
    return quantize_rows(x.data), Weight(packed.data, weight.bias, packed.row_scale)


@pytest.fixture(params=["cublas", "fused"])
def either_gemm(request, monkeypatch):
    monkeypatch.setattr("inflight.ops.cuda.gemm.FusedGemm.min_fill", 0 if request.param == "fused" else 2)


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_memory", "either_gemm")
@pytest.mark.parametrize("tokens", [1, 300, 2311])
@pytest.mark.parametrize(
    ("dtype", "fp8", "biased"), [(BF16, False, False), (BF16, True, False), (F16, True, False), (F16, True, True)]
)
def test_linear_onto(tokens, dtype, fp8, biased):
    x, weight = operands(tokens, 1040, 2304, dtype, fp8, biased)
    start, results = random(tokens + 1, 2304, dtype=dtype), []
    for ops in both(dtype):
        results.append(start.clone())
        if pending := ops.linear_onto(results[-1][:tokens], x, ops.prepare_weight(weight)):
            ops.add(results[-1][:tokens], pending)
    assert_close(*results, ROUNDING[BF16])


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_memory", "either_gemm")
@pytest.mark.parametrize("tokens", [1, 300, 2311])
@pytest.mark.parametrize(("dtype", "fp8"), [(BF16, False), (F16, False), (BF16, True)])
def test_linear_activate(tokens, dtype, fp8):
    x, weight = operands(tokens, 1040, 2304, dtype, fp8)
    ops, reference = both(dtype)
    expected = reference.linear_activate(x, weight, "silu", True, False)
    assert_close(ops.linear_activate(x, weight, "silu", True, False), expected, 1.5 * ROUNDING[dtype])
    if fp8:  # which rounds by up to one part in 16
        assert_close(ops.linear_activate(x, weight, "silu", True, True), expected, 1 / 16)


@pytest.mark.gpu
@pytest.mark.parametrize(("decodes", "chunks"), [(1, 0), (0, 1), (203, 0), (17, 9)])
def test_unpack(decodes, chunks):
    rng, size = np.random.default_rng(decodes), decodes + chunks
    counts = np.concatenate([np.ones(decodes, int), rng.integers(2, 90, chunks)])
    starts, positions = counts.cumsum() - counts, rng.integers(0, 200, size)
    sources = np.where((counts == 1) & (rng.random(size) < 0.8), -1, starts)
    table = np.stack([rng.permutation(256)[:size], starts, positions, positions + counts, sources, positions // 2], 1)
    given = [table, rng.integers(0, 999, counts.sum()), rng.integers(0, 9, (decodes // 8, 3)), rng.permutation(256)]
    sequences, tokens, groups, last, blocks = (
        torch.tensor(array, dtype=torch.int32, device=CUDA) for array in [*given, rng.permutation(2560)]
    )
    batches = []
    for ops in both(BF16):
        batch = StepInputs(ops, 32, 256, 1024, 10).batch(BatchShape(counts.sum() + 5, decodes, chunks, len(groups)))
        batch.block_table.view(-1).copy_(blocks)
        for tensor in (batch.token_ids, batch.positions, batch.slots):
            tensor.fill_(12345)
        ops.unpack(batch, sequences, decodes, tokens, groups, last, 32)
        batches.append(dataclasses.asdict(batch))
    torch.testing.assert_close(*batches)


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("dtype", "vocab", "stride"), [(BF16, 128256, 128256), (F16, 50257, 50304), (F32, 5, 64)])
def test_adjust(dtype, vocab, stride):
    rng, rows = np.random.default_rng(0), 13
    logits = torch.full((7, stride), torch.nan, device=CUDA, dtype=dtype)[:, :vocab].copy_(random(7, vocab))
    rules = np.stack([rng.integers(low, high, rows) for low, high in [(0, 7), (-1, 2), (-1, 2)] + [(-1, 5)] * 5], 1)
    rules = rules.astype(np.int32)
    rules[:, 3], rules[:2, 4] = rng.permutation(rows) - 3, vocab - 1
    rules.view(np.float32)[:, 5:] = rng.uniform(0.5, 2, (rows, 3))
    counts = torch.tensor(rng.choice([0, 0, 1, 7, 32767], (rows, stride)), dtype=torch.int16, device=CUDA)
    masks = torch.tensor(rng.integers(-(2**31), 2**31, (2, -(-vocab // 32))), dtype=torch.int32, device=CUDA)
    biases, results = random(2, stride), []
    for ops in both(dtype):
        own = counts.clone()
        results.append((ops.adjust(logits, torch.from_numpy(rules).to(CUDA), biases, own, masks), own))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [48, 16 * 1031])
def test_copy_blocks(size):
    ids = [torch.tensor(its, dtype=torch.int32, device=CUDA) for its in ([6, -1, 0, 6], [1, 2, 4, 0])]
    source, start = (torch.randint(256, (3, blocks, size), dtype=torch.uint8) for blocks in (7, 5))
    for given, target in (source.to(CUDA), start.pin_memory()), (source.pin_memory(), start.to(CUDA)):
        expected = start.clone()
        ops, reference = both(BF16)
        reference.copy_blocks(source, ids[0], expected, ids[1])
        ops.copy_blocks(given, ids[0], target, ids[1])
        torch.cuda.synchronize()
        assert torch.equal(target.cpu(), expected) and not torch.equal(expected, start)
