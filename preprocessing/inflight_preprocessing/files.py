"""Finds a tokenizer's files, in a folder or on the hub."""

import functools
import os
from pathlib import Path
from typing import Any

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class TokenizerError(ValueError):
    """A tokenizer or its chat template is missing or cannot be used."""


def tokenizer_folder(name_or_folder: str | os.PathLike[str]) -> Path:
    """The folder that holds the tokenizer. For a hub name, only the tokenizer's files are downloaded."""
    folder = Path(name_or_folder).expanduser()
    if not folder.is_dir():
        folder = _download(os.fspath(name_or_folder))
    if not any((folder / name).is_file() for name in VOCABULARIES):
        raise TokenizerError(f"{name_or_folder} has no tokenizer: it holds none of {', '.join(VOCABULARIES)}")
    return folder


@functools.cache
def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):  # these files are small, and a bar would clutter a server's log
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    patterns = [*VOCABULARIES, *_SETTINGS, "merges.txt", "chat_template.jinja"]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=NoBar))
    except Exception as error:  # the hub client's errors share no base class
        raise TokenizerError(f"the tokenizer {name!r} is not a folder, and the hub did not give it: {error}") from error


@functools.lru_cache(maxsize=4)
def load_with_transformers(folder: Path) -> Any:
    """transformers' own tokenizer. The import takes seconds, so this is for what `tokenizers` alone cannot do."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each vocabulary format fails in its own way
        raise TokenizerError(f"cannot load the tokenizer in {folder}: {error}") from error
