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
    positions: Tensor  # of those tokens
    table: Tensor  # [sequences, blocks]
    longest: int
    views: dict[int | None, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def view(self, window: int | None, sinks: int, block_size: int) -> tuple[Tensor, Tensor]:
        """The slots of the sinks and then of the window, [sequences, keys], and what hides some from each query.

        Padding repeats a sequence's last slot, so that only written memory is read.
        """
        if window not in self.views:
            reach, own = window or self.longest, self.positions[:, :, None]
            recent = torch.arange(min(self.longest, reach + own.shape[1] - 1), device=own.device)
            recent = recent + (own[:, :1] + 1 - reach).clamp_min(0)
            first = torch.arange(sinks, device=own.device).expand(len(own), 1, -1)
            mask = torch.cat([first <= own - reach, (recent <= own) & (recent > own - reach)], -1)
            keys = torch.minimum(torch.cat([first, recent], -1), own[:, -1:])[:, 0]
            slots = self.table.gather(1, keys // block_size).long() * block_size + keys % block_size
            self.views[window] = slots, torch.where(mask[:, None], 0, -torch.inf)
        return self.views[window]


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
        tokens = batch.query_starts[members][:, None].long() + torch.arange(queries, device=batch.rows.device)
        table = batch.block_table[batch.rows[members], : keys // self.block_size + 1]
        return _Bundle(tokens, batch.positions[tokens].long(), table, keys)

    def write(self, qkv: Scaled, layer: AttentionLayer, cache: Tensor, batch: Batch) -> Tensor:
        shape = self.shape
        heads = dense(qkv).unflatten(1, (-1, shape.head_dim))
        q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        for part, norm in ((q, layer.q_norm), (k, layer.k_norm)):
            if norm is not None:
                part.copy_(normalize(part, norm))
        if layer.rope is not None:
            _turn(
                heads[:, : shape.heads + shape.kv_heads],
                *layer.rope.index_select(0, batch.positions)[:, None].chunk(2, -1),
            )
        stored = torch.stack([self._encode(k, layer.k_scale), self._encode(v, layer.v_scale)], 1)
        slots, stored = batch.slots.long(), stored.flatten(1).view(torch.int32)
        if slots[-1].item() < 0:  # padding comes last
            slots, stored = slots[slots >= 0], stored[slots >= 0]
        self._words(cache).index_copy_(0, slots, stored)
        return q.to(shape.dtype)

    def attend(self, q: Tensor, layer: AttentionLayer, cache: Tensor, batch: Batch, plan: list[_Bundle]) -> Scaled:
        out, sinks = torch.zeros(q.shape, device=q.device), self.shape.sink_tokens
        for bundle in plan:
            slots, mask = bundle.view(layer.window, sinks, self.block_size)
            stored = self._words(cache).index_select(0, slots.flatten()).view(torch.uint8)
            stored = stored.view(*slots.shape, 2, self.shape.kv_heads, self._head_bytes)
            k = self._decode(stored[:, :, 0], layer.k_scale).transpose(1, 2)
            v = self._decode(stored[:, :, 1], layer.v_scale).transpose(1, 2)
            tokens = bundle.tokens.flatten()
            queries = q.index_select(0, tokens).unflatten(0, bundle.tokens.shape).float().transpose(1, 2)
            if sinks and layer.rope is not None and layer.window:
                # Sinks meet a query that is turned back to the window's end. It takes a second half of each head.
                back = layer.rope[(bundle.positions + 1 - layer.window - sinks).clamp_min(0)] / layer.rope[0, 0]
                cos, sin = back[:, None].chunk(2, -1)
                queries = torch.cat([queries, _turn(queries.clone(), cos, -sin)], -1)
                is_sink = (torch.arange(k.shape[2], device=k.device) < sinks)[:, None]
                k = torch.cat([k * ~is_sink, k * is_sink], -1)
            # The heads of a decode that share keys pose as several queries, so that the keys are read once.
            posed = queries.reshape(len(k), self.shape.kv_heads, -1, k.shape[-1]) if queries.shape[2] == 1 else queries
            result = F.scaled_dot_product_attention(posed, k, v, mask, scale=layer.scale, enable_gqa=True)
            out.index_copy_(0, tokens, result.reshape(*queries.shape[:3], -1).transpose(1, 2).flatten(0, 1))
        out = out.flatten(1)
        return Scaled(out.to(self.shape.dtype) if layer.out_scale is None else to_fp8(out / layer.out_scale))

    def _words(self, cache: Tensor) -> Tensor:
        """A row for each slot. torch moves words faster than bytes."""
        return cache.view(-1, self.block_bytes // self.block_size).view(torch.int32)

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


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, in place, on as many of the last dimension's first elements as the angles cover."""
    a, b = x[..., : 2 * cos.shape[-1]].chunk(2, -1)
    a_sin = a * sin
    a.mul_(cos).addcmul_(b, sin, value=-1)
    b.mul_(cos).add_(a_sin)
    return x
