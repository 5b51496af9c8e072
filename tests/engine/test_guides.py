"""Guided decoding, with random weights: only the guide keeps the text in shape."""

import json
import re
import threading

import pytest

from devices import DEVICES
from driving import engine_for, generate
from inflight import LLM, RequestError, SamplingParams
from inflight.bench.shapes import write_shape
from inflight.runner.steering.guides import Guide
from inflight_preprocessing import load_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
OPTIONS = dict(load_format="random", dtype="float32", max_batch_size=16, max_num_tokens=64, max_seq_len=512)
LETTERS = SamplingParams(
    max_tokens=30, temperature=1, seed=4, guide_type="regex", guide="[a-c]{25}", presence_penalty=1
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shape("tiny", tmp_path_factory.mktemp("guides") / "tiny")


@pytest.fixture(scope="module", params=DEVICES)
def llm(request, folder):
    with LLM(folder, device=request.param, max_tokens_in_paged_kv_cache=8192, **OPTIONS) as llm:
        yield llm


def guided(kind, guide="", **settings):
    return SamplingParams(**dict(max_tokens=400, temperature=1, seed=1, guide_type=kind, guide=guide) | settings)


def test_every_kind_of_guide_in_one_batch(llm):
    grammar = 'root ::= answer ("," answer){2}\nanswer ::= "yes" | "no"'
    every = [
        guided("json_schema", json.dumps(SCHEMA)),
        guided("regex", r"[0-9]{3}-[a-z]{2}"),
        guided("ebnf_grammar", grammar),
    ]
    schema, regex, choices, plain = llm.generate(["a b"] * 4, [*every, SamplingParams()])
    person = json.loads(schema.text)
    assert list(person) == ["name", "age"] and 0 <= person["age"] <= 99
    assert re.fullmatch(r"[0-9]{3}-[a-z]{2}", regex.text)
    assert re.fullmatch("(yes|no),(yes|no),(yes|no)", choices.text)
    assert {result.finish_reason for result in (schema, regex, choices)} == {"end_id"}
    assert plain.token_ids == llm.generate("a b")[0].token_ids


def test_any_json_object(llm, folder):
    closing = {load_tokenizer(str(folder)).token_to_id(text): 6.0 for text in '"}:1'}
    assert isinstance(json.loads(llm.generate("a", guided("json", embedding_bias=closing))[0].text), dict)


def test_an_end_id_is_allowed_only_where_the_text_may_end(llm):
    (result,) = llm.generate("a", guided("regex", "x{4,}", end_id=900, embedding_bias={900: 50}))
    assert result.finish_reason == "end_id" and re.fullmatch("x{4,6}", result.text)


@pytest.mark.parametrize(
    ("kind", "guide"),
    [
        ("regex", "(unclosed"),
        ("json_schema", "{not json"),
        ("json_schema", '{"type": "nothing"}'),
        ("json_schema", '{"$ref": "file:///schema.json"}'),
        ("json_schema", "[" * 100000),
        ("ebnf_grammar", "root ::= missing"),
        ("ebnf_grammar", "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(15000)) + 'r15000: "a"'),
        ("json_schema", json.dumps({"$ref": "#/0"} | {i: {"$ref": f"#/{i + 1}"} for i in range(8000)} | {8000: {}})),
        ("ebnf_grammar", "root ::= " + "(" * 5000),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_guide_fails_alone(llm, kind, guide):
    good, bad = llm.submit("a", LETTERS), llm.submit("a", guided(kind, guide))
    with pytest.raises(RequestError, match="guide"):
        bad.result()
    assert re.fullmatch("[a-c]{25}", good.result().text)


@pytest.mark.parametrize("calls_before_stall", [0, 3], ids=["compiling", "decoding"])
def test_a_stalled_guide_holds_up_nobody_and_loses_nothing(llm, monkeypatch, calls_before_stall):
    (expected,) = llm.generate("a", LETTERS)
    consume, go_on, stalled, calls = Guide._next_mask, threading.Event(), threading.Event(), []

    def stall(guide, tokens):
        calls.append(tokens)
        if len(calls) == calls_before_stall + 1:
            stalled.set()
            go_on.wait()
        return consume(guide, tokens)

    monkeypatch.setattr(Guide, "_next_mask", stall)
    slow = llm.submit("a", LETTERS)
    try:
        stalled.wait()
        assert llm.generate("a", LETTERS)[0].text == expected.text and not slow.done
    finally:
        go_on.set()
    assert slow.result().token_ids == expected.token_ids


def test_masks_that_are_always_late_change_no_token(folder, monkeypatch):
    with engine_for(folder, device="cpu", **OPTIONS) as engine:
        engine.overlap = True
        expected = generate(engine, [[5] * 15, [6]], LETTERS)
        monkeypatch.setattr("inflight.runner.steering.sampler._PATIENCE", (0, 0))
        assert [f.token_ids for f in generate(engine, [[5] * 15, [6]], LETTERS)] == [f.token_ids for f in expected]
