"""The example clients, and the requests of other projects' clients."""

import json
import runpy
import sys

import numpy as np
import pytest
from calls import ROOT, TEXT_MODELS, ids_of, prompted, text_of, wait_until_idle
from scripted import ANSWER, CYCLE, FOREVER, QUESTION, cycle_ids

each_text_model = pytest.mark.parametrize("model", TEXT_MODELS)
streamed_or_not = pytest.mark.parametrize("streamed", [False, True])

TEXT_CLIENT, IDS_CLIENT = "end_to_end_grpc_client.py", "inflight_batcher_llm_client.py"


@pytest.fixture
def run(server, monkeypatch, capsys):
    """Runs a script as a program, and returns what it printed."""
    monkeypatch.syspath_prepend(ROOT / "scripts")

    def run(script, *arguments, port=server.grpc_port):
        monkeypatch.setattr(sys, "argv", [script, "-u", f"127.0.0.1:{port}", *map(str, arguments)])
        runpy.run_path(str(ROOT / "scripts" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@each_text_model
def test_the_text_client(run, model):
    def ask(*arguments):
        return run(TEXT_CLIENT, "--model-name", model, *arguments)

    assert ask("-p", "The", "-S", "--stop-words", "é", "absent") == " quick brown鑫🙂é\n"
    assert ask("-p", "The", "-o", 1, "--embedding-bias-words", "fox", "--embedding-bias-weights", 99) == "0 [0]:  fox\n"
    beams = ask("-p", "The", "-o", 2, "-b", 2, "-S").splitlines()
    assert (beams[0], beams[1][:6]) == ("0 [0]:  quick brown", "0 [1]:")
    details = ask("-p", "The", "-o", 2, "--return-log-probs", "--return-generation-logits", "--return-perf-metrics")
    assert all(f"\n{name}: " in details for name in ("cum_log_probs", "generation_logits", "first_token_time_ns"))

    checked = [
        "-p",
        json.dumps(["The", QUESTION]),
        "--batch-inputs",
        "-n",
        2,
        "--stop-words",
        "brown",
        "--check-outputs",
    ]
    assert len(ask(*checked, "--expected-outputs", json.dumps([" quick brown", ANSWER])).splitlines()) == 4
    with pytest.raises(SystemExit, match="the answers are not"):
        ask(*checked, "--expected-outputs", '["a", "b"]')
    with pytest.raises(SystemExit, match=r"error: .*top_p"):
        ask("-p", "The", "--top-p", 2)


def test_the_ids_client(run, server, checkpoint, tokenizer, tmp_path):
    cycle = cycle_ids(tokenizer)
    text = ["--tokenizer-dir", checkpoint, "--text", "The"]
    for streaming in ([], ["-S"]):
        expected = f"output_ids [0]: {cycle[:2]}\ntext [0]: quick brown\n"
        assert run(IDS_CLIENT, *text, "--request-output-len", 2, *streaming) == expected
    only = run(IDS_CLIENT, *text, "-b", 2, "--return-log-probs", "--requested-outputs", "cum_log_probs")
    assert ("cum_log_probs" in only, "output_log_probs" in only, "text [1]" in only) == (True, False, True)

    (tmp_path / "in.csv").write_text("1,5\n")
    (tmp_path / "out.csv").write_text(",".join(map(str, cycle[:3])))
    files = ["--input-tokens-csv", tmp_path / "in.csv", "--output-tokens-csv", tmp_path / "out.csv", "-c"]
    assert run(IDS_CLIENT, *files, "--request-output-len", 3) == f"output_ids [0]: {cycle[:3]}\n"
    with pytest.raises(SystemExit, match="the ids are not"):
        run(IDS_CLIENT, *files)

    for how in ([], ["--stop-via-request-cancel"]):
        printed = run(IDS_CLIENT, *text, "--request-output-len", FOREVER, "-S", "--stop-after-ms", 500, *how)
        assert printed.count("quick") < FOREVER // len(cycle)
        wait_until_idle(server)


def test_the_ids_client_sends_adapters_and_prompt_tables(run, random_model, tmp_path):
    rng, size = np.random.default_rng(2), random_model.tokenizer.get_vocab_size()
    np.save(tmp_path / "model.lora_weights.npy", rng.normal(0, 0.3, (1, 1, 512)))
    np.save(tmp_path / "model.lora_config.npy", [[[4, 0, 2]]])
    np.save(tmp_path / "tables.npy", rng.normal(0, 1, (2, 1, 128)))
    (tmp_path / "in.csv").write_text(f"{size},5")
    common = ["--input-tokens-csv", tmp_path / "in.csv", "--prompt-embedding-table-path", tmp_path / "tables.npy"]
    variants = [[], ["--prompt-task-id", 1], ["--lora-path", tmp_path, "--lora-task-id", 77], ["--lora-task-id", 77]]
    answers = [run(IDS_CLIENT, *common, *flags, port=random_model.server.grpc_port) for flags in variants]
    assert (len(set(answers)), answers[2]) == (3, answers[3])


@each_text_model
@streamed_or_not
@pytest.mark.parametrize("seed", ["random_seed", "seed"])
def test_the_request_of_tritons_openai_frontend(stream, tokenizer, model, streamed, seed):
    request = prompted(model, tokenizer, "The", 16, stream=streamed, top_p=1, temperature=0.7, **{seed: 3})
    request |= {"frequency_penalty": 0, "presence_penalty": 0, "exclude_input_in_output": True}
    request |= {"return_num_input_tokens": True, "return_num_output_tokens": True}
    responses = stream.call(model, request | {"stop_words": ["brown", "absent"]})
    assert {response["text_output"].shape for response in responses} == {(1,)}
    assert (text_of(responses), len(responses)) == (" quick brown", 1 + streamed)
    assert (responses[0]["num_input_tokens"].item(), sum(r["num_output_tokens"].item() for r in responses)) == (2, 2)

    schema = {
        "type": "object",
        "properties": {"name": {"const": "f"}},
        "required": ["name"],
        "additionalProperties": False,
    }
    tool = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(schema), "max_tokens": 200}
    assert json.loads(text_of(stream.call(model, request | tool))) == {"name": "f"}


@each_text_model
@streamed_or_not
def test_the_request_of_genai_perf(stream, tokenizer, model, streamed):
    request = prompted(model, tokenizer, QUESTION, 64, min_length=64, exclude_input_in_output=True, stream=streamed)
    responses = stream.call(model, request)
    assert text_of(responses).startswith(ANSWER)
    assert sum(response["num_output_tokens"].item() for response in responses) == 64


@streamed_or_not
def test_the_request_of_genai_perf_for_the_engine(stream, tokenizer, streamed):
    request = prompted("tensorrt_llm", tokenizer, QUESTION, 64, min_length=64, end_id=2, stream=streamed)
    assert len(ids_of(stream.call("tensorrt_llm", request))) == 64


@each_text_model
def test_llama_index(server, model):
    nvidia_triton = pytest.importorskip("llama_index.llms.nvidia_triton")

    llm = nvidia_triton.NvidiaTriton(server_url=f"127.0.0.1:{server.grpc_port}", model=model, tokens=40)
    assert llm.complete(QUESTION).text == ANSWER
    chunks = list(llm.stream_complete("The"))
    assert "".join(chunk.delta for chunk in chunks) == chunks[-1].text
    assert chunks[-1].text.startswith(CYCLE)
    assert llm.complete(QUESTION).text == ANSWER
    wait_until_idle(server)
