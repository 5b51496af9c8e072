"""Bad tensors and unsupported adapters are refused with their cause."""

import json
import re
import shutil

import numpy as np
import pytest
from adapters import adapted_model, prompt_of, with_logits

from checkpoints import tiny_checkpoint
from driving import engine_for, generate
from inflight.errors import OptionError


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))
    adapted_model("llama").save_pretrained(folder / "good")
    return folder


@pytest.fixture(scope="module")
def engine(checkpoint):
    options = {"lora_adapters": f"good={checkpoint / 'good'}", "lora_cache_host_memory_bytes": 50000}
    with engine_for(checkpoint, device="cpu", **options) as engine:
        yield engine


def tensors(*rows, width=512, value=0.0):
    weights = np.full((len(rows), width), value, np.float32)
    return {"lora_task_id": 1, "lora_config": np.array(rows), "lora_weights": weights}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_name": "/tmp"}, "not among the server's, which are: good"),
        ({"lora_name": "good", "lora_task_id": 1}, "lora_name cannot be used with"),
        ({"lora_task_id": 99}, "lora_task_id 99 is not in the cache"),
        (tensors((1, 0, 2)) | {"lora_task_id": None}, "need a lora_task_id"),
        (tensors((1, 0, 2)) | {"lora_config": None}, "sent together"),
        (tensors((1, 0)), "rows of three integers"),
        (tensors((1.5, 0, 2)), "rows of three integers"),
        (tensors((1, 0, 2)) | {"lora_weights": np.zeros((2, 512))}, "one for each row of lora_config"),
        (tensors((1, 0, 2)) | {"lora_weights": np.zeros((1, 512), int)}, "floating-point"),
        (tensors((8, 0, 1)), "module id 8"),
        (tensors((1, 2, 1)), "layer 2"),
        (tensors((1, -1, 1)), "layer -1"),
        (tensors((1, 0, 0)), "rank 0"),
        (tensors((1, 0, 65)), "lora_cache_max_adapter_size is 64"),
        (tensors((0, 1, 1), (2, 1, 1)), "row 1 of lora_config changes the k matrix of layer 1"),
        (tensors(*[(1, 0, 1)] * 100), "as an earlier row does"),
        (tensors((1, 0, 3)), "only 512 values"),
        (tensors((1, 0, 1), value=1), "where zeros belong"),
        (tensors((1, 0, 2), value=np.inf), "not finite"),
        (tensors((1, 0, 64), width=2**14), "lora_cache_host_memory_bytes is 50000"),
    ],
)
def test_a_bad_request_fails_alone(engine, settings, cause):
    bad, good = generate(engine, [prompt_of(4)] * 2, [with_logits(1, **settings), with_logits(1, lora_name="good")])
    assert bad.error_kind == "request" and cause in bad.error
    assert good.reason == "length"


def refuses(checkpoint, cause, **options):
    with pytest.raises(OptionError, match=re.escape(cause)):
        engine_for(checkpoint, device="cpu", **options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora True is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"r": 4}, "the model and r imply [4, "),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
    ],
)
def test_unsupported_settings(checkpoint, tmp_path, change, cause):
    config = shutil.copytree(checkpoint / "good", tmp_path / "bad") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    refuses(checkpoint, cause, lora_adapters=f"bad={config.parent}")


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_unsupported_targets(checkpoint, tmp_path, target):
    adapted_model("llama", target_modules=["q_proj", target]).save_pretrained(tmp_path, save_embedding_layers=False)
    refuses(checkpoint, target, lora_adapters=f"bad={tmp_path}")


def test_bad_options(checkpoint, tmp_path):
    refuses(checkpoint, "is not NAME=FOLDER", lora_adapters="alone")
    refuses(checkpoint, "names 'a' twice", lora_adapters=f"a={checkpoint}/good;a={checkpoint}/good")
    refuses(checkpoint, "does not exist", lora_adapters=f"a={tmp_path}/missing")
    refuses(checkpoint, "has no adapter_config.json", lora_adapters=f"a={tmp_path}")
    refuses(checkpoint, "does not exist", lora_prefetch_dir=tmp_path / "missing")
    refuses(checkpoint, "not named by a task id", lora_prefetch_dir=checkpoint)
    (tmp_path / "1").mkdir()
    refuses(checkpoint, "model.lora_config.npy", lora_prefetch_dir=tmp_path)
