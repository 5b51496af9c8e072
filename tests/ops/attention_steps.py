"""Builds batches over shuffled pages, and runs them through an attention."""

import dataclasses
import itertools
import random

import torch

from inflight.ops.types import AttentionLayer, Batch, Norm, Scaled

BLOCK = 32
STALE = 2**30  # a block that no cache has


@dataclasses.dataclass
class Step:
    decodes: list = dataclasses.field(default_factory=list)  # lengths, the new token included
    chunks: list = dataclasses.field(default_factory=list)  # (cached tokens, new tokens)
    groups: list = dataclasses.field(default_factory=list)  # (first decode, decodes, shared tokens)

    def __post_init__(self):
        self.spans = [(length - 1, length) for length in self.decodes] + [(old, old + new) for old, new in self.chunks]
        self.tokens = sum(end - start for start, end in self.spans)
        self.shared = [0] * len(self.decodes)
        needs = [-(-end // BLOCK) for _, end in self.spans]
        self.blocks = sum(needs) + 3
        shuffler = random.Random(0)
        free = iter(shuffler.sample(range(self.blocks), self.blocks))
        self.pages = [list(itertools.islice(free, need)) for need in needs]
        self.rows = shuffler.sample(range(len(needs) + 2), len(needs))
        self.first_own = [0] * len(needs)  # earlier tokens are written by another sequence
        for first, members, shared in self.groups:
            for member in range(first, first + members):
                self.shared[member] = shared
                self.pages[member][: shared // BLOCK] = self.pages[first][: shared // BLOCK]
                self.first_own[member] = 0 if member == first else shared

    def history(self, device):
        """A batch that is good only for writing the tokens that are cached before this step."""
        spans = [(first, start) for first, (start, _) in zip(self.first_own, self.spans, strict=True)]
        return dataclasses.replace(self.batch(device), **self._tokens(spans, 1, device))

    def batch(self, device, room=None):
        """`room` pads every tensor to that many tokens and sequences, and blocks of a sequence, as a graph does."""
        tokens, sequences, width = room or (self.tokens, len(self.spans), max(map(len, self.pages)) + 1)
        table = torch.full((sequences + 2, width), STALE, dtype=torch.int32)
        for row, pages in zip(self.rows, self.pages, strict=True):
            table[row, : len(pages)] = torch.tensor(pages)

        def padded(values, size):
            return torch.tensor(values + [STALE] * (size - len(values)), dtype=torch.int32, device=device)

        counts = [len(self.decodes), len(self.chunks), len(self.groups)]
        starts = list(itertools.accumulate((end - start for start, end in self.spans), initial=0))
        return Batch(
            *([sequences] * 3 if room else counts),
            counts=padded(counts, 3),
            **self._tokens(self.spans, tokens - self.tokens, device),
            rows=padded(self.rows, sequences),
            query_starts=padded(starts, sequences + 1),
            seq_lens=padded([end for _, end in self.spans], sequences),
            block_table=table.to(device),
            groups=padded([value for group in self.groups for value in group], 3 * sequences).view(-1, 3),
            shared_lens=padded(self.shared, sequences),
        )

    def _tokens(self, spans, padding, device):
        positions = [torch.arange(start, end) for start, end in spans]
        slots = [
            torch.tensor(own)[at // BLOCK] * BLOCK + at % BLOCK for own, at in zip(self.pages, positions, strict=True)
        ]
        positions = torch.cat([*positions, torch.zeros(padding, dtype=torch.int64)]).to(device, torch.int32)
        slots = torch.cat([*slots, torch.full((padding,), -1)]).to(device, torch.int32)
        return {"token_ids": torch.zeros_like(positions), "positions": positions, "slots": slots}


def make_layer(shape, device, rotary=None, normed=False, sharpness=2.0, **settings):
    """`rotary` is the whole head unless given."""
    torch.manual_seed(0)
    layer = AttentionLayer(shape, sharpness * shape.head_dim**-0.5, k_scale=0.0371, v_scale=0.0213, **settings)
    if rotary := shape.head_dim if rotary is None else rotary:
        angles = torch.rand(2**16, rotary // 2, device=device) * 7
        layer.rope = torch.cat([angles.cos(), angles.sin()], 1)
    if normed:
        weights = (torch.rand(2, shape.head_dim, device=device) + 0.5).to(shape.dtype)
        layer.q_norm, layer.k_norm = Norm(weights[0], 1e-6), Norm(weights[1], 0.1)
    return layer


def make_qkv(shape, batch, seed, scaled=False):
    device, tokens = batch.slots.device, len(batch.slots)
    width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    torch.manual_seed(seed)
    data = torch.randn(tokens, width, device=device)
    if not scaled:
        return Scaled(data.to(shape.dtype))
    row_scale, col_scale = ((torch.rand(size, device=device) + 0.5) * 1e-3 for size in (tokens, width))
    return Scaled(
        (data * 1e6).bfloat16(), row_scale, col_scale, (torch.randn(width, device=device) / 4).to(shape.dtype)
    )


def cache_with_history(attention, layer, step, device, scaled=False, cache=None):
    """Every byte that the history does not write is part of a NaN."""
    if cache is None:
        cache = torch.empty(step.blocks, attention.block_bytes, dtype=torch.uint8, device=device)
    cache.fill_(255)
    history = step.history(device)
    attention.write(make_qkv(layer.shape, history, 1, scaled), layer, cache, history)
    return cache


def run_step(attention, layer, step, device, scaled=False, room=None):
    cache = cache_with_history(attention, layer, step, device, scaled)
    batch = step.batch(device, room)
    q = attention.write(make_qkv(layer.shape, batch, 2, scaled), layer, cache, batch)
    return attention.attend(q, layer, cache, batch, attention.plan(batch)).data[: step.tokens]


def assert_rows_close(actual, expected, head_dim, tolerance):
    """Each head of each token on its own, so that one wrong row cannot hide among many."""
    assert actual.dtype == expected.dtype
    actual, expected = (x.float().unflatten(1, (-1, head_dim)) for x in (actual, expected))
    errors = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(float("inf"), float("inf"))
    wrong = errors > tolerance
    tokens, heads = (wrong.any(dim).nonzero().flatten().tolist()[:24] for dim in (1, 0))
    assert not tokens, f"off by up to {errors.max():.3g} (median {errors.median():.3g}) at {tokens=}, {heads=}"
