"""Runs a workload through a tritonserver of its own."""

import os
import re
import resource
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from inflight.bench import clients
from inflight.bench.case import Jobs, JobSource, Workload
from inflight.bench.trace import BenchError
from inflight.options import EngineOptions
from inflight.triton.launcher import Server, running_server
from inflight.triton.options import CORE, PromptOptions
from inflight_preprocessing import encode, load_tokenizer

_MAX_CLIENTS = 8
_WORD = re.compile(r"[Ġ▁][a-z]+")  # with its leading space, as byte-level and SentencePiece vocabularies spell it


@contextmanager
def serving(options: EngineOptions, values: Mapping[str, Any]) -> Iterator["ServedModel"]:
    # Each open HTTP request is a socket, here and in the server.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with running_server(options.engine_dir, values) as server:
        special = values.get("add_special_tokens", PromptOptions.add_special_tokens)
        yield ServedModel(server, Prompts(options.tokenizer_dir or options.engine_dir, special))


class Prompts:
    """Writes text that the server tokenizes to a given length, from tokens that are whole words."""

    def __init__(self, tokenizer: str, add_special_tokens: bool) -> None:
        self._tokenizer = load_tokenizer(tokenizer)
        self._special = add_special_tokens
        self._added = len(encode(self._tokenizer, [""], add_special_tokens)[0])
        self._words = {i: token[1:] for token, i in self._tokenizer.get_vocab().items() if _WORD.fullmatch(token)}
        # A text's first word has no space before it, and a word's token need not be what its spelling encodes to.
        shortest = sorted(self._words.values(), key=len)
        self._first = next((word for word in shortest if len(encode(self._tokenizer, [word], False)[0]) == 1), "")
        pairs = encode(self._tokenizer, [f"{self._first} {word}" for word in self._words.values()], False)
        self.pool = np.array([i for i, pair in zip(self._words, pairs, strict=True) if pair[1:] == [i]])
        if not len(self.pool):
            raise BenchError("the tokenizer has no whole words to make prompts from")

    def texts(self, prompts: list[np.ndarray]) -> list[str]:
        """A prompt's first tokens give way to the tokenizer's special ones and the first word."""
        words = self._words
        return [" ".join([self._first, *map(words.__getitem__, p[1 + self._added :].tolist())]) for p in prompts]

    def count_tokens(self, texts: list[str]) -> int:
        return sum(map(len, encode(self._tokenizer, texts, self._special)))


class ServedModel:
    def __init__(self, server: Server, prompts: Prompts) -> None:
        self._ports = {"grpc": server.grpc_port, "http": server.http_port}
        self._prompts = prompts

    def measure(self, workload: Workload, jobs_for: JobSource) -> dict[str, Any]:
        places = min(workload.concurrency or workload.requests, workload.requests)
        processes = min(places, workload.clients or min(_MAX_CLIENTS, max(1, (os.cpu_count() or 1) // 2)))
        jobs = jobs_for(self._prompts.pool)
        inputs = self._inputs(workload, jobs)
        if workload.through == CORE:
            input_tokens = sum(map(len, jobs.prompts))
        else:
            input_tokens = self._prompts.count_tokens([str(values["text_input"]) for values in inputs])
        warm_ups = self._inputs(workload, workload.warm_up(processes).jobs(self._prompts.pool))
        port = self._ports[workload.protocol]
        target = clients.Target(workload.protocol, port, workload.through, workload.stream, workload.timeout)
        trace, busiest = clients.run(clients.divide(target, warm_ups, inputs, jobs.arrivals, places))
        figures = trace.figures(jobs.outputs, workload.stream)
        return figures | {"input_tokens": input_tokens, "client_processes": processes, "client_cpu_share": busiest}

    def _inputs(self, workload: Workload, jobs: Jobs) -> list[clients.Inputs]:
        is_core = workload.through == CORE
        settings = {
            "end_id": -1,
            "streaming" if is_core else "stream": workload.stream,
            "temperature": workload.temperature,
            "runtime_top_p" if is_core else "top_p": workload.top_p,
        }
        common = {name: value for name, value in settings.items() if value is not None}
        if is_core:
            return [
                {"input_ids": prompt.tolist(), "input_lengths": len(prompt), "request_output_len": output, **common}
                for prompt, output in zip(jobs.prompts, jobs.outputs, strict=True)
            ]
        texts = self._prompts.texts(jobs.prompts)
        return [{"text_input": text, "max_tokens": n, **common} for text, n in zip(texts, jobs.outputs, strict=True)]
