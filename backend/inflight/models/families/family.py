"""What a family consists of: its keys of config.json, and the names of its tensors."""

from dataclasses import dataclass
from typing import Protocol

from inflight.models.config import DecoderConfig
from inflight.models.settings import TokenIds


class Settings(Protocol):
    """A msgspec struct of config.json's keys, with transformers' defaults."""

    eos_token_id: TokenIds

    def config(self) -> DecoderConfig: ...


@dataclass(frozen=True, kw_only=True)
class WeightMap:
    """Names of modules, to which `.weight` and `.bias` are added."""

    base: str  # leads every name but the head's. A checkpoint of the bare model lacks it.
    embedding: str
    positions: str = ""
    final_norm: str
    head: tuple[str, ...] = ("lm_head",)  # any one of these
    layer: str  # with {} for the layer's number. The names below follow it.

    attention_norm: str
    attention: str  # the module that holds a checkpoint's KV scales
    qkv: tuple[str, ...]  # q, k and v, or one module for all three
    q_norm: str = ""
    k_norm: str = ""
    output: str
    mlp_norm: str
    up: tuple[str, ...]  # the gate comes first
    down: str

    transposed: bool = False  # a layer's matrices are stored as [in, out]
    qkv_by_head: bool = False  # the one qkv module holds q, k and v of the first head, then of the second
    buffers: tuple[str, ...] = ()  # endings of tensors that old checkpoints hold and nothing reads


@dataclass(frozen=True)
class Family:
    settings: type[Settings]
    weights: WeightMap
