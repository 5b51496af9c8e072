"""The linear layers of a step in which some tokens have adapters."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from inflight.lora.layout import PARTS, Layout, Part
from inflight.models import Decoder
from inflight.ops.interface import Ops
from inflight.ops.types import Activation, LowRank, Scaled, Weight


class Site(NamedTuple):
    """Where a weight sits in the model."""

    weight: Weight
    layer: int
    parts: tuple[Part, ...]
    widths: tuple[int, ...]
    input_scale: float
    onto_residual: bool


def find_sites(model: Decoder, layout: Layout) -> dict[int, Site]:
    """By the weight's id."""
    sites = {}
    for index, layer in enumerate(model.layers):
        for name, parts in layout.linears.items():
            weight, widths = getattr(layer, name), tuple(layout.outputs[part] for part in parts)
            scale = layer.attention.out_scale if name == "output" else None
            sites[id(weight)] = Site(weight, index, parts, widths, scale or 1.0, name in ("output", "down"))
    return sites


def prepare_kernels(model: Decoder, layout: Layout) -> None:
    for depth, widths, fp8, onto_residual in {
        (layout.inputs[site.parts[0]], site.widths, site.weight.scale is not None, site.onto_residual)
        for site in find_sites(model, layout).values()
    }:
        model.ops.low_rank.prepare(depth, widths, fp8, onto_residual)


@dataclass(eq=False)
class AdaptedLinears:
    ops: Ops
    sites: dict[int, Site]
    parts: set[Part]  # a linear layer with none of these stays plain
    tiles: Tensor
    factors: Tensor  # [tiles, layers, PARTS, FactorField]
    pool: Tensor
    max_rank: int

    def linear(self, x: Scaled, weight: Weight) -> Scaled:
        product = self.ops.linear(x, weight)
        self._adapt(product, x, weight)
        return product

    def linear_onto(self, residual: Tensor, x: Scaled, weight: Weight) -> Scaled | None:
        pending = self.ops.linear_onto(residual, x, weight)
        self._adapt(Scaled(residual), x, weight)
        return pending

    def linear_activate(self, x: Scaled, weight: Weight, function: Activation, gated: bool, quantize: bool) -> Scaled:
        if self.parts.isdisjoint(self.sites[id(weight)].parts):
            return self.ops.linear_activate(x, weight, function, gated, quantize)
        return self.ops.activate(self.linear(x, weight), function, gated, quantize)

    def _adapt(self, y: Scaled, x: Scaled, weight: Weight) -> None:
        site = self.sites[id(weight)]
        if not self.parts.isdisjoint(site.parts):
            first = PARTS.index(site.parts[0])
            factors = self.factors[:, site.layer, first : first + len(site.parts)]
            update = LowRank(self.tiles, factors, self.pool, site.widths, self.max_rank, site.input_scale)
            self.ops.low_rank.add(y, x, update)
