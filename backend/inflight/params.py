"""How one request picks its tokens, when it ends, and what it reports."""

import math
from typing import Any, Literal

import msgspec
import numpy as np

from inflight.errors import RequestError

MAX_STOP_WORDS = 256
MAX_STOP_WORD_LENGTH = 256
MAX_BAD_WORDS = 4096
MAX_TOP_LOG_PROBS = 20
MAX_RETURN_SEQUENCES = 128
MAX_GUIDE_LENGTH = 2**18
MAX_SALT_LENGTH = 1024
_FLOAT32_MAX = float(np.finfo(np.float32).max)

GuideType = Literal["json", "json_schema", "regex", "ebnf_grammar"]


class Array(msgspec.Struct, frozen=True, array_like=True):
    """A NumPy array that can travel as msgpack."""

    dtype: Literal["float16", "float32", "int32"]
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(values: Any) -> "Array":
        array = np.asarray(values)
        dtype: Any = "int32" if array.dtype.kind in "iu" else "float16" if array.dtype == np.float16 else "float32"
        return Array(dtype, array.shape, array.astype(dtype, copy=False).tobytes())

    def numpy(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`None` means "not sent". A field of type Array also takes a NumPy array. docs/requests.md has the full rules.

    Attributes:
        max_tokens: New tokens at most. It is cut to what `max_seq_len` leaves after the prompt.
        min_tokens: No end id is drawn before there are this many new tokens.
        temperature: Above 0 samples, 0 is greedy.
        top_k: Keep the k likeliest tokens. 0 keeps all.
        top_p: Then keep the likeliest tokens that together reach this probability. 0 keeps all.
        top_p_decay: Multiplies top-p after each token, down to `top_p_min`, until `top_p_reset_id` restores it.
        seed: The draws depend on the seed and the token's position alone. Fresh by default.
        repetition_penalty: Divides the positive logits of tokens in the prompt or output, and multiplies the negative.
        presence_penalty: Is taken off their logits once, and `frequency_penalty` for each time that they occur.
        embedding_bias: What to add to the logits of some token ids.
        end_id: The token that ends generation. By default every EOS of the checkpoint; -1 for none.
        stop: Strings that end generation when they appear in the generated text.
        stop_token_ids: Token sequences that end generation.
        bad_words: Strings whose tokens are never completed.
        bad_token_ids: Token sequences that are never completed.
        num_return_sequences: Samples to draw, the i-th with seed + i; or beams to return, by default all.
        beam_width: Above 1, beam search. A finished beam scores its log-probability / length ** `length_penalty`.
        early_stopping: End once `beam_width` beams have finished, rather than when none can do better.
        beam_search_diversity_rate: Times a beam's rank, is added to its candidates when they are compared.
        guide_type: Keeps the output to any JSON object, or to the JSON schema, regex or GBNF grammar in `guide`.
        logits_post_processor: The name of one of the engine's `logits_post_processors`.
        prompt_embedding_table: [rows, hidden size]. The prompt's id vocab_size + i stands for row i.
        lora_name: An adapter that the server holds.
        lora_task_id: Names the adapter in `lora_weights` and `lora_config`, which later requests may then leave out.
        cache_salt: The request shares cached prefixes only with requests that have the same salt.
        return_log_probs: Report each token's log-probability, and the `top_log_probs` likeliest tokens with theirs.
        return_context_logits: Report the logits after each prompt token.
        return_generation_logits: Report the logits that each new token was drawn from, before any penalty.
    """

    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    top_p_decay: float = 1.0
    top_p_min: float = 1e-6
    top_p_reset_id: int = -1
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    embedding_bias: dict[int, float] | None = None

    end_id: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[tuple[int, ...], ...] = ()
    bad_words: tuple[str, ...] = ()
    bad_token_ids: tuple[tuple[int, ...], ...] = ()

    num_return_sequences: int | None = None
    beam_width: int = 1
    length_penalty: float = 0.0
    early_stopping: bool = True
    beam_search_diversity_rate: float = 0.0

    guide_type: GuideType | None = None
    guide: str = ""
    logits_post_processor: str | None = None
    prompt_embedding_table: Array | None = None
    lora_name: str | None = None
    lora_task_id: int | None = None
    lora_weights: Array | None = None
    lora_config: Array | None = None
    cache_salt: str = ""

    return_log_probs: bool = False
    top_log_probs: int = 0
    return_context_logits: bool = False
    return_generation_logits: bool = False

    def __post_init__(self) -> None:
        for name in ("stop", "bad_words"):
            if isinstance(words := getattr(self, name), str):
                msgspec.structs.force_setattr(self, name, (words,))
        for name in ("prompt_embedding_table", "lora_weights", "lora_config"):
            if isinstance(array := getattr(self, name), np.ndarray):
                msgspec.structs.force_setattr(self, name, Array.of(array))

    @property
    def greedy(self) -> bool:
        if self.temperature == 0 or self.top_k == 1 or (self.top_k == 0 and self.top_p == 0):
            return True
        return self.temperature is None and not self.top_k and not self.top_p

    @property
    def penalized(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def wants_log_probs(self) -> bool:
        return self.return_log_probs or self.top_log_probs > 0

    def split(self) -> list["SamplingParams"]:
        """The engine's requests that these parameters stand for: one for each sample, or one for all beams."""
        count = self.num_return_sequences
        _check_range("num_return_sequences", count, 1, MAX_RETURN_SEQUENCES)
        if count is None or count == 1 or self.beam_width > 1:
            return [self]
        _check_range("seed", self.seed, 0, 2**64 - 1)
        seeds = [None if self.seed is None else (self.seed + i) % 2**64 for i in range(count)]
        return [msgspec.structs.replace(self, seed=seed, num_return_sequences=None) for seed in seeds]

    def check(self, vocab_size: int) -> None:
        """Raises a RequestError that names the first bad field."""
        last_id = vocab_size - 1
        for name, (low, high) in _RANGES.items():
            _check_range(name, getattr(self, name), low, high)
        _check_range("end_id", self.end_id, -1, last_id)
        _check_range("top_p_reset_id", self.top_p_reset_id, -1, last_id)
        _check_range("num_return_sequences", self.num_return_sequences, 1, self.beam_width)
        _check_range("the length of guide", len(self.guide), 0, MAX_GUIDE_LENGTH)
        _check_range("the length of cache_salt", len(self.cache_salt), 0, MAX_SALT_LENGTH)
        _check_words("stop word", self.stop, self.stop_token_ids, MAX_STOP_WORDS, last_id)
        _check_words("bad word", self.bad_words, self.bad_token_ids, MAX_BAD_WORDS, last_id)
        if bias := self.embedding_bias:
            for token in (min(bias), max(bias)):
                _check_range("a token id of embedding_bias", token, 0, last_id)
            if not (np.fromiter(bias.values(), float) <= _FLOAT32_MAX).all():
                raise RequestError("embedding_bias must hold neither NaN nor positive infinity")
        if self.guide and self.guide_type in (None, "json"):
            raise RequestError("guide needs a guide_type of json_schema, regex or ebnf_grammar")
        if self.beam_width > 1:
            self._check_beams()

    def _check_beams(self) -> None:
        unusable = {
            "top_k": (self.top_k or 0) > 1,
            "top_p": 0 < (self.top_p or 0) < 1,
            "top_p_decay": self.top_p_decay != 1,
            "guide_type": self.guide_type is not None,
        }
        for name, is_set in unusable.items():
            if is_set:
                raise RequestError(f"{name} cannot be used with a beam_width above 1")


_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "temperature": (0, math.inf),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "top_p_decay": (1e-6, 1),
    "top_p_min": (1e-9, 1),
    "seed": (0, 2**64 - 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "beam_width": (1, math.inf),
    "length_penalty": (-32, 32),
    "beam_search_diversity_rate": (0, 1e6),
    "lora_task_id": (0, 2**64 - 1),
    "top_log_probs": (0, MAX_TOP_LOG_PROBS),
}


def _check_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is None or (low <= value <= high and value != math.inf):
        return
    allowed = f"finite and at least {low}" if high == math.inf else f"between {low} and {high}"
    raise RequestError(f"{name} must be {allowed}, not {value}")


def _check_words(kind: str, texts: tuple[str, ...], ids: tuple[tuple[int, ...], ...], most: int, last_id: int) -> None:
    for words in (texts, ids):
        if words:
            _check_range(f"the number of {kind}s", len(words), 0, most)
            _check_range(f"the length of a {kind}", max(map(len, words)), 0, MAX_STOP_WORD_LENGTH)
    for word in filter(None, ids):
        for token in (min(word), max(word)):
            _check_range(f"a token id of a {kind}", token, 0, last_id)
