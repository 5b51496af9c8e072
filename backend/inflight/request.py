"""What goes into the engine and what comes out. All of it travels as msgpack."""

from typing import Literal

import msgspec

from inflight.params import SamplingParams

FinishReason = Literal["length", "end_id", "stop_words", "cancelled", "error"]
ErrorKind = Literal["request", "overload", "engine"]


class Request(msgspec.Struct, array_like=True):
    """One prompt. The sender picks `id`, below 2**63 and unique among the engine's open requests.

    Several samples of a prompt are several requests: see `SamplingParams.split`.
    """

    id: int
    prompt: bytes  # token ids as int32, in the machine's byte order
    params: SamplingParams
    stream: bool = False


class Cancel(msgspec.Struct, array_like=True):
    """Ends a request with the tokens it has so far. An id that is not open is ignored."""

    id: int


class TokenScores(msgspec.Struct, array_like=True):
    """What a request asked to know about one new token."""

    log_prob: float = 0.0
    top_ids: list[int] = []
    top_log_probs: list[float] = []
    logits: bytes = b""  # float32 [vocab_size]


class Beam(msgspec.Struct, array_like=True):
    token_ids: list[int]  # all that it has generated
    cum_log_prob: float  # includes the end id's
    scores: list[TokenScores]  # one for each token, if any were asked for
    reason: FinishReason | None = None  # None while it can still grow


class Details(msgspec.Struct, omit_defaults=True):
    """Comes with the tokens of a request that asked for log-probabilities, logits or beams."""

    scores: list[TokenScores] = []  # one for each token of the same message
    cum_log_prob: float = 0.0  # of all tokens so far
    context_logits: bytes = b""  # float32 [prompt tokens, vocab_size]; in the first message only
    beams: list[Beam] = []  # the best first. They replace earlier ones, and the message itself has no tokens.

    def extend(self, later: "Details") -> None:
        """Merges in the details of the stream's next message."""
        self.scores += later.scores
        self.cum_log_prob = later.cum_log_prob
        self.context_logits = self.context_logits or later.context_logits
        self.beams = later.beams


class Update(msgspec.Struct, array_like=True):
    id: int
    token_ids: list[int]
    details: Details


class Usage(msgspec.Struct, array_like=True):
    """Times are nanoseconds since the epoch, and 0 for what never happened."""

    arrival_ns: int = 0
    first_scheduled_ns: int = 0
    first_token_ns: int = 0
    last_token_ns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0  # of the longest beam
    new_blocks: int = 0
    reused_blocks: int = 0


class Finish(msgspec.Struct, array_like=True):
    """The last word on a request; each gets exactly one."""

    id: int
    reason: FinishReason
    token_ids: list[int]  # generated tokens that were not streamed: all of them, unless the request streams
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    error: str = ""
    error_kind: ErrorKind | None = None
    details: Details | None = None
    usage: Usage = msgspec.field(default_factory=Usage)


class StepOutput(msgspec.Struct, array_like=True):
    """What one step produced. Request `ids[i]`, which streams, gained `token_ids[i]`; then `finished` ended.

    A stream that has Details is in `updates` instead of `ids`. A stream's last token arrives in its Finish, so that a
    receiver can send it with the final flag.
    """

    ids: list[int] = []
    token_ids: list[int] = []
    finished: list[Finish] = []
    updates: list[Update] = []

    def __bool__(self) -> bool:
        return bool(self.ids or self.finished or self.updates)


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a loaded engine settled on."""

    device: str
    dtype: str
    vocab_size: int
    hidden_size: int
    eos_ids: tuple[int, ...]
    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    max_queue_size: int
    tokens_per_block: int
    num_blocks: int


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """The engine's state now, what its last step held, and its totals since the start."""

    running: int
    waiting: int
    paused: int  # waiting after a preemption
    total_blocks: int
    free_blocks: int  # includes blocks that only the prefix cache holds
    gpu_bytes: int
    pinned_bytes: int
    cpu_bytes: int

    step_prompts: int
    step_prompt_tokens: int
    step_decodes: int

    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    offloaded_blocks: int
    onboarded_blocks: int
    device_seconds: float  # from the start to the end of each step on the device; the rest of the time it idled
