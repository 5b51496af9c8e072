"""The operations that models are built from. Each has a plain torch reference and a CUDA launcher."""

import torch

from inflight.ops.interface import Ops


def ops_for(device: torch.device, dtype: torch.dtype) -> Ops:
    """The fastest ops for a model of this type on this device."""
    if device.type == "cuda":
        from inflight.ops.cuda.ops import CudaOps

        return CudaOps(device, dtype)
    from inflight.ops.reference import ReferenceOps

    return ReferenceOps(device, dtype)
