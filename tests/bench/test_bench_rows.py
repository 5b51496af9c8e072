"""Rows, workloads and the figures made from a trace."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from inflight.bench.case import Workload
from inflight.bench.clients import divide
from inflight.bench.rows import ROWS, cases_for
from inflight.bench.served import Prompts
from inflight.bench.shapes import SHAPES, write_shape
from inflight.bench.trace import BenchError, Trace
from inflight.errors import OptionError
from vocabularies import sentencepiece_tokenizer


def test_every_row_parses_but_int4_is_refused_by_name():
    assert {case.name for case in cases_for([name for name in ROWS if name != "L3"], {})} == ROWS.keys() - {"L3"}
    with pytest.raises(OptionError, match=r"row L3: quantization .* not 'int4'"):
        cases_for(["T1", "L3"], {})


def test_a_row_overrides_the_flags_and_those_the_named_row():
    first, second = cases_for(["t4", "T4:requests=5,kv_cache_dtype=int8"], {"requests": 9})
    assert (first.name, first.workload.requests, first.values["kv_cache_dtype"]) == ("T4*", 9, "fp8")
    assert (second.workload.requests, second.values["kv_cache_dtype"]) == (5, "int8")


def test_baselines_are_shared():
    s2, ensemble, bls, t4, streams = cases_for(["S2", "S3", "T4"], {"bls_instance_count": "2"})
    assert (s2.baseline, ensemble.baseline, bls.baseline) == (t4, streams, streams)
    assert (streams.workload.through, streams.workload.concurrency) == ("engine", 256)
    assert bls.values == streams.values | {"bls_instance_count": 2}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("T99", "unknown row 'T99'"),
        ("mine:input=5", "model is required"),
        ("T1:requets=5", "did you mean 'requests'"),
        ("T1:requests", "KEY=VALUE"),
        ("T1:input=9-3", "input must be"),
        ("T1:output=0", "output must be"),
        ("T1:rate=0", "rate must be"),
        ("T1:max_batch_size=many", "max_batch_size must be"),
        ("T1:bls_instance_count=2", "no row goes through Triton"),
        ("T1:against=engine", "cannot be set against"),
        ("S1:through=ensemble", "cold_start"),
    ],
)
def test_a_wrong_row(row, message):
    with pytest.raises(OptionError, match=message):
        cases_for([row], {})


def test_jobs_repeat_their_lengths_and_arrivals_but_not_their_tokens():
    workload = Workload(model="tiny", requests=2000, input="3-6", output="1-2", shared_prefix=10, rate=50)
    first, second = (workload.jobs(np.arange(1000)) for _ in range(2))
    assert {len(prompt) for prompt in first.prompts} == {13, 14, 15, 16}
    assert set(first.outputs) == {1, 2}
    assert (first.outputs, first.arrivals) == (second.outputs, second.arrivals)
    assert len({tuple(prompt[:10]) for prompt in first.prompts + second.prompts}) == 2
    gaps = np.diff(first.arrivals)
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.1)


def test_figures():
    trace = Trace({0: 0.0, 1: 1.0})
    for chunk in [(1, 1.5, 1), (0, 2.0, 1), (1, 2.5, 3), (0, 3.0, 0), (0, 5.0, 1)]:
        trace.add(*chunk)
    figures = trace.figures([2, 4], streamed=True)
    assert figures["tokens_per_second"] == 6 / 5
    assert figures["first_token_ms_median"] == 1250
    assert (figures["gap_ms_median"], figures["gap_ms_p99"]) == pytest.approx((2000, 2980))
    assert (figures["latency_ms_median"], figures["tokens_per_chunk"]) == (3250, 1.5)
    with pytest.raises(BenchError, match=r"1 of 2 requests.*got 4, not 5"):
        trace.figures([2, 5], streamed=True)


def test_client_processes_share_the_places_and_requests_evenly():
    shares = divide(None, [{}] * 3, [{}] * 70, [0.0] * 70, places=7)
    assert [(share.places, len(share.requests)) for share in shares] == [(3, 30), (2, 20), (2, 20)]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("llama-3.1-8b", 8_030_261_248), ("llama-3.2-1b", 1_235_814_400), ("qwen2.5-7b", 7_615_616_512)],
)
def test_a_shape_has_its_models_number_of_parameters(name, parameters):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(SHAPES[name]))))
    assert model.num_parameters() == parameters


def test_a_shapes_tokenizer_fills_the_vocabulary_with_whole_characters(tmp_path):
    tokenizer = Tokenizer.from_file(str(write_shape("qwen2.5-7b", tmp_path) / "tokenizer.json"))
    texts = tokenizer.decode_batch([[token] for token in range(152064)])
    assert len(set(texts)) == tokenizer.get_vocab_size() == 152064
    assert all(text and text.isascii() for text in texts)


@pytest.mark.parametrize("model", ["tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_prompt_texts_tokenize_to_their_length(tmp_path, model):
    from transformers import AutoTokenizer

    folder = str(write_shape(model, tmp_path)) if model in SHAPES else model
    prompts = Prompts(folder, add_special_tokens=True)
    jobs = Workload(model=model, requests=200, input="1-300").jobs(prompts.pool)
    encoded = AutoTokenizer.from_pretrained(folder)(prompts.texts(jobs.prompts)).input_ids
    assert [ids[1:] for ids in encoded] == [prompt[1:].tolist() for prompt in jobs.prompts]


def test_prompt_texts_leave_room_for_a_bos(tmp_path):
    from transformers import AutoTokenizer

    sentencepiece_tokenizer(tmp_path)
    prompts = Prompts(str(tmp_path), add_special_tokens=True)
    jobs = Workload(model="any", requests=50, input="2-60").jobs(prompts.pool)
    encoded = AutoTokenizer.from_pretrained(tmp_path)(prompts.texts(jobs.prompts)).input_ids
    assert list(map(len, encoded)) == list(map(len, jobs.prompts))
