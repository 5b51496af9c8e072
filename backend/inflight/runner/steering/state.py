"""What the sampler keeps about a steered sequence."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from inflight.runner.steering.bans import Bans
from inflight.runner.steering.processors import Processor
from inflight.runner.steering.tables import Bias, Counts
from inflight.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from inflight.runner.steering.beams import BeamSearch
    from inflight.runner.steering.guides import Guide
    from inflight.runner.steering.record import Recorder


class TopPDecay:
    def __init__(self, start: float, factor: float, least: float, reset_id: int) -> None:
        self._start = self._value = start
        self._factor, self._least, self._reset_id = factor, least, reset_id
        self._seen = 0

    def after(self, output: list[int]) -> float:
        for token in output[self._seen :]:
            self._value = self._start if token == self._reset_id else max(self._value * self._factor, self._least)
        self._seen = len(output)
        return self._value


@dataclass(slots=True)
class Steering:
    """The parts that a request does not use are None."""

    processor: Processor | None = None
    bans: Bans | None = None
    bias: Bias | None = None
    counts: Counts | None = None
    guide: "Guide | None" = None
    decay: TopPDecay | None = None
    recorder: "Recorder | None" = None
    beams: "BeamSearch | None" = None

    @property
    def needs_scores(self) -> bool:
        """Whether it goes on from the logits to float32 scores of its own. The rest is done to the logits in place."""
        return any((self.bias, self.counts, self.guide, self.decay, self.recorder, self.beams))


class Lane(NamedTuple):
    """One token to be chosen: that of a sequence, or of one of its beams."""

    source: int  # its row of logits
    sequence: Sequence
    steering: Steering
    ticket: int
    beam: int
    output: list[int]

    @property
    def row(self) -> int:
        return self.sequence.rows[self.beam]

    @property
    def is_current(self) -> bool:
        """False once the sequence has ended or been preempted."""
        return self.sequence.ticket == self.ticket
