"""`inflight bench` from end to end, on the tiny shape."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from inflight.bench import bare, clients, generate
from inflight.bench.trace import BenchError
from inflight.cli import app
from inflight.executor.engine import Engine


@pytest.fixture
def bench(tmp_path):
    def run(*rows, status=0):
        flags = ["--model", "tiny", "--requests", "6", "--input", "40", "--output", "5", "--set", "device=cpu"]
        result = CliRunner().invoke(app, ["bench", *rows, *flags, "--json", str(tmp_path / "results.json")])
        assert result.exit_code == status, (result.output, result.exception)
        return json.loads((tmp_path / "results.json").read_text()), result.stdout

    return run


def spy(monkeypatch, owner, name):
    """The arguments of every call from now on."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(args), original(*args))[1])
    return calls


def test_rows_share_an_engine_and_never_a_prompt(bench, monkeypatch):
    loads = spy(monkeypatch, Engine, "__init__")
    records, output = bench("T1", "T4", "T2", "T8:shared_prefix=64,concurrency=1", "L1", "mixed:rate=500,top_p=0.9")
    assert len(loads) == 2
    rows = {record["row"]: record for record in records}
    assert [record["output_tokens"] for record in records] == [30] * 6
    assert (rows["T2*"]["input_tokens"], rows["T2*"]["cached_tokens"]) == (240, 0)
    assert rows["T8*"]["cached_tokens"] == 5 * 64
    assert (rows["L1*"]["steps"], rows["L1*"]["tokens_per_chunk"]) == (30, 1)
    assert f"{rows['T4*']['tokens_per_second']:,.1f} |" in output


def test_transformers_gets_the_same_prompts(bench, monkeypatch):
    ours, theirs = spy(monkeypatch, bare, "drive"), spy(monkeypatch, generate, "_generate")
    (baseline, record), _ = bench("C1:input=5-40,output=2-6")
    assert ours[-1][2] is theirs[-1][2]
    assert record["output_tokens"] == baseline["output_tokens"]
    assert record["ratio"] == record["tokens_per_second"] / baseline["tokens_per_second"]


def test_cold_start(bench):
    (record,), _ = bench("S1:requests=1,output=1")
    assert record["seconds"] > record["import_seconds"] + record["load_seconds"] > 0
    assert record["output_tokens"] == 1


def test_a_failed_row_does_not_stop_the_others(bench):
    records, output = bench("long:input=9000", "absent:model=/absent/model", "good:", status=1)
    errors = {record["row"]: record.get("error") for record in records}
    assert "max_seq_len is 8192" in errors["long"]
    assert "does not exist" in errors["absent"]
    assert errors["good"] is None
    assert errors["long"] in output


def test_a_mistake_runs_nothing():
    result = CliRunner().invoke(app, ["bench", "T1", "L3"])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "int4" in result.stderr


def test_through_triton(bench):
    every = "through=ensemble+tensorrt_llm_bls+tensorrt_llm"
    records, _ = bench(
        f"grpc:{every},stream=true,against=engine,temperature=0.8",
        f"http:{every},stream=true,protocol=http,concurrency=2,rate=500",
        "grpc whole:through=ensemble,clients=2,top_p=0.9",
        "http whole:through=tensorrt_llm_bls,protocol=http",
        "grpc long:through=ensemble,input=9000",
        "http long:through=ensemble,input=9000,protocol=http,stream=true",
        status=1,
    )
    assert len(records) == 11
    for record in records:
        if record["row"].endswith("long"):
            assert "9000 tokens" in record["error"]
            continue
        assert (record["input_tokens"], record["output_tokens"]) == (240, 30)
        assert ("first_token_ms_p99" in record) == record["workload"]["stream"]
        assert ("ratio" in record) == bool(record["workload"]["against"])


def test_a_server_that_falls_silent_fails_the_row():
    class AnswersOnce(BaseHTTPRequestHandler):
        def do_POST(self):
            if self.rfile.read(int(self.headers["Content-Length"])) != b"{}":
                return finished.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

    finished = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), AnswersOnce) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        target = clients.Target("http", server.server_port, "ensemble", stream=False, timeout=2)
        try:
            with pytest.raises(BenchError, match=r"no response for 2 s .* 3 requests open"):
                clients.run(clients.divide(target, [{}], [{"max_tokens": 1}] * 3, [0.0] * 3, places=3))
        finally:
            finished.set()
            server.shutdown()
