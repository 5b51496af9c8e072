"""Publishes the engine's statistics as Triton metrics."""

import threading
import time
from collections import deque
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from inflight.executor.client import EngineProcess
from inflight.request import Usage
from inflight.triton.metrics import DISAGGREGATED, HISTOGRAMS, Family, gauge_values, observations
from inflight.triton.models.base import Settings

_MOST_USAGES = 65536


class Usages(deque[Usage]):
    """Ended requests that the histograms lack. The oldest are dropped if the server cannot take them in time."""

    def __init__(self) -> None:
        super().__init__(maxlen=_MOST_USAGES)


class Metrics:
    """Updates them from a thread of its own, since each update is a round trip to the server."""

    def __init__(self, settings: Settings, engine: EngineProcess, usages: Usages, static: bool, period: float) -> None:
        self._labels = {"model": settings.name, "version": settings.version}
        self._engine = engine
        self._usages = usages
        self._static = static
        self._closed = threading.Event()
        self._families: dict[str, Any] = {}
        self._metrics: dict[tuple[str, str], Any] = {}
        self._shown: dict[tuple[str, str], float] = {}
        self._steps = self._stepped_us = 0
        self._thread = threading.Thread(target=self._run, args=(period,), daemon=True)
        try:
            for kind in ("kv_cache_transfer_ms", "request_count"):
                self._metric(DISAGGREGATED, kind, pb_utils.MetricFamily.COUNTER)
            self._update_gauges()
        except pb_utils.TritonModelException:  # the server runs with --allow-metrics=false
            return
        for family, (kind, buckets) in HISTOGRAMS.items():
            self._metric(family, kind, pb_utils.MetricFamily.HISTOGRAM, buckets=buckets)
        self._thread.start()

    def _metric(self, family: Family, kind: str, metric_type: Any, **options: Any) -> Any:
        if (family.name, kind) not in self._metrics:
            if family.name not in self._families:
                self._families[family.name] = pb_utils.MetricFamily(family.name, family.description, metric_type)
            labels = self._labels | ({family.label: kind} if family.label else {})
            self._metrics[family.name, kind] = self._families[family.name].Metric(labels=labels, **options)
        return self._metrics[family.name, kind]

    def _run(self, period: float) -> None:
        due = time.monotonic() + period
        while not self._closed.wait(max(due - time.monotonic(), 0)):
            due = time.monotonic() + period
            self._update_gauges()
            while self._usages and time.monotonic() < due:
                for family, value in observations(self._usages.popleft()).items():
                    self._metrics[family.name, HISTOGRAMS[family][0]].observe(value)

    def _update_gauges(self) -> None:
        stats = self._engine.stats
        if self._engine.failure:
            stats = msgspec.structs.replace(stats, running=0, waiting=0)
        if stats.steps != self._steps:
            self._steps, self._stepped_us = stats.steps, time.time_ns() // 1000
        for family, values in gauge_values(self._engine.info, stats, self._static, self._stepped_us).items():
            for kind, value in values.items():
                if self._shown.get((family.name, kind)) != value:
                    self._metric(family, kind, pb_utils.MetricFamily.GAUGE).set(value)
                    self._shown[family.name, kind] = value

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        # In this order, and before exit, or Triton's stub crashes.
        self._metrics.clear()
        self._families.clear()
