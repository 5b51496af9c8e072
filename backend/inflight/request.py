"""What goes into the engine and what comes out. All of it travels as msgpack."""

import math
from typing import Literal

import msgspec

from inflight.errors import RequestError

MAX_STOP_WORDS = 256
MAX_STOP_WORD_LENGTH = 256

FinishReason = Literal["length", "end_id", "stop_words", "cancelled", "error"]
ErrorKind = Literal["request", "overload", "engine"]


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one request picks its tokens and when it ends. `None` means "not sent".

    Attributes:
        max_tokens: New tokens at most. It is cut to what `max_seq_len` leaves after the prompt.
        temperature: Above 0 samples, 0 is greedy.
        top_k: Keep the k likeliest tokens. 0 keeps all.
        top_p: Then keep the likeliest tokens that together reach this probability. 0 keeps all.
        seed: The draws depend on the seed and the token's position alone. Fresh by default.
        end_id: The token that ends generation. By default every EOS of the checkpoint; -1 for none.
        stop: Strings that end generation when they appear in the generated text.
        stop_token_ids: Token sequences that end generation.
    """

    max_tokens: int = 16
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    end_id: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[tuple[int, ...], ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            msgspec.structs.force_setattr(self, "stop", (self.stop,))

    @property
    def greedy(self) -> bool:
        if self.temperature == 0 or self.top_k == 1 or (self.top_k == 0 and self.top_p == 0):
            return True
        return self.temperature is None and not self.top_k and not self.top_p

    def check(self, vocab_size: int) -> None:
        """Raises a RequestError that names the first bad field."""
        _check_range("max_tokens", self.max_tokens, 1, math.inf)
        _check_range("temperature", self.temperature, 0, math.inf)
        _check_range("top_k", self.top_k, 0, math.inf)
        _check_range("top_p", self.top_p, 0, 1)
        _check_range("seed", self.seed, 0, 2**64 - 1)
        _check_range("end_id", self.end_id, -1, vocab_size - 1)
        for words in (self.stop, self.stop_token_ids):
            _check_range("the number of stop words", len(words), 0, MAX_STOP_WORDS)
            _check_range("the length of a stop word", max(map(len, words), default=0), 0, MAX_STOP_WORD_LENGTH)
        for word in self.stop_token_ids:
            for token in word:
                _check_range("a token id of a stop word", token, 0, vocab_size - 1)


def _check_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is None or (low <= value <= high and value != math.inf):
        return
    allowed = f"finite and at least {low}" if high == math.inf else f"between {low} and {high}"
    raise RequestError(f"{name} must be {allowed}, not {value}")


class Request(msgspec.Struct, array_like=True):
    """One prompt. The sender picks `id`, below 2**63 and unique among the engine's open requests."""

    id: int
    prompt: bytes  # token ids as int32, in the machine's byte order
    params: SamplingParams
    stream: bool = False


class Cancel(msgspec.Struct, array_like=True):
    """Ends a request with the tokens it has so far. An id that is not open is ignored."""

    id: int


class Finish(msgspec.Struct, array_like=True):
    """The last word on a request; each gets exactly one."""

    id: int
    reason: FinishReason
    token_ids: list[int]  # generated tokens that were not streamed: all of them, unless the request streams
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    error: str = ""
    error_kind: ErrorKind | None = None


class StepOutput(msgspec.Struct, array_like=True):
    """What one step produced. Request `ids[i]`, which streams, gained `token_ids[i]`; then `finished` ended.

    A stream's last token arrives in its Finish, so that a receiver can send it with the final flag.
    """

    ids: list[int] = []
    token_ids: list[int] = []
    finished: list[Finish] = []


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """A whole answer, or one chunk of a stream. Only the last chunk has a `finish_reason`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    num_input_tokens: int
    num_cached_tokens: int = 0


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a loaded engine settled on."""

    device: str
    dtype: str
    vocab_size: int
    eos_ids: tuple[int, ...]
    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    max_queue_size: int
    tokens_per_block: int
    num_blocks: int


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """The engine's state now, and its totals since the start."""

    running: int
    waiting: int
    total_blocks: int
    free_blocks: int  # includes blocks that only the prefix cache holds
    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    device_seconds: float  # from the start to the end of each step on the device; the rest of the time it idled
