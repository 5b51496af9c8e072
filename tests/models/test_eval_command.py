import json
import math
import re

import pytest
import torch
from typer.testing import CliRunner

from inflight import OptionError
from inflight.cli import app

MODEL = "EleutherAI/pythia-14m"
TEXT = "The ferry left at dawn.\nBy noon the fog had lifted, and the passengers could see the café on the island.\n" * 3


def evaluate(*arguments):
    result = CliRunner().invoke(
        app, ["eval", MODEL, "--set", "device=cpu", *map(str, arguments)], catch_exceptions=False
    )
    rows = (line.split(": ") for line in result.stdout.splitlines())
    return {name: {key: float(value) for key, value in re.findall(r"([\w-]+) ([\d.]+)", cells)} for name, cells in rows}


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), AutoTokenizer.from_pretrained(MODEL)


def test_perplexity_is_that_of_transformers_loss_however_the_file_was_saved(tmp_path, reference):
    model, tokenizer = reference
    passages = torch.tensor(tokenizer(TEXT).input_ids).split(50)
    assert len(passages) == 2 and len(passages[1]) < 50
    loss = sum(model(ids[None], labels=ids[None]).loss.item() * (len(ids) - 1) for ids in passages)
    expected = math.exp(loss / sum(len(ids) - 1 for ids in passages))

    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    rows = evaluate("--text", tmp_path / "text", "--length", 50, "--variant", "quantization=fp8", "--transformers")
    found = {name: row["perplexity"] for name, row in rows.items()}
    assert [found["inflight"], found["transformers"]] == pytest.approx([expected] * 2, rel=2e-3)
    assert found["quantization=fp8"] != found["inflight"]


def test_rouge_is_the_mean_over_a_right_and_a_wrong_summary(tmp_path, reference):
    model, tokenizer = reference
    prompt = tokenizer(TEXT).input_ids[:20] + tokenizer("\nTL;DR:").input_ids
    summary = tokenizer.decode(model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :])
    lines = [{"article": TEXT, "summary": summary, "id": 1}, {"article": "Rain.", "highlights": "zzz qqq"}]
    (tmp_path / "stories").write_text("\n\n".join(map(json.dumps, lines)))
    sizes = ["--length", len(prompt) + 12, "--summary-tokens", 12]
    rows = evaluate("--summaries", tmp_path / "stories", *sizes, "--transformers")
    assert rows["inflight"] == rows["transformers"] == {"ROUGE-1": 50, "ROUGE-2": 50, "ROUGE-L": 50}


@pytest.mark.parametrize(
    ("flag", "content", "named"),
    [
        ("--text", b"", "0 tokens"),
        ("--text", b"caf\xe9", "UTF-8"),
        ("--summaries", b"\n", "empty"),
        ("--summaries", b'{"article": "a", "summary": "b"}\n{"text": "c"}', "line 2.*article"),
        ("--summaries", b'{"article": "a"}', "line 1 has no summary"),
    ],
)
def test_a_bad_file_is_named(tmp_path, flag, content, named):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(OptionError, match=named):
        evaluate(flag, tmp_path / "file")
