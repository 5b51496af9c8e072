"""Paged attention in plain torch."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from inflight.ops.reference.values import MIN_SCALE, dense, normalize, to_fp8
from inflight.ops.types import FP8, AttentionLayer, AttentionShape, Batch, Scaled

# Decodes are padded to the longest of their bundle. These bound the padding and the gathered copy.
_BUNDLE_SPREAD = 1.5
_BUNDLE_TOKENS = 16384


@dataclass
class _Bundle:
    """Sequences that attend in one call. Each has the same number of queries."""

    tokens: Tensor  # [sequences, queries]
    slots: Tensor  # [sequences, keys]; padding repeats a written slot
    distance: Tensor  # [sequences, 1, queries, keys]: the query's position less the key's
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None) -> Tensor:
        if window not in self.masks:
            causal = self.distance >= 0
            self.masks[window] = causal if window is None else causal & (self.distance < window)
        return self.masks[window]


class ReferenceAttention:
    """A slot holds k for every head, then v. An INT8 head ends in its float32 scale."""

    def __init__(self, shape: AttentionShape, block_size: int = 16) -> None:
        self.shape = shape
        self.block_size = block_size
        sizes = {"auto": shape.head_dim * shape.dtype.itemsize, "fp8": shape.head_dim, "int8": shape.head_dim + 4}
        self._head_bytes = sizes[shape.cache_type]
        self.block_bytes = block_size * 2 * shape.kv_heads * self._head_bytes

    def plan(self, batch: Batch) -> list[_Bundle]:
        decodes, chunks, _ = batch.counts.tolist()
        lengths = batch.seq_lens[: decodes + chunks].tolist()
        starts = batch.query_starts[: decodes + chunks + 1].tolist()
        members: list[list[int]] = []
        for sequence in sorted(range(decodes), key=lengths.__getitem__, reverse=True):
            longest = lengths[members[-1][0]] if members else 0
            if (
                members
                and longest <= lengths[sequence] * _BUNDLE_SPREAD
                and longest * len(members[-1]) < _BUNDLE_TOKENS
            ):
                members[-1].append(sequence)
            else:
                members.append([sequence])
        members += [[sequence] for sequence in range(decodes, decodes + chunks)]
        return [self._bundle(batch, m, starts[m[0] + 1] - starts[m[0]], lengths[m[0]]) for m in members]

    def _bundle(self, batch: Batch, members: list[int], queries: int, keys: int) -> _Bundle:
        device = batch.rows.device
        tokens = batch.query_starts[members][:, None].long() + torch.arange(queries, device=device)
        key_positions = torch.arange(keys, device=device, dtype=torch.int32)
        written = torch.minimum(key_positions, batch.seq_lens[members][:, None] - 1)
        blocks = batch.block_table[batch.rows[members][:, None], written // self.block_size]
        slots = blocks.long() * self.block_size + written % self.block_size
        return _Bundle(tokens, slots, batch.positions[tokens][:, None, :, None] - key_positions)

    def write(self, qkv: Scaled, layer: AttentionLayer, cache: Tensor, batch: Batch) -> Tensor:
        shape = self.shape
        heads = dense(qkv).unflatten(1, (-1, shape.head_dim))
        q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        for part, norm in ((q, layer.q_norm), (k, layer.k_norm)):
            if norm is not None:
                part.copy_(normalize(part, norm))
        if layer.rope is not None:
            cos, sin = layer.rope[batch.positions][:, None].chunk(2, -1)
            turning = heads[:, : shape.heads + shape.kv_heads, : layer.rope.shape[1]]
            a, b = turning.chunk(2, -1)
            turning.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))
        stored = torch.stack([self._encode(k, layer.k_scale), self._encode(v, layer.v_scale)], 1)
        real = batch.slots >= 0
        self._slots(cache)[batch.slots[real]] = stored[real]
        return q.to(shape.dtype)

    def attend(self, q: Tensor, layer: AttentionLayer, cache: Tensor, batch: Batch, plan: list[_Bundle]) -> Scaled:
        out = torch.zeros(q.shape, device=q.device)
        for bundle in plan:
            stored = self._slots(cache).index_select(0, bundle.slots.flatten()).unflatten(0, bundle.slots.shape)
            k = self._decode(stored[:, :, 0], layer.k_scale).transpose(1, 2)
            v = self._decode(stored[:, :, 1], layer.v_scale).transpose(1, 2)
            queries = q[bundle.tokens].float().transpose(1, 2)
            # The heads of a decode that share keys pose as several queries, so that the keys are read once.
            posed = queries.reshape(len(k), self.shape.kv_heads, -1, k.shape[-1]) if queries.shape[2] == 1 else queries
            result = F.scaled_dot_product_attention(
                posed, k, v, bundle.mask(layer.window), scale=layer.scale, enable_gqa=True
            )
            out[bundle.tokens] = result.reshape(queries.shape).transpose(1, 2)
        out = out.flatten(1)
        return Scaled(out.to(self.shape.dtype) if layer.out_scale is None else to_fp8(out / layer.out_scale))

    def _slots(self, cache: Tensor) -> Tensor:
        return cache.view(-1, 2, self.shape.kv_heads, self._head_bytes)

    def _encode(self, x: Tensor, scale: float) -> Tensor:
        if self.shape.cache_type == "int8":
            step = (x.abs().amax(-1, keepdim=True) / 127).clamp_min(MIN_SCALE)
            return torch.cat([(x / step).round().to(torch.int8).view(torch.uint8), step.view(torch.uint8)], -1)
        return (to_fp8(x / scale) if self.shape.cache_type == "fp8" else x.to(self.shape.dtype)).view(torch.uint8)

    def _decode(self, stored: Tensor, scale: float) -> Tensor:
        if self.shape.cache_type == "int8":
            return stored[..., :-4].view(torch.int8) * stored[..., -4:].contiguous().view(torch.float32)
        if self.shape.cache_type == "fp8":
            return stored.view(FP8).float() * scale
        return stored.view(self.shape.dtype).float()
