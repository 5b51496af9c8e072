"""What the decoder needs to know about a model, whatever its family."""

from dataclasses import dataclass

from inflight.errors import CheckpointError
from inflight.models.rope import Rope
from inflight.ops.types import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    # The longest sequence: as a family gives it, the trained length; in a loaded model, `max_seq_len` if that is set.
    max_positions: int
    eos_ids: tuple[int, ...] = ()
    tied_head: bool

    heads: int
    kv_heads: int
    head_dim: int
    attention_scales: tuple[float, ...]  # one for each layer
    windows: tuple[int | None, ...]  # one for each layer
    sink_tokens: int = 0  # seen besides those windows
    rope: Rope | None = None  # without it, positions are learned
    qk_norm: bool = False

    intermediate_size: int
    activation: Activation
    gated: bool

    norm_eps: float
    centered_norm: bool = False  # LayerNorm with a bias, rather than RMSNorm
    parallel_residual: bool = False  # the MLP reads the layer's input, not attention's sum with it

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise CheckpointError(
                f"config.json: num_key_value_heads ({self.kv_heads}) does not divide num_attention_heads ({self.heads})"
            )

    @property
    def reach(self) -> int:
        """The longest sequence as RoPE sees it. Sinks close up to the window."""
        longest = max(window or self.max_positions for window in self.windows) + self.sink_tokens
        return min(longest, self.max_positions) if self.sink_tokens else self.max_positions

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim


def activation_named(setting: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"config.json: {setting} {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def head_size(hidden_size: int, heads: int) -> int:
    if hidden_size % heads:
        raise CheckpointError(f"config.json: {heads} attention heads do not divide the hidden size of {hidden_size}")
    return hidden_size // heads
