"""`cargo-prefect run`"""

import sys
from typing import Any

import click

from cargo_prefect.api.errors import BatchError
from cargo_prefect.cli.bulk import (
    INTERRUPTED,
    progress_bar,
    prompt_option,
    reading_options,
    spending_options,
    use_shared_options,
    warn_of_backslash_n,
)
from cargo_prefect.cli.common import (
    Duration,
    credential_options,
    journal_options,
    printable,
    run_with_client,
    schema_option,
)
from cargo_prefect.cli.tables import source_options, target_options, use_tables
lazy from cargo_prefect.batch.estimate import estimate_batch
lazy from cargo_prefect.batch.options import BatchRequest, Hooks, Packing
lazy from cargo_prefect.batch.runner import run_batch


@click.command()
@click.argument("records", metavar="[INPUT]", required=False)
@click.option("--agent", required=True, help="The agent's name or uuid.")
@prompt_option
@click.option("--job", required=True, help="A prompt is paid for once within this name.")
@click.option(
    "--to",
    metavar="OUTPUT",
    help="A .csv, .tsv, .jsonl, .parquet or .xlsx path or URL. A real run needs it or --to-table.",
)
@source_options
@target_options
@schema_option
@click.option("--corrections", metavar="FILE", help="Rows of the output whose answers you have edited.")
@click.option("--via", type=click.Choice(["chat", "server"]), help="The route.  [default: chat]")
@click.option("--pack", type=int, metavar="N", help="Up to N rows in each message, if an audit passes.")
@click.option(
    "--min-agreement",
    type=float,
    help="The share of packed answers that must match single ones. 0 skips the audit.  [default: 0.9]",
)
@spending_options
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
@click.option("--max-failure-rate", type=float, help="The share of rows that may fail.  [default: 0]")
@click.option("--limit", type=int, help="Only the first rows.")
@click.option("--dry-run", is_flag=True, help="Show prompts and how many are new, for free.")
@click.option("--estimate", type=int, metavar="N", help="Answer only a sample of N, and project the rest.")
@reading_options
@click.option("--column-prefix", help="Of the result columns.  [default: cargo_]")
@click.option("--details", is_flag=True, help="Add each answer's sources, tokens and score.")
@journal_options
@credential_options
def run(block: str | None, estimate: int | None, **options: Any) -> None:
    """Run an agent over the records in INPUT. Run it again to resume; answers are not paid for twice."""
    use_tables(options)
    if options["to"] is None and not (options["dry_run"] or estimate is not None):
        raise click.UsageError("Missing option '--to'.")
    if (min_agreement := options.pop("min_agreement")) is not None:
        if options["pack"] is None:
            raise click.UsageError("--min-agreement needs --pack.")
        options["pack"] = Packing(options["pack"], min_agreement=min_agreement)
    warn_of_backslash_n(options["prompt"])
    request = BatchRequest(**use_shared_options(options))
    try:
        with progress_bar() as (progress, notice):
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
        click.echo(INTERRUPTED, err=True)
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
