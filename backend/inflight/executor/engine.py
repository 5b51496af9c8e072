"""A model, its scheduler and its runner, driven one step at a time from one thread."""

import gc
import logging

import torch
from tokenizers import Tokenizer

from inflight.errors import OptionError, RequestError
from inflight.executor.intake import Intake
from inflight.executor.profiling import Profiler
from inflight.models import load_model
from inflight.options import EngineOptions
from inflight.request import EngineInfo, Request, Stats, StepOutput
from inflight.runner.readback import Readback
from inflight.runner.sizing import build_runner, choose_device
from inflight.scheduler.plan import Plan
from inflight.scheduler.scheduler import Scheduler
from inflight_preprocessing import TokenizerError, load_tokenizer

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, options: EngineOptions) -> None:
        device = choose_device(options)
        self._profiler = Profiler(options.profile_steps, device)
        model = load_model(options, device)
        self.tokenizer = _find_tokenizer(options)
        self._runner, config = build_runner(model, options)
        self._scheduler = Scheduler(config)
        self.info = EngineInfo(
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            dtype=str(model.ops.dtype).removeprefix("torch."),
            vocab_size=model.config.vocab_size,
            eos_ids=model.config.eos_ids,
            max_seq_len=config.max_seq_len,
            max_batch_size=config.max_batch_size,
            max_num_tokens=config.max_num_tokens,
            max_queue_size=config.max_queue_size,
            tokens_per_block=config.block_size,
            num_blocks=config.num_blocks,
        )
        self.intake = Intake(self.info, config.chunked, self.tokenizer)
        # A GPU gets its next step before the last one is read. On a CPU that would only delay each token.
        self.overlap = device.type == "cuda"
        self._in_flight: tuple[Plan, Readback] | None = None
        self._device_seconds = 0.0
        gc.freeze()  # a full collection over all that torch has loaded would stall a step for 100 ms

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or self._in_flight is not None

    def submit(self, request: Request) -> None:
        """A bad request ends with an error in the next step's output."""
        try:
            if request.id in self._scheduler.open:
                raise RequestError(f"request {request.id} is already open")
            self._scheduler.add(self.intake.sequence(request))
        except RequestError as error:
            self._scheduler.refuse(request.id, str(error), "request")

    def cancel(self, request_id: int) -> None:
        self._scheduler.cancel(request_id)

    def step(self) -> StepOutput:
        """Launches the next step, and returns what the oldest unread one produced."""
        span = self._profiler.span
        with span("schedule"):
            plan = self._scheduler.schedule()
        launched = None
        if plan is not None:
            self._profiler.before_launch(self._scheduler.totals.steps)
            with span(f"launch step {self._scheduler.totals.steps}"):
                launched = plan, self._runner.launch(plan)
        if self.overlap:
            launched, self._in_flight = self._in_flight, launched
        if launched is not None:
            with span("wait"):
                tokens, seconds = launched[1].wait()
            self._device_seconds += seconds
            with span("commit"):
                self._scheduler.commit(launched[0], tokens)
        if not self.busy:
            self._profiler.finish()
        return self._scheduler.take_output()

    def stats(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            running=len(scheduler.rows),
            waiting=len(scheduler.waiting),
            total_blocks=scheduler.pool.size,
            free_blocks=scheduler.pool.free,
            device_seconds=self._device_seconds,
            **vars(scheduler.totals),
        )

    def close(self) -> None:
        """Gives the device's memory back."""
        if not hasattr(self, "_runner"):
            return
        self._profiler.finish()
        if self._in_flight is not None:
            self._in_flight[1].wait()
        del self._runner
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()


def _find_tokenizer(options: EngineOptions) -> Tokenizer | None:
    try:
        return load_tokenizer(options.tokenizer_dir or options.engine_dir)
    except TokenizerError as error:
        if options.tokenizer_dir:
            raise OptionError(f"tokenizer_dir: {error}") from error
        logger.info("the engine takes token ids only, and no stop strings: %s", error)
        return None
