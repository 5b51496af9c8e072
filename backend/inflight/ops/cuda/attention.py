"""Paged attention on a GPU. docs/attention.md describes the kernels."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from inflight.kernels.kernel import Kernel, device_arch
from inflight.ops.cuda.attention_kernels import (
    BLOCK_SIZE,
    MAX_ROUNDS,
    PLAN_THREADS,
    WRITE_THREADS,
    AttentionKernels,
    DecodeTiling,
)
from inflight.ops.types import FP8, AttentionLayer, AttentionShape, Batch, Scaled

# As in attention_work.cuh.
ITEM_BYTES = 32
NO_WINDOW = 1 << 30

# From this many tokens on, `write` is bound by memory rather than by latency, and each thread takes several heads.
_MANY_TOKENS = 128
_HEADS_PER_TEAM = (1, 4)


@dataclass(slots=True)
class _Work:
    """One kernel's items, and the scratch memory in which their pieces meet."""

    items: Tensor
    arrivals: Tensor
    partials: Tensor


@dataclass(slots=True)
class Plan:
    """A step's work. It owns all scratch memory, so steps on different streams do not collide."""

    tiling: DecodeTiling
    decode: _Work | None = None
    decode_items: int = 0
    prefill: _Work | None = None
    # What the prefill kernel hands to the decode kernel: each decode's result over its group's shared keys.
    group_out: Tensor | None = None
    group_log_sums: Tensor | None = None


class CudaAttention:
    """`arch` chooses the kernels as if for that card: "sm_80" runs the portable ones on any. With it, the
    constructor and `kernels` need no GPU.
    """

    block_size = BLOCK_SIZE

    def __init__(self, shape: AttentionShape, device: torch.device, arch: str | None = None) -> None:
        self.shape = shape
        self.device = device
        self._kernels = AttentionKernels(shape, arch or device_arch())
        self.block_bytes = BLOCK_SIZE * shape.kv_heads * self._kernels.token_bytes

    def kernels(self, layer: AttentionLayer, scaled: bool = False, biased: bool = False) -> list[Kernel]:
        """All that a layer may launch, if its qkv has scales (as an FP8 product does) or a bias still to apply."""
        kernels, out = self._kernels, self._out_type(layer)
        data = torch.bfloat16 if scaled else self.shape.dtype
        writes = [kernels.write_for(layer, data, scaled, biased, heads) for heads in _HEADS_PER_TEAM]
        sinks = [kernels.generic(out, True)] if self.shape.sink_tokens else []
        if not kernels.tensor_cores:
            return [*writes, kernels.generic(out, False), *sinks]
        decodes = [kernels.decode(out, tiling) for tiling in dict.fromkeys((kernels.few_decodes, kernels.many_decodes))]
        return [*writes, kernels.plan, *decodes, kernels.prefill(out), *sinks]

    def plan(self, batch: Batch) -> Plan:
        kernels, shape = self._kernels, self.shape
        many = batch.max_decodes > self._wave(kernels.few_decodes)
        plan = Plan(kernels.many_decodes if many else kernels.few_decodes)
        if batch.max_groups or shape.sink_tokens:
            plan.group_log_sums = self._empty(batch.token_ids.numel() * shape.heads, torch.float32)
        if not kernels.tensor_cores:
            return plan

        wave = self._wave(plan.tiling)
        decode_slots = 2 * wave * kernels.decode_units
        prefill_slots = MAX_ROUNDS * self._multiprocessors
        arrivals = self._empty(decode_slots + prefill_slots * kernels.prefill_warps, torch.int32)
        if batch.max_decodes:
            plan.decode_items = batch.max_decodes + wave
            partials = self._empty(decode_slots * kernels.decode_partial_bytes)
            plan.decode = _Work(self._empty(plan.decode_items * ITEM_BYTES), arrivals, partials)
        tiles = None
        if batch.max_chunks or batch.max_groups:
            most_tiles = batch.token_ids.numel() * kernels.group // kernels.prefill_rows
            most_tiles += batch.max_chunks + batch.max_groups
            tiles = self._empty(most_tiles * ITEM_BYTES)
            items = self._empty((most_tiles + prefill_slots + 2 * self._multiprocessors) * ITEM_BYTES)
            partials = self._empty(prefill_slots * kernels.prefill_partial_bytes)
            plan.prefill = _Work(items, arrivals[decode_slots:], partials)
        if batch.max_groups:
            plan.group_out = self._empty(batch.max_decodes * shape.heads * shape.head_dim, kernels.compute)

        kernels.plan(
            2 if plan.prefill else 1,
            PLAN_THREADS,
            batch.counts,
            batch.rows,
            batch.query_starts,
            batch.seq_lens,
            batch.groups if batch.max_groups else None,
            batch.shared_lens,
            batch.block_table.stride(0),
            arrivals,
            arrivals.numel() if plan.prefill else decode_slots,
            plan.decode.items if plan.decode else None,
            plan.decode_items,
            wave,
            tiles,
            plan.prefill.items if plan.prefill else None,
            self._multiprocessors,
        )
        return plan

    def write(self, qkv: Scaled, layer: AttentionLayer, cache: Tensor, batch: Batch) -> Tensor:
        """Where its size allows, q replaces the q of `qkv`, in the kernels' type whatever the tensor's dtype says."""
        kernels, data = self._kernels, qkv.data
        tokens = data.shape[0]
        q = data
        if data.dtype.itemsize != kernels.compute.itemsize:
            q = torch.empty_strided(data.shape, data.stride(), dtype=kernels.compute, device=self.device)
        heads = _HEADS_PER_TEAM[tokens >= _MANY_TOKENS]
        q_norm, k_norm = layer.q_norm, layer.k_norm
        kernels.write_for(layer, data.dtype, qkv.col_scale is not None, qkv.bias is not None, heads)(
            kernels.write_blocks(tokens, heads),
            WRITE_THREADS,
            data,
            qkv.row_scale,
            qkv.col_scale,
            qkv.bias,
            q,
            data.stride(0),
            tokens,
            batch.positions,
            batch.slots,
            cache,
            layer.rope,
            q_norm.weight if q_norm else None,
            k_norm.weight if k_norm else None,
            float(q_norm.eps if q_norm else 0),
            float(k_norm.eps if k_norm else 0),
            1 / layer.k_scale,
            1 / layer.v_scale,
        )
        return q

    def attend(self, q: Tensor, layer: AttentionLayer, cache: Tensor, batch: Batch, plan: Plan) -> Scaled:
        kernels, shape = self._kernels, self.shape
        out = torch.empty(q.shape[0], shape.heads * shape.head_dim, dtype=self._out_type(layer), device=self.device)
        k_scale, v_scale = (layer.k_scale, layer.v_scale) if shape.cache_type == "fp8" else (1.0, 1.0)
        scale, out_factor = layer.scale * k_scale / math.log(2), v_scale / (layer.out_scale or 1.0)
        window = min(layer.window or NO_WINDOW, NO_WINDOW)
        common = (q, q.stride(0), cache, batch.block_table, out, scale, out_factor, window)

        def generic(add_sinks: bool) -> None:
            sequences = (batch.block_table.stride(0), batch.counts, batch.rows, batch.query_starts, batch.seq_lens)
            sinks = (plan.group_log_sums, layer.rope, 0 if layer.rope is None else layer.rope.shape[1])
            kernels.generic(out.dtype, add_sinks)((q.shape[0], shape.heads), 32, *common, *sequences, *sinks)

        if not kernels.tensor_cores:
            generic(False)
        groups = (plan.group_out, plan.group_log_sums)
        if (work := plan.prefill) and (batch.max_chunks or window == NO_WINDOW):
            scratch = (work.items, work.arrivals, work.partials)
            kernels.prefill(out.dtype)(self._multiprocessors, kernels.prefill_threads, *common, *groups, *scratch)
        if work := plan.decode:
            blocks, threads = plan.decode_items * kernels.decode_units, 32 * plan.tiling.warps
            kernels.decode(out.dtype, plan.tiling)(
                blocks, threads, *common, *groups, work.items, work.arrivals, work.partials
            )
        if shape.sink_tokens:
            generic(True)
        return Scaled(out)

    @functools.cached_property
    def _multiprocessors(self) -> int:
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    def _wave(self, tiling: DecodeTiling) -> int:
        """The decode items that the card holds at once."""
        return max(self._multiprocessors * tiling.resident // self._kernels.decode_units, 1)

    def _out_type(self, layer: AttentionLayer) -> torch.dtype:
        return self.shape.dtype if layer.out_scale is None else FP8

    def _empty(self, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)
