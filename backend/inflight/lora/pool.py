"""The adapters on the device. Each has a slot and one stretch of a shared buffer, and stays until those are needed."""

import logging
from collections import OrderedDict
from dataclasses import dataclass

import torch

from inflight.lora.adapter import Adapter
from inflight.lora.layout import PARTS
from inflight.ops.types import FactorField
from inflight.runner.transfer import upload_one

logger = logging.getLogger(__name__)

NO_SLOT = 0  # its ranks are all 0


@dataclass(eq=False)
class Resident:
    adapter: Adapter
    slot: int
    start: int
    end: int
    users: int = 0
    is_uploaded: bool = False


class Pool:
    def __init__(self, elements: int, slots: int, layers: int, device: torch.device, dtype: torch.dtype) -> None:
        self.data = torch.empty(elements, dtype=dtype, device=device)
        self.factors = torch.zeros(slots + 1, layers, len(PARTS), len(FactorField), dtype=torch.int64, device=device)
        self.slots = slots
        self.users = 0
        self._residents: OrderedDict[Adapter, Resident] = OrderedDict()  # the least recently used first

    def acquire(self, adapter: Adapter) -> Resident | None:
        """None if adapters in use leave no room."""
        if adapter not in self._residents and not self._make_room(adapter):
            return None
        resident = self._residents[adapter]
        resident.users += 1
        self.users += 1
        return resident

    def release(self, resident: Resident) -> None:
        resident.users -= 1
        self.users -= 1
        self._residents.move_to_end(resident.adapter)

    def upload(self, resident: Resident) -> None:
        """Steps run in order, so this may overwrite an adapter that a launched step reads."""
        if resident.is_uploaded:
            return
        resident.is_uploaded = True
        host, size = resident.adapter.data, resident.end - resident.start
        self.data[resident.start : resident.end].copy_(host[:size], non_blocking=True)
        # What does not fit is read where it is: a GPU can address pinned memory.
        outside = resident.adapter.ends > size
        factors = resident.adapter.factors.copy()
        factors[~outside, : FactorField.RANK] += resident.start
        factors[outside, : FactorField.RANK] += (host.data_ptr() - self.data.data_ptr()) // host.itemsize
        self.factors[resident.slot] = upload_one(self.data.device, factors)
        if outside.any():
            logger.warning(
                "an adapter of %d MiB is larger than the GPU's cache of %d MiB, and runs slowly: raise "
                "lora_cache_gpu_memory_fraction",
                host.nbytes // 2**20,
                self.data.nbytes // 2**20,
            )

    def _make_room(self, adapter: Adapter) -> bool:
        size = min(len(adapter.data), len(self.data))
        used = [resident for resident in self._residents.values() if resident.users]
        if self._gap(used, size) is None:
            return False
        idle = [resident for resident in self._residents.values() if not resident.users]
        while (start := self._gap(used + idle, size)) is None:
            del self._residents[idle.pop(0).adapter]
        slot = min(set(range(NO_SLOT + 1, self.slots + 1)) - {resident.slot for resident in used + idle})
        self._residents[adapter] = Resident(adapter, slot, start, start + size)
        return True

    def _gap(self, residents: list[Resident], size: int) -> int | None:
        """The first place for one more beside these."""
        if len(residents) >= self.slots:
            return None
        start = 0
        for resident in sorted(residents, key=lambda resident: resident.start):
            if resident.start - start >= size:
                return start
            start = resident.end
        return start if len(self.data) - start >= size else None
