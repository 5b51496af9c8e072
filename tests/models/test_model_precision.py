"""16-bit and quantized models on each device. transformers' own rounding error sets the tolerance."""

import math
import os

import pytest
import torch
from decoding import load, our_logits, random_tokens, reference_logits, reference_model, relative_error

from checkpoints import FAMILIES, tiny_checkpoint
from devices import DEVICES
from inflight.bench.shapes import SHAPES

pytestmark = pytest.mark.parametrize("device", DEVICES)

DTYPES = ["bfloat16", "float16"]


def assert_within_rounding(found, rounded, exact):
    ours, theirs = relative_error(found, exact), relative_error(rounded, exact)
    print(f"error against float32: ours {ours:.5f}, transformers {theirs:.5f}")
    assert ours < 2 * theirs
    # One wrong position would hide in the mean.
    worst_ours, worst_theirs = (max(map(relative_error, logits, exact)) for logits in (found, rounded))
    assert worst_ours < 4 * worst_theirs


def check_folder(folder, device, dtype, sequences):
    exact, rounded = (
        reference_logits(reference_model(folder, kind).to(device), sequences)
        for kind in (torch.float32, getattr(torch, dtype))
    )
    assert_within_rounding(our_logits(load(folder, device, dtype=dtype), sequences, chunk=100), rounded, exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_family(tmp_path, device, family, dtype):
    check_folder(tiny_checkpoint(family, tmp_path), device, dtype, random_tokens([210, 9, 41]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_pythia(device, dtype):
    folder = os.environ.get("INFLIGHT_TEST_PYTHIA", "EleutherAI/pythia-14m")
    check_folder(folder, device, dtype, random_tokens([130, 9], 50000))


def test_two_layers_of_llama_8b(tmp_path, device):
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = SHAPES["llama-3.1-8b"] | {"num_hidden_layers": 2}
    if device == "cpu":
        shape |= {"vocab_size": 500, "hidden_size": 256, "intermediate_size": 256, "head_dim": 8}
    shape["rope_scaling"] = dict(shape["rope_scaling"])  # transformers edits it
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16).eval()
    model.save_pretrained(tmp_path)
    sequences = random_tokens([400, 9, 70], shape["vocab_size"])
    rounded = reference_logits(model, sequences)
    exact = reference_logits(model.float(), sequences)
    found = our_logits(load(tmp_path, device, dtype="bfloat16"), sequences, chunk=256)
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    assert_within_rounding(found, rounded, exact)


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "fp8"},
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_dtype": "int8"},
        {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    ],
    ids=["fp8", "fp8-kv", "int8-kv", "fp8+fp8-kv"],
)
@pytest.mark.parametrize(("family", "dtype"), [("llama", "bfloat16"), ("qwen3", "bfloat16"), ("gpt_neox", "float16")])
def test_quantized_as_on_the_reference_ops(tmp_path, device, family, dtype, options):
    """A last bit's difference flips later 8-bit roundings, so two right results differ as each does from the truth."""
    folder, sequences = tiny_checkpoint(family, tmp_path), random_tokens([150, 9, 41])
    exact = reference_logits(reference_model(folder), sequences)
    reference = our_logits(load(folder, **options), sequences)
    rounding = relative_error(our_logits(load(folder, dtype=dtype), sequences), exact)
    allowed = 1.5 * math.hypot(relative_error(reference, exact), rounding)
    found = our_logits(load(folder, device, dtype=dtype, **options), sequences)
    errors = relative_error(found, exact), relative_error(found, reference)
    print(f"error against float32 {errors[0]:.4f}, against the reference ops {errors[1]:.4f}, allowed {allowed:.4f}")
    assert max(errors) < allowed < 0.35
