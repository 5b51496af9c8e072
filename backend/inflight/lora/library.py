"""The adapters in host memory: the server's own, and a cache of those that came with requests."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import torch

from inflight.errors import CheckpointError, OptionError, RequestError
from inflight.lora import peft, tensors
from inflight.lora.adapter import Adapter, Pair, pack
from inflight.lora.layout import Layout, Module
from inflight.lora.linears import prepare_kernels
from inflight.models import Decoder
from inflight.options import EngineOptions
from inflight.params import SamplingParams


@dataclass(eq=False)
class Entry:
    """Whoever holds this keeps the adapter, and its task id, alive."""

    adapter: Future[Adapter]
    bytes: int = 0


class Library:
    def __init__(self, model: Decoder, layout: Layout, options: EngineOptions) -> None:
        self._model, self._layout, self._options = model, layout, options
        self._loader = ThreadPoolExecutor(1, "inflight-lora")
        self._by_digest: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()
        self._named = self._load_named(options.lora_adapters or "")
        self._prefetched = self._prefetch(options.lora_prefetch_dir) if options.lora_prefetch_dir else {}
        self._tasks: WeakValueDictionary[int, Entry] = WeakValueDictionary(self._prefetched)
        self._recent: OrderedDict[int, Entry] = OrderedDict()  # the least recently used first

    def own(self) -> set[Adapter]:
        """The adapters that the options name."""
        return {entry.adapter.result() for entry in (*self._named.values(), *self._prefetched.values())}

    def check(self, params: SamplingParams) -> None:
        """Any thread may call this. Whether a task id is known depends on the order of requests, so `find` tells."""
        weights, config = params.lora_weights, params.lora_config
        if (weights is None) != (config is None):
            raise RequestError("lora_weights and lora_config must be sent together")
        if params.lora_name is not None:
            if params.lora_task_id is not None or weights is not None:
                raise RequestError("lora_name cannot be used with lora_task_id, lora_weights or lora_config")
            if params.lora_name not in self._named:
                known = ", ".join(self._named) or "none"
                raise RequestError(f"lora_name {params.lora_name!r} is not among the server's, which are: {known}")
        if weights is not None and config is not None:
            if params.lora_task_id is None:
                raise RequestError("lora_weights and lora_config need a lora_task_id")
            self._measure(config.numpy(), weights.numpy())

    def find(self, params: SamplingParams) -> Entry | None:
        """The adapter of a checked request. One that the request brings is known by its id at once, and loads later."""
        if params.lora_name is not None:
            return self._named[params.lora_name]
        if (task := params.lora_task_id) is None:
            return None
        if params.lora_weights is not None and params.lora_config is not None:
            weights = params.lora_weights.numpy()
            ranks, size = self._measure(params.lora_config.numpy(), weights)
            loading = self._loader.submit(lambda: self._pack(tensors.read_pairs(ranks, weights, self._layout)))
            self._prefetched.pop(task, None)
            self._recent.pop(task, None)
            self._tasks[task] = entry = Entry(loading, size)
            return self._remember(task, entry)
        if (known := self._tasks.get(task)) is None:
            raise RequestError(f"lora_task_id {task} is not in the cache: send it with lora_weights and lora_config")
        return known if task in self._prefetched else self._remember(task, known)

    def _remember(self, task: int, entry: Entry) -> Entry:
        if task in self._recent:
            self._recent.move_to_end(task)
            return entry
        self._recent[task] = entry
        excess = sum(kept.bytes for kept in self._recent.values()) - self._options.lora_cache_host_memory_bytes
        while excess > 0:
            excess -= self._recent.popitem(last=False)[1].bytes
        return entry

    def _measure(self, config: np.ndarray, weights: np.ndarray) -> tuple[dict[Module, int], int]:
        ranks = tensors.read_ranks(config, weights, self._layout, self._options.lora_cache_max_adapter_size)
        size = self._layout.elements(ranks) * self._model.ops.dtype.itemsize
        if size > (room := self._options.lora_cache_host_memory_bytes):
            raise RequestError(f"the adapter takes {size} bytes, but lora_cache_host_memory_bytes is {room}")
        return ranks, size

    def _pack(self, pairs: dict[Module, Pair]) -> Adapter:
        ops = self._model.ops
        if ops.device.type == "cuda":
            torch.cuda.set_device(ops.device)  # each thread has its own
        adapter = pack(pairs, self._layout, ops.device, ops.dtype)
        if not self._by_digest:
            prepare_kernels(self._model, self._layout)
        return self._by_digest.setdefault(adapter.digest, adapter)

    def _hold(self, pairs: dict[Module, Pair]) -> Entry:
        entry = Entry(Future())
        entry.adapter.set_result(self._pack(pairs))
        return entry

    def _load_named(self, listing: str) -> dict[str, Entry]:
        named, model = {}, self._model
        for item in filter(str.strip, listing.split(";")):
            name, _, source = (text.strip() for text in item.partition("="))
            if not name or not source:
                raise OptionError(f"lora_adapters: {item!r} is not NAME=FOLDER_OR_HUB_NAME")
            if name in named:
                raise OptionError(f"lora_adapters names {name!r} twice")
            try:
                named[name] = self._hold(peft.read_adapter(source, self._layout, model.names, model.config.heads))
            except (CheckpointError, RequestError) as error:
                raise OptionError(f"lora_adapters: {name}: {error}") from None
        return named

    def _prefetch(self, name: str) -> dict[int, Entry]:
        root, prefetched = Path(name).expanduser(), {}
        if not root.is_dir():
            raise OptionError(f"lora_prefetch_dir: the folder {name!r} does not exist")
        for folder in sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith(".")):
            if not folder.name.isdecimal() or int(folder.name) in prefetched:
                raise OptionError(f"lora_prefetch_dir: {folder} is not named by a task id of its own")
            try:
                prefetched[int(folder.name)] = self._hold(tensors.read_files(folder, self._layout))
            except (OSError, ValueError, EOFError) as error:
                raise OptionError(f"lora_prefetch_dir: {folder}: {error}") from None
        return prefetched
