"""Requests with adapters give the logits that PEFT gives."""

import numpy as np
import pytest
import torch
from adapters import adapted_model, as_tensors, logits_error, prompt_of, with_logits

from checkpoints import FAMILIES, tiny_checkpoint, tiny_model
from devices import DEVICES
from driving import engine_for, generate
from inflight import LLM, SamplingParams

EXACT = 2e-4


def held(folder, models):
    for name, model in models.items():
        model.save_pretrained(folder / name)
    return ";".join(f"{name}={folder / name}" for name in models)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_equals_peft(family, device, tmp_path):
    models = {"wide": adapted_model(family, 1, r=40), "narrow": adapted_model(family, 2, r=3, lora_alpha=7)}
    names = ["wide", None, "narrow", "wide", None, "narrow"]
    prompts = [prompt_of(length, length) for length in (37, 9, 1, 300, 20, 16)]
    options = {"device": device, "dtype": "float32", "lora_adapters": held(tmp_path, models)}
    with engine_for(tiny_checkpoint(family, tmp_path / "base"), **options) as engine:
        finished = generate(engine, prompts, [with_logits(8, lora_name=name) for name in names], steps_between=1)
    models[None] = tiny_model(family)
    for finish, prompt, name in zip(finished, prompts, names, strict=True):
        assert logits_error(finish, prompt, models[name]) < EXACT
    assert logits_error(finished[0], prompts[0], models[None]) > 0.05


def test_scales_patterns_and_targets(tmp_path):
    patterns = {"rank_pattern": {"v_proj": 2, r"layers\.1\.mlp.up_proj": 70}, "alpha_pattern": {"^model.*o_proj": 3}}
    models = {
        "alpha": adapted_model("llama", r=8, lora_alpha=32),
        "rslora": adapted_model("llama", r=8, lora_alpha=32, use_rslora=True),
        "patterns": adapted_model("llama", use_rslora=True, **patterns),
        "few": adapted_model("llama", target_modules=["q_proj", "v_proj"], layers_to_transform=[1]),
    }
    prompt = prompt_of(12)
    with engine_for(tiny_checkpoint("llama", tmp_path), device="cpu", lora_adapters=held(tmp_path, models)) as engine:
        for name, model in models.items():
            assert logits_error(generate(engine, [prompt], with_logits(lora_name=name))[0], prompt, model) < EXACT


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_tensors_and_their_files_equal_peft(family, tmp_path):
    model, prompt = adapted_model(family, rank_pattern={"v_proj": 2, "c_fc": 5}), prompt_of(12)
    sent = as_tensors(model, 2**64 - 1)
    (folder := tmp_path / "prefetch" / "7").mkdir(parents=True)
    for name in ("lora_config", "lora_weights"):
        np.save(folder / f"model.{name}.npy", sent[name][None])
    halves = sent | {"lora_task_id": 3, "lora_weights": sent["lora_weights"].astype(np.float16)}
    requests = [with_logits(**its) for its in (sent, {"lora_task_id": 2**64 - 1}, {"lora_task_id": 7}, halves)]
    with engine_for(tiny_checkpoint(family, tmp_path), device="cpu", lora_prefetch_dir=folder.parent) as engine:
        errors = [logits_error(finish, prompt, model) for finish in generate(engine, [prompt] * 4, requests)]
    assert max(errors[:3]) < EXACT and errors[3] < 2e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "options", "allowed"),
    [
        ("llama", {"dtype": "bfloat16"}, 0.06),
        ("gpt2", {"dtype": "float16"}, 0.01),
        ("llama", {"dtype": "float16", "quantization": "fp8", "kv_cache_dtype": "fp8"}, 0.35),
    ],
)
def test_lower_precisions(family, options, allowed, device, tmp_path):
    model, prompts = adapted_model(family, lora_alpha=32), [prompt_of(30), prompt_of(280, 1)]
    with engine_for(tiny_checkpoint(family, tmp_path), device=device, **options) as engine:
        finished = generate(engine, prompts, with_logits(**as_tensors(model, 1)), steps_between=2)
    for finish, prompt in zip(finished, prompts, strict=True):
        assert logits_error(finish, prompt, model) < allowed < logits_error(finish, prompt, tiny_model(family)) / 2


def test_attentions_fixed_scale_reaches_the_adapter(tmp_path):
    model, prompt = adapted_model("llama", lora_alpha=48, target_modules=["o_proj"]), prompt_of(30)
    with engine_for(tiny_checkpoint("llama", tmp_path), device="cpu", quantization="fp8") as engine:
        (finish,) = generate(engine, [prompt], with_logits(**as_tensors(model, 1)))
    assert logits_error(finish, prompt, model) < 0.28 < logits_error(finish, prompt, tiny_model("llama")) / 2


@pytest.mark.parametrize("device", DEVICES)
def test_beams_equal_peft(device, tmp_path):
    model, prompt = adapted_model("llama"), prompt_of(21)
    search = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "eos_token_id": None}
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, **search)[:, len(prompt) :].tolist()
    requests = [SamplingParams(max_tokens=8, end_id=-1, beam_width=3, **its) for its in ({}, as_tensors(model, 1))]
    with engine_for(tiny_checkpoint("llama", tmp_path), device=device, dtype="float32") as engine:
        plain, adapted = generate(engine, [prompt] * 2, requests)
    assert [beam.token_ids for beam in adapted.details.beams] == expected
    assert [beam.token_ids for beam in plain.details.beams] != expected


def test_the_python_api(tmp_path):
    model, prompt = adapted_model("llama"), prompt_of(9)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None)[0, len(prompt) :].tolist()
    with LLM(tiny_checkpoint("llama", tmp_path), device="cpu", lora_adapters=held(tmp_path, {"mine": model})) as llm:
        for settings in ({"lora_name": "mine"}, as_tensors(model, 4), {"lora_task_id": 4}):
            (result,) = llm.generate([prompt], SamplingParams(max_tokens=6, end_id=-1, **settings))
            assert list(result.token_ids) == expected


@pytest.mark.gpu
def test_adapters_larger_than_the_gpus_cache(tmp_path, caplog):
    models, prompt = [adapted_model("llama", seed, r=32) for seed in range(2)], prompt_of(20)
    options = {
        "device": "cuda",
        "dtype": "float32",
        "lora_cache_gpu_memory_fraction": 2e5 / torch.cuda.mem_get_info()[0],
    }
    requests = [with_logits(**as_tensors(model, task)) for task, model in enumerate(models)]
    with engine_for(tiny_checkpoint("llama", tmp_path), **options) as engine:
        for finish, model in zip(generate(engine, [prompt] * 2, requests), models, strict=True):
            assert logits_error(finish, prompt, model) < EXACT
    assert "lora_cache_gpu_memory_fraction" in caplog.text
