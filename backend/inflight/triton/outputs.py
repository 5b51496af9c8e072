"""Turns what the engine reports into a response's output arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inflight.request import Details, TokenScores, Usage
from inflight.triton.fields import PERF_OUTPUTS
from inflight.triton.reply import Chunk

_PADDING = -1  # fills the ids and log-probabilities of the shorter beams

_DTYPES = {"INT32": np.int32, "INT64": np.int64, "FP32": np.float32}


def summary(chunk: Chunk, sequences: list[list[int]]) -> dict[str, int | str]:
    return {
        "finish_reason": chunk.finish.reason if chunk.finish else "",
        "num_input_tokens": len(chunk.track.prompt),
        "num_output_tokens": sum(map(len, sequences)),
        **chunk.track.indices,
    }


def padded(beams: Sequence[Sequence[Any]], dtype: Any, *inner: int, fill: int = _PADDING) -> np.ndarray:
    """[1, beams, the longest beam's length, *inner]"""
    if len(beams) == 1 and not inner:
        return np.array([beams], dtype)
    array = np.full((1, len(beams), max(map(len, beams)), *inner), fill, dtype)
    for row, beam in zip(array[0], beams, strict=True):
        if len(beam):
            row[: len(beam)] = beam
    return array


def detail_arrays(chunk: Chunk, vocab_size: int, logits_dtype: Any) -> dict[str, np.ndarray]:
    """The log-probabilities, logits and times that the request asked for."""
    params, details = chunk.track.params, chunk.details or Details()
    beams: Sequence[Any] = details.beams or [details]
    scores: list[list[TokenScores]] = [beam.scores for beam in beams]
    arrays = {}
    if params.wants_log_probs:
        arrays["cum_log_probs"] = _finite(np.array([[beam.cum_log_prob for beam in beams]], np.float32))
        arrays["output_log_probs"] = _finite(padded([[s.log_prob for s in beam] for beam in scores], np.float32))
    if count := min(params.top_log_probs, vocab_size):
        arrays["output_top_ids"] = padded([[s.top_ids for s in beam] for beam in scores], np.int32, count)
        tops = padded([[s.top_log_probs for s in beam] for beam in scores], np.float32, count)
        arrays["output_top_log_probs"] = _finite(tops)
    if details.context_logits:
        logits = np.frombuffer(details.context_logits, np.float32).reshape(1, -1, vocab_size)
        arrays["context_logits"] = logits.astype(logits_dtype, copy=False)
    if params.return_generation_logits:
        rows = [[np.frombuffer(s.logits, np.float32) for s in beam] for beam in scores]
        arrays["generation_logits"] = padded(rows, logits_dtype, vocab_size, fill=0)
    if chunk.finish and chunk.track.perf_metrics:
        arrays |= _perf_arrays(chunk.finish.usage)
    return arrays


def _finite(log_probs: np.ndarray) -> np.ndarray:
    """A banned token's minus infinity has no spelling in JSON."""
    return np.maximum(log_probs, np.finfo(np.float32).min)


def _perf_arrays(usage: Usage) -> dict[str, np.ndarray]:
    values = {
        "arrival_time_ns": usage.arrival_ns,
        "first_scheduled_time_ns": usage.first_scheduled_ns,
        "first_token_time_ns": usage.first_token_ns,
        "last_token_time_ns": usage.last_token_ns,
        "kv_cache_alloc_new_blocks": usage.new_blocks,
        "kv_cache_reused_blocks": usage.reused_blocks,
        "kv_cache_alloc_total_blocks": usage.new_blocks + usage.reused_blocks,
    }
    return {out.name: np.array([[values.get(out.name, 0)]], _DTYPES[out.type]) for out in PERF_OUTPUTS}
