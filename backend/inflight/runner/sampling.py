"""Each row's sampling settings, in the form that the sampling op reads."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from inflight.ops.types import DrawField
from inflight.params import SamplingParams
from inflight.scheduler.plan import Plan

# Within these, neither a temperature nor its inverse overflows float32.
_COLDEST, _HOTTEST = 1e-30, 1e30


class Logits(NamedTuple):
    """One row for each token that a step samples."""

    values: Tensor
    draws: np.ndarray
    device_draws: Tensor


def temperature_of(params: SamplingParams) -> float:
    """What logits are divided by. A temperature of 0 picks the best token and leaves its logit as it is."""
    return min(max(params.temperature or 1, _COLDEST), _HOTTEST)


class DrawTable:
    def __init__(self, max_rows: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._table = np.zeros((max_rows, len(DrawField)), np.int32)
        self._table[:, DrawField.ROW] = np.arange(max_rows)

    def draws(self, plan: Plan) -> np.ndarray:
        """One entry for each token that the plan samples."""
        floats, unsigned = self._table.view(np.float32), self._table.view(np.uint32)
        for sequence in plan.admitted:
            row, params = sequence.rows[0], sequence.params
            if params.greedy:
                floats[row, DrawField.TEMPERATURE] = 0
                continue
            floats[row, DrawField.TEMPERATURE] = temperature_of(params)
            floats[row, DrawField.TOP_P] = params.top_p or 1
            unsigned[row, DrawField.TOP_K] = min(params.top_k or 0, self._vocab_size)
            unsigned[row, DrawField.SEED_HIGH], unsigned[row, DrawField.SEED_LOW] = divmod(sequence.seed, 2**32)
        draws = self._table[plan.rows[plan.sampled]]
        draws[:, DrawField.POSITION] = (plan.positions + plan.counts)[plan.sampled]
        return draws
