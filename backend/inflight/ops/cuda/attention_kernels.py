"""Chooses the attention kernels for a model's shape and a card, and their tile sizes."""

import functools
from dataclasses import dataclass

import torch

from inflight.errors import CheckpointError
from inflight.kernels.kernel import Kernel
from inflight.ops.types import FP8, AttentionLayer, AttentionShape

BLOCK_SIZE = 32  # as in kv_cache.cuh
MAX_HEAD_DIM = 256
MAX_ROUNDS = 4  # the prefill's pieces may fill the card this many times
PLAN_THREADS = 256
WRITE_THREADS = 128

_KIB = 1024
# Shared memory of a multiprocessor. Cards that are not listed have at least 100 KiB. Each block pays 1 KiB more.
_SHARED_BYTES = {"sm_80": 164 * _KIB, "sm_87": 164 * _KIB, "sm_90a": 228 * _KIB, "sm_100": 228 * _KIB}


@dataclass(frozen=True)
class DecodeTiling:
    warps: int
    stages: int  # tiles of 16 keys that each warp has on their way
    resident: int  # blocks on a multiprocessor


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class AttentionKernels:
    """Needs no GPU. Each method gives the same object for the same arguments."""

    def __init__(self, shape: AttentionShape, arch: str) -> None:
        if shape.head_dim % 16 or not 0 < shape.head_dim <= MAX_HEAD_DIM:
            raise CheckpointError(
                f"head size {shape.head_dim} is not supported on a GPU: use a multiple of 16 up to {MAX_HEAD_DIM}"
            )
        if shape.heads % shape.kv_heads:
            raise CheckpointError(f"{shape.heads} query heads cannot share {shape.kv_heads} KV heads evenly")
        self.shape = shape
        self._shared_bytes = _SHARED_BYTES.get(arch, 100 * _KIB)

        stored = {"auto": shape.dtype, "fp8": FP8, "int8": torch.int8}[shape.cache_type]
        narrow = stored.itemsize == 1
        self.tensor_cores = shape.dtype != torch.float32
        # The type of q and of the products. Cards widen 8-bit types to float16 in one instruction, but not to bfloat16.
        self.compute = torch.float16 if narrow and self.tensor_cores else shape.dtype
        self.token_bytes = 2 * (shape.head_dim * stored.itemsize + (4 if stored == torch.int8 else 0))  # of one head
        self._defines: dict[str, object] = {
            "HEADS": shape.heads,
            "KV_HEADS": shape.kv_heads,
            "HEAD_DIM": shape.head_dim,
            "SINKS": shape.sink_tokens,
            "STORED": stored,
            "COMPUTE": self.compute,
            "SOFTWARE_FP8": stored == FP8 and arch in ("sm_80", "sm_86", "sm_87"),
        }

        self.group = shape.heads // shape.kv_heads
        parts = _ceil_div(self.group, 16)
        self.decode_units = shape.kv_heads * parts  # blocks for each decode item
        self.decode_partial_bytes = _ceil_div(self.group, parts) * (shape.head_dim + 4) * 4  # of one block

        self._hopper = arch == "sm_90a" and shape.head_dim in (64, 128)
        # With heads of 64 the softmax takes longer than the products, and a third warpgroup helps to hide it.
        self.prefill_warps = 12 if self._hopper and shape.head_dim == 64 and not narrow else 8
        self.prefill_rows = 16 * self.prefill_warps
        self.prefill_threads = 32 * (self.prefill_warps + (4 if self._hopper else 0))
        self.prefill_partial_bytes = self.prefill_rows * (shape.head_dim + 16) * 2  # of one block
        self._prefill_keys = 128 if self._hopper else 64 if shape.head_dim <= 128 else 32

        self.write = functools.cache(self._write)
        self.decode = functools.cache(self._decode)
        self.prefill = functools.cache(self._prefill)
        self.generic = functools.cache(self._generic)
        self.plan = Kernel(
            "attention_plan.cu",
            "attention_plan",
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            THREADS=PLAN_THREADS,
            ROWS=self.prefill_rows,
            KEYS=self._prefill_keys,
            MAX_ROUNDS=MAX_ROUNDS,
        )
        # A large block needs fewer pieces to fill the card. Small ones cover each other's starts and ends.
        self.few_decodes = self._decode_tiling(warps=8, ring_bytes=16 * _KIB, resident=1)
        fit_in_registers = 4 if shape.head_dim <= 64 else 3 if shape.head_dim <= 128 else 2
        self.many_decodes = self._decode_tiling(warps=4, ring_bytes=8 * _KIB, resident=fit_in_registers)

    def write_for(self, layer: AttentionLayer, data: torch.dtype, scaled: bool, biased: bool, heads: int) -> Kernel:
        """The kernel that writes a layer's keys and values, in which a team of lanes takes `heads` heads."""
        rotary_dim = 0 if layer.rope is None else layer.rope.shape[1]
        return self.write(data, scaled, biased, rotary_dim, bool(layer.q_norm or layer.k_norm), heads)

    def write_blocks(self, tokens: int, heads_per_team: int) -> int:
        lanes = 1 << (self.shape.head_dim // 8 - 1).bit_length()
        teams = tokens * _ceil_div(self.shape.heads + 2 * self.shape.kv_heads, heads_per_team)
        return _ceil_div(teams * lanes, WRITE_THREADS)

    def _decode_tiling(self, warps: int, ring_bytes: int, resident: int) -> DecodeTiling:
        """The nearest that fits in shared memory."""
        stages = min(max(ring_bytes // (16 * self.token_bytes), 2), 8)
        while not (fitting := self._shared_bytes // (warps * self._decode_warp_bytes(stages) + _KIB)):
            warps //= 2
        return DecodeTiling(warps, stages, min(resident, fitting))

    def _decode_warp_bytes(self, stages: int) -> int:
        return max(stages * 16 * self.token_bytes, self.decode_partial_bytes)

    def _kernel(self, name: str, shared_bytes: int = 0, **defines: object) -> Kernel:
        early = name in ("kv_write", "attention_decode")
        return Kernel(f"{name}.cu", name, shared_bytes, early, SHARED_BYTES=shared_bytes, **self._defines, **defines)

    def _write(self, data: torch.dtype, scaled: bool, biased: bool, rotary: int, normed: bool, heads: int) -> Kernel:
        if rotary % 2 or rotary > self.shape.head_dim:
            raise CheckpointError(f"RoPE over {rotary} of a head's {self.shape.head_dim} elements is not supported")
        return self._kernel(
            "kv_write",
            DATA=data,
            MODEL=self.shape.dtype,
            SCALED=scaled,
            BIASED=biased,
            ROTARY_DIM=rotary,
            NORMED=normed,
            THREADS=WRITE_THREADS,
            HEADS_PER_TEAM=heads,
        )

    def _decode(self, out: torch.dtype, tiling: DecodeTiling) -> Kernel:
        return self._kernel(
            "attention_decode",
            tiling.warps * self._decode_warp_bytes(tiling.stages),
            OUT=out,
            WARPS=tiling.warps,
            STAGES=tiling.stages,
            RESIDENT=tiling.resident,
        )

    def _prefill(self, out: torch.dtype) -> Kernel:
        defines = {"OUT": out, "WARPS": self.prefill_warps, "KEYS": self._prefill_keys}
        if self._hopper:
            return self._kernel(
                "attention_hopper",
                self._shared_bytes - _KIB,
                STAGES=256 // self.shape.head_dim,
                **defines,
            )
        staging = self.prefill_warps * 8 * (self.shape.head_dim * 2 + 16)
        return self._kernel("attention_prefill", 2 * self._prefill_keys * self.token_bytes + staging, **defines)

    def _generic(self, out: torch.dtype, add_sinks: bool) -> Kernel:
        return self._kernel("attention_generic", OUT=out, ADD_SINKS=add_sinks)
