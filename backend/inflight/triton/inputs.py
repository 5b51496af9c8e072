"""Reads and checks a Triton request's input arrays."""

import difflib
import json
from collections.abc import Collection, Mapping

import numpy as np
from tokenizers import Tokenizer

from inflight.errors import RequestError
from inflight.params import MAX_BAD_WORDS, MAX_STOP_WORD_LENGTH
from inflight.triton.fields import Field
from inflight.triton.options import PromptOptions
from inflight_preprocessing import bias_of_words, encode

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
        if sum(np.count_nonzero(array == value) for value in field.neutral) < array.size:
            remedy = f"leave it out or send {field.accepted}" if field.neutral else "leave it out"
            raise RequestError(f"{field.text or name} is not supported; {remedy}")


def strings(name: str, array: np.ndarray) -> list[str]:
    try:
        return [item.decode() for item in array.flat]
    except UnicodeDecodeError as error:
        raise RequestError(f"{name} is not valid UTF-8: {error}") from None


def words(name: str, array: np.ndarray, most: int) -> list[str]:
    """With the empty ones, which pad a batch's rows."""
    if array.size > most:
        raise RequestError(f"{name} holds {array.size} words, and the limit is {most}")
    texts = strings(name, array)
    if (longest := max(map(len, texts), default=0)) > MAX_STOP_WORD_LENGTH:
        raise RequestError(f"{name} holds a word of {longest} characters, and the limit is {MAX_STOP_WORD_LENGTH}")
    return texts


def tokenize(tokenizer: Tokenizer, options: PromptOptions, texts: np.ndarray) -> list[list[int]]:
    if (size := sum(map(len, texts.flat))) > options.max_prompt_bytes:
        raise RequestError(f"text_input has {size} bytes, and max_prompt_bytes is {options.max_prompt_bytes}")
    return encode(tokenizer, strings("text_input", texts), options.add_special_tokens)


def word_bias(tokenizer: Tokenizer, texts: np.ndarray | None, weights: np.ndarray | None) -> np.ndarray | None:
    """The `embedding_bias` that each row's words and weights stand for, or None if they ask for nothing."""
    if (texts is None or not any(texts.flat)) and (weights is None or not weights.any()):
        return None
    if texts is None or weights is None or texts.shape != weights.shape:
        raise RequestError("embedding_bias_words and embedding_bias_weights must both be sent, and be equally long")
    rows = [words("embedding_bias_words", row, MAX_BAD_WORDS) for row in texts]
    return bias_of_words(tokenizer, rows, weights.tolist())


def flag(inputs: Inputs, name: str, default: bool = False, row: int = 0) -> bool:
    return bool(inputs[name].item(row)) if name in inputs else default


def core_prompts(inputs: Inputs) -> list[np.ndarray]:
    """The rows of `input_ids`, without their padding."""
    ids = inputs["input_ids"]
    rows, width = ids.shape
    if "input_lengths" in inputs:
        lengths = inputs["input_lengths"].ravel().tolist()
    elif rows > 1 and "pad_id" in inputs:
        lengths = [len(np.trim_zeros(real, "b")) for real in ids != inputs["pad_id"]]
    else:
        lengths = [width] * rows
    for length in lengths:
        if not 0 <= length <= width:
            raise RequestError(f"input_lengths is {length}, but input_ids holds {width} ids")
    return [ids[row, :length] for row, length in enumerate(lengths)]
