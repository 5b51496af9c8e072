"""Incremental decoding with stop strings."""

import codecs
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from inflight_postprocessing.pieces import pieces_of

PROMPT_CONTEXT = 32  # a stream looks at this many of the prompt's last tokens


class StreamState(NamedTuple):
    """All that a stream remembers, so that another process can carry it on."""

    started: bool  # some text precedes the next token
    held: bytes  # the start of an incomplete character
    tail: str  # the end of the text so far, in which a stop string may have begun
    stopped: bool


class TextStream:
    """Turns generated tokens into the text that continues a prompt.

    The total text does not depend on how the tokens are split among calls. It ends with the first stop string that
    the generated text completes. A special token that is skipped stops it too, if a stop string spells that token.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Iterable[str] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        self.stopped = False
        self._pieces = pieces_of(tokenizer, skip_special_tokens)
        self._started = any(map(self._pieces.__getitem__, reversed(prompt_ids[-PROMPT_CONTEXT:])))
        self._held = b""
        self._tail = ""
        self._stop = list(filter(None, stop))
        self._stop_tokens: set[int] = set()
        if self._stop:
            self._tail_length = max(map(len, self._stop)) - 1
            spelled = map(tokenizer.token_to_id, self._stop)
            self._stop_tokens = {token for token in spelled if token is not None and not self._pieces[token]}

    @property
    def state(self) -> StreamState:
        return StreamState(self._started, self._held, self._tail, self.stopped)

    @state.setter
    def state(self, state: StreamState) -> None:
        self._started, self._held, self._tail, self.stopped = state

    def push(self, token_ids: Sequence[int], last: bool = False) -> str:
        """The text that these tokens add. Unless they are the last, an incomplete character waits for the next call."""
        if self.stopped:
            return ""
        if self._stop_tokens:
            for index, token in enumerate(token_ids):
                if token in self._stop_tokens:
                    text = self.push(token_ids[:index], last=True)
                    self.stopped = True
                    return text
        pieces = [self._pieces[token] for token in token_ids]
        if not self._started:
            for index, piece in enumerate(pieces):
                if piece:
                    pieces[index] = self._pieces.opening(token_ids[index])
                    self._started = True
                    break
        return self._add(b"".join(pieces), final=last)

    def flush(self) -> str:
        """Ends the stream. A character that is still incomplete becomes U+FFFD."""
        return self.push((), last=True)

    def _add(self, data: bytes, final: bool) -> str:
        data = self._held + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._held = data[used:]
        return self._cut(text) if self._stop else text

    def _cut(self, text: str) -> str:
        window = self._tail + text
        ends = [start + len(word) for word in self._stop if (start := window.find(word)) >= 0]
        if ends:
            self.stopped = True
            return window[len(self._tail) : min(ends)]
        self._tail = window[max(len(window) - self._tail_length, 0) :]
        return text


def decode(tokenizer: Tokenizer, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
    """The text of a whole sequence."""
    return TextStream(tokenizer, (), skip_special_tokens=skip_special_tokens).push(token_ids, last=True)
