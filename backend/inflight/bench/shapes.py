"""Folders that describe a well-known model without its weights."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

_LLAMA_3: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _LLAMA_3
    | {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "rope_scaling": _LLAMA_3_ROPE | {"factor": 8.0},
    },
    "llama-3.2-1b": _LLAMA_3
    | {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "rope_scaling": _LLAMA_3_ROPE | {"factor": 32.0},
        "tie_word_embeddings": True,
    },
    "qwen2.5-7b": {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "torch_dtype": "bfloat16",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 1000000.0,
    },
    "tiny": _LLAMA_3
    | {
        "vocab_size": 1024,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 8192,
    },
}

_SPACE, _NEWLINE = "Ġ", "Ċ"  # as byte-level vocabularies spell them


def write_shape(name: str, folder: Path) -> Path:
    """Writes config.json and a made-up tokenizer, for `load_format: random`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name], indent=2), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}), "utf-8")
    _write_tokenizer(SHAPES[name]["vocab_size"], folder / "tokenizer.json")
    return folder


def _write_tokenizer(size: int, path: Path) -> None:
    """A byte-level BPE of printable ASCII and the words " a", " b", ... " aa", ... It has no special tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    characters = [_SPACE, _NEWLINE, *map(chr, range(33, 127))]
    spellings = (letters for n in itertools.count(1) for letters in itertools.product(string.ascii_lowercase, repeat=n))
    words = [_SPACE + "".join(letters) for letters in itertools.islice(spellings, size - len(characters))]
    vocabulary = {token: index for index, token in enumerate(characters + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(path), pretty=False)
