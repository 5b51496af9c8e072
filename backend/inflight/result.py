"""What the Python API answers with."""

from dataclasses import dataclass, field

import numpy as np

from inflight.request import FinishReason, Usage


@dataclass(frozen=True, kw_only=True)
class Result:
    """A whole answer, or one chunk of a stream. Only a sequence's last chunk has a `finish_reason` and `usage`.

    Log-probabilities and logits are None unless they were asked for.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    num_input_tokens: int
    num_cached_tokens: int = 0
    index: int = 0  # among the request's samples or beams
    others: list["Result"] = field(default_factory=list)  # the further samples of a whole answer, or the further beams
    cum_log_prob: float | None = None
    log_probs: list[float] | None = None
    top_log_probs: list[dict[int, float]] | None = None
    generation_logits: np.ndarray | None = None  # [new tokens, vocab_size]
    context_logits: np.ndarray | None = None  # [prompt tokens, vocab_size]
    usage: Usage | None = None
