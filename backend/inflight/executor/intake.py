"""Checks a request and turns it into a sequence. Nothing unchecked reaches the scheduler or a kernel."""

import secrets
from concurrent.futures import Future

import numpy as np

from inflight.errors import RequestError
from inflight.params import SamplingParams
from inflight.request import EngineInfo, Request
from inflight.runner.feature import Feature
from inflight.scheduler.admission import Demand
from inflight.scheduler.config import SchedulerConfig
from inflight.scheduler.sequence import Sequence


class Intake:
    def __init__(self, info: EngineInfo, config: SchedulerConfig, features: list[Feature]) -> None:
        self._info = info
        self._config = config
        self._features = features

    def check(self, prompt: np.ndarray, params: SamplingParams) -> None:
        info = self._info
        params.check(info.vocab_size)
        if not len(prompt):
            raise RequestError("the prompt is empty")
        if len(prompt) >= info.max_seq_len:
            raise RequestError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for output: "
                f"max_seq_len is {info.max_seq_len}"
            )
        if not self._config.chunked and len(prompt) > info.max_num_tokens:
            raise RequestError(
                f"the prompt has {len(prompt)} tokens, but max_num_tokens is {info.max_num_tokens} "
                "and enable_chunked_context is false"
            )
        for feature in self._features:
            feature.check(prompt, params)
        table = params.prompt_embedding_table
        ids = info.vocab_size + (table.shape[0] if table else 0)
        outside = prompt[(prompt < 0) | (prompt >= ids)]
        if len(outside):
            raise RequestError(f"input_ids must be between 0 and {ids - 1}, not {outside[0]}")

    def sequence(self, request: Request) -> tuple[Sequence, list[Future[None]]]:
        """The sequence, and the preparations that it must wait for."""
        prompt, params = np.frombuffer(request.prompt, np.int32), request.params
        self.check(prompt, params)
        end_ids = self._info.eos_ids if params.end_id is None else (params.end_id,) if params.end_id >= 0 else ()
        sequence = Sequence(
            id=request.id,
            prompt=prompt,
            params=params,
            limit=min(len(prompt) + params.max_tokens, self._info.max_seq_len),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            stream=request.stream,
            end_ids=end_ids,
        )
        if params.beam_width > 1:
            blocks = Demand.of(sequence, sequence.limit, 0, self._config).peak
            if blocks > self._config.num_blocks:
                raise RequestError(
                    f"beam_width {params.beam_width} with this prompt and max_tokens may need {blocks} KV blocks, "
                    f"but the cache has {self._config.num_blocks}"
                )
        if params.cache_salt:
            sequence.mix_salt("cache_salt", params.cache_salt.encode(errors="surrogatepass"))
        return sequence, [work for feature in self._features if (work := feature.attach(sequence))]
