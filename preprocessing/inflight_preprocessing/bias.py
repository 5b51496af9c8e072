"""Turns weighted words into a bias for each token."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from inflight_preprocessing.tokenizer import encode


def bias_of_words(tokenizer: Tokenizer, words: Sequence[list[str]], weights: Sequence[Sequence[float]]) -> np.ndarray:
    """`[batch, vocabulary]`, from a list of words and one of weights for each row. A word's tokens get its weight."""
    bias = np.zeros((len(words), tokenizer.get_vocab_size()), np.float32)
    for row, row_words, row_weights in zip(bias, words, weights, strict=True):
        for ids, weight in zip(encode(tokenizer, row_words, add_special_tokens=False), row_weights, strict=True):
            np.add.at(row, ids, weight)
    return bias
