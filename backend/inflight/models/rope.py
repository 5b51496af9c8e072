"""Rotary position embeddings, and the ways to stretch them over longer sequences.

The frequencies of `dynamic` and `longrope` depend on a sequence's length. Cached keys cannot follow that, so a model
takes the frequencies of its longest sequence, and by default stays within the length where they are constant.
"""

import math
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from inflight.errors import CheckpointError
from inflight.models.settings import Count, Positive, parse

RopeType = Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope"]

_REQUIRED = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of `rope_parameters`, with the two numbers of the model that they refer to."""

    head_dim: int
    max_position_embeddings: int

    rope_type: RopeType
    rope_theta: Positive
    partial_rotary_factor: Positive
    original_max_position_embeddings: Count
    factor: Positive = 1.0
    attention_factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: float = 0
    beta_slow: float = 0
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    @property
    def dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def longest(self) -> int:
        """The most that `max_seq_len` may be."""
        if self.rope_type in ("linear", "dynamic"):
            return int(self.max_position_embeddings * max(self.factor, 1))
        if self.rope_type == "yarn":
            return max(self.max_position_embeddings, int(self.original_max_position_embeddings * self.factor))
        return self.max_position_embeddings

    @property
    def default_length(self) -> int:
        if self.rope_type == "longrope":
            return min(self.original_max_position_embeddings, self.longest)
        return self.longest if self.rope_type == "yarn" else self.max_position_embeddings

    @property
    def amplitude(self) -> float:
        """Multiplies the cosines and sines."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        stretch = math.log(max(self.factor, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + stretch / math.log(self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * stretch) / (1 + 0.1 * self.mscale_all_dim * stretch)
        return 1 + 0.1 * stretch

    def table(self, length: int, reach: int, device: torch.device) -> Tensor:
        """[length, dim]: each position's cosines, then its sines, with the frequencies for sequences of `reach`."""
        positions = torch.arange(length, dtype=torch.float32, device=device)
        angles = positions[:, None] * self._frequencies(reach).to(device)
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(self.amplitude)

    def _frequencies(self, length: int) -> Tensor:
        theta, original = self.rope_theta, self.original_max_position_embeddings
        if self.rope_type == "dynamic" and length > self.max_position_embeddings:
            growth = 1 + self.factor * (length / self.max_position_embeddings - 1)
            theta *= growth ** (self.dim / (self.dim - 2))
        plain = 1 / theta ** (torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim)
        match self.rope_type:
            case "linear":
                return plain / self.factor
            case "longrope":
                return plain / torch.tensor(self.long_factor if length > original else self.short_factor)
            case "llama3":
                turns = plain * original / (2 * math.pi)
                slowed = (self.high_freq_factor - turns) / max(self.high_freq_factor - self.low_freq_factor, 1e-9)
            case "yarn":
                first, last = self._pair_with(self.beta_fast or 32), self._pair_with(self.beta_slow or 1)
                if self.truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, self.dim - 1)
                slowed = (torch.arange(len(plain)) - first) / (last - first or 0.001)
            case _:
                return plain
        return torch.lerp(plain, plain / self.factor, slowed.clamp(0, 1))

    def _pair_with(self, turns: float) -> float:
        """The index of the pair that turns this often over the original length."""
        return self.dim / 2 * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)


class RopeSettings(msgspec.Struct, kw_only=True):
    """The keys of config.json that describe RoPE, as transformers 4 and 5 spell them."""

    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None

    def rope(self, head_dim: int, theta: float, fraction: float) -> Rope:
        """`theta` and `fraction` come from the family's own keys, and hold unless the RoPE section has them."""
        where = "config.json, " + ("rope_scaling" if self.rope_scaling else "rope_parameters")
        section = self.rope_scaling or self.rope_parameters or {}
        given = {key: value for key, value in section.items() if value is not None}
        if any(isinstance(value, dict) for value in given.values()):
            raise CheckpointError(f"{where}: different values for each type of layer are not supported")
        values = {
            "rope_type": given.get("type", "default"),
            "rope_theta": theta,
            "partial_rotary_factor": fraction,
            "original_max_position_embeddings": self.max_position_embeddings,
            **given,
            "head_dim": head_dim,
            "max_position_embeddings": self.max_position_embeddings,
        }
        if self.original_max_position_embeddings:
            values["original_max_position_embeddings"] = self.original_max_position_embeddings
        rope = parse(values, Rope, where)
        for key in _REQUIRED.get(rope.rope_type, ()):
            if key not in given:
                raise CheckpointError(f"{where}: type {rope.rope_type!r} needs {key}")
        if rope.dim % 2 or not 2 < rope.dim <= head_dim:
            raise CheckpointError(f"{where}: partial_rotary_factor turns {rope.dim} of a head's {head_dim} elements")
        if rope.rope_type == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {rope.dim // 2}:
            raise CheckpointError(f"{where}: short_factor and long_factor need {rope.dim // 2} numbers each")
        if "factor" in given:
            return rope
        return msgspec.structs.replace(
            rope, factor=rope.max_position_embeddings / rope.original_max_position_embeddings
        )
