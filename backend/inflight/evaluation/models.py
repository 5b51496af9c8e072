"""The engine and transformers, as models for the tasks."""

from itertools import takewhile

import torch
from torch import Tensor

from inflight.executor.llm import LLM
from inflight.params import SamplingParams


class EngineModel:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def logits(self, tokens: list[int]) -> Tensor:
        (result,) = self._llm.generate([tokens], SamplingParams(max_tokens=1, return_context_logits=True))
        return torch.tensor(result.context_logits)

    def continuations(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        return [result.token_ids for result in self._llm.generate(prompts, SamplingParams(max_tokens=max_tokens))]


class TransformersModel:
    def __init__(self, checkpoint: str, device: torch.device, dtype: str, eos_ids: tuple[int, ...]) -> None:
        from transformers import AutoModelForCausalLM, GenerationConfig

        model = AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=getattr(torch, dtype), use_safetensors=True, trust_remote_code=False
        )
        # None of the checkpoint's own sampling settings.
        model.generation_config = GenerationConfig(eos_token_id=list(eos_ids) or None, pad_token_id=0)
        self._model, self._device, self._eos_ids = model.to(device).eval(), device, eos_ids

    @torch.inference_mode()
    def logits(self, tokens: list[int]) -> Tensor:
        return self._model(torch.tensor([tokens], device=self._device)).logits[0].float().cpu()

    def continuations(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        answers = []
        for prompt in prompts:
            ids = torch.tensor([prompt], device=self._device)
            whole = self._model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens)
            answers.append(list(takewhile(lambda token: token not in self._eos_ids, whole[0, len(prompt) :].tolist())))
        return answers
