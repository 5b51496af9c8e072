"""Low-rank updates in plain torch."""

from itertools import accumulate, groupby

from inflight.ops.reference.values import MIN_SCALE, dense
from inflight.ops.types import LowRank, Scaled


class ReferenceLowRank:
    def prepare(self, depth: int, widths: tuple[int, ...], fp8: bool, onto_residual: bool) -> None:
        """Nothing is compiled."""

    def add(self, y: Scaled, x: Scaled, update: LowRank) -> None:
        depth, done = x.data.shape[1], 0
        for factors, alike in groupby(update.factors.tolist()):
            tokens = update.tiles[done : (done := done + len(list(alike)))].flatten()
            tokens = tokens[tokens >= 0]
            if not len(tokens):
                continue
            values = dense(x.take(tokens)) * update.input_scale
            for (a, b, rank), width, end in zip(factors, update.widths, accumulate(update.widths), strict=True):
                if not rank:
                    continue
                columns = slice(end - width, end)
                shrunk = values @ update.pool[a : a + rank * depth].view(rank, depth).float().T
                change = shrunk @ update.pool[b : b + rank * width].view(rank, width).float()
                if y.row_scale is not None:
                    change /= y.row_scale[tokens, None]
                if y.col_scale is not None:
                    change /= y.col_scale[columns].clamp_min(MIN_SCALE)
                y.data[tokens, columns] = (y.data[tokens, columns] + change).to(y.data.dtype)
