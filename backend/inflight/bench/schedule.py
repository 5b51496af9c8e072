"""Runs cases in an order that loads each model as few times as it can."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from inflight.bench.case import Case, Jobs, JobSource, Workload
from inflight.bench.report import Record
from inflight.bench.shapes import SHAPES, write_shape
from inflight.errors import InflightError
from inflight.options import EngineOptions

logger = logging.getLogger(__name__)

_Measure = Callable[[Workload, JobSource], Record]

# A baseline runs before what is compared with it.
_KINDS = ("cold start", "transformers", "engine", "Triton")


def run_cases(cases: Sequence[Case]) -> Iterator[Record]:
    """Each case's record as it finishes. One that fails has an `error`, and the others still run."""
    groups: dict[tuple[Any, ...], list[Case]] = {}
    for case in sorted(cases, key=lambda case: _KINDS.index(_kind(case.workload))):
        groups.setdefault((_kind(case.workload), case.workload.model, *sorted(case.values.items())), []).append(case)
    with tempfile.TemporaryDirectory(prefix="inflight-bench-") as scratch:
        runs = _Runs(Path(scratch))
        for (kind, *_), members in groups.items():
            yield from runs.run(kind, members)


def _kind(workload: Workload) -> str:
    return "cold start" if workload.cold_start else "Triton" if workload.served else workload.through


class _Runs:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._records: dict[Case | None, Record] = {}
        self._spare_jobs: dict[Case | None, Jobs] = {}  # what transformers ran, and so no prefix cache has seen

    def run(self, kind: str, cases: list[Case]) -> Iterator[Record]:
        """Cases that share a model and its options."""
        logger.info("Starting %s for %s", kind, ", ".join(case.name for case in cases))
        with ExitStack() as stack:
            try:
                measure = stack.enter_context(self._open(kind, cases[0]))
            except Exception as error:
                failure = _failure(error)
                yield from (self._record(case, failure) for case in cases)
                return
            for case in cases:
                try:
                    with _threads(case.workload):
                        figures = measure(case.workload, self._job_source(case))
                except Exception as error:
                    figures = _failure(error)
                yield self._record(case, figures)

    @contextmanager
    def _open(self, kind: str, case: Case) -> Iterator[_Measure]:
        model = case.workload.model
        if model in SHAPES:
            folder = self._scratch / model
            model = str(folder if folder.exists() else write_shape(model, folder))
        options = EngineOptions(engine_dir=model, **case.engine_values)
        if kind == "engine":
            from inflight.bench import bare
            from inflight.executor.engine import Engine

            with closing(Engine(options)) as engine:
                yield lambda workload, jobs_for: bare.measure(engine, workload, jobs_for)
        elif kind == "Triton":
            from inflight.bench.served import serving

            with serving(options, case.values) as server:
                yield server.measure
        elif kind == "transformers":
            from inflight.bench import generate

            yield lambda workload, jobs_for: generate.measure(options, workload, jobs_for)
        else:
            from inflight.bench import cold

            yield lambda workload, _: cold.measure(options, workload)

    def _job_source(self, case: Case) -> JobSource:
        def jobs_for(pool: np.ndarray) -> Jobs:
            spare = None if case.workload.served else self._spare_jobs.pop(case.baseline, None)
            jobs = spare or case.workload.jobs(pool)
            if case.workload.through == "transformers":
                self._spare_jobs[case] = jobs
            return jobs

        return jobs_for

    def _record(self, case: Case, figures: Record) -> Record:
        record = {"row": case.name, "workload": asdict(case.workload), "options": case.values, **figures}
        baseline = self._records.get(case.baseline, {})
        if "tokens_per_second" in baseline and "tokens_per_second" in figures:
            record["ratio"] = figures["tokens_per_second"] / baseline["tokens_per_second"]
        self._records[case] = record
        return record


def _failure(error: Exception) -> Record:
    if isinstance(error, InflightError):
        return {"error": str(error)}
    logger.error("The run failed", exc_info=error)
    return {"error": f"{type(error).__name__}: {error}"}


@contextmanager
def _threads(workload: Workload) -> Iterator[None]:
    if workload.threads is None:
        yield
        return
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(workload.threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
