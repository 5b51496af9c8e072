"""Runs rows of `inflight bench` on an installed mini-SGLang, with its FlashInfer backend and dummy weights.

python scripts/peer_minisgl.py T1 T8 --json minisgl.json
"""

import argparse
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from minisgl.attention.fi import FlashInferBackend
from minisgl.core import SamplingParams
from minisgl.llm import LLM

from inflight.bench import report
from inflight.bench.case import Workload
from inflight.bench.rows import cases_for
from inflight.bench.shapes import SHAPES, write_shape
from inflight.errors import OptionError

WORKSPACE_BYTES = 2**30


class Peer(LLM):
    def offline_receive_msg(self, blocking: bool = False) -> Any:
        """Takes in all requests at once, as its server would.

        Left alone, the offline interface admits one step's budget of prompt tokens at a time and counts cached
        tokens too, which would hold a shared prefix of 4096 to two requests a step.
        """
        budget: int = self.prefill_budget  # type: ignore[has-type]
        self.prefill_budget = sys.maxsize
        try:
            return super().offline_receive_msg(blocking)
        finally:
            self.prefill_budget = budget


def enlarge_workspace() -> None:
    """The backend's fixed workspace is too small for graphs of more than 256 requests."""
    construct = FlashInferBackend.__init__

    def construct_larger(backend: Any, config: Any) -> None:
        construct(backend, config)
        backend.float_workspace_buffer = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=backend.device)
        for wrapper in (backend.prefill_wrapper, backend.decode_wrappers):
            wrapper.reset_workspace_buffer(backend.float_workspace_buffer, backend.int_workspace_buffer)

    FlashInferBackend.__init__ = construct_larger


def load(shape: str, longest: int, max_batch_size: int) -> Peer:
    enlarge_workspace()
    graphs = {1, 2, 4, 8, 16, 32, *range(64, max_batch_size, 64), max_batch_size}
    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(
            str(write_shape(shape, Path(folder))),
            use_dummy_weight=True,
            attention_backend="fi",
            max_running_req=max_batch_size,
            cuda_graph_bs=sorted(size for size in graphs if size <= max_batch_size),
            max_seq_len_override=longest,
        )
    for weight in peer.engine.model.state_dict().values():
        if weight.ndim == 2:
            weight.mul_(0.02)  # from a deviation of 1 to a trained model's
    torch.cuda.synchronize()
    return peer


def measure(peer: Peer, workload: Workload) -> dict[str, Any]:
    jobs = workload.jobs(np.arange(SHAPES[workload.model]["vocab_size"]))
    prompts = [prompt.tolist() for prompt in jobs.prompts]
    params = [SamplingParams(ignore_eos=True, max_tokens=output) for output in jobs.outputs]
    # The bare engine makes no text either.
    peer.tokenizer = argparse.Namespace(decode=lambda ids: "")
    start = time.monotonic()
    results = peer.generate(prompts, params)
    seconds = time.monotonic() - start
    tokens = sum(len(result["token_ids"]) for result in results)
    if tokens != sum(jobs.outputs):
        print(f"The peer gave {tokens} tokens, not the {sum(jobs.outputs)} that were asked for", file=sys.stderr)
    return {"output_tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["T1", "T8"], help="as `inflight bench` takes them")
    parser.add_argument("--max-batch-size", type=int, default=2048)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    try:
        cases = cases_for(args.rows, {})
    except OptionError as error:
        parser.error(str(error))
    shape = cases[0].workload.model
    for case in cases:
        lengths = {name: getattr(case.workload, name) for name in ("requests", "input", "output", "shared_prefix")}
        if case.workload != Workload(model=shape, **lengths) or case.values != {"load_format": "random"}:
            parser.error(f"row {case.name}: rows must be on one named shape, in bfloat16, and set only lengths")

    peer = load(shape, max(case.workload.longest for case in cases), args.max_batch_size)
    records = []
    for case in cases:
        measure(peer, case.workload.warm_up(4))
        record = {"row": case.name, "workload": asdict(case.workload), "options": {"engine": "mini-sglang"}}
        records.append(record | measure(peer, case.workload) | {"device": torch.cuda.get_device_name()})
        print(report.line(records[-1]), flush=True)
        if args.json:
            report.write_json(records, args.json)
    print("\n" + report.table(records), flush=True)
    peer.shutdown()


if __name__ == "__main__":
    main()
