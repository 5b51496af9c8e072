"""Walks every declared input through every entry model: it has its effect, or is refused by name."""

import secrets
from typing import Any, NamedTuple

import numpy as np
import pytest
from calls import ENTRY_MODELS, Stream, as_served, batch, fields_of, prompted, sequences_of, wait_for_gauges
from scripted import FOREVER

from inflight import SamplingParams
from inflight_preprocessing import encode, pack_words

PROMPT = "The quick brown fox"
CORE = "tensorrt_llm"


def inputs(selected):
    pairs = [(model, name, field) for model in ENTRY_MODELS for name, field in fields_of(model).items()]
    return pytest.mark.parametrize(("model", "name"), [(m, name) for m, name, field in pairs if selected(name, field)])


class Case(NamedTuple):
    """A value for a field of SamplingParams, and the other fields that it needs to change the answer."""

    value: Any
    beside: dict = {}  # noqa: RUF012


@pytest.fixture(scope="module")
def cases(random_model):
    [plain] = random_model.llm.generate([PROMPT], SamplingParams(max_tokens=12))
    ids, tokenizer = plain.token_ids, random_model.tokenizer
    word = next(text for token in ids[1:] if (text := tokenizer.decode([token])).isascii() and text)
    rng = np.random.default_rng(0)
    sampling, beams = {"temperature": 2, "seed": 1}, {"beam_width": 3}
    decaying = sampling | {"top_p": 1, "top_p_decay": 0.001}
    [decayed] = random_model.llm.generate([PROMPT], SamplingParams(max_tokens=12, **decaying))
    fox = tokenizer.token_to_id("Ġfox")
    ending = beams | {"end_id": fox, "embedding_bias": {fox: 4}}
    repeating = {"embedding_bias": {fox: 8}}
    lora = {
        "lora_weights": rng.normal(0, 0.3, (1, 2 * 2 * 128)).astype(np.float16),
        "lora_config": np.array([[4, 0, 2]], np.int32),
        "lora_task_id": 2**63 + 1,
    }
    return {
        "max_tokens": Case(3),
        "temperature": Case(2, {"seed": 1}),
        "top_k": Case(2, sampling),
        "top_p": Case(0.25, sampling),
        "top_p_decay": Case(0.25, sampling),
        "top_p_min": Case(0.75, decaying),
        "top_p_reset_id": Case(decayed.token_ids[1], decaying),
        "seed": Case(2, sampling),
        "num_return_sequences": Case(3, sampling),
        "repetition_penalty": Case(16, repeating),
        "presence_penalty": Case(16, repeating),
        "frequency_penalty": Case(4, repeating),
        "bad_words": Case((word,)),
        "bad_token_ids": Case((tuple(ids[1:3]),)),
        "embedding_bias": Case({fox: 64}),
        "guide_type": Case("json"),
        "guide": Case("[0-9]{4}", {"guide_type": "regex", "guide": "[a-f]{4}"}),
        "logits_post_processor": Case("up"),
        "end_id": Case(ids[4]),
        "min_tokens": Case(8, {"end_id": ids[4]}),
        "stop": Case((word,)),
        "stop_token_ids": Case((tuple(ids[1:3]),)),
        "beam_width": Case(3),
        "length_penalty": Case(4, ending),
        "early_stopping": Case(False, ending | {"length_penalty": 4}),
        "beam_search_diversity_rate": Case(8, beams),
        "lora_name": Case("poet"),
        **dict.fromkeys(lora, Case(lora)),
        "prompt_embedding_table": Case(rng.normal(0, 1, (3, 128)).astype(np.float16)),
    }


def request_of(model, tokenizer, params, name=None):
    """The inputs that stand for these fields of SamplingParams. `name` is preferred to its synonyms."""
    fields = fields_of(model)
    names = {field.param: key for key, field in fields.items()} | ({fields[name].param: name} if name else {})
    request = prompted(model, tokenizer, PROMPT)
    for param, value in params.items():
        if param == "embedding_bias" and model != CORE:
            words = [tokenizer.decode([token]) for token in value]
            request |= {"embedding_bias_words": words, "embedding_bias_weights": list(value.values())}
        elif param == "embedding_bias":
            request[param] = [value.get(token, 0) for token in range(tokenizer.get_vocab_size())]
        elif param.endswith("token_ids"):
            request[names[param]] = pack_words([value])
        else:
            request[names[param]] = value[None] if isinstance(value, np.ndarray) else value
    return request


def call(random_model, model, **values):
    return random_model.stream.call(model, prompted(model, random_model.tokenizer, PROMPT, **values))


_ASKED = {
    "return_log_probs": {"cum_log_probs", "output_log_probs"},
    "num_top_log_probs": {"cum_log_probs", "output_log_probs", "output_top_ids", "output_top_log_probs"},
    "return_context_logits": {"context_logits"},
    "return_generation_logits": {"generation_logits"},
}
_SALTS = {"cache_salt": ("a", "b"), "prompt_table_extra_id": (1, 2), "prompt_table_extra_ids": ([1, 0], [2, 0])}
_OWN_TESTS = {
    "stream",
    "streaming",
    "stop",
    "exclude_input_in_output",
    "input_lengths",
    "pad_id",
    "postprocess",
    "prompt_vocab_size",
    "return_perf_metrics",
    "return_num_input_tokens",
    "return_num_output_tokens",
    *_ASKED,
    *_SALTS,
}


@inputs(lambda name, field: field.neutral is None and name not in _OWN_TESTS)
def test_it_changes_the_answer_as_in_the_python_api(random_model, cases, model, name):
    tokenizer = random_model.tokenizer
    [prompt] = encode(tokenizer, [PROMPT])
    param = "embedding_bias" if name.startswith("embedding_bias") else fields_of(model)[name].param
    value, beside = cases[param] if param else Case(None)
    before = {"max_tokens": 12} | beside
    after = before | (
        value if name in ("lora_weights", "lora_config", "lora_task_id") else {param: value} if param else {}
    )
    request = request_of(model, tokenizer, after, name)
    if param is None:  # the prompt itself
        prompt = encode(tokenizer, ["Hello"])[0]
        request = prompted(model, tokenizer, "Hello", 12)
    elif param == "prompt_embedding_table":
        prompt = [tokenizer.get_vocab_size() + row for row in range(len(value))] + prompt
        request |= {"input_ids": prompt, "input_lengths": len(prompt)} if model == CORE else {}
    assert name in request

    [unchanged] = random_model.llm.generate([PROMPT], SamplingParams(**before))
    [expected] = random_model.llm.generate([prompt], SamplingParams(**after))
    assert as_served(model, expected) != as_served(model, unchanged)
    for streamed in (False, True):
        responses = random_model.stream.call(model, request | {"streaming" if model == CORE else "stream": streamed})
        assert sequences_of(responses) == as_served(model, expected)


@inputs(lambda name, field: field.neutral is not None)
def test_it_is_refused_by_name_unless_neutral(random_model, model, name):
    field, request = fields_of(model)[name], prompted(model, random_model.tokenizer, PROMPT)
    shape = [max(size, 1) for size in field.dims]
    value = {"STRING": "x", "BOOL": True}.get(field.type, 3)
    with pytest.raises(RuntimeError, match=f"{name} is not supported"):
        random_model.stream.call(model, request | {name: np.full(shape, value).tolist()})
    for neutral in field.neutral:
        assert random_model.stream.call(model, request | {name: neutral})[0]["num_output_tokens"] == 8


@inputs(lambda name, field: name in _ASKED)
def test_it_adds_its_outputs(random_model, model, name):
    [without], [asked] = (call(random_model, model, **{name: value}) for value in (0, 1))
    assert asked.keys() - without.keys() == _ASKED[name]
    assert without.keys() - {"text_output", "output_ids", "sequence_length"} == {
        "finish_reason",
        "num_input_tokens",
        "num_output_tokens",
        "final",
    }


@inputs(lambda name, field: name in _SALTS or name == "return_perf_metrics")
def test_only_the_same_salt_reuses_blocks(random_model, model, name):
    request = prompted(model, random_model.tokenizer, secrets.token_hex(40), return_perf_metrics=True)
    name = name if name in _SALTS else "cache_salt"
    first, second = ({name: salt} for salt in _SALTS[name])
    answers = [random_model.stream.call(model, request | salt)[0] for salt in (first, {}, second, first)]
    assert [answer["kv_cache_reused_blocks"].item() > 0 for answer in answers] == [False, False, False, True]


@inputs(lambda name, field: name.startswith("return_num"))
def test_it_returns_its_count(random_model, model, name):
    [answer] = call(random_model, model, **{name: True})
    counts = {"num_input_tokens": len(encode(random_model.tokenizer, [PROMPT])[0]), "num_output_tokens": 8}
    assert answer[name.removeprefix("return_")].item() == counts[name.removeprefix("return_")]


@inputs(lambda name, field: field.text == "stream")
def test_it_streams(random_model, model, name):
    assert [len(call(random_model, model, stream=streamed)) for streamed in (False, True)] == [1, 8]


@inputs(lambda name, field: name == "exclude_input_in_output")
def test_it_leaves_out_the_prompt_of_every_beam(random_model, model, name):
    whole, bare = (sequences_of(call(random_model, model, beam_width=2, **{name: value})) for value in (False, True))
    prompt = encode(random_model.tokenizer, [PROMPT])[0] if model == CORE else PROMPT
    assert whole == {key: prompt + part for key, part in bare.items()}


@inputs(lambda name, field: name == "stop")
def test_it_stops_a_request(server, stream, random_model, model, name):
    stream.send(model, prompted(model, random_model.tokenizer, "a", FOREVER), "target")
    wait_for_gauges(server, request_scheduled=1)
    with Stream(server) as other:
        other.call(model, prompted(model, random_model.tokenizer, "a", stop=True), request_id="target")
    assert stream.finish("target")[0]["finish_reason"].item() == b"cancelled"
    wait_for_gauges(server, request_scheduled=0)


@inputs(lambda name, field: name in ("input_lengths", "pad_id"))
def test_padding_never_enters_a_prompt(random_model, model, name):
    texts, tokenizer = [PROMPT, "The"], random_model.tokenizer
    rows = [prompted(model, tokenizer, text, pad_id=7) for text in texts]
    if model == CORE:
        width = rows[0]["input_lengths"]
        for row in rows:
            row["input_ids"] = row["input_ids"] + [7] * (width - row["input_lengths"])
            del row["pad_id" if name == "input_lengths" else "input_lengths"]
    results = random_model.llm.generate(texts, SamplingParams(max_tokens=8))
    expected = {(row, 0): as_served(model, result)[0, 0] for row, result in enumerate(results)}
    assert sequences_of(random_model.stream.call(model, batch(model, rows))) == expected


@inputs(lambda name, field: name == "prompt_vocab_size")
def test_it_cuts_the_prompt_table(random_model, cases, model, name):
    request = prompted(model, random_model.tokenizer, PROMPT, prompt_vocab_size=2)
    request["prompt_embedding_table"] = cases["prompt_embedding_table"].value[None]
    if model == CORE:
        size = random_model.tokenizer.get_vocab_size()
        with pytest.raises(RuntimeError, match=f"between 0 and {size + 1}"):
            random_model.stream.call(model, request | {"input_ids": [size + 2], "input_lengths": 1})
    else:
        [answer] = random_model.stream.call(model, request)
        assert answer["num_input_tokens"].item() == 2 + len(encode(random_model.tokenizer, [PROMPT])[0])


@inputs(lambda name, field: name == "postprocess")
def test_it_adds_the_handoff(random_model, model, name):
    [answer] = random_model.stream.call(model, prompted(model, random_model.tokenizer, PROMPT) | {name: True})
    assert answer["handoff"].size
