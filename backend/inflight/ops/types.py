"""The values that ops take and return."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

Activation = Literal["identity", "silu", "gelu", "gelu_tanh", "relu"]
CacheType = Literal["auto", "fp8", "int8"]


@dataclass(slots=True)
class Scaled:
    """A [tokens, width] matrix that stands for `data * row_scale[:, None] * col_scale + bias`.

    An FP8 product leaves its scales and bias for the next op to apply, since that op reads every element anyway.
    Such a product is bfloat16 on a GPU whatever the model's type, because it would overflow float16.
    """

    data: Tensor
    row_scale: Tensor | None = None  # float32 [tokens]
    col_scale: Tensor | None = None  # float32 [width]
    bias: Tensor | None = None  # the model's type, [width]

    def take(self, index: Tensor) -> "Scaled":
        """The given rows."""
        data = self.data.view(torch.uint8).index_select(0, index).view(self.data.dtype)
        row_scale = None if self.row_scale is None else self.row_scale.index_select(0, index)
        return Scaled(data, row_scale, self.col_scale, self.bias)


@dataclass(slots=True)
class Weight:
    """A linear layer. Pass it through `Ops.prepare_weight` once, before use."""

    data: Tensor  # [out, in], the model's type or FP8
    bias: Tensor | None = None
    # FP8 only: float32 [out]. An input with no row scale (attention's output) has its fixed scale folded in here.
    scale: Tensor | None = None


class FactorField(IntEnum):
    """What the ops know about one low-rank update of one matrix."""

    A = 0  # where A, [rank, in], starts in the pool
    B = 1  # where B's transpose, [rank, out], starts
    RANK = 2  # 0 changes nothing


TILE_TOKENS = 16


@dataclass(slots=True)
class LowRank:
    """Updates of one linear layer that differ from token to token. Tokens with the same updates form tiles."""

    tiles: Tensor  # int32 [tiles, TILE_TOKENS]. Each row, and the table, is padded at its end with -1.
    factors: Tensor  # int64 [tiles, parts, FactorField]; any stride between tiles
    pool: Tensor  # the model's type
    widths: tuple[int, ...]  # the columns of each part of the layer's output, such as q, k and v
    max_rank: int
    input_scale: float = 1.0  # the fixed scale of an FP8 input that has no row scales


@dataclass(slots=True)
class Norm:
    weight: Tensor
    eps: float
    centered: bool = False  # LayerNorm rather than RMSNorm
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """What all layers of a model share."""

    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    cache_type: CacheType = "auto"
    # StreamingLLM: a token also sees this many first tokens, as if they stood just before its window. Every layer then
    # has a window.
    sink_tokens: int = 0


@dataclass(slots=True)
class AttentionLayer:
    """Everything that attention needs to know about one layer."""

    shape: AttentionShape
    scale: float  # multiplies q·k
    window: int | None = None  # a token sees this many tokens, itself included
    # float32 [positions, rotary_dim]: cosines, then sines. Element i turns with element i + rotary_dim / 2.
    rope: Tensor | None = None
    q_norm: Norm | None = None  # RMSNorm over each head, before RoPE
    k_norm: Norm | None = None
    # An FP8 cache holds k / k_scale and v / v_scale. An INT8 cache keeps its own scale for each token and head.
    k_scale: float = 1.0
    v_scale: float = 1.0
    out_scale: float | None = None  # if set, the output is FP8 and holds out / out_scale


@dataclass(slots=True)
class Batch:
    """The packed tokens of one step. Tensors are int32 and on the device.

    Decodes (sequences with one token in this step) come first, so decode i owns token i. Chunks (sequences with
    several tokens) follow. A CUDA graph replays one Batch object for many steps: the `max_` numbers and the tensors'
    sizes are then upper bounds, and only `counts` tells how much of the per-sequence tensors is in use.
    """

    max_decodes: int
    max_chunks: int
    max_groups: int
    counts: Tensor  # [3]: decodes, chunks, groups

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]; 0 for padding
    slots: Tensor  # [tokens]: block * block_size + offset; -1 for padding

    rows: Tensor  # [sequences]: each sequence's row of block_table
    query_starts: Tensor  # [sequences + 1]: each sequence's first token
    seq_lens: Tensor  # [sequences]: tokens in the cache once this step's are written
    block_table: Tensor  # [rows, blocks]; entries past a sequence's end are stale

    # A group is a run of decodes that start with the same blocks, which attention may read once for all of them.
    # Ignoring groups gives the same result. A group never shares a member's last token.
    groups: Tensor  # [groups, 3]: first decode, number of decodes, shared tokens (whole blocks)
    shared_lens: Tensor  # [decodes]: the shared tokens of the decode's group, or 0

    outputs: Tensor | None = None  # the tokens whose hidden states are wanted; None for all
    embeddings: tuple[Tensor, Tensor] | None = None  # tokens (int64) and the embeddings that replace theirs


class SequenceField(IntEnum):
    """Columns of the int32 table that tells `Ops.unpack` about each sequence of a step."""

    ROW = 0
    QUERY_START = 1
    POSITION = 2  # of its first token in this step
    LENGTH = 3  # once this step's tokens are added
    SOURCE = 4  # where its tokens start among those sent; negative for the token that its row sampled last
    SHARED = 5


class DrawField(IntEnum):
    """Columns of the int32 table that tells `Ops.sample` about each row of logits. Floats are stored as their bits."""

    ROW = 0
    POSITION = 1  # of the new token
    TEMPERATURE = 2  # 0 is greedy
    TOP_K = 3  # 0 keeps all
    TOP_P = 4  # 1 keeps all
    SEED_LOW = 5
    SEED_HIGH = 6


NOT_FINITE = -1  # what `Ops.sample` gives for logits that hold NaN, or whose largest is infinite


class AdjustField(IntEnum):
    """Columns of the int32 table that tells `Ops.adjust` about each row of scores. A negative index means none."""

    SOURCE = 0  # its row of logits
    BIAS = 1  # its row of biases
    MASK = 2  # its row of masks
    COUNTS = 3  # its row of token counts
    NEW_TOKEN = 4  # to be counted first
    REPETITION = 5  # this and the rest are floats, stored as their bits
    PRESENCE = 6
    FREQUENCY = 7


MAX_COUNT = 32767  # token counts are int16, and stop here
