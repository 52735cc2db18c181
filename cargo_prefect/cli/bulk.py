"""What `run` and `eval` share: options for spending and for reading, and a progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click
lazy from rich import progress as rich
lazy from rich.console import Console

from cargo_prefect.cli.common import Duration, journal_location, option_group, read_schema
lazy from cargo_prefect.batch.options import Budget, Progress

INTERRUPTED = "\nInterrupted. Records already sent go on; run the same command to pick them up."

prompt_option = click.option(
    "--prompt", required=True, help="Text with {Column name} fields. For line breaks, write $'One\\nTwo'."
)
spending_options = option_group(
    click.option(
        "--concurrency", type=int, help="Messages in flight.  [default: 32 by chat, 20000 by server]"
    ),
    click.option(
        "--record-timeout", type=Duration(), help="Cancel a record after this long.  [default: 30m]"
    ),
    click.option("--settle", type=Duration(), help="How late a request may still land.  [default: 60s]"),
    click.option("--max-credits", type=float, help="A cap on this run."),
    click.option("--max-job-credits", type=float, help="A cap on the job's lifetime."),
    click.option("--budget", metavar="NAME", help="A cap that is shared by every job that names it."),
    click.option("--budget-credits", type=float, help="That budget's size."),
    click.option("--retry-failed", is_flag=True, help="Pay again for rows that failed."),
    click.option("--resend-unknown", is_flag=True, help="Pay again for rows that may have been billed."),
)
reading_options = option_group(
    click.option("--encoding", help="Of the input.  [default: UTF-8]"),
    click.option(
        "--quoted/--unquoted",
        default=None,
        help="Whether double quotes enclose a CSV or TSV cell, or are text.",
    ),
    click.option("--sheet", metavar="NAME", help="The sheet to read, if several have the prompt's fields."),
    click.option("--links", type=click.Choice(["text", "address"]), help="What a sheet's linked cell gives."),
)


def use_shared_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, with the budget, the schema and the journal as the library takes them."""
    if ((credits := options.pop("budget_credits")) is None) != (options["budget"] is None):
        raise click.UsageError("--budget and --budget-credits go together.")
    if credits is not None:
        options["budget"] = Budget(options["budget"], credits=credits)
    options["output_schema"] = read_schema(options["output_schema"])
    options["journal"] = journal_location(options["journal"], options.pop("journal_block"))
    return {name: value for name, value in options.items() if value is not None}


def warn_of_backslash_n(*prompts: object) -> None:
    """Warn if a prompt seems to want a line break. It is not given one, as a Windows path may be meant."""
    if any("\\n" in str(prompt) for prompt in prompts):
        click.echo(
            "Warning: the prompt's \\n is sent as a backslash and an n, not as a line break. For one "
            "in bash or zsh, quote the prompt as $'One\\nTwo'.",
            err=True,
        )


@contextlib.contextmanager
def progress_bar() -> Iterator[tuple[Callable[[Progress], None], Callable[[str], None]]]:
    if not sys.stderr.isatty():
        yield (lambda progress: None), lambda text: click.echo(text, err=True)
        return
    columns = (rich.BarColumn(), rich.MofNCompleteColumn(), rich.TimeRemainingColumn(), "{task.description}")
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("checking the input", total=None)

        def update(now: Progress) -> None:
            text = f"{now.credits:,.4g} credits, {now.failed:,} failed"
            bar.update(task, completed=now.done, total=now.total, description=text)

        yield update, lambda text: bar.console.print(text, markup=False, highlight=False)
