"""GPT-2."""

import msgspec

from inflight.errors import CheckpointError
from inflight.models.config import DecoderConfig, activation_named, head_size
from inflight.models.families.family import WeightMap
from inflight.models.settings import Count, Positive, TokenIds

WEIGHTS = WeightMap(
    base="transformer.",
    embedding="transformer.wte",
    positions="transformer.wpe",
    final_norm="transformer.ln_f",
    layer="transformer.h.{}.",
    attention_norm="ln_1",
    attention="attn",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    transposed=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
)


class Gpt2(msgspec.Struct, kw_only=True):
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    tie_word_embeddings: bool = True
    eos_token_id: TokenIds = 50256

    def config(self) -> DecoderConfig:
        if self.add_cross_attention:
            raise CheckpointError("config.json: add_cross_attention is not supported")
        head_dim = head_size(self.n_embd, self.n_head)
        scale = head_dim**-0.5 if self.scale_attn_weights else 1.0
        divisors = range(1, self.n_layer + 1) if self.scale_attn_by_inverse_layer_idx else [1] * self.n_layer
        return DecoderConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.n_embd,
            num_layers=self.n_layer,
            max_positions=self.n_positions,
            tied_head=self.tie_word_embeddings,
            heads=self.n_head,
            kv_heads=self.n_head,
            head_dim=head_dim,
            attention_scales=tuple(scale / divisor for divisor in divisors),
            windows=(None,) * self.n_layer,
            intermediate_size=self.n_inner or 4 * self.n_embd,
            activation=activation_named("activation_function", self.activation_function),
            gated=False,
            norm_eps=self.layer_norm_epsilon,
            centered_norm=True,
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
        )
