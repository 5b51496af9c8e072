"""Prompt tuning: a prompt's ids past the vocabulary stand for rows of a table that comes with the request."""

import numpy as np
import torch
from torch import Tensor

from inflight.errors import RequestError
from inflight.models import Decoder
from inflight.params import SamplingParams
from inflight.runner.transfer import upload_one
from inflight.scheduler.plan import Plan
from inflight.scheduler.sequence import Sequence

MAX_ROWS = 4096


class PromptTables:
    def __init__(self, model: Decoder) -> None:
        self._vocab_size = model.config.vocab_size
        self._hidden_size = model.config.hidden_size
        self._ops = model.ops

    def check(self, prompt: np.ndarray, params: SamplingParams) -> None:
        if (table := params.prompt_embedding_table) is None:
            return
        if len(table.shape) != 2 or table.shape[1] != self._hidden_size or not 1 <= table.shape[0] <= MAX_ROWS:
            raise RequestError(
                f"prompt_embedding_table must have 1 to {MAX_ROWS} rows of {self._hidden_size}, "
                f"not the shape {list(table.shape)}"
            )
        if table.dtype == "int32" or not np.isfinite(table.numpy()).all():
            raise RequestError("prompt_embedding_table must hold finite floating-point numbers")

    def attach(self, sequence: Sequence) -> None:
        if (table := sequence.params.prompt_embedding_table) is not None:
            sequence.mix_salt(f"prompt table {table.dtype}", table.data)

    def embeddings(self, plan: Plan) -> tuple[Tensor, Tensor] | None:
        """The step's tokens that come from tables, and their rows. Their ids in the plan become 0."""
        places, rows = [], []
        for i, sequence in plan.prompts:
            if (table := sequence.params.prompt_embedding_table) is not None:
                ids = plan.tokens[plan.sources[i] :][: plan.counts[i]]
                virtual = (ids >= self._vocab_size).nonzero()[0]
                places.append(virtual + plan.counts[:i].sum())
                rows.append(table.numpy()[ids[virtual] - self._vocab_size])
                ids[virtual] = 0
        if not sum(map(len, places)):
            return None
        device = self._ops.device
        values = torch.cat([upload_one(device, part).to(self._ops.dtype) for part in rows if len(part)])
        return upload_one(device, np.concatenate(places).astype(np.int64)), values
