"""What loads, and what a user is told about what does not."""

import codecs
import json
import logging
import shutil

import msgspec
import pytest
import torch
from decoding import Driver, assert_matches_transformers, edit_json, edited_tensors, load, our_logits, random_tokens

from checkpoints import FAMILIES, tiny_checkpoint, tiny_model
from inflight.errors import CheckpointError, OptionError
from inflight.models import families
from inflight.models.loader import choose_dtype
from inflight.ops.reference import ReferenceOps
from inflight.options import EngineOptions


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint("llama", tmp_path / "model")


def test_every_family_has_a_tiny_checkpoint():
    assert set(FAMILIES) == set(families.FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_equal_those_of_transformers(family):
    from transformers import AutoConfig

    settings = families.FAMILIES[family].settings
    theirs = msgspec.convert(json.loads(AutoConfig.for_model(family).to_json_string(use_diff=False)), settings)
    assert settings().config() == theirs.config()
    assert settings().eos_token_id == theirs.eos_token_id


def test_shards(tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path, max_shard_size="300KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_matches_transformers(tmp_path)
    shards[1].unlink()
    with pytest.raises(CheckpointError, match=f"lacks {shards[1].name}"):
        load(tmp_path)
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"x": "../other.safetensors"})
    with pytest.raises(CheckpointError, match="outside the checkpoint"):
        load(tmp_path)


@pytest.mark.parametrize("stored", ["embedding", "head", "both"])
def test_tied_embeddings_are_held_once(tmp_path, stored):
    folder, sequences = tiny_checkpoint("qwen3", tmp_path), random_tokens([9])
    expected = our_logits(load(folder), sequences)
    with edited_tensors(folder) as tensors:
        if stored != "embedding":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if stored == "head":
            del tensors["model.embed_tokens.weight"]

    class Unpacked(ReferenceOps):
        def prepare_weight(self, weight):
            return weight

    assert torch.equal(our_logits(load(folder), sequences), expected)
    model = load(folder, ops=Unpacked(torch.device("cpu"), torch.float32))
    assert model.head.data.data_ptr() == model.embedding.data_ptr()
    assert model.weight_bytes == 4 * (tiny_model("qwen3").num_parameters() + 20 * 128)


def test_a_stored_head_that_differs_wins_over_tying(folder):
    sequences = random_tokens([9])
    expected = our_logits(load(folder), sequences)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert torch.equal(our_logits(load(folder), sequences), expected)


def test_bom_and_crlf(folder):
    expected = load(folder).config
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load(folder).config == expected


def test_eos_ids_come_from_the_generation_config_first(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9, 7, 300])
    assert load(folder).config.eos_ids == (7, 9)
    edit_json(folder / "generation_config.json", eos_token_id=...)
    assert load(folder).config.eos_ids == (2,)
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=None)
    assert load(folder).config.eos_ids == ()


@pytest.mark.parametrize(
    ("asked", "config", "device", "expected"),
    [
        ("auto", {"dtype": "float16"}, "cpu", torch.float32),
        ("auto", {"dtype": "float16"}, "cuda", torch.float16),
        ("auto", {"torch_dtype": "float16"}, "cuda", torch.float16),
        ("auto", {"dtype": "float32"}, "cuda", torch.bfloat16),
        ("auto", {}, "cuda", torch.bfloat16),
        ("bfloat16", {"dtype": "float16"}, "cpu", torch.bfloat16),
    ],
)
def test_dtype(asked, config, device, expected):
    assert choose_dtype(EngineOptions(engine_dir="", dtype=asked), config, torch.device(device)) == expected


def test_max_seq_len_with_learned_positions(tmp_path):
    folder = tiny_checkpoint("gpt2", tmp_path)
    assert_matches_transformers(folder, [20], max_seq_len=20)
    with pytest.raises(OptionError, match=r"max_seq_len is 513.*512"):
        load(folder, max_seq_len=513)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, "lacks tensor"),
        ("lm_head.weight", None, "lacks tensor"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(128), "does not account for"),
        ("model.layers.2.input_layernorm.weight", torch.ones(128), "does not account for"),
        ("model.layers.0.self_attn.k_proj.weight", torch.ones(128, 128), r"\[128, 128\].*\[64, 128\]"),
        ("model.norm.weight", torch.ones(1), r"\[1\].*\[128\]"),
        ("model.layers.0.self_attn.o_proj.weight", torch.ones(128, 128, dtype=torch.int8), "type I8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, name, value, message):
    with edited_tensors(folder) as tensors:
        tensors.pop(name) if value is None else tensors.update({name: value})
    with pytest.raises(CheckpointError, match=message) as raised:
        load(folder)
    assert name in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "'custom' is not supported.*never run"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"rope_scaling": {"type": "mrope"}}, "rope_scaling.*mrope"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor"),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}}, "16 numbers"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "each type of layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types needs 2"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_an_unsupported_setting_is_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"rank0.engine": "", "config.json": '{"pretrained_config": {}}'}, "TensorRT engine.*Hugging Face checkpoint"),
        ({"rank0.safetensors": "", "config.json": '{"architecture": ""}'}, "converted for TensorRT-LLM"),
        ({"pytorch_model.bin": "", "config.json": '{"model_type": "llama"}'}, "save_pretrained"),
        ({"model-Q4_K_M.gguf": ""}, "GGUF.*safetensors"),
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, "adapter"),
        ({"config.json": '{"model_type": "llama"}'}, "neither model.safetensors"),
        ({"config.json": '{"model_type": '}, r"Cannot read .*config\.json"),
        ({"config.json": "[]"}, r"config\.json: Expected `object`"),
        ({}, r"no config\.json"),
    ],
)
def test_a_folder_of_another_kind(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(CheckpointError, match=r"absent' does not exist\. Give a Hugging Face checkpoint"):
        load(tmp_path / "absent")
    (tmp_path / "model.gguf").touch()
    with pytest.raises(CheckpointError, match="GGUF"):
        load(tmp_path / "model.gguf")


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is cut short.*Download it again"):
        load(folder)


def test_the_model_outlives_its_files_and_the_load_is_logged(folder, caplog):
    with caplog.at_level(logging.INFO, "inflight"):
        model = load(folder)
    expected = our_logits(model, random_tokens([9]))
    (folder / "model.safetensors").write_bytes(b"")
    shutil.rmtree(folder)
    assert torch.equal(our_logits(model, random_tokens([9])), expected)
    assert "GiB of weights" in caplog.text


@pytest.mark.parametrize("tied", [False, True])
def test_random_weights_are_seeded_and_give_varied_tokens_through_32_layers(tmp_path, tied):
    sizes = {"vocab_size": 4000, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    edit_json(tmp_path / "config.json", model_type="llama", tie_word_embeddings=tied, **sizes)
    model = load(tmp_path, load_format="random")
    assert model.config.num_layers == 32
    assert torch.equal(model.embedding, load(tmp_path, load_format="random").embedding)
    tokens = random_tokens([32])[0]
    driver = Driver(model, [tokens], room=48)
    while len(tokens) < 48:
        logits = model.logits(driver.step({0: len(tokens) - driver.done[0]})[0][-1:])
        assert 0.1 < logits.std() < 10
        tokens.append(int(logits.argmax()))
    assert len(set(tokens[32:])) >= 12
