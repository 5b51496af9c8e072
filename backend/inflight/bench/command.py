"""The `inflight bench` command. Its heavy imports wait until it runs."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from inflight.bench.case import Workload
from inflight.declare import declared, key_values
from inflight.errors import OptionError


def _flag(name: str, *spellings: str) -> Any:
    declaration = declared(Workload)[name]
    default = (
        f" Default: {declaration.default}." if name in ("requests", "input", "output", "protocol", "timeout") else ""
    )
    choices = f" One of {', '.join(declaration.choices)}." if declaration.choices else ""
    return typer.Option(*spellings, help=declaration.help + choices + default, show_default=False)


def bench(
    rows: Annotated[
        list[str] | None,
        typer.Argument(help="Named rows (see --list), or NAME:KEY=VALUE,... with flags and options as keys."),
    ] = None,
    model: Annotated[str | None, _flag("model")] = None,
    requests: Annotated[int | None, _flag("requests")] = None,
    input: Annotated[str | None, _flag("input")] = None,
    output: Annotated[str | None, _flag("output")] = None,
    shared_prefix: Annotated[int | None, _flag("shared_prefix")] = None,
    concurrency: Annotated[int | None, _flag("concurrency")] = None,
    rate: Annotated[float | None, _flag("rate")] = None,
    temperature: Annotated[float | None, _flag("temperature")] = None,
    top_p: Annotated[float | None, _flag("top_p")] = None,
    stream: Annotated[bool | None, _flag("stream", "--stream/--no-stream")] = None,
    seed: Annotated[int | None, _flag("seed")] = None,
    through: Annotated[str | None, _flag("through")] = None,
    protocol: Annotated[str | None, _flag("protocol")] = None,
    clients: Annotated[int | None, _flag("clients")] = None,
    timeout: Annotated[float | None, _flag("timeout")] = None,
    against: Annotated[str | None, _flag("against")] = None,
    threads: Annotated[int | None, _flag("threads")] = None,
    cold_start: Annotated[bool | None, _flag("cold_start", "--cold-start")] = None,
    values: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results here, again after each row.")] = None,
    list_rows: Annotated[bool, typer.Option("--list", help="Show the named rows and shapes.")] = False,
) -> None:
    """Measure throughput and latency, on the bare engine or through Triton."""
    flags = {name: value for name, value in locals().items() if name in declared(Workload) and value is not None}

    from inflight.bench import report
    from inflight.bench.rows import ROWS, cases_for
    from inflight.bench.schedule import run_cases
    from inflight.bench.shapes import SHAPES

    if list_rows:
        for name, row in ROWS.items():
            typer.echo(f"{name}:{','.join(f'{key}={value}' for key, value in row.items())}")
        typer.echo(f"Shapes: {', '.join(SHAPES)}")
        return
    records: list[report.Record] = []
    try:
        cases = cases_for(rows or [], key_values(values or []) | flags)
        if json is not None:
            report.write_json(records, json)
    except (OptionError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    logging.basicConfig(format="%(message)s")
    logging.getLogger("inflight").setLevel(logging.INFO)
    for record in run_cases(cases):
        records.append(record)
        typer.echo(report.line(record))
        if json is not None:
            report.write_json(records, json)
    typer.echo("\n" + report.table(records))
    if any("error" in record for record in records):
        raise typer.Exit(1)
