"""Perplexity of a checkpoint on a text file, in each precision, against the unquantized model.

python scripts/perplexity.py HuggingFaceTB/SmolLM2-360M-Instruct news.txt
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from inflight.models import Decoder, load_model
from inflight.ops.types import Batch
from inflight.options import EngineOptions

PRECISIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "fp8+fp8-kv": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "fp8": {"quantization": "fp8"},
    "fp8-kv": {"kv_cache_dtype": "fp8"},
    "int8-kv": {"kv_cache_dtype": "int8"},
}


@torch.inference_mode()
def mean_loss(model: Decoder, tokens: list[int]) -> float:
    """Over every token but the first, given those before it."""
    device, length = model.ops.device, len(tokens) - 1
    blocks = -(-length // model.attention.block_size)

    def tensor(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    batch = Batch(
        max_decodes=0,
        max_chunks=1,
        max_groups=0,
        counts=tensor([0, 1, 0]),
        token_ids=tensor(tokens[:-1]),
        positions=tensor(range(length)),
        slots=tensor(range(length)),
        rows=tensor([0]),
        query_starts=tensor([0, length]),
        seq_lens=tensor([length]),
        block_table=tensor([range(blocks)]),
        groups=tensor([]).view(0, 3),
        shared_lens=tensor([]),
    )
    cache = torch.zeros(blocks, model.attention.block_bytes, dtype=torch.uint8, device=device)
    # No later step reads the cache, so the layers can take turns with one.
    logits = model.logits(model.forward(batch, [cache] * model.config.num_layers))
    return F.cross_entropy(logits.float(), tensor(tokens[1:]).long()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a passage")
    parser.add_argument("--passages", type=int, default=8, help="how many, from the start of the file")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precisions", nargs="+", choices=list(PRECISIONS)[1:], default=list(PRECISIONS)[1:])
    args = parser.parse_args()
    if args.length < 3 or args.passages < 1:
        parser.error("--length must be at least 3, and --passages at least 1")

    tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    tokens = tokenizer(args.text.read_text(encoding="utf-8-sig"), add_special_tokens=False, verbose=False).input_ids
    if len(tokens) < args.length * args.passages:
        parser.error(f"{args.text} has {len(tokens)} tokens, fewer than {args.passages} passages of {args.length}")
    passages = [tokens[i * args.length : (i + 1) * args.length] for i in range(args.passages)]
    found = {}
    for name in ["plain", *args.precisions]:
        options = EngineOptions(engine_dir=args.model, max_seq_len=args.length, **PRECISIONS[name])
        model = load_model(options, torch.device(args.device))
        found[name] = math.exp(sum(mean_loss(model, passage) for passage in passages) / len(passages))
        print(f"{name:12}{found[name]:9.3f}{found[name] / found['plain'] - 1:+9.2%}", flush=True)
        del model


if __name__ == "__main__":
    main()
