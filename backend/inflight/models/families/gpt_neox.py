"""GPT-NeoX and Pythia."""

from inflight.models.config import DecoderConfig, activation_named, head_size
from inflight.models.families.family import WeightMap
from inflight.models.rope import RopeSettings
from inflight.models.settings import Count, Positive, TokenIds

WEIGHTS = WeightMap(
    base="gpt_neox.",
    embedding="gpt_neox.embed_in",
    final_norm="gpt_neox.final_layer_norm",
    head=("embed_out", "lm_head"),
    layer="gpt_neox.layers.{}.",
    attention_norm="input_layernorm",
    attention="attention",
    qkv=("attention.query_key_value",),
    output="attention.dense",
    mlp_norm="post_attention_layernorm",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
    qkv_by_head=True,
    buffers=(".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"),
)


class GptNeox(RopeSettings, kw_only=True):
    vocab_size: Count = 50432
    hidden_size: Count = 6144
    intermediate_size: Count = 24576
    num_hidden_layers: Count = 44
    num_attention_heads: Count = 64
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-5
    rotary_emb_base: Positive = 10000.0
    rotary_pct: Positive = 0.25
    use_parallel_residual: bool = True
    attention_bias: bool = True
    tie_word_embeddings: bool = False
    eos_token_id: TokenIds = 2

    def config(self) -> DecoderConfig:
        head_dim = head_size(self.hidden_size, self.num_attention_heads)
        return DecoderConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            num_layers=self.num_hidden_layers,
            max_positions=self.max_position_embeddings,
            tied_head=self.tie_word_embeddings,
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_dim=head_dim,
            attention_scales=(head_dim**-0.5,) * self.num_hidden_layers,
            windows=(None,) * self.num_hidden_layers,
            rope=self.rope(head_dim, self.rotary_emb_base, self.rotary_pct),
            intermediate_size=self.intermediate_size,
            activation=activation_named("hidden_act", self.hidden_act),
            gated=False,
            norm_eps=self.layer_norm_eps,
            centered_norm=True,
            parallel_residual=self.use_parallel_residual,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            mlp_bias=True,
        )
