"""`cargo-prefect emulator`"""

import contextlib
import time

import click

from cargo_prefect.api.errors import InputError
from cargo_prefect.loading import load_function
lazy from cargo_prefect.emulator import Emulator


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1.  [default: any free one]"
)
@click.option(
    "--latency", type=click.FloatRange(min=0), default=0.5, show_default=True, help="Seconds an answer takes."
)
@click.option("--credits", type=click.FloatRange(min=0), default=1_000_000, help="The balance to start with.")
@click.option(
    "--responder",
    metavar="FILE.py:FUNCTION",
    help="Answers each question in place of a model. Without it, answers fit their schema and mean nothing.",
)
def emulator(port: int, latency: float, credits: float, responder: str | None) -> None:
    """Serve a local, emulated Cargo until interrupted. It starts with one agent, named Assistant."""
    respond = load_function(responder, "the responder") if responder else None
    try:
        cargo = Emulator(respond, port=port, latency=latency, credits=credits).start()
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}.") from None
    cargo.add_agent("Assistant")
    click.echo("# An emulated Cargo is running; Ctrl-C stops it. In another shell:")
    for name, value in cargo.env().items():
        click.echo(f"export {name}={value}")
    click.echo('# cargo-prefect ask --agent Assistant "Hello"')
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)
    cargo.stop()
