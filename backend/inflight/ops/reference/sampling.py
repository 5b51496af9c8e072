"""Sampling in plain torch."""

import numpy as np
import torch
from torch import Tensor

from inflight.ops.types import NOT_FINITE, DrawField

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(z: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def gumbel_noise(seed: int, position: int, token_ids: np.ndarray) -> np.ndarray:
    """Noise that depends on its arguments alone. The token with the largest logit plus noise is a fair draw."""
    stream = _mix(_mix(np.array([seed], np.uint64)) + np.array([position], np.uint64) * _GOLDEN)
    bits = _mix(stream + token_ids.astype(np.uint64) * _GOLDEN) >> np.uint64(32)
    return -np.log(-np.log1p(-(bits + 0.5) / 2**32))


def kept_tokens(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    """The ids that top-k and then top-p leave."""
    kept = torch.arange(len(scores))
    if 0 < top_k < len(scores):
        kept = kept[scores >= scores.topk(top_k).values[-1]]
    if top_p < 1:
        ordered = scores[kept].sort(descending=True).values
        needed = int((ordered.softmax(0).cumsum(0)[:-1] < top_p).sum())
        kept = kept[scores[kept] >= ordered[needed]]
    return kept


def sample(logits: Tensor, draws: Tensor, last: Tensor) -> Tensor:
    best, tokens = logits.max(-1)
    finite = best.isfinite()
    integers = draws.cpu().numpy()
    floats, unsigned = integers.view(np.float32), integers.view(np.uint32)
    for i in np.flatnonzero((floats[:, DrawField.TEMPERATURE] > 0) & finite.cpu().numpy()):
        scores = (logits[i].double() - best[i]).cpu() / float(floats[i, DrawField.TEMPERATURE])
        kept = kept_tokens(scores, int(integers[i, DrawField.TOP_K]), float(floats[i, DrawField.TOP_P])).numpy()
        seed = int(unsigned[i, DrawField.SEED_HIGH]) << 32 | int(unsigned[i, DrawField.SEED_LOW])
        noise = gumbel_noise(seed, int(integers[i, DrawField.POSITION]), kept)
        tokens[i] = int(kept[(scores.numpy()[kept] + noise).argmax()])
    tokens = tokens.where(finite, NOT_FINITE).int()
    last[draws[:, DrawField.ROW]] = tokens.clamp_min(0)
    return tokens
