"""The `cargo-prefect` command. Exit status: 0 done, 1 failed or incomplete, 2 bad usage or input."""

import importlib
import logging
import os
from typing import Any

import click

from cargo_prefect.api.errors import CargoError, InputError
from cargo_prefect.api.request_log import logger
from cargo_prefect.cli.common import printable
from cargo_prefect.version import __version__

_MODULES = {
    "demo": "demo",
    "init": "init",
    "emulator": "emulator",
    "doctor": "doctor",
    "plan": "agents",
    "apply": "agents",
    "ask": "ask",
    "run": "run",
    "eval": "evaluate",
    "jobs": "jobs",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CargoError as error:
            click.echo(f"Error: {printable(error)}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="cargo-prefect")
@click.option("-v", "--verbose", is_flag=True, help="Log each request to Cargo, on standard error.")
def main(verbose: bool) -> None:
    """Run Cargo's hosted AI agents, and pay for each record once.

    Credentials come from CARGO_API_TOKEN (with CARGO_BASE_URL and CARGO_WORKSPACE_UUID), or from --block.
    """
    if verbose:
        logging.basicConfig(format="%(asctime)s %(message)s")
        logger.setLevel(logging.DEBUG)
        os.environ["PREFECT_LOGGING_LEVEL"] = "DEBUG"  # Loading a block makes Prefect set the levels afresh.
