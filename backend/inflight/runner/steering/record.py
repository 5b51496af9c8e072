"""Log-probabilities and logits, for the requests that ask for them."""

import numpy as np
import torch
from torch import Tensor

from inflight.models import Decoder
from inflight.request import Details, TokenScores
from inflight.runner.steering.state import Lane
from inflight.runner.transfer import Readback, upload
from inflight.scheduler.plan import Plan
from inflight.scheduler.sequence import Sequence

PIECE = 128  # rows of float32 logits on the device at a time


class Quota:
    """Bytes of host memory that running requests may fill with logits."""

    def __init__(self, total: int) -> None:
        self.left = total


class Recorder:
    """A sequence's details until they are reported. As a lease, it holds the memory that they may come to need."""

    def __init__(self, quota: Quota, size: int, normalize: bool) -> None:
        self.normalize = normalize
        self.details = Details()
        self.context: list[np.ndarray] = []
        self.context_rows = 0
        self._quota = quota
        self._size = size

    def acquire(self) -> bool:
        fits = self._size <= self._quota.left
        self._quota.left -= self._size * fits
        return fits

    def release(self) -> None:
        self._quota.left += self._size

    def take(self) -> Details:
        details, self.details = self.details, Details(cum_log_prob=self.details.cum_log_prob)
        return details


def record_context(
    model: Decoder, plan: Plan, index: int, sequence: Sequence, hidden: Tensor, readback: Readback
) -> None:
    """Fetches the logits of the prompt tokens that the plan's sequence `index` computes for the first time."""
    recorder: Recorder = sequence.steering.recorder
    position = int(plan.positions[index])
    offset, end = int(plan.counts[:index].sum()) - position, min(position + plan.counts[index], len(sequence.prompt))
    if recorder.context_rows >= end:
        return
    for piece in hidden[offset + recorder.context_rows : offset + end].split(PIECE):
        recorder.context.append(readback.fetch(model.logits(piece).float().contiguous()))
    recorder.context_rows = end

    def join() -> None:
        recorder.details.context_logits, recorder.context = b"".join(part.data for part in recorder.context), []

    if end == len(sequence.prompt):
        readback.then(join)


def fetch_logits(lanes: list[Lane], logits: Tensor, readback: Readback) -> dict[int, np.ndarray]:
    """The model's own logits for the lanes that return them, by row."""
    wanted = sorted({lane.source for lane in lanes if lane.sequence.params.return_generation_logits})
    fetched: dict[int, np.ndarray] = {}
    for start in range(0, len(wanted), PIECE):
        rows = wanted[start : start + PIECE]
        piece = logits.index_select(0, upload(logits.device, np.array(rows))[0]).float()
        fetched.update(zip(rows, readback.fetch(piece), strict=True))
    return fetched


class Observations:
    """What some lanes asked to know about their step, whichever token is chosen."""

    def __init__(self, lanes: list[Lane], log_probs: Tensor, logits: dict[int, np.ndarray], readback: Readback) -> None:
        self._lanes = lanes
        self._logits = logits
        most = max(max(lane.sequence.params.top_log_probs, _normalized_over(lane)) for lane in lanes)
        if most:
            top = torch.topk(log_probs, min(most, log_probs.shape[1]))
            self._top_values, self._top_ids = readback.fetch(top.values), readback.fetch(top.indices)

    def scores(self, i: int, log_prob: float) -> TokenScores:
        lane = self._lanes[i]
        params, scores = lane.sequence.params, TokenScores(log_prob)
        if count := _normalized_over(lane):
            scores.log_prob -= float(np.logaddexp.reduce(self._top_values[i, :count]))
        if count := params.top_log_probs:
            scores.top_ids, scores.top_log_probs = (
                self._top_ids[i, :count].tolist(),
                self._top_values[i, :count].tolist(),
            )
        if params.return_generation_logits:
            scores.logits = self._logits[lane.source].tobytes()
        return scores


def _normalized_over(lane: Lane) -> int:
    """How many of the likeliest tokens the lane's log-probability is relative to; 0 for all."""
    recorder, params = lane.steering.recorder, lane.sequence.params
    if not (recorder and recorder.normalize) or lane.steering.beams:
        return 0
    return 1 if params.greedy else params.top_k or 0
