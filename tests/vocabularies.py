"""Small trained tokenizers. Their corpus is ASCII, so every other character takes one token for each byte."""

import io
import json
from pathlib import Path

CORPUS = ["The quick brown fox jumps over lazy dogs, and then it rests.", "Is it so? yes\nHello world"] * 50


def sentencepiece_tokenizer(folder):
    """As Llama 2 ships it: byte fallback, a BOS, and a space before the first word."""
    import sentencepiece
    from transformers import LlamaTokenizer

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    return folder


def byte_level_tokenizer(folder):
    """As GPT-2 and Llama 3 ship it."""
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, vocab_size=360, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


TOKENIZERS = {"sentencepiece": sentencepiece_tokenizer, "byte_level": byte_level_tokenizer}
