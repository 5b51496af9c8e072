"""The KV cache's memory, and the copies between its blocks."""

import weakref

import numpy as np
import torch
from torch import Tensor

from inflight.errors import OptionError
from inflight.models import Decoder
from inflight.runner.transfer import upload
from inflight.scheduler.config import SchedulerConfig
from inflight.scheduler.plan import Plan


class KVCache:
    def __init__(self, model: Decoder, config: SchedulerConfig, block_table: Tensor) -> None:
        layers, size, device = model.config.num_layers, model.attention.block_bytes, model.ops.device
        self._ops = model.ops
        self._block_size = config.block_size
        self._table = block_table
        self._memory = torch.empty(layers, config.num_blocks, size, dtype=torch.uint8, device=device)
        self._host = torch.empty(layers, config.host_blocks, size, dtype=torch.uint8)
        if config.host_blocks and device.type == "cuda":
            _pin(self._host, self)
        self.layers = self._memory.unbind()
        self.host_bytes = self._host.nbytes

    def exchange(self, plan: Plan) -> None:
        """Makes the plan's copies to and from the host."""
        if plan.offloads:
            blocks, host_blocks = upload(self._ops.device, *np.array(plan.offloads).T)
            self._ops.copy_blocks(self._memory, blocks, self._host, host_blocks)
        if plan.onboards:
            blocks, host_blocks = upload(self._ops.device, *np.array(plan.onboards).T)
            self._ops.copy_blocks(self._host, host_blocks, self._memory, blocks)

    def fork(self, rows: Tensor, parents: Tensor, lengths: Tensor, longest: int) -> None:
        """Each row takes over its parent's first `lengths` tokens: it shares the full blocks and copies the rest.

        A row that is some other row's parent is its own too.
        """
        table = self._table[:, : longest // self._block_size + 1]
        full = (lengths // self._block_size)[:, None]
        own, theirs = table.index_select(0, rows), table.index_select(0, parents)
        columns = torch.arange(table.shape[1], device=table.device)
        table.index_copy_(0, rows, torch.where(columns < full, theirs, own))
        partial = (lengths % self._block_size > 0) & (rows != parents)
        sources = torch.where(partial, theirs.gather(1, full).flatten(), -1)
        self._ops.copy_blocks(self._memory, sources, self._memory, own.gather(1, full).flatten())


def _pin(memory: Tensor, owner: object) -> None:
    """Pins it for as long as `owner` lives. torch's own pinned memory would round the size up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        raise OptionError(f"kv_cache_host_memory_bytes: the driver cannot pin {memory.nbytes} bytes")
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr()))
