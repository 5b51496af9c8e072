"""Beam search. The device picks the beams that go on; the host follows a step later and keeps those that finish."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inflight.request import Beam, Details, FinishReason, TokenScores
from inflight.runner.cache import KVCache
from inflight.runner.steering.record import Observations, Recorder
from inflight.runner.steering.state import Lane
from inflight.runner.steering.stop_words import StopWords
from inflight.runner.transfer import Readback, upload
from inflight.scheduler.scheduler import NOT_FINITE, Scheduler
from inflight.scheduler.sequence import Sequence


@dataclass(slots=True)
class _Beam:
    cum_log_prob: float  # minus infinity marks a row that holds no beam
    stop_words: StopWords | None = None
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenScores] = field(default_factory=list)
    rank: int = 0
    length: int = 0  # counts an end id too
    reason: FinishReason | None = None


class _Candidate(NamedTuple):
    parent: int
    token: int
    log_prob: float


class BeamSearch:
    """One request's beams. As a lease, it starts afresh at each admission, since a preemption loses the beams' KV."""

    def __init__(self, sequence: Sequence, stop_words: StopWords | None, recorder: Recorder) -> None:
        self._sequence = sequence
        self._stop_words = stop_words
        self._recorder = recorder
        self.acquire()

    def acquire(self) -> bool:
        width = self._sequence.params.beam_width
        self.live = [_Beam(0.0, self._stop_words)] + [_Beam(-math.inf) for _ in range(width - 1)]  # by row
        self.forks: list[tuple[int, int]] = []  # (child, parent) of the last step
        self.steps = 0
        self._finished: list[_Beam] = []
        return True

    def release(self) -> None:
        pass

    def report(self) -> Details:
        params, details = self._sequence.params, self._recorder.take()
        best = sorted(self._finished + self._growing(), key=self._score, reverse=True)
        wanted = best[: params.num_return_sequences or params.beam_width]
        details.beams = [Beam(beam.tokens, beam.cum_log_prob, beam.scores, beam.reason) for beam in wanted]
        return details

    def follow(
        self, candidates: list[_Candidate], chosen: list[int], seen: Observations, lane: int, scheduler: Scheduler
    ) -> None:
        """Row i goes on with `candidates[chosen[i]]`; the best comes first. `lane` is row 0's place in `seen`."""
        sequence, width = self._sequence, len(chosen)
        self.forks = [(row, parent) for row, at in enumerate(chosen) if (parent := candidates[at].parent) != row]
        for child, parent in self.forks:
            scheduler.tables.fork(sequence.rows[child], sequence.rows[parent], len(sequence.prompt) + self.steps)
        self.steps += 1

        ended = [self._end(candidate) for candidate in candidates[:width] if candidate.token in sequence.end_ids]
        ranks = sorted(chosen)
        self.live = [self._grow(candidates[at], ranks.index(at), seen, lane) for at in chosen]
        for row, beam in enumerate(self.live):
            if beam.reason:
                ended.append(beam)
                self.live[row] = replace(beam, cum_log_prob=-math.inf)
        ended = [beam for beam in ended if beam.cum_log_prob > -math.inf]
        self._finished = sorted(self._finished + ended, key=self._score, reverse=True)[:width]

        usage, is_news = sequence.usage, self.steps > sequence.usage.output_tokens
        usage.first_token_ns = usage.first_token_ns or time.time_ns()
        usage.output_tokens += is_news
        scheduler.counters.generated_tokens += is_news
        if not self._is_over():
            if is_news:
                scheduler.send_update(sequence, [])
        elif self._finished:
            self.live = []
            usage.output_tokens = max(len(beam.tokens) for beam in self._finished)
            scheduler.finish(sequence, self._finished[0].reason or "length")
        else:
            scheduler.fail(sequence, NOT_FINITE, "engine")

    def _end(self, candidate: _Candidate) -> _Beam:
        parent = self.live[candidate.parent]
        return replace(
            parent, cum_log_prob=parent.cum_log_prob + candidate.log_prob, length=self.steps, reason="end_id"
        )

    def _grow(self, candidate: _Candidate, rank: int, seen: Observations, lane: int) -> _Beam:
        sequence, parent = self._sequence, self.live[candidate.parent]
        total = -math.inf if candidate.token in sequence.end_ids else parent.cum_log_prob + candidate.log_prob
        beam = _Beam(total, parent.stop_words and parent.stop_words.fork(), [*parent.tokens, candidate.token])
        beam.rank, beam.length = rank, self.steps
        if sequence.params.wants_log_probs or sequence.params.return_generation_logits:
            beam.scores = [*parent.scores, seen.scores(lane + candidate.parent, candidate.log_prob)]
        if beam.stop_words and beam.stop_words(candidate.token):
            beam.reason = "stop_words"
        elif len(sequence.prompt) + self.steps == sequence.limit:
            beam.reason = "length"
        return beam

    def _growing(self) -> list[_Beam]:
        return [beam for beam in self.live if beam.cum_log_prob > -math.inf]

    def _score(self, beam: _Beam) -> float:
        return beam.cum_log_prob / float(max(beam.length, 1)) ** self._sequence.params.length_penalty

    def _is_over(self) -> bool:
        params, growing = self._sequence.params, self._growing()
        if not growing or len(self._finished) < params.beam_width:
            return not growing
        return params.early_stopping or max(map(self._score, growing)) <= self._score(self._finished[-1])


def search(
    lanes: list[Lane],
    log_probs: Tensor,
    seen: Observations,
    cache: KVCache,
    last_tokens: Tensor,
    readback: Readback,
    scheduler: Scheduler,
) -> None:
    """One step of several searches of the same width, whose lanes follow each other."""
    width, vocab_size = lanes[0].sequence.params.beam_width, log_probs.shape[1]
    searches = [lane.sequence for lane in lanes[::width]]
    most_end_ids = max(1, *(len(sequence.end_ids) for sequence in searches))
    end_ids = np.array([[*s.end_ids, *[-1] * (most_end_ids - len(s.end_ids))] for s in searches])
    lengths = np.array([len(lane.sequence.prompt) + len(lane.output) for lane in lanes])
    standing = np.array([_standing(lane) for lane in lanes], np.float32).view(np.int32)
    rows, sent_lengths, sent_end_ids, offsets = upload(
        log_probs.device, np.array([lane.row for lane in lanes]), lengths, end_ids, standing
    )
    offsets = offsets.view(torch.float32)[:, None]

    # Enough candidates that `width` are left even if every beam's end ids are among them.
    count = min(width * (1 + most_end_ids), vocab_size)
    best, best_tokens = log_probs.topk(count, sorted=False)
    # A row without a beam may hold anything. A NaN in any other comes out first, and fails the request.
    best = best.masked_fill(offsets.isinf(), -math.inf)
    order = (best + offsets).view(len(searches), -1).topk(count).indices
    parents, tokens = order // count, best_tokens.view(len(searches), -1).gather(1, order)
    ends = (tokens[:, :, None] == sent_end_ids[:, None]).any(2)
    going_on = ends.byte().argsort(dim=1, stable=True)[:, :width]
    chosen = torch.empty_like(going_on).scatter_(1, _places(parents.gather(1, going_on)), going_on)

    rows = rows.long()
    last_tokens.index_copy_(0, rows, tokens.gather(1, chosen).flatten().int())
    parent_rows = rows.view(-1, width).gather(1, parents.gather(1, chosen)).flatten()
    cache.fork(rows, parent_rows, sent_lengths.long(), int(lengths.max()))
    integers = readback.fetch(torch.cat([parents, tokens, chosen], 1))
    floats = readback.fetch(best.view(len(searches), -1).gather(1, order))

    def follow() -> None:
        for i, (numbers, values) in enumerate(zip(integers.tolist(), floats.tolist(), strict=True)):
            first = lanes[i * width]
            if not first.is_current:
                continue
            if any(map(math.isnan, values)):
                scheduler.fail(first.sequence, NOT_FINITE, "engine")
                continue
            candidates = list(map(_Candidate, numbers[:count], numbers[count : 2 * count], values))
            first.sequence.steering.beams.follow(candidates, numbers[2 * count :], seen, i * width, scheduler)

    readback.then(follow)


def _standing(lane: Lane) -> float:
    """What is added to the lane's log-probabilities when candidates are compared."""
    beam = lane.sequence.steering.beams.live[lane.beam]
    return float(beam.cum_log_prob + beam.rank * lane.sequence.params.beam_search_diversity_rate)


def _places(parents: Tensor) -> Tensor:
    """The row for each new beam. A first child stays in its parent's, so that nothing is overwritten while in use."""
    matches = parents[:, :, None] == torch.arange(parents.shape[1], device=parents.device)
    is_later = (matches.cumsum(1) * matches).sum(2) > 1
    vacant = matches.any(1).byte().argsort(dim=1, stable=True)
    return torch.where(is_later, vacant.gather(1, (is_later.cumsum(1) - 1).clamp_min(0)), parents)
