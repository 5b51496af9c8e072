"""Times the attention kernels on the current GPU: python scripts/bench_attention.py [decode] [prefill] [shared] [write]

Each figure is the median replay of a CUDA graph that runs one step's attention for several layers, over random data
in shuffled pages. The layers' caches together are larger than L2.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from inflight.ops.cuda.attention import CudaAttention
from inflight.ops.types import FP8, AttentionLayer, AttentionShape, Batch, Scaled

DEVICE = torch.device("cuda", 0)
POOL_BYTES = 9 * 2**30
BLOCK = CudaAttention.block_size
SHAPES = {
    "8B": AttentionShape(32, 8, 128, torch.bfloat16),
    "8B-fp8": AttentionShape(32, 8, 128, torch.bfloat16, "fp8"),
    "1B": AttentionShape(32, 8, 64, torch.bfloat16),
    "Qwen-7B": AttentionShape(28, 4, 128, torch.bfloat16),
    "Qwen-7B-fp8": AttentionShape(28, 4, 128, torch.bfloat16, "fp8"),
}
# Sequences, and the shortest and longest length.
DECODES = [
    *[(count, length, length) for count, length in [(1, 128), (1, 640), (1, 4096), (1, 131072), (8, 512), (16, 4096)]],
    *[(count, length, length) for count, length in [(64, 1024), (512, 256), (256, 2048)]],
    *[(64, 100, 8000), (256, 129, 256), (1024, 129, 256), (2048, 129, 256), (768, 1000, 2000)],
]
# Sequences, cached tokens and new tokens.
PREFILLS = [(1, 0, 128), (64, 0, 128), (8, 0, 1000), (1, 0, 2048), (4, 0, 2048), (1, 0, 8192), (1, 24576, 8192)]
PREFILLS += [(1, 4096, 64), (128, 4096, 64)]
# Decodes, shared tokens and own tokens.
SHARED = [(1024, 4096, 128), (600, 4096, 128), (16, 30720, 128), (64, 1024, 128), (32, 512, 128), (8, 256, 128)]


@functools.cache
def pool(dtype: torch.dtype) -> Tensor:
    return torch.randn(2**26, device=DEVICE).to(dtype).view(torch.uint8).repeat(POOL_BYTES // 2**26 // dtype.itemsize)


def make_batch(lengths: Sequence[int], new: int, shared: int = 0, grouped: bool = False) -> tuple[Batch, int]:
    """A batch in which every sequence has `new` new tokens, and the blocks that it needs."""
    count, width = len(lengths), -(-max(lengths) // BLOCK)
    blocks = count * (width - shared // BLOCK) + shared // BLOCK
    pages = torch.randperm(blocks)
    table = torch.cat([pages[: shared // BLOCK].expand(count, -1), pages[shared // BLOCK :].view(count, -1)], 1)
    seq_lens = torch.tensor(lengths)
    positions = seq_lens[:, None] - new + torch.arange(new)
    counts = [count, 0, int(grouped)] if new == 1 else [0, count, 0]
    tensors = [
        torch.tensor(counts),
        torch.zeros(count * new),
        positions.flatten(),
        (table.gather(1, positions // BLOCK) * BLOCK + positions % BLOCK).flatten(),
        torch.arange(count),
        torch.arange(count + 1) * new,
        seq_lens,
        table,
        torch.tensor([[0, count, shared]]),
        torch.full((count,), shared),
    ]
    return Batch(counts[0], counts[1], counts[2], *(tensor.to(DEVICE, torch.int32) for tensor in tensors)), blocks


def microseconds(call: Callable[[int], object], calls: int) -> float:
    call(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for index in range(calls):
            call(index)
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events[:-1], events[1:])) * 1000 / calls


class Bench:
    def __init__(self, shape: AttentionShape, arch: str | None) -> None:
        self.shape = shape
        self.fp8 = shape.cache_type == "fp8"  # the model is then FP8 too
        self.attention = CudaAttention(shape, DEVICE, arch)
        rope = torch.rand(131072, shape.head_dim, device=DEVICE)
        self.layer = AttentionLayer(shape, shape.head_dim**-0.5, rope=rope, out_scale=1.0 if self.fp8 else None)
        self.width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim

    def caches(self, blocks: int) -> Tensor:
        size = blocks * self.attention.block_bytes
        layers = min(POOL_BYTES // size, 32, max(2**30 // size, 2))
        return pool(FP8 if self.fp8 else self.shape.dtype)[: layers * size].view(layers, blocks, -1)

    def attend(self, batch: Batch, blocks: int) -> float:
        caches, plan = self.caches(blocks), self.attention.plan(batch)
        q = torch.randn(len(batch.slots), self.width, device=DEVICE, dtype=torch.half if self.fp8 else self.shape.dtype)
        calls = len(caches) if len(q) < 4096 else 4
        return microseconds(lambda i: self.attention.attend(q, self.layer, caches[i % len(caches)], batch, plan), calls)

    def decode(self) -> None:
        for count, shortest, longest in DECODES:
            lengths = torch.randint(shortest, longest + 1, (count,)).tolist()
            time = self.attend(*make_batch(lengths, 1))
            rate = sum(lengths) * self.attention.block_bytes / BLOCK / time / 1e6
            print(f"  decode  {count:4} x {shortest:6}..{longest:<6} {time:8.1f} us {rate:6.2f} TB/s")

    def prefill(self) -> None:
        for count, cached, new in PREFILLS:
            time = self.attend(*make_batch([cached + new] * count, new))
            rate = 4 * count * new * (cached + new / 2) * self.shape.heads * self.shape.head_dim / time / 1e6
            print(f"  prefill {count:4} x {cached:6} + {new:<5} {time:8.1f} us {rate:6.0f} TFLOP/s")

    def shared(self) -> None:
        for count, shared, own in SHARED:
            once, apart = (self.attend(*make_batch([shared + own] * count, 1, shared, flag)) for flag in (True, False))
            print(f"  shared  {count:4} x {shared:6} + {own:<5} {once:8.1f} us, {apart:.1f} us with no group")

    def write(self) -> None:
        for count, new in [(1, 1), (64, 1), (256, 1), (2048, 1), (1, 128), (4, 2048)]:
            write, plan = self._write_and_plan(*make_batch([max(new, 200)] * count, new))
            print(f"  write   {count:4} x {new:<14} {write:8.1f} us, plan {plan:.1f} us")

    def _write_and_plan(self, batch: Batch, blocks: int) -> tuple[float, float]:
        caches, tokens = self.caches(blocks), len(batch.slots)
        qkv = Scaled(torch.randn(tokens, self.width, device=DEVICE, dtype=self.shape.dtype))
        if self.fp8:
            qkv.row_scale, qkv.col_scale = torch.ones(tokens, device=DEVICE), torch.ones(self.width, device=DEVICE)
        write = microseconds(lambda i: self.attention.write(qkv, self.layer, caches[i % len(caches)], batch), 16)
        pool.cache_clear()  # repeated writes leave values in it that no model has
        return write, microseconds(lambda _: self.attention.plan(batch), 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=["decode", "prefill", "shared", "write"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--arch", help="sm_80 times the portable kernels")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for name in arguments.shapes:
        print(name)
        bench = Bench(SHAPES[name], arguments.arch)
        for kernel in arguments.kernels:
            getattr(bench, kernel)()


if __name__ == "__main__":
    main()
