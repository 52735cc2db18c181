"""`cargo-prefect run`"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from cargo_prefect.api.errors import BatchError
from cargo_prefect.cli.common import (
    Duration,
    credential_options,
    journal_location,
    journal_options,
    printable,
    read_schema,
    run_with_client,
    schema_option,
)
from cargo_prefect.cli.tables import table_options, use_tables

if TYPE_CHECKING:
    from cargo_prefect.batch.options import Progress


@click.command()
@click.argument("records", metavar="[INPUT]", required=False)
@click.option("--agent", required=True, help="The agent's name or uuid.")
@click.option("--prompt", required=True, help="Text with {Column name} fields.")
@click.option("--job", required=True, help="A prompt is paid for once within this name.")
@click.option(
    "--to",
    metavar="OUTPUT",
    help="A .csv, .tsv, .jsonl, .parquet or .xlsx path or URL. A real run needs it or --to-table.",
)
@table_options
@schema_option
@click.option("--corrections", metavar="FILE", help="Rows of the output whose answers you have edited.")
@click.option("--via", type=click.Choice(["chat", "server"]), help="The route.  [default: chat]")
@click.option("--pack", type=int, metavar="N", help="Up to N rows in each message, if an audit passes.")
@click.option(
    "--min-agreement",
    type=float,
    help="The share of packed answers that must match single ones. 0 skips the audit.  [default: 0.9]",
)
@click.option("--concurrency", type=int, help="Messages in flight.  [default: 32 by chat, 20000 by server]")
@click.option("--record-timeout", type=Duration(), help="Cancel a record after this long.  [default: 30m]")
@click.option("--settle", type=Duration(), help="How late a request may still land.  [default: 60s]")
@click.option("--max-credits", type=float, help="A cap on this run.")
@click.option("--max-job-credits", type=float, help="A cap on the job's lifetime.")
@click.option("--budget", metavar="NAME", help="A cap that is shared by every job that names it.")
@click.option("--budget-credits", type=float, help="That budget's size.")
@click.option(
    "--on-agent-change",
    type=click.Choice(["stop", "reuse", "ask_again"]),
    help="When the agent's settings are not the job's.  [default: stop]",
)
@click.option(
    "--on-prompt-change",
    type=click.Choice(["stop", "reuse", "ask_again"]),
    help="When the prompt or schema is not the one that was answered.  [default: stop]",
)
@click.option("--max-age", type=Duration(), help="Ask again if the answer is older, such as 7d.")
@click.option("--retry-failed", is_flag=True, help="Pay again for rows that failed.")
@click.option("--resend-unknown", is_flag=True, help="Pay again for rows that may have been billed.")
@click.option("--max-failure-rate", type=float, help="The share of rows that may fail.  [default: 0]")
@click.option("--limit", type=int, help="Only the first rows.")
@click.option("--dry-run", is_flag=True, help="Show prompts and how many are new, for free.")
@click.option("--estimate", type=int, metavar="N", help="Answer only a sample of N, and project the rest.")
@click.option("--encoding", help="Of the input.  [default: UTF-8]")
@click.option(
    "--quoted/--unquoted", default=None, help="Whether double quotes enclose a CSV or TSV cell, or are text."
)
@click.option("--sheet", metavar="NAME", help="The sheet to read, if several have the prompt's fields.")
@click.option("--links", type=click.Choice(["text", "address"]), help="What a sheet's linked cell gives.")
@click.option("--column-prefix", help="Of the result columns.  [default: cargo_]")
@click.option("--details", is_flag=True, help="Add each answer's sources, tokens and score.")
@journal_options
@credential_options
def run(block: str | None, journal_block: str | None, estimate: int | None, **options: Any) -> None:
    """Run an agent over the records in INPUT. Run it again to resume; answers are not paid for twice."""
    use_tables(options)
    if options["to"] is None and not (options["dry_run"] or estimate is not None):
        raise click.UsageError("Missing option '--to'.")
    from cargo_prefect.batch.estimate import estimate_batch
    from cargo_prefect.batch.options import BatchRequest, Budget, Hooks, Packing
    from cargo_prefect.batch.runner import run_batch

    if (min_agreement := options.pop("min_agreement")) is not None:
        if options["pack"] is None:
            raise click.UsageError("--min-agreement needs --pack.")
        options["pack"] = Packing(options["pack"], min_agreement=min_agreement)
    if ((credits := options.pop("budget_credits")) is None) != (options["budget"] is None):
        raise click.UsageError("--budget and --budget-credits go together.")
    if credits is not None:
        options["budget"] = Budget(options["budget"], credits=credits)
    options["output_schema"] = read_schema(options["output_schema"])
    options["journal"] = journal_location(options["journal"], journal_block)
    request = BatchRequest(**{name: value for name, value in options.items() if value is not None})
    try:
        with _progress_bar() as (progress, notice):
            hooks = Hooks(progress=progress, notice=notice)
            if estimate is not None:
                outcome = run_with_client(
                    block, lambda client: estimate_batch(client, request, estimate, hooks)
                )
                return click.echo(outcome.summary())
            result = run_with_client(block, lambda client: run_batch(client, request, hooks))
    except BatchError as error:
        _show_causes(error.result)
        raise
    except KeyboardInterrupt:
        click.echo(
            "\nInterrupted. Records already sent go on; run the same command to pick them up.", err=True
        )
        sys.exit(1)
    for prompt in result.prompts:
        click.echo(f"{printable(prompt)}\n---")
    _show_causes(result)
    _show_disagreements(result)
    changed = "" if result.written is None else f"{result.written:,} rows of "
    click.echo(result.summary() + (f" Wrote {changed}{result.output}." if result.output else ""))
    return None


def _show_causes(result: Any) -> None:
    for cause, count in result.causes.items() if result else ():
        click.echo(f"{count:>7,} × {printable(cause)}", err=True)


def _show_disagreements(result: Any) -> None:
    for each in result.audit.disagreements if result.audit and result.sent else ():
        lines = (f"Disagreed: {each.prompt[:200]}", f"  packed: {each.packed}", f"  alone:  {each.single}")
        click.echo("\n".join(printable(" ".join(line.splitlines())) for line in lines), err=True)


@contextlib.contextmanager
def _progress_bar() -> "Iterator[tuple[Callable[[Progress], None], Callable[[str], None]]]":
    if not sys.stderr.isatty():
        yield (lambda progress: None), lambda text: click.echo(text, err=True)
        return
    from rich import progress as rich
    from rich.console import Console

    columns = (rich.BarColumn(), rich.MofNCompleteColumn(), rich.TimeRemainingColumn(), "{task.description}")
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("checking the input", total=None)

        def update(now: "Progress") -> None:
            text = f"{now.credits:,.4g} credits, {now.failed:,} failed"
            bar.update(task, completed=now.done, total=now.total, description=text)

        yield update, lambda text: bar.console.print(text, markup=False, highlight=False)
