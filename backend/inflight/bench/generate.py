"""The baseline that most people start from: transformers' `generate` on one left-padded batch."""

import time
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from inflight.bench.case import Jobs, JobSource, Workload
from inflight.bench.trace import Trace
from inflight.models.loader import choose_dtype
from inflight.options import EngineOptions
from inflight.params import SamplingParams
from inflight.runner.sizing import choose_device


def measure(options: EngineOptions, workload: Workload, jobs_for: JobSource) -> dict[str, Any]:
    device = choose_device(options)
    config = AutoConfig.from_pretrained(options.engine_dir, trust_remote_code=False)
    settings = {"dtype": choose_dtype(options, config.to_dict(), device), "trust_remote_code": False}
    if options.load_format == "random":
        with device:
            model = AutoModelForCausalLM.from_config(config, **settings)
    else:
        model = AutoModelForCausalLM.from_pretrained(options.engine_dir, use_safetensors=True, **settings).to(device)
    model.eval()
    model.generation_config = GenerationConfig(pad_token_id=0)  # no EOS, and none of the checkpoint's sampling
    pool = np.arange(config.vocab_size)
    _generate(model, workload, workload.warm_up().jobs(pool))
    jobs = jobs_for(pool)
    return _generate(model, workload, jobs).figures(jobs.outputs, False) | {
        "input_tokens": sum(map(len, jobs.prompts)),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "dtype": str(model.dtype).removeprefix("torch."),
    }


def _generate(model: Any, workload: Workload, jobs: Jobs) -> Trace:
    """The batch runs until its longest output is done. Only the tokens that were asked for count."""
    width = max(map(len, jobs.prompts))
    ids = torch.tensor(np.stack([np.pad(p, (width - len(p), 0), constant_values=-1) for p in jobs.prompts]))
    ids = ids.long().to(model.device)
    sampling: dict[str, Any] = {"do_sample": False}
    if not SamplingParams(temperature=workload.temperature, top_p=workload.top_p).greedy:
        sampling = {"do_sample": True, "temperature": workload.temperature or 1.0, "top_p": workload.top_p or 1.0}
        sampling["top_k"] = 0
    start = time.monotonic()
    result = model.generate(
        ids.clamp_min(0), attention_mask=(ids >= 0).long(), max_new_tokens=max(jobs.outputs), **sampling
    ).cpu()
    seconds = time.monotonic() - start
    trace = Trace(dict.fromkeys(range(len(ids)), 0.0))
    for request, wanted in enumerate(jobs.outputs):
        trace.add(request, seconds, min(wanted, result.shape[1] - width))
    return trace
