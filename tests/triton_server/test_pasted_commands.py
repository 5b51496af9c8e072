"""The commands of tensorrtllm_backend's guides, as users paste them."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from calls import (
    ENTRY_MODELS,
    ROOT,
    TEXT_MODELS,
    Stream,
    batch,
    generate,
    generate_stream,
    group_processes,
    infer_inputs,
    request_for,
    wait_for_gauges,
    wait_until,
)
from scripted import FOREVER
from tritonclient.utils import InferenceServerException

from inflight.triton.launcher import Address

README_0_19 = {
    "ensemble": "triton_max_batch_size:4,logits_datatype:TYPE_FP32",
    "preprocessing": "tokenizer_dir:{tokenizer},triton_max_batch_size:4,preprocessing_instance_count:1",
    "postprocessing": "tokenizer_dir:{tokenizer},triton_max_batch_size:4,postprocessing_instance_count:1",
    "tensorrt_llm_bls": "triton_max_batch_size:4,decoupled_mode:false,bls_instance_count:1,logits_datatype:TYPE_FP32",
    "tensorrt_llm": "triton_backend:tensorrtllm,triton_max_batch_size:4,decoupled_mode:false,engine_dir:{weights},"
    "max_queue_delay_microseconds:0,batching_strategy:inflight_fused_batching,max_queue_size:0,"
    "encoder_input_features_data_type:TYPE_FP16,logits_datatype:TYPE_FP32",
}
LLAMA_GUIDE_0_9_STREAMING = {
    "ensemble": "triton_max_batch_size:64",
    "preprocessing": "tokenizer_dir:{tokenizer},triton_max_batch_size:64,preprocessing_instance_count:1",
    "postprocessing": "tokenizer_dir:{tokenizer},triton_max_batch_size:64,postprocessing_instance_count:1",
    "tensorrt_llm_bls": "triton_max_batch_size:64,decoupled_mode:True,bls_instance_count:1,accumulate_tokens:True",
    "tensorrt_llm": "triton_max_batch_size:64,decoupled_mode:True,max_beam_width:1,engine_dir:{weights},"
    "max_tokens_in_paged_kv_cache:2560,max_attention_window_size:2560,kv_cache_free_gpu_mem_fraction:0.5,"
    "exclude_input_in_output:True,enable_kv_cache_reuse:False,batching_strategy:inflight_batching,"
    "max_queue_delay_microseconds:0",
}
README_REQUEST = {"text_input": "The", "max_tokens": 20, "bad_words": "", "stop_words": ""}


@contextlib.contextmanager
def launched(folder, keys, split_checkpoint):
    weights, tokenizer = split_checkpoint
    repository = shutil.copytree(ROOT / "model_repository", folder / "my models")
    for model, line in keys.items():
        line = line.format(weights=weights, tokenizer=str(tokenizer).replace(",", r"\,"))
        command = [sys.executable, ROOT / "scripts/fill_template.py", "-i", repository / model / "config.pbtxt", line]
        assert subprocess.run(command, capture_output=True, check=True).stderr == b""

    address, log = Address().reserve(), folder / "log"
    ports = [f"--{kind}_port={getattr(address, f'{kind}_port')}" for kind in ("http", "grpc", "metrics")]
    command = [sys.executable, ROOT / "scripts/launch_triton_server.py", "--world_size=1", f"--model_repo={repository}"]
    with log.open("w") as output:
        subprocess.run([*command, *ports], stdout=output, stderr=output, check=True)
    pid = int(re.search(r"kill (\d+)", log.read_text())[1])
    try:
        wait_until(lambda: re.search("Ready|error", log.read_text()), 120)
        assert "Ready" in log.read_text(), log.read_text()
        yield SimpleNamespace(**vars(address), log=log)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not group_processes(pid))


@pytest.fixture(scope="module")
def plain(tmp_path_factory, split_checkpoint):
    with launched(tmp_path_factory.mktemp("plain"), README_0_19, split_checkpoint) as server:
        yield server


@pytest.mark.parametrize("model", TEXT_MODELS)
def test_the_readme_request_is_answered_with_the_prompt_in_front(plain, model):
    assert generate(plain, model, **README_REQUEST)["text_output"].startswith("The quick brown鑫🙂é fox")


@pytest.mark.parametrize("model", TEXT_MODELS)
def test_stop_words_use_the_tokenizer_of_preprocessing(plain, model):
    assert generate(plain, model, **README_REQUEST | {"stop_words": "bro"})["text_output"] == "The quick bro"


@pytest.mark.parametrize("model", ENTRY_MODELS)
@pytest.mark.parametrize("protocol", [grpcclient, httpclient], ids=["grpc", "http"])
def test_plain_infer_answers_but_cannot_stream(plain, model, protocol):
    port = plain.grpc_port if protocol is grpcclient else plain.http_port
    with protocol.InferenceServerClient(f"127.0.0.1:{port}") as client:
        result = client.infer(model, infer_inputs(model, request_for(model, max_tokens=2), protocol))
        if model == "tensorrt_llm":
            assert result.as_numpy("output_ids").shape == (1, 1, 3)
        else:
            assert result.as_numpy("text_output").tolist() == [b"The quick brown"]
        with pytest.raises(InferenceServerException, match="streaming needs decoupled_mode"):
            client.infer(model, infer_inputs(model, request_for(model, stream=True), protocol))


@pytest.mark.parametrize("model", ENTRY_MODELS)
def test_without_decoupled_mode_beams_work_but_several_responses_cannot(plain, model):
    answer = generate(plain, model, **request_for(model, beam_width=2, return_log_probs=True))
    assert len(answer["cum_log_probs"]) == 2
    answer = generate(plain, model, **request_for(model, num_return_sequences=2))
    assert "num_return_sequences needs decoupled_mode" in answer["error"]
    with Stream(plain) as stream, pytest.raises(RuntimeError, match="a batch of prompts needs decoupled_mode"):
        stream.call(model, batch(model, [request_for(model)] * 2))


@pytest.mark.parametrize("model", ENTRY_MODELS)
def test_requests_overlap_without_decoupled_mode(plain, model):
    with Stream(plain) as stream:
        stream.send("tensorrt_llm", request_for("tensorrt_llm", max_tokens=FOREVER))
        wait_for_gauges(plain, request_scheduled=1)
        assert generate(plain, model, **request_for(model))["finish_reason"] == "length"
        wait_for_gauges(plain, request_scheduled=1)
    wait_for_gauges(plain, 10, request_active=0)


def test_keys_without_effect_are_reported_once_and_cuda_noise_is_not(plain):
    log = plain.log.read_text()
    assert log.count("triton_backend") == log.count("encoder_input_features_data_type") == 1
    assert not re.search(r"^[EW]\d{4} ", log, re.MULTILINE)


def test_the_streaming_llama_guide(tmp_path, split_checkpoint):
    with launched(tmp_path, LLAMA_GUIDE_0_9_STREAMING, split_checkpoint) as server:
        for model in TEXT_MODELS:
            assert generate(server, model, **README_REQUEST)["text_output"].startswith(" quick brown")
        texts = {
            model: [chunk["text_output"] for chunk in generate_stream(server, model, text_input="The", max_tokens=2)]
            for model in TEXT_MODELS
        }
    assert texts == {"ensemble": [" quick", " brown"], "tensorrt_llm_bls": [" quick", " quick brown"]}


def test_several_gpus_are_refused():
    command = [sys.executable, ROOT / "scripts/launch_triton_server.py", "--world_size", "2"]
    assert "--world_size 2 is not supported" in subprocess.run(command, capture_output=True, text=True).stderr
