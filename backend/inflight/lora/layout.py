"""Which matrices of a model an adapter can change, and their sizes."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, get_args

from inflight.models.config import DecoderConfig

# "up" is the MLP's matrix that no activation follows if it is gated, and its only input matrix otherwise.
Part = Literal["q", "k", "v", "output", "gate", "up", "down"]
PARTS: tuple[Part, ...] = get_args(Part)

_ALIGNMENT = 64  # elements


class Module(NamedTuple):
    """What one pair of A and B changes. Several parts stand for a fused matrix, and share its A."""

    layer: int
    parts: tuple[Part, ...]


class Layout:
    def __init__(self, config: DecoderConfig) -> None:
        hidden, inner, (q, k, v) = config.hidden_size, config.intermediate_size, config.qkv_sizes
        self.layers = config.num_layers
        self.gated = config.gated
        self.inputs: dict[Part, int] = dict(zip(PARTS, (hidden, hidden, hidden, q, hidden, hidden, inner), strict=True))
        self.outputs: dict[Part, int] = dict(zip(PARTS, (q, k, v, hidden, inner, inner, hidden), strict=True))
        # The parts of each of a layer's linear layers, by the name of its field.
        self.linears: dict[str, tuple[Part, ...]] = {
            "qkv": ("q", "k", "v"),
            "output": ("output",),
            "up": ("gate", "up") if config.gated else ("up",),
            "down": ("down",),
        }

    def shape(self, module: Module) -> tuple[int, int]:
        """Inputs and outputs."""
        return self.inputs[module.parts[0]], sum(self.outputs[part] for part in module.parts)

    def elements(self, ranks: Mapping[Module, int]) -> int:
        """The size of an adapter."""
        return sum(
            aligned(rank * width)
            for module, rank in ranks.items()
            for width in (self.inputs[module.parts[0]], *(self.outputs[part] for part in module.parts))
        )

    def uniform_elements(self, rank: int, parts: Iterable[Part] = PARTS) -> int:
        """The size of an adapter that has this rank on these parts of every layer."""
        return self.layers * self.elements({Module(0, (part,)): rank for part in parts})


def aligned(elements: int) -> int:
    return elements + -elements % _ALIGNMENT
