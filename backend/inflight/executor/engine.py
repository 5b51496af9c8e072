"""A model, its scheduler and its runner, driven one step at a time from one thread."""

import gc
import logging
import os
import time
from concurrent.futures import Future
from pathlib import Path

import torch
from tokenizers import Tokenizer

from inflight.errors import OptionError, RequestError
from inflight.executor.intake import Intake
from inflight.executor.profiling import Profiler
from inflight.models import load_model
from inflight.options import EngineOptions
from inflight.request import EngineInfo, Request, Stats, StepOutput
from inflight.runner.runner import Step
from inflight.runner.sizing import build_runner, choose_device
from inflight.runner.warm_up import load_kernels
from inflight.scheduler.scheduler import Scheduler
from inflight.scheduler.sequence import Sequence
from inflight_preprocessing import TokenizerError, load_tokenizer

logger = logging.getLogger(__name__)

_PREPARATION_POLL = 0.0005
_MEMORY_POLL = 0.5


class Engine:
    def __init__(self, options: EngineOptions) -> None:
        device = choose_device(options)
        self._profiler = Profiler(options.profile_steps, device)
        model = load_model(options, device)
        self.tokenizer = _find_tokenizer(options)
        self._runner, config = build_runner(model, options, self.tokenizer)
        if device.type == "cuda":
            load_kernels(model, config.max_batch_size, config.max_num_tokens)
            torch.cuda.synchronize()
        self._runner.steering.warm_up()
        self._scheduler = Scheduler(config)
        self.info = EngineInfo(
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            dtype=str(model.ops.dtype).removeprefix("torch."),
            vocab_size=model.config.vocab_size,
            hidden_size=model.config.hidden_size,
            eos_ids=model.config.eos_ids,
            max_seq_len=config.max_seq_len,
            max_batch_size=config.max_batch_size,
            max_num_tokens=config.max_num_tokens,
            max_queue_size=config.max_queue_size,
            tokens_per_block=config.block_size,
            num_blocks=config.num_blocks,
        )
        self.intake = Intake(self.info, config, self._runner.features)
        # A GPU gets its next step before the last one is read. On a CPU that would only delay each token.
        self.overlap = device.type == "cuda"
        self._in_flight: Step | None = None
        self._preparing: list[tuple[Sequence, list[Future[None]]]] = []
        self._device_seconds = self._last_step_seconds = self._memory_due = 0.0
        self._memory: dict[str, int] = {}
        gc.freeze()  # a full collection over all that torch has loaded would stall a step for 100 ms

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or self._in_flight is not None

    def submit(self, request: Request) -> None:
        """A bad request ends with an error in the next step's output."""
        try:
            if request.id in self._scheduler.open:
                raise RequestError(f"request {request.id} is already open")
            sequence, preparations = self.intake.sequence(request)
        except RequestError as error:
            self._scheduler.refuse(request.id, str(error), "request")
            return
        except Exception as error:  # nothing of the engine's has changed yet, so this request alone fails
            logger.exception("cannot read request %d", request.id)
            self._scheduler.refuse(request.id, f"cannot read the request: {error}", "request")
            return
        self._scheduler.add(sequence, ready=not preparations)
        if preparations:
            self._preparing.append((sequence, preparations))

    def cancel(self, request_id: int) -> None:
        self._scheduler.cancel(request_id)

    def step(self) -> StepOutput:
        """Launches the next step, and returns what the oldest unread one produced."""
        scheduler, span = self._scheduler, self._profiler.span
        with span("schedule"):
            self._preparing = [entry for entry in self._preparing if self._still_preparing(*entry)]
            plan = scheduler.schedule()
        step = None
        if plan is not None:
            self._profiler.before_launch(scheduler.counters.steps)
            with span(f"forward {scheduler.counters.steps}"):
                step = self._runner.forward(plan)
        elif self._preparing and self._in_flight is None:
            time.sleep(_PREPARATION_POLL)
        self._commit()
        if step is not None:
            with span("sample"):
                self._runner.sample(step, scheduler, self._last_step_seconds)
            self._in_flight = step
        if not self.overlap:
            self._commit()
        if not self.busy:
            self._profiler.finish()
        return scheduler.take_output()

    def stats(self) -> Stats:
        scheduler = self._scheduler
        if time.monotonic() >= self._memory_due:
            self._memory_due, self._memory = time.monotonic() + _MEMORY_POLL, self._measure_memory()
        waiting = len(scheduler.waiting) + len(scheduler.held)
        return Stats(
            running=len(scheduler.open) - waiting,
            waiting=waiting,
            total_blocks=scheduler.pool.size,
            free_blocks=scheduler.pool.free,
            device_seconds=self._device_seconds,
            **self._memory,
            **vars(scheduler.counters),
        )

    def close(self) -> None:
        """Gives the device's memory back."""
        if not hasattr(self, "_runner"):
            return
        self._profiler.finish()
        self._commit()
        for request_id in list(self._scheduler.open):
            self._scheduler.cancel(request_id)
        self._runner.features.clear()
        self._preparing.clear()
        del self._runner
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()

    def _commit(self) -> None:
        step, self._in_flight = self._in_flight, None
        if step is not None:
            with self._profiler.span("wait"):
                self._last_step_seconds = step.readback.wait()
            self._device_seconds += self._last_step_seconds
            with self._profiler.span("commit"):
                self._scheduler.commit(step.plan, step.tokens)

    def _still_preparing(self, sequence: Sequence, preparations: list[Future[None]]) -> bool:
        """Otherwise this has woken the sequence or failed it, unless it had ended already."""
        if self._scheduler.held.get(sequence.id) is not sequence:
            for work in preparations:
                work.cancel()
        elif not all(work.done() for work in preparations):
            return True
        elif error := next(filter(None, (work.exception() for work in preparations)), None):
            self._scheduler.fail(sequence, str(error), "request" if isinstance(error, RequestError) else "engine")
        else:
            self._scheduler.wake(sequence)
        return False

    def _measure_memory(self) -> dict[str, int]:
        on_gpu = self._runner.device.type == "cuda"
        return {
            "gpu_bytes": torch.cuda.memory_reserved(self._runner.device) if on_gpu else 0,
            "pinned_bytes": self._runner.cache.host_bytes * on_gpu,
            "cpu_bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        }


def _find_tokenizer(options: EngineOptions) -> Tokenizer | None:
    try:
        return load_tokenizer(options.tokenizer_dir or options.engine_dir)
    except TokenizerError as error:
        if options.tokenizer_dir:
            raise OptionError(f"tokenizer_dir: {error}") from error
        logger.info("the engine takes token ids only, and no words or guides: %s", error)
        return None
