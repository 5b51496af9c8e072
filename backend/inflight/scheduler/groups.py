"""Finds decodes that start with the same blocks, so that attention can read those once for all of them."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

MIN_MEMBERS = 8
MIN_SHARED_TOKENS = 256
MIN_SAVED_TOKENS = 32768  # members times shared tokens, over all groups; with fewer, a second kernel does not pay
_MAX_NESTING = 3  # such as a system prompt, then a document, then a conversation


class Group(NamedTuple):
    members: np.ndarray  # indices into the rows that were searched
    blocks: int


def find_groups(table: np.ndarray, rows: np.ndarray, full_blocks: np.ndarray, min_blocks: int) -> list[Group]:
    """Disjoint groups among `rows`, each sharing at least `min_blocks` of its members' `full_blocks`.

    Rows that hold the same block in a column hold the same tokens up to it, so one column settles a comparison.
    """

    def common_blocks(members: np.ndarray, at_least: int) -> int:
        def differs(column: int) -> bool:
            blocks = table[rows[members], column]
            return bool((blocks != blocks[0]).any())

        return bisect_left(range(full_blocks[members].min()), True, at_least, key=differs)

    def split(members: np.ndarray, blocks: int, nesting: int) -> list[Group]:
        members = members[full_blocks[members] >= blocks]
        column = table[rows[members], blocks - 1]
        values, sizes = np.unique(column, return_counts=True)
        groups: list[Group] = []
        for value in values[sizes >= MIN_MEMBERS]:
            alike = members[column == value]
            whole = [Group(alike, common_blocks(alike, blocks))]
            parts = split(alike, whole[0].blocks + 1, nesting + 1) if nesting < _MAX_NESTING else []
            groups += max(whole, parts, key=_saved_reads)
        return groups

    return split(np.arange(len(rows)), min_blocks, 1)


def _saved_reads(groups: list[Group]) -> int:
    return sum((len(group.members) - 1) * group.blocks for group in groups)
