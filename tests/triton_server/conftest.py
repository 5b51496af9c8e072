import pytest
from calls import Stream
from scripted import scripted_checkpoint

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
