"""Starting, failing and stopping."""

import os
import queue
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from calls import (
    ENTRY_MODELS,
    PATIENCE,
    TEXT_MODELS,
    Stream,
    generate,
    group_processes,
    request_for,
    text_of,
    wait_for_gauges,
    wait_until,
)
from scripted import FOREVER

from inflight import CheckpointError, EngineError
from inflight.executor import client
from inflight.options import EngineOptions
from inflight.request import Request, SamplingParams
from inflight.triton import installation, rendezvous
from inflight.triton.installation import LaunchError
from inflight.triton.launcher import Address, Server, running_server
from inflight.triton.repository import write_repository

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def engine_pid(server):
    [pid] = [pid for pid, line in group_processes(server.process.pid).items() if "inflight.executor.process" in line]
    return pid


def test_serve_answers_as_transformers_does_then_drains_and_leaves_nothing(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt, count = "The capital of France is", 24
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer(prompt, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32").generate(**ids, max_new_tokens=count)
    expected = tokenizer.decode(output[0, ids.input_ids.shape[1] :], skip_special_tokens=True)

    ports = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]
    command = [sys.executable, "-m", "inflight", "serve", SMOL, "--set", "device=cpu", *ports]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as scratch,
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"TMPDIR": scratch}) as process,
    ):
        try:
            wait_until(lambda: "curl" in (tmp_path / "log").read_text() or process.poll() is not None, 240)
            progress, _, ready = (tmp_path / "log").read_text().partition("Ready")
            assert f"Loading {SMOL}" in progress
            assert "Paris" in subprocess.check_output(re.search("curl .*", ready)[0], shell=True, text=True)
            server = SimpleNamespace(grpc_port=int(re.search(r"gRPC on [\d.]+:(\d+)", ready)[1]))
            [launcher_folder] = [path.parent for path in Path(scratch).glob("*/models")]
            with Stream(server) as stream:
                requests = [stream.send(model, request_for(model, prompt, count, stream=True)) for model in TEXT_MODELS]
                while not all(stream.responses[id] for id in requests):
                    stream.receive()
                process.send_signal(signal.SIGINT)
                assert [text_of(stream.finish(id)) for id in requests] == [expected] * 2
            assert process.wait(25) == 0
        finally:
            process.kill()
        assert list(Path(scratch).glob("inflight*")) + list(Path("/dev/shm").glob(f"{launcher_folder.name}*")) == []


def test_tritons_processes_hold_no_torch_and_the_sockets_are_private(server):
    stubs = [pid for pid, line in group_processes(server.process.pid).items() if "backend_stub" in line]
    assert len(stubs) == 7  # four of them are postprocessing
    assert not any("libtorch" in Path(f"/proc/{pid}/maps").read_text() for pid in stubs)
    [folder] = rendezvous.server_folders(server.process.pid)
    assert folder.stat().st_mode & 0o777 == 0o700


def test_open_and_later_requests_fail_when_the_engine_dies(checkpoint):
    with running_server(str(checkpoint), {"device": "cpu"}) as server, Stream(server) as stream:
        for model in ENTRY_MODELS:
            stream.send(model, request_for(model, max_tokens=FOREVER, stream=True))
        wait_for_gauges(server, request_scheduled=3)
        os.kill(engine_pid(server), signal.SIGKILL)
        errors = []
        while len(errors) < 3:
            errors += filter(None, [stream.receive().get("error")])
        errors += [generate(server, model, **request_for(model))["error"] for model in ENTRY_MODELS]
    assert all("engine" in error for error in errors)
    assert server.process.returncode == 0


def test_nothing_outlives_a_killed_server(checkpoint):
    with running_server(str(checkpoint), {"device": "cpu"}) as server:
        assert engine_pid(server)
        server.process.kill()
        server.process.wait()
        wait_until(lambda: not group_processes(server.process.pid), 20)
        assert rendezvous.server_folders(server.process.pid) == []


def test_a_load_error_names_its_cause(checkpoint, tmp_path):
    (tmp_path / "rank0.engine").touch()
    with (
        pytest.raises(LaunchError, match=r"the model tensorrt_llm did not load: [^\n]*TensorRT[^\n]*\Z"),
        running_server(str(tmp_path), {"tokenizer_dir": checkpoint}),
    ):
        pass


def test_the_engine_process_raises_what_loading_raised(tmp_path, monkeypatch):
    options = EngineOptions(engine_dir=str(tmp_path))
    with pytest.raises(CheckpointError, match=r"config\.json"):
        client.EngineProcess(options, tmp_path, client.Listener(print))
    for python, cause in [("/bin/false", "exited with status 1"), ("/absent", client.PYTHON_VARIABLE)]:
        monkeypatch.setenv(client.PYTHON_VARIABLE, python)
        with pytest.raises(EngineError, match=cause):
            client.EngineProcess(options, tmp_path, client.Listener(print))


def test_a_client_that_stops_reading_or_leaves_holds_up_nobody(checkpoint):
    outputs, gate = queue.SimpleQueue(), threading.Event()
    prompt = np.array([1, 5], np.int32).tobytes()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        engine = client.EngineProcess(
            EngineOptions(engine_dir=str(checkpoint), device="cpu"), Path(folder), client.Listener(outputs.put)
        )
        try:
            guest = client.EngineClient.connect(Path(folder), client.Listener(lambda output: gate.wait(PATIENCE)))
            guest.submit([Request(1, prompt, SamplingParams(max_tokens=FOREVER), stream=True)])
            wait_until(lambda: engine.stats.steps > 1000)  # more messages than the guest's socket holds
            engine.submit([Request(2, prompt, SamplingParams(max_tokens=3))])
            assert [(finish.id, finish.reason) for finish in outputs.get(timeout=PATIENCE).finished] == [(2, "length")]
            gate.set()
            guest.close()
            wait_until(lambda: engine.stats.running == 0, 10)
            assert engine.stats.free_blocks == engine.stats.total_blocks
        finally:
            engine.close()


def test_bls_finds_the_engine_again_after_the_core_is_reloaded(checkpoint, tmp_path):
    write_repository(tmp_path, str(checkpoint), {"device": "cpu"})
    flags = ["--model-control-mode=explicit", "--load-model=tensorrt_llm_bls"]
    with Server(tmp_path, Address(), flags=flags) as server, Stream(server) as stream:

        def answer():
            return generate(server, "tensorrt_llm_bls", **request_for("tensorrt_llm_bls"))

        for _ in range(2):
            assert "'tensorrt_llm' (tensorrt_llm_model_name) is not running" in answer()["error"]
            stream.client.load_model("tensorrt_llm")
            assert answer()["finish_reason"] == "length"
            stream.client.unload_model("tensorrt_llm")
            wait_until(lambda: not rendezvous.server_folders(server.process.pid))


def test_a_busy_port_is_named(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            pytest.raises(LaunchError, match=f"gRPC on 127.0.0.1:{port}"),
            running_server(str(checkpoint), {}, Address(grpc_port=port)),
        ):
            pass


def test_an_unfit_interpreter_is_named(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    [site] = (tmp_path / "venv").glob("lib/*/site-packages")
    monkeypatch.setenv(installation.PYTHON_VARIABLE, str(tmp_path / "venv/bin/python"))
    for cause, remedy in [
        ("no tritonserver was found", ["pytriton"]),
        ("cannot import inflight, ", ["inflight", "inflight_preprocessing", "inflight_postprocessing"]),
        ("cannot import msgspec, numpy, tokenizers", ["msgspec", "numpy", "tokenizers", "numpy-2.1.dist-info"]),
    ]:
        with pytest.raises(LaunchError, match=cause):
            installation.find_installation(tmp_path)
        for name in remedy:
            (site / name).mkdir()
    (site / "numpy-2.1.dist-info/METADATA").write_text("Name: numpy\nVersion: 2.1\n")
    with pytest.raises(LaunchError, match=r"needs NumPy 1\.x, .* has 2\.1"):
        installation.find_installation(tmp_path)


def test_an_installed_server_is_preferred(tmp_path, monkeypatch):
    (tmp_path / "tritonserver").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(installation.PYTHON_VARIABLE, raising=False)
    assert installation.find_installation(tmp_path).command == [str(tmp_path / "tritonserver")]
