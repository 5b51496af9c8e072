"""Loads a checkpoint's tokenizer so that it gives transformers' ids, without importing transformers."""

import json
import os
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors

from inflight_preprocessing.files import TokenizerError, load_with_transformers, tokenizer_folder

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Tokenizer:
    """Loads the tokenizer of a folder or a hub name. It neither pads nor truncates."""
    folder = tokenizer_folder(name_or_folder)
    if (folder / "tokenizer.json").is_file():
        tokenizer = _load_directly(folder)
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


def _load_directly(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises a bare Exception
        raise TokenizerError(f"cannot read {path}: {error}") from error
    settings = _read_settings(folder)
    _add_tokens(tokenizer, settings)
    _apply_class(tokenizer, settings)
    return tokenizer


def _read_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        try:
            settings |= json.loads(path.read_bytes()) if path.is_file() else {}
        except (OSError, TypeError, ValueError) as error:
            raise TokenizerError(f"cannot read {path}: {error}") from error
    return settings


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
    name = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    prefix_space = settings.get("add_prefix_space")
    if name == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif name in ("GPT2Tokenizer", "GPTNeoXTokenizer"):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
        if name == "GPTNeoXTokenizer":
            tokenizer.post_processor = processors.ByteLevel()
