"""Gives sequences their adapters, and tells each step which tokens have which."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import compress

import msgspec
import numpy as np
import torch
from torch import Tensor

from inflight.lora.adapter import Adapter
from inflight.lora.layout import PARTS, Layout, Part, aligned
from inflight.lora.library import Entry, Library
from inflight.lora.linears import AdaptedLinears, find_sites
from inflight.lora.pool import NO_SLOT, Pool, Resident
from inflight.models import Decoder
from inflight.ops.types import TILE_TOKENS
from inflight.options import EngineOptions
from inflight.params import SamplingParams
from inflight.runner.transfer import upload
from inflight.scheduler.config import SchedulerConfig
from inflight.scheduler.plan import Plan
from inflight.scheduler.sequence import Sequence

_DEFAULT_BYTES = 224 * 2**20
_ENOUGH_ADAPTERS = 16  # of the largest size. A small model's default pool holds no more.
_SHARE_FOR_OWN = 0.1  # of free memory: the server's own adapters may raise the default to this
_MAX_SLOTS = 256


class AdapterLease:
    """Keeps a sequence's adapter on the host while the sequence is open, and on the device while it runs."""

    def __init__(self, pool: Pool, entry: Entry) -> None:
        self._pool, self._entry = pool, entry
        self.resident: Resident | None = None

    def acquire(self) -> bool:
        self.resident = self._pool.acquire(self._entry.adapter.result())
        return self.resident is not None

    def release(self) -> None:
        assert self.resident is not None
        self._pool.release(self.resident)
        self.resident = None


class Adapters:
    def __init__(self, model: Decoder, config: SchedulerConfig, options: EngineOptions) -> None:
        self._model, self._ops = model, model.ops
        layout = Layout(model.config)
        self._library = Library(model, layout, options)
        self._sites = find_sites(model, layout)
        own = self._library.own()
        self._max_rank = max([options.lora_cache_max_adapter_size, *(int(adapter.ranks.max()) for adapter in own)])
        elements = self._pool_elements(layout, options, own)
        smallest = layout.uniform_elements(options.lora_cache_optimal_adapter_size, layout.linears["qkv"])
        slots = min(max(elements // smallest, len(own), 1), _MAX_SLOTS, config.max_batch_size)
        self.pool = Pool(elements, slots, layout.layers, self._ops.device, self._ops.dtype)
        self._row_slots = np.full(config.max_batch_size, NO_SLOT, np.int16)
        self._in_slot: dict[int, Adapter] = {}
        self._in_flight: deque[list[Adapter]] = deque(maxlen=2)  # a launched step may read their host memory
        most = self._most_tiles(config.max_num_tokens)
        self._graph_slots = torch.full((most,), NO_SLOT, dtype=torch.int32, device=self._ops.device)
        self._graph_tiles = self._graph_slots.new_full((most, TILE_TOKENS), -1)

    def check(self, prompt: np.ndarray, params: SamplingParams) -> None:
        self._library.check(params)

    def attach(self, sequence: Sequence) -> Future[None] | None:
        if (entry := self._library.find(sequence.params)) is None:
            return None
        sequence.params = msgspec.structs.replace(sequence.params, lora_weights=None, lora_config=None)
        sequence.leases.append(AdapterLease(self.pool, entry))
        ready: Future[None] = Future()
        ready.set_running_or_notify_cancel()  # other sequences may wait for the same adapter, so loading goes on
        waiting = [sequence]  # a future keeps its callbacks, and must not keep the sequence

        def finish(loaded: Future[Adapter]) -> None:
            held = waiting.pop()
            if error := loaded.exception():
                ready.set_exception(error)
            else:
                held.mix_salt("lora", loaded.result().digest)
                ready.set_result(None)

        if entry.adapter.done():
            finish(entry.adapter)
            return ready if ready.exception() else None
        entry.adapter.add_done_callback(finish)
        return ready

    def route(self, plan: Plan) -> np.ndarray | None:
        """Uploads the adapters that the plan admits. Returns the step's tiles, or None if no token has an adapter."""
        if not self.pool.users:
            self._row_slots.fill(NO_SLOT)
            return None
        for sequence in plan.admitted:
            self._row_slots[sequence.rows] = NO_SLOT
            for lease in sequence.leases:
                if isinstance(lease, AdapterLease) and (resident := lease.resident):
                    self.pool.upload(resident)
                    self._row_slots[sequence.rows], self._in_slot[resident.slot] = resident.slot, resident.adapter
        tiles = make_tiles(self._row_slots[plan.rows].repeat(plan.counts))
        self._in_flight.append([self._in_slot[slot] for slot in set(tiles[:, 0].tolist())])
        return tiles if len(tiles) else None

    def linears(self, tiles: np.ndarray) -> AdaptedLinears:
        """The linear layers of the step that was routed last."""
        changed = np.any([adapter.ranks.any(0) for adapter in self._in_flight[-1]], 0)
        slots, members = upload(self._ops.device, tiles[:, 0], tiles[:, 1:])
        return self._linears(slots, members, compress(PARTS, changed))

    def graph_linears(self, tokens: int) -> AdaptedLinears:
        """The linear layers of any step of up to this many tokens, whose tiles have been given to `fill`."""
        count = self._most_tiles(tokens)
        return self._linears(self._graph_slots[:count], self._graph_tiles[:count], PARTS)

    def fill(self, tiles: np.ndarray, tokens: int) -> None:
        padded = np.full((self._most_tiles(tokens), 1 + TILE_TOKENS), -1, np.int32)
        padded[:, 0], padded[: len(tiles)] = NO_SLOT, tiles
        slots, members = upload(self._ops.device, padded[:, 0], padded[:, 1:])
        self._graph_slots[: len(slots)], self._graph_tiles[: len(slots)] = slots, members

    def rehearse(self, tokens: int) -> None:
        """Has the allocator make room for an adapted step, whose MLP stores the product that a plain one fuses away."""
        config = self._model.config
        widths = [config.intermediate_size * (1 + config.gated), config.intermediate_size, sum(config.qkv_sizes)]
        alive = [self.pool.data.new_empty(tokens, width) for width in widths + [config.hidden_size] * 4]
        alive.clear()

    def _linears(self, slots: Tensor, tiles: Tensor, parts: Iterable[Part]) -> AdaptedLinears:
        factors = self.pool.factors.index_select(0, slots)
        return AdaptedLinears(self._ops, self._sites, set(parts), tiles, factors, self.pool.data, self._max_rank)

    def _most_tiles(self, tokens: int) -> int:
        return min(tokens, tokens // TILE_TOKENS + self.pool.slots)

    def _pool_elements(self, layout: Layout, options: EngineOptions, own: set[Adapter]) -> int:
        device, itemsize = self._ops.device, self._ops.dtype.itemsize
        largest, all_own = layout.uniform_elements(self._max_rank), sum(len(adapter.data) for adapter in own)
        default = min(_DEFAULT_BYTES // itemsize, _ENOUGH_ADAPTERS * largest)
        if device.type == "cpu":
            return max(default, largest, all_own)  # pages that are never written cost nothing
        free = torch.cuda.mem_get_info(device)[0] // itemsize
        if (fraction := options.lora_cache_gpu_memory_fraction) is not None:
            return aligned(max(1, int(free * fraction)))
        return aligned(max(default, min(all_own, int(free * _SHARE_FOR_OWN))))


def make_tiles(token_slots: np.ndarray) -> np.ndarray:
    """Rows of a slot and TILE_TOKENS tokens that use it, padded with -1. Tokens without an adapter are in none."""
    tokens = token_slots.argsort(kind="stable")[np.count_nonzero(token_slots == NO_SLOT) :]
    slots = token_slots[tokens]
    columns = (np.arange(len(tokens)) - slots.searchsorted(slots)) % TILE_TOKENS
    opens = columns == 0
    tiles = np.full((np.count_nonzero(opens), 1 + TILE_TOKENS), -1, np.int32)
    tiles[:, 0] = slots[opens]
    tiles[opens.cumsum() - 1, 1 + columns] = tokens
    return tiles
