"""One step: upload the plan, run the model, sample."""

from dataclasses import dataclass

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from inflight.lora.feature import Adapters
from inflight.models import Decoder
from inflight.ops.types import Batch
from inflight.options import EngineOptions
from inflight.runner.cache import KVCache
from inflight.runner.feature import Feature
from inflight.runner.graphs import Graph, Graphs
from inflight.runner.inputs import BatchShape, StepInputs
from inflight.runner.prompt_tables import PromptTables
from inflight.runner.sampling import DrawTable, Logits
from inflight.runner.steering.attach import SteeringFeature
from inflight.runner.steering.record import record_context
from inflight.runner.steering.sampler import SteeredSampler
from inflight.runner.transfer import Readback
from inflight.scheduler.config import SchedulerConfig
from inflight.scheduler.plan import NO_TOKEN, Plan
from inflight.scheduler.scheduler import Scheduler


@dataclass(slots=True)
class Step:
    plan: Plan
    readback: Readback
    logits: Logits | None  # until it is sampled
    tokens: np.ndarray  # once the readback has been waited for


class Runner:
    """A step is launched in two halves, `forward` and `sample`, and on a GPU neither waits for the device.

    Between them the caller commits the step before, while the device is busy with this one. So sampling always knows
    every earlier token on the host.
    """

    def __init__(
        self,
        model: Decoder,
        config: SchedulerConfig,
        options: EngineOptions,
        tokenizer: Tokenizer | None,
        adapters: Adapters,
    ) -> None:
        self.model = model
        self.device = model.ops.device
        self._inputs = StepInputs(
            model.ops, config.block_size, config.max_batch_size, config.max_num_tokens, config.max_blocks
        )
        self.cache = KVCache(model, config, self._inputs.block_table)
        self._draws = DrawTable(config.max_batch_size, model.config.vocab_size)
        self._graphs: Graphs | None = None
        self._prompt_tables = PromptTables(model)
        self.steering = SteeringFeature(model, config, options, tokenizer)
        self._steered = SteeredSampler(model.ops, self.steering.tables, self.cache, self._inputs.last_tokens)
        self.adapters = adapters
        # Adapters may add their salt from another thread, so they come after all else that adds any.
        self.features: list[Feature] = [self._prompt_tables, adapters, self.steering]

    @torch.inference_mode()
    def capture(self, graphs: Graphs) -> None:
        shape = (graphs.sizes[-1], self.model.config.hidden_size)
        self._graph_hidden = torch.empty(shape, dtype=self.model.ops.dtype, device=self.device)
        graphs.capture(self._inputs, self._forward, self._graph_hidden)
        self._graphs = graphs

    @torch.inference_mode()
    def forward(self, plan: Plan) -> Step:
        shape, draws = BatchShape.of(plan), self._draws.draws(plan)
        readback = Readback(self.device)
        self.cache.exchange(plan)
        embeddings = self._prompt_tables.embeddings(plan)
        tiles = self.adapters.route(plan)
        graph = self._find_graph(shape, tiles) if embeddings is None else None
        batch = graph.batch if graph else self._inputs.batch(shape)
        uploaded = self._inputs.fill(plan, draws, batch)
        recorded = [entry for entry in plan.prompts if entry[1].params.return_context_logits]
        if graph:
            graph.replay()
            hidden = self._graph_hidden[: plan.num_tokens]
        else:
            batch.embeddings = embeddings
            linears = None if tiles is None else self.adapters.linears(tiles)
            batch.outputs = None if recorded or linears or len(draws) == plan.num_tokens else uploaded.outputs
            hidden = self.model.forward(batch, self.cache.layers, linears)
        for index, sequence in recorded:
            record_context(self.model, plan, index, sequence, hidden, readback)
        if len(hidden) != len(draws):
            hidden = hidden.index_select(0, uploaded.outputs)
        logits = Logits(self.model.logits(hidden), draws, uploaded.draws) if len(draws) else None
        return Step(plan, readback, logits, np.full(len(draws), NO_TOKEN, np.int32))

    @torch.inference_mode()
    def sample(self, step: Step, scheduler: Scheduler, last_step_seconds: float) -> None:
        logits, step.logits = step.logits, None
        if logits is not None and step.plan.steered:
            step.tokens = self._steered.sample(step.plan, logits, step.readback, scheduler, last_step_seconds)
        elif logits is not None:
            tokens = self.model.ops.sample(logits.values, logits.device_draws, self._inputs.last_tokens)
            step.tokens = step.readback.fetch(tokens)
        step.readback.close()

    def _find_graph(self, shape: BatchShape, tiles: np.ndarray | None) -> Graph | None:
        if self._graphs is None:
            return None
        if tiles is None:
            return self._graphs.find(shape)
        if (padded := self._graphs.adapted_shape(shape)) is None:
            return None
        self.adapters.fill(tiles, padded.tokens)
        return self._graphs.adapted(padded, self._forward_adapted)

    def _forward(self, batch: Batch) -> Tensor:
        return self.model.forward(batch, self.cache.layers)

    def _forward_adapted(self, batch: Batch) -> Tensor:
        return self.model.forward(batch, self.cache.layers, self.adapters.graph_linears(len(batch.token_ids)))
