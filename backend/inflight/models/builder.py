"""Assembles a decoder from a family's config and weight map."""

import logging
import time

import torch
from torch import Tensor

from inflight.models.config import DecoderConfig
from inflight.models.decoder import Decoder, Layer
from inflight.models.families.family import WeightMap
from inflight.models.weights import WeightReader
from inflight.ops.interface import Ops
from inflight.ops.types import AttentionLayer, AttentionShape, CacheType, Norm, Weight
from inflight.quantization import kv_scales, schemes

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


class DecoderBuilder:
    def __init__(
        self, config: DecoderConfig, names: WeightMap, ops: Ops, reader: WeightReader, cache_type: CacheType
    ) -> None:
        self._config, self._names, self._ops, self._reader = config, names, ops, reader
        self._shape = AttentionShape(
            config.heads, config.kv_heads, config.head_dim, ops.dtype, cache_type, config.sink_tokens
        )
        self._rope = None if config.rope is None else config.rope.table(config.max_positions, config.reach, ops.device)

    def build(self, learned_positions: int) -> Decoder:
        """`learned_positions` is the number of rows in the position table of a model without RoPE."""
        config, names, reader = self._config, self._names, self._reader
        attention = self._ops.attention(self._shape)
        embedding, head = self._embedding_and_head()
        positions = None
        if config.rope is None:
            positions = reader.plain(f"{names.positions}.weight", (learned_positions, config.hidden_size), "embedding")
        layers, reported = [], time.monotonic()
        for index in range(config.num_layers):
            layers.append(self._layer(index))
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                logger.info("Loaded %d of %d layers", index + 1, config.num_layers)
                reported = time.monotonic()
        final_norm = self._norm(names.final_norm)
        reader.tensors.check_all_read(names.buffers + schemes.UNUSED_TENSORS)
        prepared = self._ops.prepare_weight(Weight(head))
        repacked = head.nbytes if head is embedding and prepared.data is not head else 0
        size = reader.bytes + repacked
        return Decoder(config, names, self._ops, attention, embedding, positions, layers, final_norm, prepared, size)

    def _embedding_and_head(self) -> tuple[Tensor, Tensor]:
        config, names, tensors = self._config, self._names, self._reader.tensors
        shape = config.vocab_size, config.hidden_size
        head = next((name for name in names.head if tensors.stored_type(f"{name}.weight")), None)
        if config.tied_head:
            # Either of a tied pair may be stored, or both. A stored head that differs is used, as in transformers.
            stored = [name for name in (names.embedding, head) if name and tensors.stored_type(f"{name}.weight")]
            copies = (tensors.read(f"{name}.weight", shape, "embedding") for name in stored)
            alike = len({tensors.stored_type(f"{name}.weight") for name in stored}) == 1
            if len(stored) < 2 or (alike and torch.equal(*copies)):
                table = self._reader.table(stored[0] if stored else names.embedding, *shape)
                return table, table
        return self._reader.table(names.embedding, *shape), self._reader.table(head or names.head[0], *shape)

    def _norm(self, module: str) -> Norm:
        return self._reader.norm(module, self._config.hidden_size, self._config.norm_eps, self._config.centered_norm)

    def _layer(self, index: int) -> Layer:
        config, names, reader = self._config, self._names, self._reader
        prefix, hidden, inner = names.layer.format(index), config.hidden_size, config.intermediate_size
        attention = AttentionLayer(self._shape, config.attention_scales[index], config.windows[index], self._rope)
        if config.qk_norm:
            attention.q_norm = reader.norm(prefix + names.q_norm, config.head_dim, config.norm_eps, False)
            attention.k_norm = reader.norm(prefix + names.k_norm, config.head_dim, config.norm_eps, False)
        norm, qkv = self._norm(prefix + names.attention_norm), self._qkv(prefix)
        output = reader.linear([prefix + names.output], [hidden], config.qkv_sizes[0], config.output_bias, "output")
        if self._shape.cache_type == "fp8" or output.scale is not None:
            self._set_scales(prefix, attention, norm, qkv, output)
        up_modules = [prefix + name for name in names.up]
        up = reader.linear(up_modules, [inner] * len(up_modules), hidden, config.mlp_bias, "matrix")
        down = reader.linear([prefix + names.down], [hidden], inner, config.mlp_bias, "down")
        qkv, output, up, down = map(self._ops.prepare_weight, (qkv, output, up, down))
        return Layer(norm, qkv, attention, output, self._norm(prefix + names.mlp_norm), up, down)

    def _qkv(self, prefix: str) -> Weight:
        config, modules = self._config, [prefix + name for name in self._names.qkv]
        sizes = config.qkv_sizes if len(modules) == 3 else [sum(config.qkv_sizes)]
        weight = self._reader.linear(modules, sizes, config.hidden_size, config.qkv_bias, "matrix")
        if self._names.qkv_by_head:
            for rows in (weight.data.view(torch.uint8), weight.bias, weight.scale):
                if rows is not None:
                    rows.copy_(rows.unflatten(0, (config.heads, 3, -1)).transpose(0, 1).reshape(rows.shape).clone())
        return weight

    def _set_scales(self, prefix: str, attention: AttentionLayer, norm: Norm, qkv: Weight, output: Weight) -> None:
        """The fixed scales of an FP8 cache, and of attention's output where an FP8 layer reads it."""
        amplitude = None if self._config.rope is None else self._config.rope.amplitude
        k_scale, v_scale = kv_scales.safe_scales(attention, norm, qkv, amplitude)
        if self._shape.cache_type == "fp8":
            attention.k_scale = k_scale = self._stored_scale(prefix, "k") or k_scale
            attention.v_scale = v_scale = self._stored_scale(prefix, "v") or v_scale
        if output.scale is not None:
            # Attention's output is a weighted mean of values, so it keeps within their range.
            attention.out_scale = v_scale
            output.scale *= v_scale

    def _stored_scale(self, prefix: str, part: str) -> float | None:
        for ending in schemes.kv_scale_names(part):
            name = f"{prefix}{self._names.attention}.{ending}"
            if self._reader.tensors.stored_type(name):
                return self._reader.scale(name).max().item()
        return None
