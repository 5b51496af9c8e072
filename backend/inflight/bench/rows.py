"""The named rows, and the reading of a row from the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inflight import declare
from inflight.bench.case import Case, Workload
from inflight.bench.shapes import SHAPES
from inflight.declare import key_values
from inflight.errors import OptionError
from inflight.options import EngineOptions
from inflight.triton.options import ALL_OPTIONS

_8B = {"model": "llama-3.1-8b"}
_8B_FP8 = _8B | {"quantization": "fp8", "kv_cache_dtype": "fp8"}
_1B = {"model": "llama-3.2-1b"}


def _work(requests: int, prompt: int | str, output: int | str, **more: object) -> dict[str, Any]:
    return {"requests": requests, "input": prompt, "output": output, **more}


_ONE_STREAM = _work(2, 128, 512, concurrency=1, stream=True)

# `through` may name several routes, joined by "+".
ROWS: dict[str, dict[str, Any]] = {
    "T1": _8B | _work(4096, 128, 128),
    "T2": _8B | _work(400, 1000, 1000),
    "T3": _8B | _work(256, 2048, 128),
    "T4": _8B_FP8 | _work(8192, 128, 128),
    "T5": _8B_FP8 | _work(1500, 128, 2048),
    "T6": _8B_FP8 | _work(1500, 1000, 1000),
    "T7": _8B_FP8 | _work(1000, 2048, 128),
    "T8": _8B | _work(1024, 64, 128, shared_prefix=4096),
    "T9": _1B | _work(4096, 128, 128),
    "L1": _8B | _ONE_STREAM,
    "L2": _8B_FP8 | _ONE_STREAM,
    "L3": _8B | _ONE_STREAM | {"quantization": "int4"},
    "L4": _1B | _ONE_STREAM,
    "L5": _8B_FP8 | _work(20, 128, 1, concurrency=1, stream=True),
    "L6": _8B_FP8 | _work(20, 2048, 1, concurrency=1, stream=True),
    "S1": _8B | _work(1, 128, 1, stream=True, cold_start=True),
    "S2": _8B_FP8 | _work(8192, 128, 128, through="ensemble", against="engine"),
    "S3": _8B_FP8
    | _work(256, 128, 512, concurrency=256, stream=True, through="ensemble+tensorrt_llm_bls", against="engine"),
    "C1": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "device": "cpu", "dtype": "float32"}
    | _work(16, "16-256", 64, threads=2, against="transformers"),
}


def cases_for(rows: Sequence[str], overrides: Mapping[str, Any]) -> list[Case]:
    """Reads rows spelt NAME or NAME:KEY=VALUE,... and adds the baselines that they lack.

    A row's own values hold over `overrides`, and those over the named row's. Everything is checked here, so that a
    mistake in the last row does not show only after the others have run.
    """
    cases: list[Case] = []
    for row in rows or ["run:"]:
        name, colon, rest = row.partition(":")
        if not colon and name.upper() not in ROWS:
            raise OptionError(f"unknown row {name!r}. Give one of {', '.join(ROWS)}, or NAME:KEY=VALUE,...")
        try:
            named = ROWS.get(name.upper(), {})
            values = {**named, **overrides, **key_values(rest.split(",") if rest else [])}
            label = name if not named else name.upper() + "*" * _changes(named, values)
            routes = str(values.get("through", "engine")).split("+")
            cases += [_case(label, values | {"through": route}) for route in routes]
        except OptionError as error:
            raise OptionError(f"row {name}: {error}" if rows else str(error)) from None
    for_triton = [key for case in cases for key in case.triton_values]
    if for_triton and not any(case.workload.served for case in cases):
        raise OptionError(f"{for_triton[0]} is an option of Triton's models, and no row goes through Triton")
    for case in list(cases):
        case.baseline = _baseline(case, cases)
    return cases


def _changes(named: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    return any(str(named.get(key)) != str(value) for key, value in values.items())


def _case(name: str, values: dict[str, Any]) -> Case:
    known = declare.declared(Workload)
    workload = declare.parse(Workload, {key: value for key, value in values.items() if key in known})
    case = Case(name, workload, {"load_format": "random"} if workload.model in SHAPES else {}, {})
    for key, value in values.items():
        if key == "engine_dir":
            raise OptionError("give the checkpoint as model, not as engine_dir")
        if key in known or value == "":
            continue
        if key not in ALL_OPTIONS:
            raise declare.unknown_option(key, [*known, *ALL_OPTIONS])
        group = case.engine_values if key in declare.declared(EngineOptions) else case.triton_values
        group[key] = ALL_OPTIONS[key].parse(value)
    return case


def _baseline(case: Case, cases: list[Case]) -> Case | None:
    """The case to compare with: one that does the same work, or else a new one, added to `cases`."""
    if case.workload.against is None:
        return None
    for_triton = {name: getattr(Workload, name) for name in ("protocol", "clients", "timeout")}
    workload = replace(case.workload, through=case.workload.against, against=None, **for_triton)
    for other in cases:
        if (other.workload, other.engine_values) == (workload, case.engine_values):
            return other
    cases.append(Case(case.name, workload, case.engine_values, {}))
    return cases[-1]
