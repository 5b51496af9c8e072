"""Tokens that may not come next: end ids before `min_tokens`, and the ends of bad words."""

from collections import defaultdict
from collections.abc import Iterable

from inflight.scheduler.sequence import Sequence


class Bans:
    def __init__(self, sequence: Sequence, words: Iterable[tuple[int, ...]]) -> None:
        self._end_ids = list(sequence.end_ids)
        self._min_tokens = sequence.params.min_tokens
        self._endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            self._endings[word[:-1]].append(word[-1])
        self._lengths = {len(start) for start in self._endings}
        self._reach = max(self._lengths, default=0)
        self._prompt_tail = sequence.prompt[max(len(sequence.prompt) - self._reach, 0) :].tolist()

    def after(self, output: list[int]) -> list[int]:
        banned = self._end_ids[:] if len(output) < self._min_tokens else []
        if self._lengths:
            tail = (*self._prompt_tail, *output[max(len(output) - self._reach, 0) :])
            for length in self._lengths:
                if length <= len(tail):
                    banned += self._endings.get(tail[len(tail) - length :], ())
        return banned
