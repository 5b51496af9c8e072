"""Tiny random checkpoints, written by transformers."""

import copy
from pathlib import Path

import torch

_SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_CONFIGS = {
    "llama": _SIZES | {"num_key_value_heads": 2},
    "mistral": _SIZES | {"num_key_value_heads": 1, "sliding_window": 24},
    "qwen2": _SIZES
    | {"num_key_value_heads": 2, "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": _SIZES | {"num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True},
    "gpt2": {
        "vocab_size": 300,
        "n_embd": 128,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "gpt_neox": _SIZES,
}
FAMILIES = tuple(_CONFIGS)


def tiny_model(family, **config_overrides):
    """A float32 transformers model with 300 tokens and 512 positions, whose every parameter affects its output."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **copy.deepcopy(_CONFIGS[family] | config_overrides))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.05, generator=generator)
            elif parameter.ndim == 1:
                parameter.normal_(1, 0.2, generator=generator)
            else:
                parameter.normal_(0, 1.4 * config.hidden_size**-0.5, generator=generator)
    return model


def tiny_checkpoint(family, folder, **config_overrides):
    """Saves `tiny_model` in `folder`, without a tokenizer."""
    tiny_model(family, **config_overrides).save_pretrained(folder)
    return Path(folder)
