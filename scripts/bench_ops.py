#!/usr/bin/env python3
"""Times the ops around attention on the GPU, at the sizes of Llama-3.1-8B, with and without the fused products."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from inflight.ops.cuda.ops import CudaOps
from inflight.ops.reference.values import quantize_rows
from inflight.ops.types import DrawField, Norm, Scaled, Weight

HIDDEN, INNER, VOCAB = 4096, 14336, 128256
COPIES = 4  # of each weight, so that none stays in L2


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def microseconds(calls: list[Callable[[], object]], seconds: float) -> float:
    """The mean time of a call, replayed from a graph for long enough that the card's power limit has its say."""
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    calls[0]()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()

    def replay(times: int) -> float:
        start.record()
        for _ in range(times):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / times

    times = max(1, int(seconds / 2 / replay(1)))
    replay(times)
    return replay(times) / len(calls) * 1e6


def weights(width: int, depth: int, fp8: bool) -> list[Weight]:
    matrices = [random(width, depth) / depth**0.5 for _ in range(COPIES)]
    return (
        [Weight(q.data, None, q.row_scale) for q in map(quantize_rows, matrices)] if fp8 else [*map(Weight, matrices)]
    )


def time_layers(ops: CudaOps, fp8: bool, sizes: list[int], seconds: float) -> None:
    up, down, output = weights(2 * INNER, HIDDEN, fp8), weights(HIDDEN, INNER, fp8), weights(HIDDEN, HIDDEN, fp8)
    norm = Norm(random(HIDDEN), 1e-5)

    def onto_and_norm(residual: torch.Tensor, x: Scaled, weight: Weight) -> None:
        ops.add_norm(residual, ops.linear_onto(residual, x, weight), norm, fp8)

    for tokens in sizes:
        residual, product = random(tokens, HIDDEN), Scaled(random(tokens, 2 * INNER), None, up[0].scale)
        narrow, wide = ((quantize_rows if fp8 else Scaled)(random(tokens, width)) for width in (HIDDEN, INNER))
        pairs = {
            "up+act": [partial(ops.linear_activate, narrow, weight, "silu", True, fp8) for weight in up],
            "down+norm": [partial(onto_and_norm, residual, wide, weight) for weight in down],
            "out+norm": [partial(onto_and_norm, residual, narrow, weight) for weight in output],
        }
        cells = []
        for name, calls in pairs.items():
            times = []
            for min_fill in (2, 0):
                ops.gemm.min_fill = min_fill
                times.append(microseconds(calls, seconds))
            cells.append(f"{name} {times[0]:7.1f} / {times[1]:7.1f}")
        alone = {
            "act": partial(ops.activate, product, "silu", True, fp8),
            "norm": partial(ops.add_norm, residual, None, norm, fp8),
        }
        cells += [f"{name} {microseconds([call] * 4, 0.01):6.1f}" for name, call in alone.items()]
        print(f"{'fp8 ' if fp8 else 'bf16'} {tokens:5d}  " + "  ".join(cells), flush=True)


def time_sampling(ops: CudaOps, rows: int) -> None:
    logits, last = random(rows, VOCAB) * 2, torch.zeros(rows, dtype=torch.int32, device="cuda")
    cells = []
    for temperature, top_k, top_p in [(0, 0, 1), (1, 0, 1), (1, 0, 0.9), (1, 50, 0.9)]:
        draws = torch.zeros(rows, len(DrawField), dtype=torch.int32, device="cuda")
        draws.view(torch.float32)[:, DrawField.TEMPERATURE] = temperature
        draws.view(torch.float32)[:, DrawField.TOP_P] = top_p
        draws[:, DrawField.TOP_K] = top_k
        time = microseconds([partial(ops.sample, logits, draws, last)] * 4, 0.01)
        cells.append(f"t={temperature} k={top_k} p={top_p} {time:7.1f}")
    print(f"sample {rows:4d}  " + "  ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 256, 512, 1024, 2048, 8192])
    parser.add_argument("--seconds", type=float, default=0.2, help="for each product")
    arguments = parser.parse_args()
    ops = CudaOps(torch.device("cuda", 0), torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}; microseconds, cuBLASLt / fused")
    for fp8 in (False, True):
        time_layers(ops, fp8, arguments.tokens, arguments.seconds)
    for rows in (1, 64, 1024):
        time_sampling(ops, rows)


if __name__ == "__main__":
    main()
