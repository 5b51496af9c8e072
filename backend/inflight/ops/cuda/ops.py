"""Launchers for everything but attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from inflight.errors import OptionError
from inflight.kernels.kernel import Kernel
from inflight.ops.cuda.attention import CudaAttention
from inflight.ops.cuda.gemm import FusedGemm
from inflight.ops.cuda.low_rank import CudaLowRank
from inflight.ops.cuda.rows import activation_kernel, norm_kernel
from inflight.ops.interface import LowRankOps
from inflight.ops.types import FP8, Activation, AttentionShape, Batch, Norm, Scaled, Weight

_THREADS = 256
_SAMPLE_THREADS = 1024


class CudaOps:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.unpack_kernel = Kernel("unpack.cu", "unpack")
        self.sample_kernel = Kernel("sample.cu", "sample", DTYPE=dtype)
        self.score_kernel = Kernel("sample.cu", "sample", DTYPE=torch.float32)
        self.adjust_kernel = Kernel("adjust.cu", "adjust", DTYPE=dtype)
        self.copy_kernel = Kernel("copy_blocks.cu", "copy_blocks")
        self.gemm = FusedGemm(device, dtype)
        self._one = torch.ones((), device=device)
        # The type of an FP8 product before its scales, which float16 could not hold.
        self._unscaled = torch.float32 if dtype == torch.float32 else torch.bfloat16
        self.low_rank: LowRankOps = CudaLowRank(dtype, self._unscaled)

    def attention(self, shape: AttentionShape) -> CudaAttention:
        return CudaAttention(shape, self.device)

    def prepare_weight(self, weight: Weight) -> Weight:
        if weight.scale is not None and torch.cuda.get_device_capability(self.device) < (8, 9):
            raise OptionError(f"FP8 weights need a GPU of sm_89 or later, which {torch.cuda.get_device_name()} is not")
        return weight

    def linear(self, x: Scaled, weight: Weight) -> Scaled:
        if weight.scale is None:
            return Scaled(F.linear(x.data, weight.data, weight.bias))
        # cuBLASLt is fastest with one scale for each operand, so the real ones are left to the next kernel.
        product = torch._scaled_mm(
            x.data, weight.data.T, self._one, self._one, out_dtype=self._unscaled, use_fast_accum=True
        )
        return Scaled(product, x.row_scale, weight.scale, weight.bias)

    def linear_onto(self, residual: Tensor, x: Scaled, weight: Weight) -> Scaled | None:
        if weight.scale is not None and self.gemm.pays(x, weight):
            self.gemm.add_onto(residual, x, weight)
            return None
        if weight.scale is not None or weight.bias is not None:
            return self.linear(x, weight)
        residual.addmm_(x.data, weight.data.T)
        return None

    def add(self, residual: Tensor, pending: Scaled) -> None:
        kernel, _, threads = norm_kernel(residual.shape[1], self.dtype, pending.data.dtype, False, False)
        kernel(len(residual), threads, residual, *_parts(pending), None, None, 0.0, None, None)

    def add_norm(self, residual: Tensor, pending: Scaled | None, norm: Norm, quantize: bool) -> Scaled:
        tokens, width = residual.shape
        given = self.dtype if pending is None else pending.data.dtype
        kernel, _, threads = norm_kernel(width, self.dtype, given, norm.centered, quantize)
        out = self._output(tokens, width, quantize)
        kernel(tokens, threads, residual, *_parts(pending), norm.weight, norm.bias, norm.eps, out.data, out.row_scale)
        return out

    def linear_activate(self, x: Scaled, weight: Weight, function: Activation, gated: bool, quantize: bool) -> Scaled:
        if not (gated and self.gemm.pays(x, weight)):
            return self.activate(self.linear(x, weight), function, gated, quantize)
        product = Scaled(self.gemm.gated(x, weight, function))
        return self.activate(product, "identity", False, True) if quantize else product

    def activate(self, x: Scaled, function: Activation, gated: bool, quantize: bool) -> Scaled:
        tokens, width = len(x.data), x.data.shape[1] // (2 if gated else 1)
        kernel, stretches, threads = activation_kernel(width, self.dtype, x.data.dtype, function, gated, quantize)
        out = self._output(tokens, width, quantize)
        kernel((tokens, stretches), threads, *_parts(x), out.data, out.row_scale)
        return out

    def unpack(
        self, batch: Batch, sequences: Tensor, decodes: int, tokens: Tensor, groups: Tensor, last: Tensor, block: int
    ) -> None:
        size = len(batch.token_ids)
        given = (sequences, len(sequences), decodes, tokens, groups, len(groups), last)
        table = (batch.block_table, batch.block_table.shape[1], block)
        by_token = (batch.token_ids, batch.positions, batch.slots)
        by_sequence = (batch.rows, batch.query_starts, batch.seq_lens, batch.groups, batch.shared_lens)
        blocks = -(-size // _THREADS)
        self.unpack_kernel(blocks, _THREADS, *given, *table, size, batch.counts, *by_token, *by_sequence)

    def sample(self, logits: Tensor, draws: Tensor, last: Tensor) -> Tensor:
        rows, vocab_size = logits.shape
        tokens = torch.empty(rows, dtype=torch.int32, device=self.device)
        kernel = self.score_kernel if logits.dtype == torch.float32 else self.sample_kernel
        kernel(rows, _SAMPLE_THREADS, logits, logits.stride(0), vocab_size, draws, last, tokens)
        return tokens

    def adjust(self, logits: Tensor, rules: Tensor, biases: Tensor, counts: Tensor, masks: Tensor) -> Tensor:
        stride, vocab_size = logits.stride(0), logits.shape[1]
        scores = torch.empty(len(rules), stride, device=self.device)
        grid = (len(rules), -(-vocab_size // (8 * _THREADS)))
        self.adjust_kernel(
            grid, _THREADS, logits, stride, vocab_size, rules, biases, counts, masks, 4 * masks.shape[1], scores
        )
        return scores[:, :vocab_size]

    def copy_blocks(self, source: Tensor, source_ids: Tensor, target: Tensor, target_ids: Tensor) -> None:
        layers, blocks, size = source.shape
        ends = (source, blocks, source_ids, target, target.shape[1], target_ids)
        self.copy_kernel((len(source_ids), layers), _THREADS, *ends, size // 16)

    def _output(self, tokens: int, width: int, quantize: bool) -> Scaled:
        data = torch.empty(tokens, width, dtype=FP8 if quantize else self.dtype, device=self.device)
        return Scaled(data, torch.empty(tokens, device=self.device) if quantize else None)


def _parts(x: Scaled | None) -> tuple[Tensor | None, ...]:
    return (None,) * 4 if x is None else (x.data, x.row_scale, x.col_scale, x.bias)
