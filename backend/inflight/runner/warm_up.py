"""Loads the kernels that only some steps use. Loading one in the middle of a run waits for the device to drain."""

import torch

from inflight.models import Decoder
from inflight.ops.types import AdjustField, DrawField, Scaled, Weight

# cuBLASLt picks its kernel by the number of rows, in steps of eight while they are few.
_FINE_UP_TO, _FINE_STEP, _COARSE_STEP, _COARSE_UP_TO = 2048, 8, 128, 8192


@torch.inference_mode()
def load_kernels(model: Decoder, max_rows: int, max_tokens: int) -> None:
    ops, config, layer = model.ops, model.config, model.layers[-1]

    def given(rows: int, weight: Weight) -> Scaled:
        return Scaled(torch.empty(rows, weight.data.shape[1], dtype=weight.data.dtype, device=ops.device))

    sizes = {1, 2, 4, *range(_FINE_STEP, _FINE_UP_TO, _FINE_STEP), *range(_FINE_UP_TO, _COARSE_UP_TO, _COARSE_STEP)}
    for rows in sorted({min(size, max_tokens) for size in sizes}, reverse=True):
        residual = torch.empty(rows, config.hidden_size, dtype=ops.dtype, device=ops.device)
        ops.linear(given(rows, layer.qkv), layer.qkv)
        ops.linear_activate(
            given(rows, layer.up), layer.up, config.activation, config.gated, layer.down.scale is not None
        )
        for weight in (layer.output, layer.down):
            ops.add_norm(residual, ops.linear_onto(residual, given(rows, weight), weight), model.final_norm, False)
        if rows < max_rows + _FINE_STEP:
            model.logits(residual)

    def integers(value: int, *shape: int) -> torch.Tensor:
        return torch.full(shape, value, dtype=torch.int32, device=ops.device)

    rules, unused = integers(-1, 1, len(AdjustField)), integers(0, 1, 1)
    rules[:, AdjustField.SOURCE] = 0
    scores = ops.adjust(model.logits(residual), rules, unused, unused, unused)
    ops.sample(scores, integers(0, 1, len(DrawField)), integers(0, 1))
    block = torch.empty(1, 1, 16, dtype=torch.uint8, device=ops.device)
    ops.copy_blocks(block, integers(-1, 1), block, integers(0, 1))
