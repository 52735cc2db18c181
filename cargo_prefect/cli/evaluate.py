"""`cargo-prefect eval`"""

import sys
from pathlib import Path
from typing import Any

import click

from cargo_prefect.api.errors import EvaluationError, InputError
from cargo_prefect.cli.agents import read_secret_block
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
    credential_options,
    journal_options,
    printable,
    run_with_client,
    schema_option,
)
from cargo_prefect.cli.tables import source_options, use_tables
lazy from cargo_prefect.agents.candidates import evaluate_agent
lazy from cargo_prefect.agents.spec_file import read_yaml
lazy from cargo_prefect.batch.options import Hooks
lazy from cargo_prefect.evaluation.options import Evaluation


@click.command()
@click.argument("records", metavar="[LABELLED]", required=False)
@click.option("--agent", required=True, help="A deployed agent's name or uuid, or the path of a spec.")
@prompt_option
@click.option("--job", required=True, help="Each candidate pays for a prompt once within this name.")
@click.option(
    "--expected",
    metavar="FIELD=COLUMN",
    multiple=True,
    help="The column that holds a field's label, or COLUMN alone for an answer that is text. Repeat it for "
    "several.  [default: the answer columns of an output]",
)
@click.option(
    "--candidate",
    metavar="NAME[:FIELD=VALUE,...]",
    multiple=True,
    help="The agent with some changes, such as sol:model=gpt-6-sol or packed:pack=25. A name alone is the "
    "agent as it is. Repeat it for each.",
)
@click.option("--candidates", metavar="FILE", help="YAML that gives each candidate's changes under its name.")
@click.option("--sample", type=int, metavar="N", help="Ask only N of the labelled rows.")
@click.option("--wrong-to", metavar="FILE", help="Write the rows that each candidate got wrong.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@source_options
@schema_option
@spending_options
@reading_options
@journal_options
@credential_options
def eval(
    agent: str,
    block: str | None,
    expected: tuple[str, ...],
    candidate: tuple[str, ...],
    candidates: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure an agent and variants of it on the rows in LABELLED. A repeat pays only for what is new."""
    use_tables(options)
    evaluation = Evaluation(**use_shared_options(options), expected=_label_columns(expected))
    named = [*(_read_candidates(candidates).items() if candidates else ()), *map(_parse_candidate, candidate)]
    if len(changes := dict(named)) < len(named):
        raise click.UsageError("Give each candidate a name of its own.")
    warn_of_backslash_n(evaluation.prompt, *(_parse_candidate(each)[1].get("prompt") for each in candidate))
    report = None
    try:
        with progress_bar() as (progress, notice):
            hooks = Hooks(progress=progress, notice=notice)
            report = run_with_client(
                block,
                lambda client: evaluate_agent(
                    client, agent, evaluation, changes or None, hooks, read_secret_block
                ),
            )
    except EvaluationError as error:
        report = error.report
        raise
    except KeyboardInterrupt:
        click.echo(INTERRUPTED, err=True)
        sys.exit(1)
    finally:
        if report:
            click.echo(report.model_dump_json(indent=2) if as_json else printable(report))


def _label_columns(expected: tuple[str, ...]) -> dict[str, str] | str | None:
    if len(expected) == 1 and "=" not in expected[0]:
        return expected[0]
    if not all("=" in pair for pair in expected):
        raise click.UsageError("With several labels, each --expected is written like tier=Tier.")
    return dict(pair.split("=", 1) for pair in expected) or None


def _parse_candidate(text: str) -> tuple[str, dict[str, Any]]:
    name, _, changes = text.partition(":")
    pairs = [change.partition("=") for change in changes.split(",") if change]
    if "=" in name or not all(sign for _, sign, _ in pairs):
        raise click.UsageError(
            "--candidate is written like sol:model=gpt-6-sol,temperature=0. For a value with a comma, use "
            "--candidates."
        )
    values = {field.strip(): value.strip() for field, _, value in pairs}
    return name, {field: int(value) if value.isdecimal() else value for field, value in values.items()}


def _read_candidates(file: str) -> dict[str, Any]:
    if not isinstance(candidates := read_yaml(Path(file)).value, dict):
        raise InputError(f"{file} must give each candidate's changes, such as 'sol: {{model: gpt-6-sol}}'.")
    return {str(name): changes or {} for name, changes in candidates.items()}
