"""One signature for each op."""

from typing import Any, Protocol

import torch
from torch import Tensor

from inflight.ops.types import Activation, AttentionLayer, AttentionShape, Batch, LowRank, Norm, Scaled, Weight


class Attention(Protocol):
    """Paged attention for one model. It owns the cache's layout."""

    block_size: int  # tokens in a block
    block_bytes: int  # bytes of one block in one layer. A layer's cache is a uint8 tensor [blocks, block_bytes].

    def plan(self, batch: Batch) -> Any:
        """Divides a step's work, once for all layers. On a GPU this never waits for the device."""

    def write(self, qkv: Scaled, layer: AttentionLayer, cache: Tensor, batch: Batch) -> Tensor:
        """Norms and turns q and k, stores k and v at the batch's slots, and returns q for `attend`.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim], and may be overwritten.
        """

    def attend(self, q: Tensor, layer: AttentionLayer, cache: Tensor, batch: Batch, plan: Any) -> Scaled:
        """Causal attention over the cache: [tokens, heads * head_dim]. Rows of padding hold anything.

        Slots that no sequence has written may hold any bytes, NaN too.
        """


class LowRankOps(Protocol):
    def prepare(self, depth: int, widths: tuple[int, ...], fp8: bool, onto_residual: bool) -> None:
        """Does the slow part of the first `add` for a layer of this shape. Any thread may call this."""

    def add(self, y: Scaled, x: Scaled, update: LowRank) -> None:
        """y += x @ A.T @ B.T. It may read `update` while the product that makes `y` is still running."""


class Linears(Protocol):
    """The linear layers of one step."""

    def linear(self, x: Scaled, weight: Weight) -> Scaled:
        """x @ weight.T + bias. `x` is FP8 if the weight is; otherwise neither it nor the result has scales."""

    def linear_onto(self, residual: Tensor, x: Scaled, weight: Weight) -> Scaled | None:
        """A linear layer whose result belongs in `residual`: adds it now, or returns it for `add_norm` or `add`."""

    def linear_activate(self, x: Scaled, weight: Weight, function: Activation, gated: bool, quantize: bool) -> Scaled:
        """`activate` of `linear`."""


class Ops(Linears, Protocol):
    device: torch.device
    dtype: torch.dtype
    low_rank: LowRankOps

    def attention(self, shape: AttentionShape) -> Attention:
        """Attention for a model of this shape."""

    def prepare_weight(self, weight: Weight) -> Weight:
        """The weight in the form that `linear` reads fastest. It may no longer be a plain tensor."""

    def add(self, residual: Tensor, pending: Scaled) -> None:
        """residual += pending."""

    def add_norm(self, residual: Tensor, pending: Scaled | None, norm: Norm, quantize: bool) -> Scaled:
        """residual += pending; returns the norm of that, as FP8 with a scale for each row if `quantize`."""

    def activate(self, x: Scaled, function: Activation, gated: bool, quantize: bool) -> Scaled:
        """function(x), or function(left half) * right half if `gated`; as FP8 with row scales if `quantize`."""

    def unpack(
        self, batch: Batch, sequences: Tensor, decodes: int, tokens: Tensor, groups: Tensor, last: Tensor, block: int
    ) -> None:
        """Fills in the batch, whose block table is current, and pads it to its size.

        `sequences` has a SequenceField in each column and `decodes` decodes at its top. `last` holds each row's last
        sampled token, and `block` is the block size.
        """

    def sample(self, logits: Tensor, draws: Tensor, last: Tensor) -> Tensor:
        """A token for each row of logits, as int32, also stored in `last`. `draws` has a DrawField in each column.

        Rows of logits start on 16-byte borders. Top-k applies first, then top-p to what is left; tokens that
        tie with the last one kept are kept too.
        """

    def adjust(self, logits: Tensor, rules: Tensor, biases: Tensor, counts: Tensor, masks: Tensor) -> Tensor:
        """Float32 scores for `sample`: logits plus bias, then penalized, then masked.

        `rules` has an AdjustField in each column. Rows of `biases` and `counts` are as wide as the stride of `logits`.
        An int32 of `masks` allows 32 tokens.
        """

    def copy_blocks(self, source: Tensor, source_ids: Tensor, target: Tensor, target_ids: Tensor) -> None:
        """Copies blocks between caches of [layers, blocks, bytes], either of which may be in pinned host memory.

        A negative source id is skipped. No block is both read and written.
        """
