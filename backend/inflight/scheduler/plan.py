"""What the scheduler hands to the runner for one step."""

from dataclasses import dataclass, field

import numpy as np

from inflight.scheduler.sequence import Sequence

FROM_DEVICE = -1
NO_TOKEN = -2  # in place of a sampled token: the sequence gains none from this step


@dataclass(slots=True)
class Plan:
    """Decodes (sequences with one token in this step) come first, then chunks (those with several)."""

    num_decodes: int
    num_tokens: int

    # One entry for each sequence.
    rows: np.ndarray
    positions: np.ndarray  # of its first token in this step
    counts: np.ndarray
    sources: np.ndarray  # where its tokens start in `tokens`; FROM_DEVICE for the token that its row sampled last
    shared_lens: np.ndarray

    tokens: np.ndarray
    groups: np.ndarray  # [groups, 3]: first decode, number of decodes, shared tokens
    table_cells: np.ndarray  # row * table width + column, of each entry of the block table that changed
    table_blocks: np.ndarray  # its new value

    sampled: np.ndarray  # the sequences that reach their last known token, and so yield a new one
    tickets: np.ndarray  # of those sequences; a row whose ticket has changed since was released
    admitted: list[Sequence]
    prompts: list[tuple[int, Sequence]] = field(default_factory=list)  # the sequences whose tokens are in `tokens`
    steered: list[tuple[int, Sequence]] = field(default_factory=list)  # those among `sampled` that have steering

    # Pairs of (device block, host block), to copy before the step and in this order.
    offloads: list[tuple[int, int]] = field(default_factory=list)
    onboards: list[tuple[int, int]] = field(default_factory=list)
