import copy
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from calls import Stream
from scripted import scripted_checkpoint

from checkpoints import tiny_model
from inflight import LLM
from inflight.triton.launcher import running_server
from inflight_preprocessing import load_tokenizer
from vocabularies import byte_level_tokenizer, sentencepiece_tokenizer


@pytest.fixture(scope="session", autouse=True)
def one_engine_thread():
    """The scripted model gains nothing from more, and idle threads would spin on the cores that Triton needs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """With a SentencePiece tokenizer."""
    folder = sentencepiece_tokenizer(tmp_path_factory.mktemp("checkpoint"))
    return scripted_checkpoint(folder, folder)


@pytest.fixture(scope="session")
def split_checkpoint(tmp_path_factory):
    """A checkpoint without a tokenizer, and the folder of its byte-level one."""
    tokenizer = byte_level_tokenizer(tmp_path_factory.mktemp("split") / 'a "b", c: d')
    return scripted_checkpoint(tmp_path_factory.mktemp("weights"), tokenizer), tokenizer


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return load_tokenizer(checkpoint)


@pytest.fixture(scope="package")
def server(checkpoint):
    values = {"device": "cpu", "postprocessing_instance_count": 4, "response_threads": 3, "max_prompt_bytes": 400000}
    with running_server(str(checkpoint), values) as running:
        yield running


@pytest.fixture(scope="package")
def tight_server(split_checkpoint):
    """Byte-level, with low limits, static batching, and two instances of the models that tokenize."""
    weights, tokenizer = split_checkpoint
    values = {
        "device": "cpu",
        "tokenizer_dir": tokenizer,
        "skip_special_tokens": False,
        "max_batch_size": 1,
        "max_queue_size": 2,
        "unstreamed_timeout_seconds": 2,
        "preprocessing_instance_count": 2,
        "bls_instance_count": 2,
        "postprocessing_instance_count": 1,
        "batching_strategy": "V1",
        "logits_datatype": "TYPE_FP16",
    }
    with running_server(str(weights), values) as running:
        yield running


@pytest.fixture
def stream(server):
    with Stream(server) as opened:
        yield opened


@pytest.fixture(scope="package")
def random_model(tmp_path_factory):
    """A server on random weights, whose answers depend on everything, and the same engine through the Python API."""
    from peft import LoraConfig, get_peft_model

    folder = byte_level_tokenizer(tmp_path_factory.mktemp("random"))
    tokenizer = load_tokenizer(folder)
    model = tiny_model("llama", vocab_size=tokenizer.get_vocab_size())
    model.save_pretrained(folder)
    torch.manual_seed(0)
    adapter = LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(copy.deepcopy(model), adapter).save_pretrained(folder / "adapter")
    values = {
        "device": "cpu",
        "lora_adapters": f"poet={folder / 'adapter'}",
        "logits_post_processors": "up=processors.count_up",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        with running_server(str(folder), values) as running, LLM(folder, **values) as llm, Stream(running) as stream:
            yield SimpleNamespace(server=running, stream=stream, llm=llm, tokenizer=tokenizer, reference=model)
