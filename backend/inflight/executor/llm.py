"""Offline generation: prompts in, results out."""

from collections import deque
from collections.abc import Sequence

from inflight.errors import RequestError
from inflight.executor.executor import Executor, Prompt
from inflight.params import SamplingParams
from inflight.request import Request
from inflight.result import Result
from inflight_preprocessing import render_chat


class LLM(Executor):
    """An Executor that also runs a list of prompts to the end."""

    def generate(
        self, prompts: str | Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Result]:
        """Results in the order of the prompts. `params` is one for all, or one for each. One bad prompt fails all."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(each)} sampling parameters")
        return self._run([self.prepare(prompt, its) for prompt, its in zip(prompts, each, strict=True)])

    def chat(self, messages: list[dict[str, str]], params: SamplingParams | None = None) -> Result:
        """The next turn of a conversation, through the tokenizer's chat template."""
        text = render_chat(self.options.tokenizer_dir or self.options.engine_dir, messages)
        return self._run([self.prepare(text, params, add_special_tokens=False)])[0]

    def _run(self, requests: list[list[Request]]) -> list[Result]:
        # Never more at once than the queue is sure to take.
        window = max(1, self.info.max_queue_size // max(map(len, requests), default=1))
        handles, results = deque(self.start(requests[:window])), list[Result]()
        try:
            while handles:
                following = len(results) + window
                results.append(handles[0].result())
                handles.popleft()
                handles += self.start(requests[following : following + 1])
        finally:
            for handle in handles:
                handle.cancel()
        return results
