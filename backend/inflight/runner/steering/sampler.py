"""Samples a step that holds steered sequences."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from inflight.errors import RequestError
from inflight.ops.interface import Ops
from inflight.ops.types import AdjustField, DrawField
from inflight.runner.cache import KVCache
from inflight.runner.sampling import Logits, temperature_of
from inflight.runner.steering.beams import search
from inflight.runner.steering.record import PIECE, Observations, fetch_logits
from inflight.runner.steering.state import Lane
from inflight.runner.steering.tables import Tables
from inflight.runner.transfer import Readback, upload
from inflight.scheduler.plan import NO_TOKEN, Plan
from inflight.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

# Guides get most of a step's time for their masks, within these bounds in seconds. On a GPU the forward pass hides it.
_PATIENCE = (0.003, 0.02)


class SteeredSampler:
    def __init__(self, ops: Ops, tables: Tables, cache: KVCache, last_tokens: Tensor) -> None:
        self._ops = ops
        self._tables = tables
        self._cache = cache
        self._last_tokens = last_tokens

    def sample(
        self, plan: Plan, logits: Logits, readback: Readback, scheduler: Scheduler, step_seconds: float
    ) -> np.ndarray:
        """The tokens for `Scheduler.commit`, once the readback has been waited for."""
        lanes, late = _follow_guides(_lanes(plan), scheduler, float(np.clip(0.75 * step_seconds, *_PATIENCE)))
        returned = fetch_logits(lanes, logits.values, readback)
        lanes = _run_processors(lanes, logits.values, scheduler)
        self._ban(lanes, logits.values)

        scored = [lane for lane in lanes if lane.steering.needs_scores]
        if len({lane.source for lane in scored}) < len(logits.draws):
            tokens = self._ops.sample(logits.values, logits.device_draws, self._last_tokens)
        else:
            tokens = torch.empty(len(logits.draws), dtype=torch.int32, device=self._ops.device)
        self._tables.prepare([lane.sequence for lane in scored if lane.beam == 0])
        for piece in _pieces(scored):
            scores = self._adjust(piece, logits.values)
            if piece[0].steering.beams:
                log_probs = _log_probs(piece, scores)
                seen = Observations(piece, log_probs, returned, readback)
                search(piece, log_probs, seen, self._cache, self._last_tokens, readback, scheduler)
            else:
                drawn = self._draw(piece, scores, logits.draws, tokens)
                if piece[0].steering.recorder:
                    _record(piece, _log_probs(piece, scores), drawn, returned, readback)
        if late:
            rows, previous = upload(self._ops.device, *np.array([(lane.row, lane.output[-1]) for lane in late]).T)
            self._last_tokens.index_copy_(0, rows.long(), previous)

        fetched = readback.fetch(tokens)
        tokenless = [lane.source for lane in late] + [lane.source for lane in scored if lane.steering.beams]
        readback.then(lambda: np.put(fetched, tokenless, NO_TOKEN))
        return fetched

    def _ban(self, lanes: list[Lane], logits: Tensor) -> None:
        rows: list[int] = []
        tokens: list[int] = []
        for lane in lanes:
            if lane.steering.bans:
                banned = lane.steering.bans.after(lane.output)
                rows += [lane.source] * len(banned)
                tokens += banned
        if tokens:
            cells = upload(logits.device, np.array(rows) * logits.stride(0) + tokens)[0].long()
            flat = logits.as_strided(((len(logits) - 1) * logits.stride(0) + logits.shape[1],), (1,))
            flat.index_fill_(0, cells, -torch.inf)

    def _adjust(self, lanes: list[Lane], logits: Tensor) -> Tensor:
        indices, penalties, masks = [], [], list[np.ndarray | None]()
        for lane in lanes:
            steering, params = lane.steering, lane.sequence.params
            counts_row = new_token = mask = -1
            if counts := steering.counts:
                counts_row = counts.rows[lane.beam]
                new_token = lane.output[-1] if len(lane.output) > counts.counted else -1
                if lane.beam == params.beam_width - 1:
                    counts.counted = len(lane.output)
            if steering.guide:
                mask = len(masks)
                masks.append(steering.guide.mask())
            indices.append((lane.source, steering.bias.rows[0] if steering.bias else -1, mask, counts_row, new_token))
            # These penalties apply after the temperature, which the sampling op divides by later.
            scale = temperature_of(params)
            penalties.append(
                (params.repetition_penalty, params.presence_penalty * scale, params.frequency_penalty * scale)
            )
        rules = np.empty((len(lanes), len(AdjustField)), np.int32)
        rules[:, : AdjustField.REPETITION] = indices
        rules.view(np.float32)[:, AdjustField.REPETITION :] = penalties
        sent_rules, sent_masks = upload(logits.device, rules, np.array(masks) if masks else np.zeros((1, 1), np.int32))
        return self._ops.adjust(logits, sent_rules, self._tables.biases.values, self._tables.counts.values, sent_masks)

    def _draw(self, lanes: list[Lane], scores: Tensor, all_draws: np.ndarray, tokens: Tensor) -> Tensor:
        sources = np.array([lane.source for lane in lanes])
        draws = all_draws[sources]
        for i, lane in enumerate(lanes):
            if lane.steering.decay:
                draws.view(np.float32)[i, DrawField.TOP_P] = lane.steering.decay.after(lane.output)
        sent_draws, sent_sources = upload(scores.device, draws, sources)
        drawn = self._ops.sample(scores, sent_draws, self._last_tokens)
        tokens.index_copy_(0, sent_sources.long(), drawn)
        return drawn


def _lanes(plan: Plan) -> list[Lane]:
    """The lanes of the plan's steered sequences that still run. A search's lanes follow each other."""
    lanes = []
    rows, tickets = plan.rows[plan.sampled].tolist(), plan.tickets.tolist()
    source_of = {rows[source]: source for source, _ in plan.steered}
    for source, sequence in plan.steered:
        steering, ticket = sequence.steering, tickets[source]
        if sequence.ticket != ticket or sequence.rows[0] != rows[source]:
            continue
        if steering.beams is None:
            lanes.append(Lane(source, sequence, steering, ticket, 0, sequence.output))
            continue
        # In a search's first step only its first row has logits.
        for beam, (row, state) in enumerate(zip(sequence.rows, steering.beams.live, strict=True)):
            lanes.append(Lane(source_of.get(row, source), sequence, steering, ticket, beam, state.tokens))
    return lanes


def _follow_guides(lanes: list[Lane], scheduler: Scheduler, patience: float) -> tuple[list[Lane], list[Lane]]:
    """The lanes that can go on, and those whose mask is late and whose token therefore waits for the next step."""
    guided = [(lane, lane.steering.guide) for lane in lanes if lane.steering.guide]
    if not guided:
        return lanes, []
    guided[0][1].guides.advance([(guide, lane.output) for lane, guide in guided], patience)
    late = {}
    for lane, guide in guided:
        try:
            if not guide.ready:
                late[lane.source] = lane
                scheduler.defer(lane.sequence)
            elif guide.mask() is None:
                scheduler.finish(lane.sequence, "end_id")
        except RequestError as error:
            scheduler.fail(lane.sequence, str(error), "request")
    return [lane for lane in lanes if lane.is_current and lane.source not in late], list(late.values())


def _run_processors(lanes: list[Lane], logits: Tensor, scheduler: Scheduler) -> list[Lane]:
    """Returns the lanes that can go on."""
    for lane in {lane.source: lane for lane in lanes if lane.steering.processor}.values():
        if lane.is_current:
            try:
                lane.sequence.steering.processor(logits[lane.source], lane.sequence.prompt.tolist() + lane.output)
            except Exception as error:
                name = lane.sequence.params.logits_post_processor
                logger.exception("the logits post-processor %s failed", name)
                scheduler.fail(lane.sequence, f"the logits post-processor {name} failed: {error!r}", "request")
    return [lane for lane in lanes if lane.is_current]


def _pieces(lanes: list[Lane]) -> Iterator[list[Lane]]:
    """Runs of lanes that take the same path, small enough for their float32 scores."""

    def path(lane: Lane) -> tuple[int, bool]:
        return lane.sequence.params.beam_width, lane.steering.recorder is not None

    for (width, _), alike in itertools.groupby(sorted(lanes, key=path), path):
        while piece := list(itertools.islice(alike, PIECE // width * width)):
            yield piece


def _log_probs(lanes: list[Lane], scores: Tensor) -> Tensor:
    temperatures = np.array([temperature_of(lane.sequence.params) for lane in lanes], np.float32)
    if (temperatures != 1).any():
        (sent,) = upload(scores.device, temperatures.view(np.int32))
        scores = scores.sub_(scores.amax(1, keepdim=True)).div_(sent.view(torch.float32)[:, None])
    return scores.log_softmax(1)


def _record(
    lanes: list[Lane], log_probs: Tensor, drawn: Tensor, logits: dict[int, np.ndarray], readback: Readback
) -> None:
    seen = Observations(lanes, log_probs, logits, readback)
    tokens, values = readback.fetch(drawn), readback.fetch(log_probs.gather(1, drawn.clamp_min(0).long()[:, None]))

    def note() -> None:
        for i, (lane, token, (value,)) in enumerate(zip(lanes, tokens.tolist(), values.tolist(), strict=True)):
            if lane.is_current and token not in lane.sequence.end_ids:
                details = lane.sequence.steering.recorder.details
                details.cum_log_prob += value
                details.scores.append(seen.scores(i, value))

    readback.then(note)
