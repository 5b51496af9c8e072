"""Random PEFT adapters for the tiny checkpoints, and the same in tensorrtllm_backend's tensors."""

import warnings

import numpy as np
import torch

from checkpoints import tiny_model
from inflight import SamplingParams

_MODULE_IDS = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5, "down_proj": 6, "up_proj": 7}
_MODULE_IDS |= {"attn.c_attn": 0, "attn.c_proj": 4, "c_fc": 5, "mlp.c_proj": 6}


def adapted_model(family, seed=0, **config):
    from peft import LoraConfig, get_peft_model

    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "fan_in_fan_out": family == "gpt2"} | config
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = get_peft_model(tiny_model(family), LoraConfig(**settings)).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(0, 0.05, generator=generator)
    return model


def as_tensors(model, task):
    rows, values = [], []
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            a, b = module.lora_A["default"].weight, module.lora_B["default"].weight * module.scaling["default"]
            layer = next(int(word) for word in name.split(".") if word.isdigit())
            rows.append((next(id for end, id in _MODULE_IDS.items() if name.endswith(end)), layer, len(a)))
            values.append(torch.cat([a.flatten(), b.flatten()]))
    weights = torch.nn.utils.rnn.pad_sequence(values, batch_first=True).numpy()
    return {"lora_task_id": task, "lora_config": np.array(rows), "lora_weights": weights}


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(3, 300, length).tolist()


def with_logits(max_tokens=5, **settings):
    return SamplingParams(max_tokens=max_tokens, end_id=-1, return_generation_logits=True, **settings)


def logits_error(finish, prompt, model):
    """The relative distance of a request's logits from those that `model` gives for the same tokens."""
    assert not finish.error, finish.error
    with torch.no_grad():
        expected = model(torch.tensor([prompt + finish.token_ids[:-1]])).logits[0, len(prompt) - 1 :].numpy()
    found = np.stack([np.frombuffer(scores.logits, np.float32) for scores in finish.details.scores])
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
