"""Turns a Triton request's input arrays into an engine request."""

import difflib
import json
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from inflight.errors import RequestError
from inflight.params import MAX_STOP_WORD_LENGTH, MAX_STOP_WORDS, SamplingParams
from inflight.request import Request
from inflight.triton.fields import Field
from inflight.triton.options import PromptOptions
from inflight_preprocessing import encode, unpack_words

Inputs = Mapping[str, np.ndarray]


def check_parameters(parameters: str, inputs: Inputs, known: Collection[str]) -> None:
    """HTTP `generate` passes a key that names no input as a parameter, so a misspelt input would go unnoticed."""
    for name in json.loads(parameters or "{}"):
        if name.startswith("triton_"):
            continue
        for close in difflib.get_close_matches(name, known, n=1, cutoff=0.8):
            if close not in inputs:
                raise RequestError(f"{name!r} is not an input; did you mean {close!r}?")


def refuse_unsupported(inputs: Inputs, fields: Mapping[str, Field]) -> None:
    for name, array in inputs.items():
        field = fields.get(name)
        if field is None or field.neutral is None:
            continue
        if field.is_word_list:
            array = array[:, 1]  # the offsets tell whether there are words
        if sum(np.count_nonzero(array == value) for value in field.neutral) < array.size:
            remedy = f"leave it out or send {field.accepted}" if field.neutral else "leave it out"
            raise RequestError(f"{field.text or name} is not supported; {remedy}")


def strings(name: str, array: np.ndarray) -> list[str]:
    try:
        return [item.decode() for item in array.flat]
    except UnicodeDecodeError as error:
        raise RequestError(f"{name} is not valid UTF-8: {error}") from None


def stop_words(array: np.ndarray) -> tuple[str, ...]:
    if array.size > MAX_STOP_WORDS:
        raise RequestError(f"stop_words holds {array.size} words, and the limit is {MAX_STOP_WORDS}")
    words = tuple(filter(None, strings("stop_words", array)))
    if (longest := max(map(len, words), default=0)) > MAX_STOP_WORD_LENGTH:
        raise RequestError(f"stop_words holds a word of {longest} characters, and the limit is {MAX_STOP_WORD_LENGTH}")
    return words


def tokenize(tokenizer: Tokenizer, options: PromptOptions, texts: np.ndarray) -> list[list[int]]:
    if (size := sum(map(len, texts.flat))) > options.max_prompt_bytes:
        raise RequestError(f"text_input has {size} bytes, and max_prompt_bytes is {options.max_prompt_bytes}")
    return encode(tokenizer, strings("text_input", texts), options.add_special_tokens)


def require_one_row(array: np.ndarray) -> None:
    if len(array) != 1:
        raise RequestError(f"the request holds a batch of {len(array)} prompts; send each in a request of its own")


def flag(inputs: Inputs, name: str, default: bool = False) -> bool:
    return bool(inputs[name].flat[0]) if name in inputs else default


def core_prompt(inputs: Inputs) -> np.ndarray:
    require_one_row(inputs["input_ids"])
    ids = inputs["input_ids"][0]
    length = inputs["input_lengths"].item() if "input_lengths" in inputs else len(ids)
    if not 0 <= length <= len(ids):
        raise RequestError(f"input_lengths is {length}, but input_ids holds {len(ids)} ids")
    return ids[:length]


def engine_request(prompt: np.ndarray, inputs: Inputs, fields: Mapping[str, Field], stream: bool) -> Request:
    """The engine checks the values' ranges. The id is random, so that no client can name another's request."""
    params: dict[str, Any] = {}
    names: dict[str, str] = {}
    for name, array in inputs.items():
        if param := fields[name].param:
            value = _value(name, array)
            if params.setdefault(param, value) is not value and params[param] != value:
                raise RequestError(f"{names[param]} and {name} mean the same, but their values differ")
            names[param] = name
    return Request(secrets.randbits(63), prompt.tobytes(), SamplingParams(**params), stream)


def _value(name: str, array: np.ndarray) -> Any:
    if array.dtype == object:
        return stop_words(array)
    if array.ndim < 3:
        return array.item()
    if array.shape[2] > MAX_STOP_WORDS * MAX_STOP_WORD_LENGTH:
        raise RequestError(f"{name} holds more than {MAX_STOP_WORDS * MAX_STOP_WORD_LENGTH} ids")
    try:
        return unpack_words(array[0])
    except ValueError as error:
        raise RequestError(f"{name} is malformed: {error}") from None
