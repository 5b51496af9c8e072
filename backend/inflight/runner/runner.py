"""One step: upload the plan, run the model, sample."""

import torch
from torch import Tensor

from inflight.models import Decoder
from inflight.ops.types import Batch
from inflight.runner.graphs import Graphs
from inflight.runner.inputs import BatchShape, StepInputs
from inflight.runner.readback import CudaReadback, HostReadback, Readback
from inflight.runner.sampling import DrawTable
from inflight.scheduler.plan import Plan
from inflight.scheduler.scheduler import SchedulerConfig


class Runner:
    def __init__(self, model: Decoder, config: SchedulerConfig) -> None:
        self.model = model
        self.device = model.ops.device
        self._inputs = StepInputs(
            model.ops, config.block_size, config.max_batch_size, config.max_num_tokens, config.max_blocks
        )
        self._draws = DrawTable(config.max_batch_size, model.config.vocab_size)
        self._graphs: Graphs | None = None
        shape = (model.config.num_layers, config.num_blocks, model.attention.block_bytes)
        self.caches = torch.empty(shape, dtype=torch.uint8, device=self.device).unbind()

    @torch.inference_mode()
    def capture(self, graphs: Graphs) -> None:
        shape = (graphs.sizes[-1], self.model.config.hidden_size)
        self._graph_hidden = torch.empty(shape, dtype=self.model.ops.dtype, device=self.device)
        graphs.capture(self._inputs, self._forward, self._graph_hidden)
        self._graphs = graphs

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Readback:
        """On a GPU this returns as soon as the step is queued."""
        shape, draws = BatchShape.of(plan), self._draws.draws(plan)
        graph = self._graphs.find(shape) if self._graphs else None
        batch = graph.batch if graph else self._inputs.batch(shape)
        readback = CudaReadback(self.device) if self.device.type == "cuda" else HostReadback()
        uploaded = self._inputs.upload(plan, draws, batch)
        every_token = len(draws) == plan.num_tokens
        if graph:
            graph.replay()
            hidden = self._graph_hidden[: plan.num_tokens]
            hidden = hidden if every_token else hidden.index_select(0, uploaded.outputs)
        else:
            batch.outputs = None if every_token else uploaded.outputs
            hidden = self._forward(batch)
        if len(draws):
            readback.send(self.model.ops.sample(self.model.logits(hidden), uploaded.draws, self._inputs.last_tokens))
        else:
            readback.send(uploaded.outputs)  # which is empty
        return readback

    def _forward(self, batch: Batch) -> Tensor:
        return self.model.forward(batch, self.caches)
