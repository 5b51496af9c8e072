"""Task ids, eviction, preemption and the prefix cache."""

import threading

import numpy as np
import pytest
import torch
from adapters import adapted_model, as_tensors, logits_error, prompt_of, with_logits

from checkpoints import tiny_checkpoint, tiny_model
from devices import DEVICES
from driving import engine_for, generate
from inflight.lora import library
from inflight.lora.adapter import Adapter
from inflight.lora.pool import Pool
from inflight.request import Request

EXACT = 2e-4
ADAPTER_BYTES = 4 * 2 * 8 * (256 + 2 * 192 + 256 + 3 * 320)
PROMPT = prompt_of(70)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def models():
    return [adapted_model("llama", seed) for seed in range(4)]


def ask(engine, **settings):
    return generate(engine, [PROMPT], with_logits(**settings))[0]


def submit(engine, request_id, **settings):
    engine.submit(Request(request_id, np.array(PROMPT, np.int32).tobytes(), with_logits(**settings)))


def drain(engine):
    finished = {}
    while engine.busy:
        finished |= {finish.id: finish for finish in engine.step().finished}
    return finished


def test_reuse_follows_content_and_not_ids(checkpoint, models):
    with engine_for(checkpoint, device="cpu") as engine:
        for settings, model, is_reused in [
            ({}, tiny_model("llama"), False),
            (as_tensors(models[0], 1), models[0], False),
            ({"lora_task_id": 1}, models[0], True),
            (as_tensors(models[1], 1), models[1], False),
            ({"lora_task_id": 1}, models[1], True),
            (as_tensors(models[0], 2), models[0], True),
            ({"lora_task_id": 2, "cache_salt": "mine"}, models[0], False),
            ({}, tiny_model("llama"), True),
        ]:
            finish = ask(engine, **settings)
            assert logits_error(finish, PROMPT, model) < EXACT
            assert (finish.num_cached_tokens > 0) == is_reused


def test_the_host_evicts_the_least_recently_used(checkpoint, models):
    with engine_for(checkpoint, device="cpu", lora_cache_host_memory_bytes=2 * ADAPTER_BYTES) as engine:
        for settings in (as_tensors(models[0], 0), as_tensors(models[1], 1), {"lora_task_id": 0}):
            ask(engine, **settings)
        ask(engine, **as_tensors(models[2], 2))
        assert "lora_task_id 1 is not in the cache" in ask(engine, lora_task_id=1).error
        for task in (0, 2):
            assert logits_error(ask(engine, lora_task_id=task), PROMPT, models[task]) < EXACT


@pytest.mark.parametrize("device", DEVICES)
def test_open_requests_keep_their_adapters(checkpoint, models, device):
    """The host has room for one, and the device has one slot. The last weights replace those of a waiting request."""
    small = {"lora_cache_host_memory_bytes": ADAPTER_BYTES, "lora_cache_optimal_adapter_size": 1024}
    requests = [as_tensors(models[task], task) for task in range(3)] + [{"lora_task_id": 0}, as_tensors(models[3], 1)]
    with engine_for(checkpoint, device=device, dtype="float32", lora_cache_max_adapter_size=8, **small) as engine:
        finished = generate(engine, [PROMPT] * 5, [with_logits(**its) for its in requests])
        assert engine.stats().steps >= 4 * 5
    for finish, index in zip(finished, (0, 1, 2, 0, 3), strict=True):
        assert logits_error(finish, PROMPT, models[index]) < EXACT


def test_loading_stalls_nobody_and_outlives_its_request(checkpoint, models, monkeypatch):
    may_load, pack = threading.Event(), library.pack
    monkeypatch.setattr(library, "pack", lambda *arguments: may_load.wait(30) and pack(*arguments))
    with engine_for(checkpoint, device="cpu") as engine:
        submit(engine, 0, **as_tensors(models[0], 5))
        submit(engine, 1, lora_task_id=5)
        submit(engine, 2)
        engine.cancel(0)
        ended = [(finish.id, finish.reason) for _ in range(8) for finish in engine.step().finished]
        may_load.set()
        assert ended == [(0, "cancelled"), (2, "length")]
        assert logits_error(drain(engine)[1], PROMPT, models[0]) < EXACT


def test_refused_weights_do_not_bring_the_old_ones_back(checkpoint, models):
    broken = as_tensors(models[1], 1)
    broken["lora_weights"][0, 0] = np.nan
    with engine_for(checkpoint, device="cpu") as engine:
        assert not ask(engine, **as_tensors(models[0], 1)).error
        for settings in (broken, {"lora_task_id": 1}):
            finish = ask(engine, **settings)
            assert finish.error_kind == "request" and "not finite" in finish.error
        assert logits_error(ask(engine, **as_tensors(models[1], 1)), PROMPT, models[1]) < EXACT


@pytest.mark.parametrize("device", DEVICES)
def test_preempted_requests_resume_with_their_adapters(checkpoint, models, device, monkeypatch):
    monkeypatch.setattr(
        "inflight.scheduler.admission.MaxUtilization._expected_length", lambda _, p, known, *r: known + 1
    )
    prompts = [prompt_of(20, seed) for seed in range(4)]
    requests = [with_logits(120, **as_tensors(model, task)) for task, model in enumerate(models)]
    with engine_for(checkpoint, device=device, dtype="float32", max_tokens_in_paged_kv_cache=256) as engine:
        generate(engine, prompts, [with_logits(1, **as_tensors(model, task)) for task, model in enumerate(models)])
        finished = generate(engine, prompts, requests)
        assert engine.stats().preemptions
    for finish, prompt, model in zip(finished, prompts, models, strict=True):
        assert logits_error(finish, prompt, model) < EXACT


def test_the_pool_never_overlaps_or_drops_what_is_in_use():
    random, pool = np.random.default_rng(0), Pool(100, 4, 1, torch.device("cpu"), torch.float32)
    factors, ends = np.zeros((1, 7, 3), np.int64), np.zeros((1, 7), np.int64)
    adapters = [Adapter(torch.full((size,), float(size)), factors, ends, b"") for size in (5, 6, 7, 20, 33, 50, 100)]
    running, refusals = [], 0
    for _ in range(2000):
        if running and random.random() < 0.4:
            pool.release(running.pop(random.integers(len(running))))
        elif resident := pool.acquire(adapters[random.integers(len(adapters))]):
            pool.upload(resident)
            running.append(resident)
        else:
            assert running
            refusals += 1
        assert len({resident.slot for resident in running}) == len(set(running)) <= 4
        assert all(torch.equal(pool.data[its.start : its.end], its.adapter.data) for its in running)
    assert refusals
