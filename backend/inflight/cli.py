"""The `inflight` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from inflight.bench.command import bench
from inflight.declare import key_values
from inflight.errors import InflightError
from inflight.evaluation.command import evaluate
from inflight.triton.foreground import run_in_foreground
from inflight.triton.launcher import LOOPBACK, Address, running_server
from inflight.triton.repository import read_values_file, write_repository

app = typer.Typer(
    help="An LLM backend for Triton Inference Server that needs no engine build.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_MODEL_HELP = "A Hugging Face checkpoint: a folder or a hub name."
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option; see docs/options.md. Repeatable.")
]
ValuesFile = Annotated[Path | None, typer.Option("--values", help="A YAML file of options. --set overrides it.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")]


def _values(settings: list[str] | None, file: Path | None) -> dict[str, object]:
    return {**(read_values_file(file) if file else {}), **key_values(settings or ())}


@app.command()
def serve(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    settings: Settings = None,
    values: ValuesFile = None,
    host: Annotated[str, typer.Option(help="The address to listen on. The server has no authentication.")] = LOOPBACK,
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
) -> None:
    """Serve a model through Triton, until Ctrl-C."""
    address = Address(host, http_port, grpc_port, metrics_port)
    run_in_foreground(running_server(model, _values(settings, values), address))


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the repository.")],
    model: Annotated[str, typer.Option(help=_MODEL_HELP)],
    settings: Settings = None,
    values: ValuesFile = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the five models' files if they exist.")] = False,
) -> None:
    """Write a filled model repository for any tritonserver."""
    write_repository(folder, model, _values(settings, values), overwrite=force)
    typer.echo(
        f"Wrote {folder}. Serve it with: tritonserver --model-repository={folder} --disable-auto-complete-config"
    )


app.command()(bench)
app.command("eval")(evaluate)


def main() -> None:
    try:
        app(prog_name="inflight")
    except InflightError as error:
        sys.exit(f"error: {error}")
