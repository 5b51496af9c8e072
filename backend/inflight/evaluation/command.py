"""The `inflight eval` command. Its heavy imports wait until it runs."""

from pathlib import Path
from typing import Annotated

import typer

from inflight.declare import key_values, parse
from inflight.errors import OptionError
from inflight.options import EngineOptions
from inflight_preprocessing import TokenizerError, load_tokenizer


def evaluate(
    model: Annotated[str, typer.Argument(help="A Hugging Face checkpoint: a folder or a hub name.")],
    text: Annotated[Path | None, typer.Option(help="A text file, for perplexity.")] = None,
    summaries: Annotated[
        Path | None, typer.Option(help='A file with {"article": ..., "summary": ...} on each line, for ROUGE.')
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option for every row. Repeatable.")
    ] = None,
    variants: Annotated[
        list[str] | None,
        typer.Option("--variant", metavar="KEY=VALUE,...", help="A further row, with these options too. Repeatable."),
    ] = None,
    with_transformers: Annotated[bool, typer.Option("--transformers", help="A further row, by transformers.")] = False,
    length: Annotated[int, typer.Option(min=2, help="Tokens in a passage, or in an article with its summary.")] = 1024,
    count: Annotated[int, typer.Option(min=1, help="Most passages, and most articles, from the file's start.")] = 8,
    summary_tokens: Annotated[int, typer.Option(min=1, help="Most tokens in a generated summary.")] = 100,
) -> None:
    """Measure perplexity and ROUGE, to see what a precision costs."""
    if text is None and summaries is None:
        raise OptionError("give --text, --summaries or both")
    common = key_values(settings or ())
    rows = {"inflight": common} | {variant: common | key_values(variant.split(",")) for variant in variants or ()}
    first, *_ = (parse(EngineOptions, values | {"engine_dir": model}) for values in rows.values())
    try:
        tokenizer = load_tokenizer(first.tokenizer_dir or model)
    except TokenizerError as error:
        raise OptionError(str(error)) from None

    from inflight.executor.llm import LLM  # noqa: I001  (before torch, whose threads it sets up)
    from inflight.evaluation.models import EngineModel, TransformersModel
    from inflight.evaluation.tasks import Model, Perplexity, Summaries, Task
    from inflight.runner.sizing import choose_device

    tasks: list[Task] = [Perplexity(text, tokenizer, length, count)] if text else []
    tasks += [Summaries(summaries, tokenizer, length, count, summary_tokens)] if summaries else []
    longest, baseline = max(task.longest for task in tasks), dict[str, float]()

    def report(name: str, subject: Model) -> None:
        cells = []
        for metric, value in (entry for task in tasks for entry in task.score(subject).items()):
            base = baseline.setdefault(metric, value)
            cells.append(
                f"{metric} {value:.3f}" + (f" ({value / base - 1:+.2%})" if base and name != "inflight" else "")
            )
        typer.echo(f"{name}: {', '.join(cells)}")

    infos = []
    for name, values in rows.items():
        # One passage's logits are held at a time, whatever their size.
        with LLM(model, **{"max_seq_len": longest, "max_returned_logits_bytes": 2**62} | values) as llm:
            infos.append(llm.info)
            report(name, EngineModel(llm))
    if with_transformers:
        report("transformers", TransformersModel(model, choose_device(first), infos[0].dtype, infos[0].eos_ids))
