"""Shows records: a line as each finishes, a table at the end, and JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inflight.bench.case import Workload

Record = dict[str, Any]

_COLUMNS = {
    "tokens/s": "{tokens_per_second:,.1f}",
    "seconds": "{seconds:.2f}",
    "tokens": "{output_tokens:,}",
    "first token ms": "{first_token_ms_median:.1f} / {first_token_ms_p99:.1f}",
    "gap ms": "{gap_ms_median:.1f} / {gap_ms_p99:.1f}",
    "tokens/chunk": "{tokens_per_chunk:.2f}",
    "ratio": "{ratio:.3f} x {workload[against]}",
    "preemptions": "{preemptions}",
    "GPU idle": "{idle_share:.1%}",
    "client CPU": "{client_cpu_share:.0%}",
}


def _cells(record: Record) -> dict[str, str]:
    workload = Workload(**record["workload"])
    options = [f"{key}={value}" for key, value in record["options"].items() if key != "load_format"]
    cells = {
        "row": record["row"],
        "model": " ".join([workload.model, *options]),
        "work": workload.describe(),
        "through": f"{workload.through} ({workload.protocol})" if workload.served else workload.through,
    }
    if "error" in record:
        return cells | {"tokens/s": "failed"}
    for title, form in _COLUMNS.items():
        try:
            cells[title] = form.format_map(record)
        except KeyError:  # this kind of run has no such figure
            continue
    return cells


def line(record: Record) -> str:
    cells = _cells(record)
    figures = record.get("error") or ", ".join(f"{title} {cells[title]}" for title in _COLUMNS if title in cells)
    return f"{cells['row']} through {cells['through']}{' failed' if 'error' in record else ''}: {figures}"


def table(records: Sequence[Record]) -> str:
    """In Markdown, with the columns that any record has."""
    rows = [_cells(record) for record in records]
    titles = [title for title in ("row", "model", "work", "through", *_COLUMNS) if any(title in row for row in rows)]
    widths = {title: max(len(title), *(len(row.get(title, "")) for row in rows)) for title in titles}
    head = [{title: title for title in titles}, {title: "-" * widths[title] for title in titles}]
    lines = [
        "| " + " | ".join((str.rjust if t in _COLUMNS else str.ljust)(row.get(t, ""), widths[t]) for t in titles) + " |"
        for row in head + rows
    ]
    notes = ["Pairs are median / p99."] if "first token ms" in titles else []
    if devices := sorted({record["device"] for record in records if "device" in record}):
        notes.append(f"Device: {', '.join(devices)}.")
    if any(record["row"].endswith("*") for record in records):
        notes.append("* differs from the named row.")
    return "\n".join([*lines, "", " ".join(notes)]).rstrip()


def write_json(records: Sequence[Record], path: Path) -> None:
    path.write_text(json.dumps(records, indent=2) + "\n", "utf-8")
