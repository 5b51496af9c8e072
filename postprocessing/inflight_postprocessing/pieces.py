"""The bytes that each token adds to a text."""

import functools
import re

from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"
_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others as the code points from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Pieces(dict[int, bytes]):
    """Maps a token id to its bytes in the middle of a text. Each is learnt from the tokenizer on first use."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._decode = functools.partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        # Behind a plain word, a decoder applies none of its rules for the start of a text.
        words = (token for token in range(tokenizer.get_vocab_size()) if tokenizer.decode([token]).isalnum())
        self._word = [next(words, 0)]
        self._word_length = len(self._decode(self._word))

    def __missing__(self, token: int) -> bytes:
        spelling = self._tokenizer.id_to_token(token)
        if spelling is None:  # a model's embedding may have more rows than its tokenizer has tokens
            return b""
        piece = self[token] = _to_bytes(self._decode([*self._word, token])[self._word_length :], spelling)
        return piece

    def opening(self, token: int) -> bytes:
        """The token's bytes at the start of a text, where SentencePiece drops a space."""
        return _to_bytes(self._decode([token]), self._tokenizer.id_to_token(token) or "")


def _to_bytes(text: str, spelling: str) -> bytes:
    """Recovers, from how the vocabulary spells a token, the parts of characters that decoding replaced."""
    if _REPLACEMENT in text:
        if match := _FALLBACK_TOKEN.fullmatch(spelling):
            return bytes.fromhex(match[1])
        if all(letter in _BYTE_OF for letter in spelling):
            return bytes(_BYTE_OF[letter] for letter in spelling)
    return text.encode()


@functools.lru_cache(maxsize=16)
def pieces_of(tokenizer: Tokenizer, skip_special_tokens: bool) -> Pieces:
    return Pieces(tokenizer, skip_special_tokens)
