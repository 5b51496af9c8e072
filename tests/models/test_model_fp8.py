"""FP8 made at load and read from checkpoints, and the KV scales."""

import pytest
import torch
from decoding import (
    edit_json,
    edited_tensors,
    load,
    our_logits,
    random_tokens,
    reference_logits,
    reference_model,
    relative_error,
)

from checkpoints import FAMILIES, tiny_checkpoint
from inflight.errors import CheckpointError
from inflight.ops.reference import ReferenceOps
from inflight.ops.types import FP8


class RecordingOps(ReferenceOps):
    """Keeps the weights as the loader hands them over: qkv, output, up and down of each layer, then the head."""

    def __init__(self):
        super().__init__(torch.device("cpu"), torch.float32)
        self.weights = []

    def prepare_weight(self, weight):
        self.weights.append(weight)
        return weight

    def quantized(self):
        return [weight.data.dtype == FP8 for weight in self.weights]


def compressed_tensors(weights, inputs, **more):
    eight = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {"targets": ["Linear"], "weights": eight | weights, "input_activations": inputs and eight | inputs}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"g": group}, **more}


DYNAMIC = compressed_tensors({"strategy": "channel"}, {"strategy": "token", "dynamic": True})
STATIC = compressed_tensors({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False})


def store_as_fp8(folder, scale_shape, ignored=("lm_head",), static=False):
    """Rewrites the checkpoint as a quantizer would. Returns the matrices that it then stands for."""
    with edited_tensors(folder) as tensors:
        meant = dict(tensors)
        for name, matrix in list(tensors.items()):
            if name.endswith(("proj.weight", "head.weight")) and not any(part in name for part in ignored):
                scale = (matrix.abs().amax(1, keepdim=True) if -1 in scale_shape else matrix.abs().max()) / 448
                tensors[name], tensors[f"{name}_scale"] = (matrix / scale).to(FP8), scale.reshape(scale_shape)
                meant[name] = tensors[name].float() * scale
                if static:
                    tensors[name.replace("weight", "input_scale")] = torch.tensor(0.1)
    return meant


@pytest.mark.parametrize("family", FAMILIES)
def test_made_at_load(tmp_path, family):
    folder, sequences, ops = tiny_checkpoint(family, tmp_path), random_tokens([60]), RecordingOps()
    model = load(folder, ops=ops, quantization="fp8", kv_cache_dtype="fp8")
    assert ops.quantized() == [True] * 8 + [False]
    assert all((weight.data.float().abs().amax(1) == 448).all() for weight in ops.weights[:8])
    assert relative_error(our_logits(model, sequences), reference_logits(reference_model(folder), sequences)) < 0.25
    assert model.weight_bytes < 0.7 * load(folder).weight_bytes


def test_a_layer_that_an_fp8_product_cannot_take_stays_as_it_is(tmp_path):
    folder, sequences, ops = tiny_checkpoint("gpt2", tmp_path, n_inner=200), random_tokens([30]), RecordingOps()
    model = load(folder, ops=ops, quantization="fp8")
    assert ops.quantized()[:4] == [True, True, False, False]
    assert relative_error(our_logits(model, sequences), reference_logits(reference_model(folder), sequences)) < 0.15


@pytest.mark.parametrize(
    ("file", "settings", "scale_shape", "static"),
    [
        ("config.json", {"quantization_config": DYNAMIC}, (-1, 1), False),
        ("config.json", {"compression_config": STATIC}, (1,), True),
        ("config.json", {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}, (), True),
        ("config.json", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}, (), True),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}, (), True),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}, (-1,), False),
    ],
)
def test_read_from_a_checkpoint(tmp_path, file, settings, scale_shape, static):
    folder, sequences, ops = tiny_checkpoint("qwen2", tmp_path), random_tokens([40]), RecordingOps()
    reference = reference_model(folder)
    meant = store_as_fp8(folder, scale_shape, static=static)
    edit_json(folder / file, **settings)
    model = load(folder, ops=ops)
    assert ops.quantized() == [True] * 8 + [False]
    qkv = torch.cat([meant[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv"])
    assert torch.equal(ops.weights[0].data.float() * ops.weights[0].scale[:, None], qkv)
    reference.load_state_dict(meant)
    assert relative_error(our_logits(model, sequences), reference_logits(reference, sequences)) < 0.17


def test_ignored_modules_and_the_head_are_not_fp8(tmp_path):
    folder, ops = tiny_checkpoint("llama", tmp_path), RecordingOps()
    meant = store_as_fp8(folder, (-1, 1), ignored=("0.mlp.down_proj", "1.self_attn.k_proj"))
    edit_json(folder / "config.json", quantization_config=DYNAMIC)
    load(folder, ops=ops, quantization="fp8")
    assert ops.quantized() == [True, True, True, False, False, True, True, True, False]
    assert torch.equal(ops.weights[4].data[:128], meant["model.layers.1.self_attn.q_proj.weight"])
    assert torch.equal(ops.weights[8].data[:300], meant["lm_head.weight"])


@pytest.mark.parametrize(
    ("scale", "message"), [(None, "lacks"), (torch.ones(2, 2), "4 scales"), (torch.tensor(torch.nan), "not finite")]
)
def test_a_wrong_scale_is_named(tmp_path, scale, message):
    folder, name = tiny_checkpoint("llama", tmp_path), "model.layers.1.mlp.up_proj.weight_scale"
    store_as_fp8(folder, ())
    with edited_tensors(folder) as tensors:
        tensors.pop(name) if scale is None else tensors.update({name: scale})
    with pytest.raises(CheckpointError, match=message) as raised:
        load(folder)
    assert name in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quant_method 'awq'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo 'NVFP4'"),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "INT8"}, "kv_cache_quant_algo"),
        (compressed_tensors({"type": "int"}, {}), "type 'int'"),
        (compressed_tensors({"num_bits": 4}, {}), "num_bits 4"),
        (compressed_tensors({"strategy": "block"}, {}), "strategy 'block'"),
        (compressed_tensors({"strategy": "channel"}, None), "without input_activations"),
        (DYNAMIC | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (DYNAMIC | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (DYNAMIC | {"kv_cache_scheme": {"type": "int"}}, "kv_cache_scheme: type 'int'"),
        ("fp8", "must be an object"),
    ],
)
def test_an_unknown_scheme_is_named(tmp_path, settings, message):
    edit_json(tmp_path / "config.json", model_type="llama", quantization_config=settings)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("spelling", ["{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale"])
def test_stored_kv_scales_serve_an_fp8_cache_only(tmp_path, spelling):
    folder = tiny_checkpoint("llama", tmp_path)
    own = load(folder, quantization="fp8", kv_cache_dtype="fp8").layers
    with edited_tensors(folder) as tensors:
        for part, scale in (("k", 0.25), ("v", 0.5)):
            tensors["model.layers.0.self_attn." + spelling.format(part)] = torch.tensor([scale])
    first, second = (layer.attention for layer in load(folder, quantization="fp8", kv_cache_dtype="fp8").layers)
    assert (first.k_scale, first.v_scale, first.out_scale) == (0.25, 0.5, 0.5)
    assert second.k_scale == own[1].attention.k_scale
    assert load(folder, quantization="fp8").layers[0].attention.out_scale == own[0].attention.v_scale


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt_neox"])
def test_our_kv_scales_hold_the_worst_input_and_little_more(tmp_path, family):
    """Gradient ascent, through transformers, seeks the first layer's largest keys and values."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, "original_max_position_embeddings": 128}
    folder = tiny_checkpoint(family, tmp_path, num_hidden_layers=1, rope_parameters=yarn)
    attention = load(folder, kv_cache_dtype="fp8").layers[0].attention
    reference = reference_model(folder).requires_grad_(False)
    inputs = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0)).requires_grad_()
    optimizer = torch.optim.Adam([inputs], lr=0.5)
    for _ in range(40):
        cache = reference.base_model(inputs_embeds=inputs, use_cache=True).past_key_values.layers[0]
        keys, values = (x.abs().amax((0, 2)) for x in (cache.keys[0], cache.values[1]))
        optimizer.zero_grad()
        (-keys.sum() - values.sum()).backward()
        optimizer.step()
    assert 0.4 < keys.max() / (448 * attention.k_scale) < 1
    assert 0.7 < values.max() / (448 * attention.v_scale) < 1
