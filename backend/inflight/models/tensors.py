"""Where weights come from: safetensors files, or a seeded generator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from inflight.errors import CheckpointError
from inflight.models.config import DecoderConfig
from inflight.models.families.family import WeightMap

# "output" and "down" are the two matrices of a layer that write to the residual stream.
Role = Literal["embedding", "matrix", "output", "down", "norm", "bias", "scale"]


class Tensors(Protocol):
    def stored_type(self, name: str) -> str | None:
        """The type as safetensors spells it, or None if no such tensor is stored."""

    def read(self, name: str, shape: tuple[int, ...] | None, role: Role) -> Tensor:
        """The tensor, on any device and of any type. It may map a file, so copy it and let it go."""

    def check_all_read(self, unused_endings: tuple[str, ...]) -> None:
        """Fails if a stored tensor was never read, unless its name has one of these endings."""


class StoredTensors:
    """A file is mapped only while one of its tensors lives, so that the checkpoint is never resident as a whole."""

    def __init__(self, files: Sequence[Path], names: WeightMap) -> None:
        self._entries: dict[str, tuple[Path, str, str]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as content:
                    types = {key: content.get_slice(key).get_dtype() for key in content.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise CheckpointError(
                    f"{file} is cut short, damaged or a Git LFS pointer ({error}). Download it again."
                ) from None
            for key, kind in types.items():
                if key in self._entries:
                    raise CheckpointError(f"Tensor {key} is in both {self._entries[key][0].name} and {file.name}")
                self._entries[key] = file, key, kind
        if not any(key.startswith(names.base) for key in self._entries):
            self._entries = {
                key if key.startswith(names.head) else names.base + key: entry for key, entry in self._entries.items()
            }
        self._unread = set(self._entries)

    def stored_type(self, name: str) -> str | None:
        return self._entries[name][2] if name in self._entries else None

    def read(self, name: str, shape: tuple[int, ...] | None, role: Role) -> Tensor:
        if name not in self._entries:
            raise CheckpointError(f"The checkpoint lacks tensor {name}")
        file, key, _ = self._entries[name]
        with safe_open(file, "pt") as content:
            tensor: Tensor = content.get_tensor(key)
        if shape is not None and tensor.shape != shape:
            raise CheckpointError(f"Tensor {key} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self._unread.discard(name)
        return tensor

    def check_all_read(self, unused_endings: tuple[str, ...]) -> None:
        if extra := sorted(self._entries[name][1] for name in self._unread if not name.endswith(unused_endings)):
            more = f" and {len(extra) - 5} more" if len(extra) > 5 else ""
            raise CheckpointError(
                f"The checkpoint has tensors that its config.json does not account for: {', '.join(extra[:5])}{more}"
            )


class RandomTensors:
    """Made-up weights of a trained model's scale, for benchmarks.

    Random attention averages its context. Its output is kept small, or every position would predict the same token.
    """

    def __init__(self, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(0)
        depth = (2 * config.num_layers) ** -0.5
        self._deviations: dict[Role, float] = {
            "embedding": 0.02,
            "matrix": config.hidden_size**-0.5,
            "output": 0.1 * depth * config.qkv_sizes[0] ** -0.5,
            "down": depth * config.intermediate_size**-0.5,
            "norm": 0.1,
            "bias": 0.002,
        }

    def stored_type(self, name: str) -> None:
        return None

    def read(self, name: str, shape: tuple[int, ...] | None, role: Role) -> Tensor:
        tensor = torch.empty(shape or (), device=self._device, dtype=self._dtype)
        return tensor.normal_(1.0 if role == "norm" else 0.0, self._deviations[role], generator=self._generator)

    def check_all_read(self, unused_endings: tuple[str, ...]) -> None:
        """Nothing is stored, so nothing is left over."""
