"""The forward pass of every decoder-only family."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from inflight.models.config import DecoderConfig
from inflight.models.families.family import WeightMap
from inflight.ops.interface import Attention, Linears, Ops
from inflight.ops.types import AttentionLayer, Batch, Norm, Scaled, Weight


@dataclass(slots=True)
class Layer:
    attention_norm: Norm
    qkv: Weight
    attention: AttentionLayer
    output: Weight
    mlp_norm: Norm
    up: Weight  # the gate's rows come first
    down: Weight


@dataclass(eq=False, repr=False)
class Decoder:
    config: DecoderConfig
    names: WeightMap
    ops: Ops
    attention: Attention
    embedding: Tensor
    positions: Tensor | None  # learned position embeddings
    layers: list[Layer]
    final_norm: Norm
    head: Weight  # padded with rows of zeros
    weight_bytes: int

    def forward(self, batch: Batch, caches: Sequence[Tensor], linears: Linears | None = None) -> Tensor:
        """Writes the batch's keys and values, and returns the final hidden states of `batch.outputs`.

        `linears` stands in for the ops' own, to apply adapters. It needs all tokens as outputs.
        """
        ops, attention, linears = self.ops, self.attention, linears or self.ops
        plan = attention.plan(batch)
        residual = self.embedding.index_select(0, batch.token_ids)
        if batch.embeddings is not None:
            residual.index_copy_(0, *batch.embeddings)
        if self.positions is not None:
            residual += self.positions.index_select(0, batch.positions)
        pending = None
        for layer, cache in zip(self.layers, caches, strict=True):
            x = ops.add_norm(residual, pending, layer.attention_norm, layer.qkv.scale is not None)
            q = attention.write(linears.linear(x, layer.qkv), layer.attention, cache, batch)
            # After the last layer's keys and values, a token matters only for its own output.
            wanted = batch.outputs if layer is self.layers[-1] else None
            if wanted is not None and not len(wanted):
                return residual[:0]
            x = attention.attend(q, layer.attention, cache, batch, plan)
            if wanted is not None:
                x, residual = x.take(wanted), residual.index_select(0, wanted)
            pending = self._after_attention(linears, layer, residual, x)
        return ops.add_norm(residual, pending, self.final_norm, False).data

    def _after_attention(self, linears: Linears, layer: Layer, residual: Tensor, attended: Scaled) -> Scaled | None:
        """The output projection and the MLP. Returns what is still to be added to `residual`."""
        ops, config = self.ops, self.config
        quantize = layer.up.scale is not None
        if config.parallel_residual:
            x = ops.add_norm(residual, None, layer.mlp_norm, quantize)
            if (pending := linears.linear_onto(residual, attended, layer.output)) is not None:
                ops.add(residual, pending)
        else:
            x = ops.add_norm(residual, linears.linear_onto(residual, attended, layer.output), layer.mlp_norm, quantize)
        x = linears.linear_activate(x, layer.up, config.activation, config.gated, layer.down.scale is not None)
        return linears.linear_onto(residual, x, layer.down)

    @property
    def logits_stride(self) -> int:
        return len(self.head.data)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size], a view of a product whose rows are padded to a multiple of 64."""
        return self.ops.linear(Scaled(hidden), self.head).data[:, : self.config.vocab_size]
