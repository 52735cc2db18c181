"""`cargo-prefect doctor`"""

import asyncio
import platform
import signal
from importlib.metadata import version

import click
lazy import httpx
lazy from prefect.client.orchestration import get_client
lazy from prefect.settings import get_current_settings

from cargo_prefect.api.environment import DEFAULT_BASE_URL
from cargo_prefect.cli.common import (
    Duration,
    credential_options,
    journal_location,
    journal_options,
    printable,
    run_with_client,
)
from cargo_prefect.version import __version__
lazy from cargo_prefect.api.client import CargoClient
lazy from cargo_prefect.doctor.checks import Check
lazy from cargo_prefect.doctor.report import Report
lazy from cargo_prefect.doctor.run import CHECKS, examine
lazy from cargo_prefect.doctor.sandbox import DoctorOptions
lazy from cargo_prefect.doctor.verdicts import Broken, NotTried

# An outage should be reported, not waited out once for each check.
_PATIENCE = 15.0


@click.command()
@click.option("--spend", is_flag=True, help="Also make a throwaway agent, and try what costs credits.")
@click.option("--model", metavar="SLUG", help="The throwaway agent's model.  [default: OpenAI's cheapest]")
@click.option(
    "--heartbeat-interval",
    type=Duration(),
    default="1m",
    show_default=True,
    help="The heartbeat checks take up to six of these. 0 leaves them out.",
)
@journal_options
@credential_options
@click.pass_context
def doctor(
    context: click.Context,
    spend: bool,
    model: str | None,
    heartbeat_interval: float,
    journal: str | None,
    journal_block: str | None,
    block: str | None,
) -> None:
    """Check the set-up, and what this package assumes of Cargo.

    Without --spend, nothing is written on Cargo. With it, about 15 short messages and four batch records
    are paid for, and what was made is removed. The report holds no secret and no name of yours.
    """
    location = journal_location(journal, journal_block)
    options = DoctorOptions(spend=spend, model=model, journal=location, heartbeat_interval=heartbeat_interval)
    prefect = Check(
        "setup", "prefect", "Prefect's server answers.", "", lambda _: asyncio.to_thread(_prefect)
    )
    report = Report()

    async def work(client: CargoClient) -> None:
        client.patience = _PATIENCE
        service = "Cargo" if client.base_url == DEFAULT_BASE_URL else "another address than Cargo's"
        click.echo(
            f"cargo-prefect {__version__}, Prefect {version('prefect')}, Python {platform.python_version()}, "
            f"{platform.system()}, against {service}\n"
        )
        await examine(
            client,
            options,
            report,
            checks=[prefect, *CHECKS],
            on_finding=lambda finding: click.echo(printable(finding)),
        )

    # A termination gets the clean-up that Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    context.call_on_close(lambda: signal.signal(signal.SIGTERM, previous))
    try:
        run_with_client(block, work)
    except KeyboardInterrupt:
        report.interrupted = True
    click.echo(f"\n{printable(report.summary())}")
    context.exit(0 if report.is_healthy else 1)


def _prefect() -> str:
    settings = get_current_settings()
    if not settings.api.url:
        # Asking for a client now would start a server.
        if settings.server.ephemeral.enabled:
            raise NotTried("PREFECT_API_URL is not set, so each flow run will start a temporary server.")
        raise Broken("PREFECT_API_URL is not set and temporary servers are off, so no flow can run.")
    try:
        with get_client(sync_client=True, httpx_settings={"timeout": 10}) as client:
            client.read_flows(limit=1)  # Unlike the health check, this needs a valid key.
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        raise Broken(f"The server answered {status}. Check PREFECT_API_URL and its key or login.") from None
    except Exception as error:  # Its text can hold the address, and with it the account and workspace.
        raise Broken(f"No Prefect server answers at PREFECT_API_URL ({type(error).__name__}).") from None
    return "The server answers, and accepts the login."
