"""Times an installed FlashInfer's paged decode attention, with 32 query and 8 KV heads of 128.

python scripts/peer_flashinfer.py --json flashinfer.json
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flashinfer
import torch

from inflight.bench.report import write_json

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
SHAPES = [(64, 1024), (512, 256), (256, 2048), (1, 4096)]  # batch, length
CACHE_TYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
LAYERS = 16  # each with its own cache, as in a model, so that none is read from L2
REPEATS = 10


def seconds_in_a_graph(work: Callable[[], None]) -> float:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times = []
    for _ in range(REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)


def measure(batch: int, length: int, page: int, cache_type: torch.dtype) -> dict[str, float]:
    pages = length // page
    query = torch.randn(batch, HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
    cache = torch.randn(batch * pages, 2, page, KV_HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda").to(cache_type)
    caches = [cache.clone() for _ in range(LAYERS)]
    workspace = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True, backend="fa2")
    wrapper.plan(
        indptr=torch.arange(0, batch * pages + 1, pages, dtype=torch.int32, device="cuda"),
        indices=torch.randperm(batch * pages, dtype=torch.int32, device="cuda"),
        last_page_len=torch.full((batch,), page, dtype=torch.int32, device="cuda"),
        num_qo_heads=HEADS,
        num_kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        page_size=page,
        q_data_type=query.dtype,
        kv_data_type=cache_type,
    )
    out = torch.empty_like(query)

    def every_layer() -> None:
        for layer in caches:
            wrapper.run(query, layer, out=out)

    seconds = seconds_in_a_graph(every_layer) / LAYERS
    return {"microseconds": seconds * 1e6, "terabytes_per_second": cache.nbytes / seconds / 1e12}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--page-sizes", type=int, nargs="+", choices=[1, 16, 32, 64, 128, 256], default=[16, 64])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    print(f"FlashInfer {flashinfer.__version__} on {torch.cuda.get_device_name()}")
    records: list[dict[str, Any]] = []
    for name, cache_type in CACHE_TYPES.items():
        for batch, length in SHAPES:
            for page in args.page_sizes:
                figures = measure(batch, length, page, cache_type)
                records.append({"kv": name, "batch": batch, "length": length, "page": page, **figures})
                form = "{kv:4} {batch:4} x {length:4}, pages of {page:3}: {microseconds:7.1f} us"
                print(form.format_map(records[-1]), f"{figures['terabytes_per_second']:5.2f} TB/s", flush=True)
                if args.json:
                    write_json(records, args.json)


if __name__ == "__main__":
    main()
