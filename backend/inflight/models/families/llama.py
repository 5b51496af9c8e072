"""Llama, and the families that differ from it only in biases, windows and head norms."""

from dataclasses import replace
from typing import Literal

from inflight.errors import CheckpointError
from inflight.models.config import DecoderConfig, activation_named
from inflight.models.families.family import WeightMap
from inflight.models.rope import RopeSettings
from inflight.models.settings import Count, Positive, TokenIds

WEIGHTS = WeightMap(
    base="model.",
    embedding="model.embed_tokens",
    final_norm="model.norm",
    layer="model.layers.{}.",
    attention_norm="input_layernorm",
    attention="self_attn",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    q_norm="self_attn.q_norm",
    k_norm="self_attn.k_norm",
    output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    buffers=("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"),
)


class _Common(RopeSettings, kw_only=True):
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Positive | None = None
    tie_word_embeddings: bool = False
    eos_token_id: TokenIds = 2

    def config(self) -> DecoderConfig:
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        rope = self.rope(head_dim, self.rope_theta, self.partial_rotary_factor or 1.0)
        if rope.dim != head_dim:
            raise CheckpointError("config.json: this family has no partial_rotary_factor other than 1")
        return DecoderConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            num_layers=self.num_hidden_layers,
            max_positions=self.max_position_embeddings,
            tied_head=self.tie_word_embeddings,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            attention_scales=(head_dim**-0.5,) * self.num_hidden_layers,
            windows=(None,) * self.num_hidden_layers,
            rope=rope,
            intermediate_size=self.intermediate_size,
            activation=activation_named("hidden_act", self.hidden_act),
            gated=True,
            norm_eps=self.rms_norm_eps,
        )


class Llama(_Common, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def config(self) -> DecoderConfig:
        bias = self.attention_bias
        return replace(super().config(), qkv_bias=bias, output_bias=bias, mlp_bias=self.mlp_bias)


class _Windowed(_Common, kw_only=True):
    sliding_window: int | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def windows(self, window: int | None, first_sliding: int) -> tuple[int | None, ...]:
        """`layer_types` says which layers have the window. Without it, those from `first_sliding` on do."""
        if window is not None and window < 1:
            raise CheckpointError(f"config.json: sliding_window must be at least 1, not {window}")
        if self.layer_types is None:
            return tuple(window if layer >= first_sliding else None for layer in range(self.num_hidden_layers))
        if len(self.layer_types) != self.num_hidden_layers:
            raise CheckpointError(
                f"config.json: layer_types needs {self.num_hidden_layers} entries, one for each layer"
            )
        if window is None and "sliding_attention" in self.layer_types:
            raise CheckpointError("config.json: layer_types has sliding_attention, but no sliding_window is in use")
        return tuple(window if kind == "sliding_attention" else None for kind in self.layer_types)


class Mistral(_Windowed, kw_only=True):
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072

    def config(self) -> DecoderConfig:
        return replace(super().config(), windows=self.windows(self.sliding_window, 0))


class Qwen2(_Windowed, kw_only=True):
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28
    eos_token_id: TokenIds = None

    def config(self) -> DecoderConfig:
        window = self.sliding_window if self.use_sliding_window else None
        return replace(super().config(), windows=self.windows(window, self.max_window_layers), qkv_bias=True)


class Qwen3(Qwen2, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = False

    def config(self) -> DecoderConfig:
        return replace(super().config(), qk_norm=True, qkv_bias=self.attention_bias, output_bias=self.attention_bias)
