"""Carries a plan to the device and turns it into a Batch."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inflight.ops.interface import Ops
from inflight.ops.types import Batch, SequenceField
from inflight.runner.transfer import upload
from inflight.scheduler.plan import Plan


class BatchShape(NamedTuple):
    """Upper bounds on a step's contents."""

    tokens: int
    decodes: int
    chunks: int
    groups: int

    @staticmethod
    def of(plan: Plan) -> "BatchShape":
        return BatchShape(plan.num_tokens, plan.num_decodes, len(plan.rows) - plan.num_decodes, len(plan.groups))


class Uploaded(NamedTuple):
    outputs: Tensor  # the token whose logits each draw uses
    draws: Tensor


class StepInputs:
    """Buffers at fixed addresses, of which every Batch is a view, so that graphs can be replayed on them."""

    def __init__(self, ops: Ops, block_size: int, max_rows: int, max_tokens: int, max_blocks: int) -> None:
        self._ops = ops
        self._block_size = block_size

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=ops.device)

        self.last_tokens = zeros(max_rows)
        self.block_table = zeros(max_rows, max_blocks)
        self._whole = Batch(
            max_decodes=max_rows,
            max_chunks=max_rows,
            max_groups=max_rows,
            counts=zeros(3),
            token_ids=zeros(max_tokens),
            positions=zeros(max_tokens),
            slots=zeros(max_tokens) - 1,
            rows=zeros(max_rows),
            query_starts=zeros(max_rows + 1),
            seq_lens=zeros(max_rows),
            block_table=self.block_table,
            groups=zeros(max_rows, 3),
            shared_lens=zeros(max_rows),
        )

    def batch(self, shape: BatchShape) -> Batch:
        whole = self._whole
        return replace(
            whole,
            max_decodes=shape.decodes,
            max_chunks=shape.chunks,
            max_groups=shape.groups,
            token_ids=whole.token_ids[: shape.tokens],
            positions=whole.positions[: shape.tokens],
            slots=whole.slots[: shape.tokens],
        )

    def clear(self) -> None:
        """Makes every batch all padding."""
        self._whole.counts.zero_()
        self._whole.slots.fill_(-1)

    def fill(self, plan: Plan, draws: np.ndarray, batch: Batch) -> Uploaded:
        """Fills in `batch`, with one copy to the device."""
        ends = plan.counts.cumsum()
        table = np.empty((len(plan.rows), len(SequenceField)), np.int32)
        table[:, SequenceField.ROW] = plan.rows
        table[:, SequenceField.QUERY_START] = ends - plan.counts
        table[:, SequenceField.POSITION] = plan.positions
        table[:, SequenceField.LENGTH] = plan.positions + plan.counts
        table[:, SequenceField.SOURCE] = plan.sources
        table[:, SequenceField.SHARED] = plan.shared_lens
        sequences, tokens, groups, cells, blocks, outputs, sent_draws = upload(
            self._ops.device,
            table,
            plan.tokens,
            plan.groups,
            plan.table_cells,
            plan.table_blocks,
            ends[plan.sampled] - 1,
            draws,
        )
        if len(plan.table_cells):
            batch.block_table.view(-1).index_copy_(0, cells.long(), blocks)
        self._ops.unpack(batch, sequences, plan.num_decodes, tokens, groups, self.last_tokens, self._block_size)
        return Uploaded(outputs, sent_draws)
