"""Word lists as two rows: all the words' ids, and where each word ends."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile

import numpy as np


def pack_words(lists: Sequence[Sequence[Sequence[int]]]) -> np.ndarray:
    """Packs one list of words for each row of a batch into `[batch, 2, width]`. Empty words are left out."""
    width = max(sum(map(len, words)) for words in lists)
    packed = np.zeros((len(lists), 2, max(width, 1)), np.int32)
    packed[:, 1] = -1
    for row, words in zip(packed, lists, strict=True):
        ids = [token for word in words for token in word]
        ends = list(accumulate(len(word) for word in words if word))
        row[0, : len(ids)] = ids
        row[1, : len(ends)] = ends
    return packed


def unpack_words(packed: np.ndarray) -> tuple[tuple[int, ...], ...]:
    """The words of one `[2, width]` list."""
    ids, offsets = packed.tolist()
    bounds = list(pairwise([0, *takewhile(lambda end: end != -1, offsets)]))
    if not all(start <= end <= len(ids) for start, end in bounds):
        raise ValueError(f"the second row must hold increasing end offsets of at most {len(ids)}, then -1")
    return tuple(tuple(ids[start:end]) for start, end in bounds if end > start)
