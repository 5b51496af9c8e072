"""NVTX ranges around the parts of a step, and a profile of the steps that `profile_steps` names."""

import contextlib
import logging
import re
import tempfile
from collections import Counter
from contextlib import AbstractContextManager

import torch
from torch.profiler import ProfilerActivity

from inflight.errors import OptionError

logger = logging.getLogger(__name__)

_TABLE_ROWS = 15


class Profiler:
    def __init__(self, steps: str | None, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._steps = _parse_steps(steps) if steps else range(0)
        self._profile: torch.profiler.profile | None = None

    def span(self, name: str) -> AbstractContextManager[object]:
        return torch.cuda.nvtx.range(name) if self._on_gpu else contextlib.nullcontext()

    def before_launch(self, step: int) -> None:
        if step not in self._steps:
            self.finish()
        elif self._profile is None:
            activity = ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU
            self._profile = torch.profiler.profile(activities=[activity])
            self._profile.start()

    def finish(self) -> None:
        if self._profile is None:
            return
        profile, self._profile = self._profile, None
        profile.stop()
        with tempfile.NamedTemporaryFile(prefix="inflight-", suffix=".trace.json", delete=False) as file:
            profile.export_chrome_trace(file.name)
        logger.info("wrote the trace %s\n%s", file.name, self._summary(profile))

    def _summary(self, profile: torch.profiler.profile) -> str:
        kind = torch.autograd.DeviceType.CUDA if self._on_gpu else torch.autograd.DeviceType.CPU
        events = [event for event in profile.events() if event.device_type == kind and event.cpu_parent is None]
        span = max(event.time_range.end for event in events) - min(event.time_range.start for event in events)
        micros, calls = Counter[str](), Counter(event.name for event in events)
        for event in events:
            micros[event.name] += event.time_range.elapsed_us()
        lines = [
            f"{total / span:6.1%} {calls[name]:7d} x {total / calls[name]:9.1f} us  {name[:80]}"
            for name, total in micros.most_common(_TABLE_ROWS)
        ]
        return "\n".join([*lines, f"{1 - micros.total() / span:6.1%} of {span / 1000:.1f} ms between them"])


def _parse_steps(text: str) -> range:
    match = re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise OptionError(f"profile_steps must be FIRST-LAST, counted from 1, such as 100-120, not {text!r}")
    return range(int(match[1]), int(match[2]) + 1)
