"""The commands `plan` and `apply`."""

import click

from cargo_prefect.cli.common import credential_options, printable, run_with_client
lazy from cargo_prefect.agents import AgentSpec, apply_agent, plan_agent
lazy from cargo_prefect.tasks import agents

spec_argument = click.argument("spec_file", metavar="SPEC.yaml")


@click.command()
@spec_argument
@click.option("--check", is_flag=True, help="Exit with status 1 if anything would change.")
@credential_options
def plan(spec_file: str, check: bool, block: str | None) -> None:
    """Show what applying a spec would change, for free."""
    spec = AgentSpec.from_file(spec_file)
    result = run_with_client(block, lambda client: plan_agent(client, spec, resolve_block=read_secret_block))
    _show(result)
    if check and result.has_changes:
        raise SystemExit(1)


@click.command()
@spec_argument
@click.option("--force", is_flag=True, help="Discard unfinished edits in the agent's draft.")
@click.option(
    "--index-timeout",
    type=click.FloatRange(min=0),
    default=300.0,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for Cargo to index new knowledge.",
)
@click.option(
    "--settle",
    type=click.FloatRange(min=0),
    default=60.0,
    show_default=True,
    metavar="SECONDS",
    help="How long to look for a request whose reply was lost, before sending it again.",
)
@credential_options
def apply(spec_file: str, force: bool, index_timeout: float, settle: float, block: str | None) -> None:
    """Make the deployed agent match a spec."""
    spec = AgentSpec.from_file(spec_file)
    agent = run_with_client(
        block,
        lambda client: apply_agent(
            client,
            spec,
            force=force,
            settle=settle,
            index_timeout=index_timeout,
            resolve_block=read_secret_block,
            on_event=_show,
        ),
    )
    _show(f"Agent {agent.name!r} ({agent.uuid}) matches {spec_file}.")


def _show(event: object) -> None:
    for line in printable(event).split("\n"):
        click.secho(line, fg={"+ ": "green", "- ": "red", "~ ": "yellow"}.get(line.lstrip()[:2]))


async def read_secret_block(name: str) -> str:
    """The text in a Secret block. Only a spec that names one makes the command import Prefect."""
    return await agents.read_secret_block(name)
