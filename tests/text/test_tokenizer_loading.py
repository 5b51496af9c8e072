import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from inflight_preprocessing import (
    TokenizerError,
    encode,
    load_tokenizer,
    named_token_id,
    pack_words,
    render_chat,
    unpack_words,
)
from vocabularies import byte_level_tokenizer, sentencepiece_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Hello world", " a  1234 x\n\n  12", "鑫🙂é e\u0301", "<s>[INST] hi</s>x <|endoftext|> y", "<tool> z", " ", ""]


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    return sentencepiece_tokenizer(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "tokenizer")


def change_settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_ids_equal_transformers(location):
    tokenizer, reference = load_tokenizer(location), AutoTokenizer.from_pretrained(location)
    for special in (True, False):
        assert encode(tokenizer, TEXTS, special) == reference(TEXTS, add_special_tokens=special).input_ids
    assert named_token_id(location, tokenizer, "eos_token") in (reference.eos_token_id, None)


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2", "EleutherAI/pythia-14m", "google/flan-t5-small"])
def test_hub_tokenizers_give_the_ids_of_transformers(name):
    assert_ids_equal_transformers(name)


def test_byte_level_tokenizer_gives_the_ids_of_transformers(tmp_path):
    assert_ids_equal_transformers(byte_level_tokenizer(tmp_path))


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_llama_2_file_gives_the_ids_of_transformers(folder, settings, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    path = str(folder / "tokenizer.json")
    old = Tokenizer.from_file(path)
    old.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    old.pre_tokenizer = None
    old.save(path)
    change_settings(folder, **settings)
    assert_ids_equal_transformers(folder)


def test_tokens_listed_only_in_the_settings_are_added(folder):
    size = load_tokenizer(folder).get_vocab_size()
    change_settings(folder, added_tokens_decoder={size: {"content": "<tool>", "special": True, "normalized": False}})
    assert_ids_equal_transformers(folder)
    assert size in encode(load_tokenizer(folder), ["<tool>"])[0]


def test_a_sentencepiece_model_alone_is_converted(folder):
    (folder / "tokenizer.json").unlink()
    assert_ids_equal_transformers(folder)


def test_saved_padding_and_truncation_are_dropped(folder):
    texts = ["The quick brown fox", "The"]
    expected = encode(load_tokenizer(folder), texts)
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_padding(length=3)
    saved.enable_truncation(3)
    saved.save(str(folder / "tokenizer.json"))
    assert encode(load_tokenizer(folder), texts) == expected


def test_loading_imports_neither_torch_nor_transformers(llama_folder):
    code = (
        "import sys, inflight_preprocessing as pre, inflight_postprocessing, inflight.triton.launcher, inflight.cli;"
        "pre.load_tokenizer(sys.argv[1]); print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, llama_folder], text=True).strip() == "set()"


def test_a_missing_or_damaged_tokenizer_is_named(folder, tmp_path):
    with pytest.raises(TokenizerError, match="has no tokenizer"):
        load_tokenizer(tmp_path)
    with pytest.raises(TokenizerError, match="is not a folder"):
        load_tokenizer(tmp_path / "absent")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(TokenizerError, match=r"cannot read .*tokenizer\.json"):
        load_tokenizer(folder)


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "vocab.txt").write_text("a\n")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(TokenizerError):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_chat_prompt_has_exactly_one_bos(folder):
    change_settings(folder, chat_template="{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    [ids] = encode(load_tokenizer(folder), [render_chat(folder, [{"role": "user", "content": "Hello"}])], False)
    assert ids.count(1) == 1 == ids[0]


def test_chat_template_asks_for_the_assistant():
    assert render_chat(SMOL, [{"role": "user", "content": "Hi"}]).endswith("Hi<|im_end|>\n<|im_start|>assistant\n")


def test_a_missing_chat_template_is_named(llama_folder):
    with pytest.raises(TokenizerError, match="no chat template"):
        render_chat(llama_folder, [{"role": "user", "content": "Hi"}])


def test_word_lists_have_the_layout_of_tensorrt_llm():
    words = ((11, 12), (40,), (7, 8, 9))
    packed = pack_words([words, [()]])
    assert packed.tolist() == [[[11, 12, 40, 7, 8, 9], [2, 3, 6, -1, -1, -1]], [[0] * 6, [-1] * 6]]
    assert [unpack_words(row) for row in packed] == [words, ()]


@pytest.mark.parametrize("offsets", [[2, 1], [3, -1], [-2, -1]])
def test_bad_word_offsets_are_refused(offsets):
    with pytest.raises(ValueError, match="offsets"):
        unpack_words(np.array([[5, 6], offsets]))
