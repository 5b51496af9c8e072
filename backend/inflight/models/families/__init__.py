"""The supported families, by the `model_type` of config.json."""

from inflight.errors import CheckpointError
from inflight.models.families import gpt2, gpt_neox, llama
from inflight.models.families.family import Family

FAMILIES: dict[str, Family] = {
    "llama": Family(llama.Llama, llama.WEIGHTS),
    "mistral": Family(llama.Mistral, llama.WEIGHTS),
    "qwen2": Family(llama.Qwen2, llama.WEIGHTS),
    "qwen3": Family(llama.Qwen3, llama.WEIGHTS),
    "gpt2": Family(gpt2.Gpt2, gpt2.WEIGHTS),
    "gpt_neox": Family(gpt_neox.GptNeox, gpt_neox.WEIGHTS),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"config.json: model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}. "
            "Code that comes with a checkpoint is never run."
        )
    return FAMILIES[model_type]
