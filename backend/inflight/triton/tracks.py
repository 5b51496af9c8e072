"""Turns a Triton request's inputs into the engine's requests: one for each prompt and sample."""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args

import numpy as np

from inflight.errors import RequestError
from inflight.params import MAX_BAD_WORDS, MAX_STOP_WORD_LENGTH, MAX_STOP_WORDS, Array, GuideType, SamplingParams
from inflight.triton.fields import Field
from inflight.triton.inputs import Inputs, flag, strings, words
from inflight.triton.reply import Track
from inflight_preprocessing import unpack_words

MAX_SEQUENCES = 4096
MAX_COPIED_BYTES = 2**30  # each sample takes its own copy of the inputs to the engine

_EXTRA_IDS = ("prompt_table_extra_id", "prompt_table_extra_ids")


def make_tracks(
    prompts: list[np.ndarray], inputs: Inputs, fields: Mapping[str, Field], echo: bool, virtual_ids_from: int | None
) -> list[Track]:
    """The engine checks the values' ranges. Ids are random, so that no client can name another's request.

    `echo` holds unless a row says otherwise. Text cannot spell virtual tokens, so for prompts that were text, give the
    vocabulary's size as `virtual_ids_from`: the rows of a prompt table then go in front.
    """
    tracks: list[Track] = []
    for row, ids in enumerate(prompts):
        params = SamplingParams(**_values(inputs, fields, row))
        table = params.prompt_embedding_table
        if table and virtual_ids_from is not None and not (ids >= virtual_ids_from).any():
            ids = np.concatenate([virtual_ids_from + np.arange(table.shape[0]), ids])
        prompt = ids.astype(np.int32)  # a copy, since the inputs are Triton's
        row_echo = not flag(inputs, "exclude_input_in_output", not echo, row)
        perf_metrics = flag(inputs, "return_perf_metrics", False, row)
        for index, sample in enumerate(params.split()):
            indices = {"batch_index": row} if len(prompts) > 1 else {}
            if (params.num_return_sequences or 1) > 1:
                indices["sequence_index"] = index
            tracks.append(Track(secrets.randbits(63), prompt, sample, row_echo, perf_metrics, indices))
        if len(tracks) > MAX_SEQUENCES:
            raise RequestError(f"the prompts times num_return_sequences must be at most {MAX_SEQUENCES}")
    if len(tracks) > len(prompts):
        _check_copies(inputs, len(tracks) / len(prompts))
    return tracks


def _check_copies(inputs: Inputs, copies: float) -> None:
    size = sum(sum(map(len, array.flat)) if array.dtype == object else array.nbytes for array in inputs.values())
    if size * copies > MAX_COPIED_BYTES:
        raise RequestError(
            f"the inputs have {size} bytes, which times num_return_sequences must be at most {MAX_COPIED_BYTES}"
        )


def _values(inputs: Inputs, fields: Mapping[str, Field], row: int) -> dict[str, Any]:
    """One row's fields of SamplingParams."""
    values: dict[str, Any] = {}
    names: dict[str, str] = {}
    for name, array in inputs.items():
        if param := fields[name].param:
            value = _READERS[param](name, array[row]) if param in _READERS else array.item(row)
            if values.setdefault(param, value) is not value and values[param] != value:
                raise RequestError(f"{names[param]} and {name} mean the same, but their values differ")
            names[param] = name
    if "prompt_vocab_size" in inputs:
        size = inputs["prompt_vocab_size"].item(row)
        values["prompt_embedding_table"] = _first_rows(values.get("prompt_embedding_table"), size)
    for name in _EXTRA_IDS:
        if name in inputs and (ids := inputs[name][row]).any():
            salt = hashlib.sha256(values.get("cache_salt", "").encode()).digest()
            values["cache_salt"] = hashlib.sha256(salt + np.unique(ids[ids != 0]).tobytes()).hexdigest()
    return values


def _first_rows(table: Array | None, count: int) -> Array | None:
    rows = table.shape[0] if table else 0
    if not 0 <= count <= rows:
        raise RequestError(f"prompt_vocab_size is {count}, but prompt_embedding_table has {rows} rows")
    return Array.of(table.numpy()[:count]) if table and count else None


def _text(name: str, row: np.ndarray) -> str:
    return strings(name, row)[0]


def _name(name: str, row: np.ndarray) -> str | None:
    return _text(name, row) or None


def _guide_type(name: str, row: np.ndarray) -> str | None:
    if (kind := _name(name, row)) and kind not in get_args(GuideType):
        raise RequestError(f"{name} must be one of {', '.join(get_args(GuideType))}, not {kind[:64]!r}")
    return kind


def _words(name: str, row: np.ndarray, most: int) -> tuple[str, ...]:
    return tuple(filter(None, words(name, row, most)))


def _word_ids(name: str, row: np.ndarray) -> tuple[tuple[int, ...], ...]:
    if row.shape[1] > MAX_STOP_WORDS * MAX_STOP_WORD_LENGTH:
        raise RequestError(f"{name} holds more than {MAX_STOP_WORDS * MAX_STOP_WORD_LENGTH} ids")
    try:
        return unpack_words(row)
    except ValueError as error:
        raise RequestError(f"{name} is malformed: {error}") from None


def _bias(name: str, row: np.ndarray) -> dict[int, float] | None:
    tokens = np.flatnonzero(row)
    return dict(zip(tokens.tolist(), row[tokens].tolist(), strict=True)) or None


def _array(name: str, row: np.ndarray) -> Array | None:
    return Array.of(row) if row.size else None


# How to read the fields of SamplingParams that are not plain numbers.
_READERS: dict[str, Callable[[str, np.ndarray], Any]] = {
    "stop": partial(_words, most=MAX_STOP_WORDS),
    "bad_words": partial(_words, most=MAX_BAD_WORDS),
    "stop_token_ids": _word_ids,
    "bad_token_ids": _word_ids,
    "embedding_bias": _bias,
    "guide_type": _guide_type,
    "guide": _text,
    "cache_salt": _text,
    "logits_post_processor": _name,
    "lora_name": _name,
    "lora_weights": _array,
    "lora_config": _array,
    "prompt_embedding_table": _array,
}
