"""Text to token ids: tokenizers, chat templates, word lists and bias."""

from inflight_preprocessing.bias import bias_of_words
from inflight_preprocessing.chat import render_chat
from inflight_preprocessing.files import TokenizerError
from inflight_preprocessing.tokenizer import encode, load_tokenizer, named_token_id
from inflight_preprocessing.words import pack_words, unpack_words

__all__ = [
    "TokenizerError",
    "bias_of_words",
    "encode",
    "load_tokenizer",
    "named_token_id",
    "pack_words",
    "render_chat",
    "unpack_words",
]
