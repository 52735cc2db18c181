"""`cargo-prefect demo`"""

import os
import tempfile
from pathlib import Path

import click

lazy from cargo_prefect.cli.demo.pipeline import show

_NEXT = """
All of this was emulated: no model ran, no request left this machine, and nothing was billed. Matching words
stood in for every model, so only your own rows can tell what a real one, or packing, does to accuracy.

`cargo-prefect init my-project` starts a project with this classifier. Or run an agent of your workspace:

    export CARGO_API_TOKEN=...
    cargo-prefect doctor
    cargo-prefect run accounts.csv --agent "Your agent" --prompt "Score {Company}" \\
        --job scores --to scored.csv --max-credits 5
"""


@click.command()
def demo() -> None:
    """Show an evaluation, a packed run and a free rerun on the emulator. It needs no account."""
    with tempfile.TemporaryDirectory(prefix="cargo-prefect-demo-", ignore_cleanup_errors=True) as folder:
        # Before Prefect is imported, so that the user's own server and profile are left alone.
        for name in [name for name in os.environ if name.startswith("PREFECT_")]:
            del os.environ[name]
        os.environ.update(
            PREFECT_HOME=folder,
            CARGO_PREFECT_JOURNAL=str(Path(folder, "journal.db")),
            PREFECT_API_URL="",
            PREFECT_LOGGING_LEVEL="WARNING",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            DO_NOT_TRACK="1",
        )
        click.echo("Starting a temporary Prefect server and an emulated Cargo...")
        show(Path(folder))
    click.echo(_NEXT)
