"""The engine's statistics as Triton gauges, under tensorrtllm_backend's names."""

import threading

import msgspec
import triton_python_backend_utils as pb_utils

from inflight.executor.client import EngineProcess
from inflight.request import EngineInfo, Stats
from inflight.triton.models.base import Settings

_REQUESTS = ("nv_trt_llm_request_metrics", "request_type", "Requests in the engine")
_BLOCKS = ("nv_trt_llm_kv_cache_block_metrics", "kv_cache_block_type", "Blocks of the KV cache")


def _values(info: EngineInfo, stats: Stats) -> dict[tuple[str, str, str], dict[str, float]]:
    used = stats.total_blocks - stats.free_blocks
    return {
        _REQUESTS: {
            "active": stats.running + stats.waiting,
            "max": info.max_batch_size,
            "scheduled": stats.running,
            "waiting": stats.waiting,
        },
        _BLOCKS: {
            "max": stats.total_blocks,
            "free": stats.free_blocks,
            "used": used,
            "fraction": used / stats.total_blocks,
            "tokens_per": info.tokens_per_block,
            "reused": stats.cached_tokens // info.tokens_per_block,
        },
    }


class Metrics:
    """Updates the gauges from a thread of its own, since each update is a round trip to the server."""

    def __init__(self, settings: Settings, engine: EngineProcess, period: float) -> None:
        self._labels = {"model": settings.name, "version": settings.version}
        self._engine = engine
        self._closed = threading.Event()
        self._families: dict[str, pb_utils.MetricFamily] = {}
        self._gauges: dict[tuple[str, str], pb_utils.Metric] = {}
        self._shown: dict[tuple[str, str], float] = {}
        self._thread = threading.Thread(target=self._run, args=(period,), daemon=True)
        try:
            self._update()
        except pb_utils.TritonModelException:  # the server runs with --allow-metrics=false
            return
        self._thread.start()

    def _run(self, period: float) -> None:
        while not self._closed.wait(period):
            self._update()

    def _update(self) -> None:
        stats = self._engine.stats
        if self._engine.failure:
            stats = msgspec.structs.replace(stats, running=0, waiting=0)
        for (name, label, description), values in _values(self._engine.info, stats).items():
            if name not in self._families:
                self._families[name] = pb_utils.MetricFamily(name, description, pb_utils.MetricFamily.GAUGE)
            for kind, value in values.items():
                key = (name, kind)
                if key not in self._gauges:
                    self._gauges[key] = self._families[name].Metric(labels=self._labels | {label: kind})
                if self._shown.get(key) != value:
                    self._gauges[key].set(value)
                    self._shown[key] = value

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        # In this order, and before exit, or Triton's stub crashes.
        self._gauges.clear()
        self._families.clear()
