"""The low-rank ops against a dense computation in float64."""

import numpy as np
import pytest
import torch

from devices import DEVICES
from inflight.lora.feature import make_tiles
from inflight.lora.layout import aligned
from inflight.ops import ops_for
from inflight.ops.cuda.low_rank import low_rank_kernels
from inflight.ops.reference.values import dense, quantize_rows
from inflight.ops.types import FP8, LowRank, Scaled

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ROUNDING = {F32: 1e-5, F16: 1e-3, BF16: 8e-3}
RANKS = [(0, 0, 0), (16, 16, 16), (1, 0, 7), (0, 33, 64), *[(8, 3, 17)] * 30]  # by slot and part


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_low_rank_kernels_compile(arch):
    for shape in [(F16, FP8, BF16, 4096, (4096, 1024, 1024)), (BF16, BF16, BF16, 101, (37,))]:
        assert low_rank_kernels(*shape)[0].compile(arch)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "scales", "depth", "widths", "tokens"),
    [
        (BF16, None, 4096, (1096, 520, 8), 70),
        (BF16, None, 2056, (72,), 4200),
        (F16, None, 301, (515, 37), 45),
        (F32, None, 600, (64, 24, 24), 1),
        (F16, "rows", 1040, (528, 528), 50),
        (BF16, "fixed", 528, (144,), 33),
    ],
)
def test_updates_equal_dense_products(device, dtype, scales, depth, widths, tokens):
    torch.manual_seed(0)
    slots = np.random.default_rng(0).choice([0, 1, 1, 1, 2, 3, *range(len(RANKS))], tokens)
    slots[0] = 3
    x, y = Scaled(torch.randn(tokens, depth).to(dtype)), Scaled(torch.randn(tokens, sum(widths)).to(dtype))
    if scales == "rows":
        x = quantize_rows(x.data)
        y = Scaled((y.data.float() * 1e5).to(BF16), x.row_scale, (1 + torch.rand(sum(widths))) * 1e-3)
    elif scales == "fixed":
        x = Scaled((x.data * 4).to(FP8))
    input_scale = 0.25 if scales == "fixed" else 1.0
    values, expected = dense(x).double() * input_scale, dense(y).double()
    x.data.view(torch.uint8)[slots == 0] = 255  # NaN in every type

    pool, end = torch.full((2**23,), torch.nan, dtype=dtype), 0
    factors = torch.zeros(len(RANKS), 2, len(widths), 3, dtype=torch.int64)
    for slot, ranks in enumerate(RANKS):
        for part, (rank, columns) in enumerate(zip(ranks, expected.split(widths, 1), strict=False)):
            a = (torch.randn(rank, depth) / depth**0.5).to(dtype)
            b = (torch.randn(rank, widths[part]) / max(rank, 1) ** 0.5).to(dtype)
            columns[slots == slot] += values[slots == slot] @ a.double().T @ b.double()
            for field, matrix in enumerate((a, b)):
                pool[end : end + matrix.numel()], factors[slot, 1, part, field] = matrix.flatten(), end
                end += aligned(matrix.numel() + 1)
            factors[slot, 1, part, 2] = rank

    tiles = torch.from_numpy(np.concatenate([make_tiles(slots), np.array([[0] + [-1] * 16] * 3, np.int32)]))
    by_tile, members = factors[tiles[:, 0]].to(device)[:, 1], tiles[:, 1:].contiguous().to(device)
    update = LowRank(members, by_tile, pool.to(device), widths, 64, input_scale)
    before = y.data.clone()
    for scaled in (x, y):
        for name in ("data", "row_scale", "col_scale"):
            if (tensor := getattr(scaled, name)) is not None:
                setattr(scaled, name, tensor.to(device))
    torch.full((2**18,), torch.nan, device=device)  # the allocator hands this out again as scratch
    ops = ops_for(y.data.device, dtype)
    ops.low_rank.add(y, x, update)

    errors = (dense(y).cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < ROUNDING[y.data.dtype]
    assert torch.equal(y.data.cpu()[slots == 0], before[slots == 0])

    if device == "cuda":  # in a graph the kernels start early, and must still see what the kernel ahead writes
        eager, start, graph = y.data.clone(), before.to(device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.mul(start, 1, out=y.data)
            ops.low_rank.add(y, x, update)
        graph.replay()
        assert torch.equal(y.data, eager)
