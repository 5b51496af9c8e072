"""An LLM backend for Triton Inference Server that needs no engine build."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from inflight.errors import CheckpointError, EngineError, InflightError, OptionError, OverloadError, RequestError
from inflight.params import SamplingParams
from inflight.result import Result

if TYPE_CHECKING:
    from inflight.executor.executor import Executor
    from inflight.executor.llm import LLM

__all__ = [
    "LLM",
    "CheckpointError",
    "EngineError",
    "Executor",
    "InflightError",
    "OptionError",
    "OverloadError",
    "RequestError",
    "Result",
    "SamplingParams",
]

# Triton's Python processes import this package too, and must not load torch.
_LAZY = {"LLM": "inflight.executor.llm", "Executor": "inflight.executor.executor"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'inflight' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
