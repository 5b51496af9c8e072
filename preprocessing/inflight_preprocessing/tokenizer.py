"""Loads a checkpoint's tokenizer so that it gives transformers' ids, for the usual classes without importing it."""

import json
import os
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors

from inflight_preprocessing.files import TokenizerError, load_with_transformers, tokenizer_folder

# For any other class, transformers is asked what it makes of tokenizer.json, unless that would take remote code.
_KNOWN_CLASSES = (
    "",
    "PreTrainedTokenizer",
    "TokenizersBackend",
    "LlamaTokenizer",
    "GPT2Tokenizer",
    "GPTNeoXTokenizer",
    "Qwen2Tokenizer",
)
_IGNORE_THE_CLASS = ("mistral", "mixtral")  # model types for which transformers takes tokenizer.json as it is
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Tokenizer:
    """Loads the tokenizer of a folder or a hub name. It neither pads nor truncates."""
    folder = tokenizer_folder(name_or_folder)
    settings = _read_settings(folder)
    if (folder / "tokenizer.json").is_file() and (_class_name(settings) in _KNOWN_CLASSES or "auto_map" in settings):
        tokenizer = _load_directly(folder, settings)
    else:
        tokenizer = load_with_transformers(folder).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def encode(tokenizer: Tokenizer, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
    """The ids of each text. Other threads run meanwhile."""
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]


def named_token_id(name_or_folder: str | os.PathLike[str], tokenizer: Tokenizer, name: str) -> int | None:
    """The id of the token that the tokenizer's settings call `name`, such as "eos_token"."""
    token = _read_settings(tokenizer_folder(name_or_folder)).get(name)
    return tokenizer.token_to_id(_content(token)) if token else None


def _load_directly(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises a bare Exception
        raise TokenizerError(f"cannot read {path}: {error}") from error
    _add_tokens(tokenizer, settings)
    if _read_json(folder / "config.json").get("model_type") not in _IGNORE_THE_CLASS:
        _apply_class(tokenizer, settings)
    return tokenizer


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, TypeError, ValueError) as error:
        raise TokenizerError(f"cannot read {path}: {error}") from error


def _read_settings(folder: Path) -> dict[str, Any]:
    return _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")


def _class_name(settings: dict[str, Any]) -> str:
    return (settings.get("tokenizer_class") or "").removesuffix("Fast")


def _content(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def _add_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Adds the tokens that only tokenizer_config.json lists, as fine-tuned checkpoints often have."""
    listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    tokenizer.add_tokens(
        [AddedToken(t["content"], **{flag: t[flag] for flag in flags if flag in t}) for _, t in listed]
    )

    named = [settings.get(key) for key in _NAMED_TOKENS]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key) or []
        named += extra.values() if isinstance(extra, dict) else extra
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    contents = [_content(token) for token in named if token]
    tokenizer.add_special_tokens([content for content in contents if content not in added])


def _apply_class(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Makes the changes with which transformers' tokenizer classes override tokenizer.json."""
    name = _class_name(settings)
    prefix_space = settings.get("add_prefix_space")
    if name == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif name in ("GPT2Tokenizer", "GPTNeoXTokenizer"):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
        if name == "GPTNeoXTokenizer":
            tokenizer.post_processor = processors.ByteLevel()
