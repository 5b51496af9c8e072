"""The ops in plain torch: what runs on a CPU, and what the kernels are tested against."""

from inflight.ops.reference.ops import ReferenceOps

__all__ = ["ReferenceOps"]
