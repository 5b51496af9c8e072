"""CUDA graphs of the forward pass, for steps too short to hide the cost of launching each kernel."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from inflight.ops.types import Batch
from inflight.runner.inputs import BatchShape, StepInputs
from inflight.scheduler.groups import MIN_MEMBERS

# Up to 256 rows a product is bound by reading its weights, so padding is nearly free; past that these follow its tiles.
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, *range(96, 257, 32), *range(320, 513, 64), *range(640, 1025, 128))
# Steps with adapters have fewer graphs, which are captured when first needed. Each size is among those above.
_ADAPTED_SIZES = (16, 64, 128, 256)

Forward = Callable[[Batch], Tensor]


class Graph(NamedTuple):
    batch: Batch
    replay: Callable[[], None]


class Graphs:
    """Each size has a graph for decodes alone, one that also takes chunks, and one that also takes groups."""

    def __init__(self, max_rows: int, max_tokens: int, with_groups: bool) -> None:
        self._max_rows = max_rows
        self.sizes = sorted({min(size, max_tokens) for size in _SIZES})
        self._adapted_sizes = sorted({min(size, max_tokens) for size in _ADAPTED_SIZES})
        self.most_adapted = 2 * len(self._adapted_sizes)
        self._with_groups = with_groups
        self._graphs: dict[BatchShape, Graph] = {}
        self._adapted: dict[BatchShape, Graph] = {}
        kinds = [(False, False), (True, False)] + [(True, True)] * with_groups
        # Decodes alone never need a size past the first that holds every row.
        reach = self.sizes[min(bisect_left(self.sizes, max_rows), len(self.sizes) - 1)]
        shapes = {self._shape(size, *kind) for size in self.sizes for kind in kinds if kind[0] or size <= reach}
        self.shapes = sorted(shapes, reverse=True)  # the largest first, so that the others fit in its memory

    def _shape(self, size: int, chunks: bool, groups: bool) -> BatchShape:
        rows = min(size, self._max_rows)
        return BatchShape(size, rows, min(size // 2, rows) * (chunks or groups), rows // MIN_MEMBERS * groups)

    def capture(self, inputs: StepInputs, forward: Forward, hidden: Tensor) -> None:
        """Each graph leaves the hidden states of all its tokens at the top of `hidden`."""
        self._inputs, self._hidden = inputs, hidden
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        inputs.clear()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._graphs = {shape: self._capture(shape, forward) for shape in self.shapes}
        self._stream.synchronize()

    def find(self, shape: BatchShape) -> Graph | None:
        if shape.tokens > self.sizes[-1]:
            return None
        size = self.sizes[bisect_left(self.sizes, shape.tokens)]
        return self._graphs.get(self._shape(size, shape.chunks > 0, shape.groups > 0))

    def adapted_shape(self, shape: BatchShape) -> BatchShape | None:
        """The graph that a step with adapters would take. Each size has one for decodes alone and one for anything."""
        if shape.tokens > self._adapted_sizes[-1]:
            return None
        size = self._adapted_sizes[bisect_left(self._adapted_sizes, shape.tokens)]
        mixed = shape.chunks > 0 or shape.groups > 0
        return self._shape(size, mixed, mixed and self._with_groups)

    def adapted(self, shape: BatchShape, forward: Forward) -> Graph:
        """Call this before the step's inputs are filled in, since capturing clears them."""
        if shape not in self._adapted:
            self._inputs.clear()
            self._adapted[shape] = self._capture(shape, forward)
        return self._adapted[shape]

    def _capture(self, shape: BatchShape, forward: Forward) -> Graph:
        batch, graph = self._inputs.batch(shape), torch.cuda.CUDAGraph()
        forward(batch)  # loads this shape's kernels, which cannot be done while capturing
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            self._hidden[: shape.tokens] = forward(batch)
            graph.capture_end()
        return Graph(batch, graph.replay)
