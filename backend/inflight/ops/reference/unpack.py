"""Expands a step's table of sequences into its tokens, in plain torch."""

import torch
from torch import Tensor

from inflight.ops.types import Batch


def unpack(
    batch: Batch, sequences: Tensor, decodes: int, tokens: Tensor, groups: Tensor, last: Tensor, block: int
) -> None:
    rows, starts, positions, lengths, sources, shared = sequences.unbind(1)
    counts = lengths - positions
    owner = torch.repeat_interleave(counts)
    size, total = len(sequences), len(owner)

    batch.counts[:] = torch.tensor([decodes, size - decodes, len(groups)])
    batch.rows[:size] = rows
    batch.query_starts[:size] = starts
    batch.query_starts[size] = total
    batch.seq_lens[:size] = lengths
    batch.shared_lens[:decodes] = shared[:decodes]
    batch.groups[: len(groups)] = groups

    offset = torch.arange(total, device=owner.device) - starts[owner]
    position, source = positions[owner] + offset, sources[owner]
    batch.token_ids[:total] = torch.cat([tokens, last])[(source + offset).where(source >= 0, len(tokens) + rows[owner])]
    batch.positions[:total] = position
    batch.slots[:total] = batch.block_table[rows[owner], position // block] * block + position % block
    batch.token_ids[total:] = 0
    batch.positions[total:] = 0
    batch.slots[total:] = -1
