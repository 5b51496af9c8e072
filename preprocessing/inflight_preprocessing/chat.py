"""Chat templates."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from inflight_preprocessing.files import TokenizerError, load_with_transformers, tokenizer_folder


def render_chat(name_or_folder: str | os.PathLike[str], messages: Sequence[Mapping[str, Any]]) -> str:
    """The prompt that asks for the assistant's next message.

    It already holds the special tokens that the model expects, so encode it with `add_special_tokens=False`.
    """
    from jinja2 import TemplateError

    tokenizer = load_with_transformers(tokenizer_folder(name_or_folder))
    if not tokenizer.chat_template:
        raise TokenizerError(f"{name_or_folder} has no chat template")
    try:
        return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)
    except (TemplateError, TypeError, ValueError) as error:
        raise TokenizerError(f"the chat template of {name_or_folder} refused the messages: {error}") from error
