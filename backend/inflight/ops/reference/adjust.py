"""Bias, penalties and masks in plain torch."""

import torch
from torch import Tensor

from inflight.ops.types import MAX_COUNT, AdjustField


def adjust(logits: Tensor, rules: Tensor, biases: Tensor, counts: Tensor, masks: Tensor) -> Tensor:
    vocab_size = logits.shape[1]
    result = logits[rules[:, AdjustField.SOURCE]].float()
    bits = torch.arange(32, device=logits.device, dtype=torch.int32)
    penalties = rules.view(torch.float32)[:, AdjustField.REPETITION :].tolist()
    for scores, rule, (repetition, presence, frequency) in zip(result, rules.tolist(), penalties, strict=True):
        if rule[AdjustField.BIAS] >= 0:
            scores += biases[rule[AdjustField.BIAS], :vocab_size]
        if rule[AdjustField.COUNTS] >= 0:
            seen, new = counts[rule[AdjustField.COUNTS], :vocab_size], rule[AdjustField.NEW_TOKEN]
            if new >= 0:
                seen[new] = min(int(seen[new]) + 1, MAX_COUNT)
            repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
            scores.copy_(torch.where(seen > 0, repeated - presence - frequency * seen, scores))
        if rule[AdjustField.MASK] >= 0:
            allowed = (masks[rule[AdjustField.MASK], :, None] >> bits) & 1
            scores.masked_fill_(allowed.flatten()[:vocab_size] == 0, -torch.inf)
    return result
