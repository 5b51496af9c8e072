"""Logits in float32 on the CPU equal transformers', for every family and setting."""

import json

import pytest
import torch
from decoding import (
    Driver,
    assert_matches_transformers,
    edit_json,
    load,
    our_logits,
    random_tokens,
    reference_logits,
    reference_model,
    relative_error,
)

from checkpoints import FAMILIES, tiny_checkpoint
from inflight.errors import OptionError

VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"head_dim": 64, "hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 200, "activation_function": "relu"}),
    ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False, "n_head": 4}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"}),
    ("gpt_neox", {"rotary_pct": 1.0, "rotary_emb_base": 500, "tie_word_embeddings": True}),
]

LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 80,
    "short_factor": [1 + i / 20 for i in range(16)],
    "long_factor": [1 + i / 2 for i in range(16)],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    YARN,
    YARN | {"attention_factor": 0.8, "beta_fast": 8, "beta_slow": 2, "truncate": False},
    YARN | {"mscale": 0.9, "mscale_all_dim": 0.5},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    LONGROPE,
    LONGROPE | {"factor": 2.0},
]


@pytest.mark.parametrize(("family", "overrides"), VARIANTS)
def test_family(tmp_path, family, overrides):
    assert_matches_transformers(tiny_checkpoint(family, tmp_path, **overrides))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_checkpoint(name):
    sequences = random_tokens([24, 5])
    expected = reference_logits(reference_model(name), sequences)
    assert relative_error(our_logits(load(name), sequences, chunk=16, decodes=1), expected) < 1e-4


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_rope_in_both_spellings(tmp_path, rope):
    tiny_checkpoint("llama", tmp_path, rope_parameters=rope | {"rope_theta": 2000.0})
    assert "rope_scaling" not in json.loads((tmp_path / "config.json").read_text())
    assert_matches_transformers(tmp_path)
    old = {"type" if key == "rope_type" else key: value for key, value in rope.items()}
    edit_json(tmp_path / "config.json", rope_parameters=..., rope_scaling=old, rope_theta=2000)
    assert_matches_transformers(tmp_path)


def test_scaled_partial_rope(tmp_path):
    assert_matches_transformers(
        tiny_checkpoint("gpt_neox", tmp_path, rope_parameters=YARN | {"partial_rotary_factor": 0.5})
    )


@pytest.mark.parametrize(
    ("rope", "trained", "default", "longest"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, 80, 80, 160),
        (LONGROPE, 160, 80, 160),
        ({"rope_type": "linear", "factor": 2.0}, 80, 80, 160),
        (YARN | {"original_max_position_embeddings": 40}, 40, 160, 160),
    ],
)
def test_stretched_rope_equals_transformers_on_a_sequence_of_max_seq_len(tmp_path, rope, trained, default, longest):
    tiny_checkpoint("llama", tmp_path, rope_parameters=rope, max_position_embeddings=trained)
    assert load(tmp_path).config.max_positions == default
    assert_matches_transformers(tmp_path, [default])
    assert_matches_transformers(tmp_path, [130], max_seq_len=130)
    with pytest.raises(OptionError, match=f"max_seq_len is {longest + 1}.*{longest}"):
        load(tmp_path, max_seq_len=longest + 1)


def test_max_attention_window_size_only_narrows(tmp_path):
    wide = tiny_checkpoint("mistral", tmp_path / "wide")
    narrow = tiny_checkpoint("mistral", tmp_path / "narrow", sliding_window=7)
    sequences = random_tokens([50])
    expected = reference_logits(reference_model(narrow), sequences)
    assert relative_error(our_logits(load(wide, max_attention_window_size=7), sequences), expected) < 1e-5
    assert load(tiny_checkpoint("qwen2", tmp_path / "mixed"), max_attention_window_size=30).config.windows == (30, 24)


@pytest.mark.parametrize("quantization", ["auto", "fp8"])
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_outputs_pick_rows_and_the_cache_is_written_regardless(tmp_path, family, quantization):
    model = load(tiny_checkpoint(family, tmp_path), quantization=quantization)
    every, some = (Driver(model, random_tokens([20, 12])) for _ in range(2))
    every.step({0: 10, 1: 4})
    nothing, _ = some.step({0: 10, 1: 4}, outputs=[])
    assert model.logits(nothing).shape == (0, 300)
    torch.testing.assert_close(some.step({0: 10, 1: 1}, outputs=[10, 0])[0], every.step({0: 10, 1: 1})[0][[10, 0]])


def test_logits_are_a_view_of_a_padded_product(tmp_path):
    model = load(tiny_checkpoint("gpt2", tmp_path), quantization="fp8")
    logits = model.logits(torch.ones(3, 128))
    assert (logits.shape, logits.stride()) == ((3, 300), (320, 1))
    assert model.head.scale is None
