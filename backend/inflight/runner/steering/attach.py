"""Checks the parameters that need steering, and gives a sequence the parts that they call for."""

import contextlib
from concurrent.futures import Future

import numpy as np
from tokenizers import Tokenizer

from inflight.errors import RequestError
from inflight.models import Decoder
from inflight.options import EngineOptions
from inflight.params import SamplingParams
from inflight.runner.steering.bans import Bans
from inflight.runner.steering.beams import BeamSearch
from inflight.runner.steering.guides import Guide, Guides
from inflight.runner.steering.processors import load_processors
from inflight.runner.steering.record import PIECE, Quota, Recorder
from inflight.runner.steering.state import Steering, TopPDecay
from inflight.runner.steering.stop_words import StopWords
from inflight.runner.steering.tables import Bias, Counts, Tables
from inflight.scheduler.config import SchedulerConfig
from inflight.scheduler.sequence import Sequence
from inflight_preprocessing import encode

_LARGEST_REQUESTS_AT_ONCE = 8  # of those that return logits
_MAX_NORMALIZED_TOP_K = 1024


class SteeringFeature:
    def __init__(
        self, model: Decoder, config: SchedulerConfig, options: EngineOptions, tokenizer: Tokenizer | None
    ) -> None:
        self._vocab_size = vocab_size = model.config.vocab_size
        self._config = config
        self._options = options
        self._tokenizer = tokenizer
        self._processors = load_processors(options.logits_post_processors)
        self._guides = tokenizer and Guides(tokenizer, vocab_size)
        self._quota = Quota(_LARGEST_REQUESTS_AT_ONCE * options.max_returned_logits_bytes)
        self.tables = Tables(config.max_batch_size, vocab_size, model.logits_stride, model.ops.device)
        # A piece's scores, a contiguous copy of them, and its log-probabilities.
        self.scratch_bytes = 3 * PIECE * model.logits_stride * 4

    def warm_up(self) -> None:
        if self._guides:
            with contextlib.suppress(ValueError):  # a tokenizer that llguidance cannot read fails only guided requests
                _ = self._guides.vocabulary

    def check(self, prompt: np.ndarray, params: SamplingParams) -> None:
        options = self._options
        if self._tokenizer is None:
            for name, is_set in (
                ("stop", any(params.stop)),
                ("bad_words", any(params.bad_words)),
                ("guide_type", params.guide_type),
            ):
                if is_set:
                    raise RequestError(f"{name} needs a tokenizer, and the checkpoint has none: set tokenizer_dir")
        limits = {"max_beam_width": options.max_beam_width, "max_batch_size": self._config.max_batch_size}
        for name, limit in (limits | {"the vocabulary's size": self._vocab_size}).items():
            if params.beam_width > limit:
                raise RequestError(f"beam_width is {params.beam_width}, but {name} is {limit}")
        if (wanted := params.logits_post_processor) is not None and wanted not in self._processors:
            known = ", ".join(self._processors) or "none"
            raise RequestError(f"logits_post_processor {wanted!r} is not among the server's, which are: {known}")
        if options.normalize_log_probs and params.wants_log_probs and (params.top_k or 0) > _MAX_NORMALIZED_TOP_K:
            raise RequestError(f"with normalize_log_probs, top_k must be at most {_MAX_NORMALIZED_TOP_K}")
        if (size := self._logits_bytes(len(prompt), params)) > options.max_returned_logits_bytes:
            raise RequestError(
                f"return_context_logits and return_generation_logits would take {size} bytes, but "
                f"max_returned_logits_bytes is {options.max_returned_logits_bytes}"
            )

    def attach(self, sequence: Sequence) -> Future[None] | None:
        params, steering = sequence.params, Steering()
        stop_words = None
        if any(params.stop) or any(params.stop_token_ids):
            sequence.stops_at = stop_words = StopWords(sequence.prompt, params, self._tokenizer)
        if params.logits_post_processor is not None:
            steering.processor = self._processors[params.logits_post_processor]
        if (words := self._bad_words(params)) or (params.min_tokens > 0 and sequence.end_ids):
            steering.bans = Bans(sequence, words)
        if params.embedding_bias:
            steering.bias = Bias(self.tables.biases, params.embedding_bias)
        if params.penalized:
            steering.counts = Counts(self.tables.counts, params.beam_width)
        if params.guide_type and self._guides:
            steering.guide = Guide(self._guides, params.guide_type, params.guide, sequence.end_ids)
        if params.top_p_decay < 1 and not params.greedy:
            steering.decay = TopPDecay(params.top_p or 1, params.top_p_decay, params.top_p_min, params.top_p_reset_id)
        size = self._logits_bytes(len(sequence.prompt), params)
        if size or params.wants_log_probs or params.beam_width > 1:
            steering.recorder = Recorder(self._quota, size, self._options.normalize_log_probs)
            if params.beam_width > 1:
                steering.beams = BeamSearch(sequence, stop_words, steering.recorder)
            sequence.report = steering.beams.report if steering.beams else steering.recorder.take
        if steering.processor or steering.bans or steering.needs_scores:
            sequence.steering = steering
            sequence.leases += filter(None, (steering.bias, steering.counts, steering.recorder, steering.beams))
        return steering.guide.compiled if steering.guide else None

    def _bad_words(self, params: SamplingParams) -> list[tuple[int, ...]]:
        spelled = encode(self._tokenizer, list(params.bad_words), False) if self._tokenizer and params.bad_words else []
        return [tuple(word) for word in (*params.bad_token_ids, *spelled) if word and max(word) < self._vocab_size]

    def _logits_bytes(self, prompt_length: int, params: SamplingParams) -> int:
        new_tokens = min(params.max_tokens, self._config.max_seq_len - prompt_length) * params.beam_width
        rows = prompt_length * params.return_context_logits + new_tokens * params.return_generation_logits
        return rows * self._vocab_size * 4
