"""What the commands share. Heavy imports are lazy, so that listing the commands is quick."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import click
lazy from prefect.blocks.system import Secret

from cargo_prefect.api.environment import credentials_from_env
from cargo_prefect.api.errors import InputError
lazy from cargo_prefect.agents.spec_file import read_yaml
lazy from cargo_prefect.api.client import CargoClient
lazy from cargo_prefect.blocks import CargoCredentials

credential_options = click.option(
    "--block", metavar="NAME", help="Use this saved CargoCredentials block, not the CARGO_* variables."
)
schema_option = click.option(
    "--output-schema", metavar="FILE", help="A JSON Schema, in JSON or YAML, that each answer must fit."
)


def option_group[T](*options: Callable[[Any], Any]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """One decorator for several options, which keep their order in the help."""

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


journal_options = option_group(
    click.option("--journal", help="A file or a postgresql:// URL.  [default: in Prefect's home]"),
    click.option("--journal-block", metavar="NAME", help="A Secret block that holds the journal's URL."),
)


class Duration(click.ParamType):  # type: ignore[type-arg]  # It is generic only from click 8.4.
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smhd]?)", str(value))):
            self.fail(f"{value!r} is not a duration such as 90s, 15m, 12h or 7d.", param, ctx)
        return float(match[1]) * {"m": 60, "h": 3600, "d": 86400}.get(match[2], 1)


def journal_location(journal: str | None, block: str | None) -> Any:
    if block is None:
        return journal
    if journal is not None:
        raise InputError("Give --journal or --journal-block, not both.")
    return load_block(Secret, block)


def read_schema(file: str | None) -> Any:
    if file is None:
        return None
    if not isinstance(schema := read_yaml(Path(file)).value, dict):
        raise InputError(f"{file} does not hold a JSON Schema, which is an object.")
    return schema


def make_client(block: str | None) -> CargoClient:
    if block is None:
        credentials = credentials_from_env()
        return CargoClient(*credentials)
    loaded: CargoCredentials = load_block(CargoCredentials, block)
    return loaded.get_client()


def load_block(kind: Any, name: str) -> Any:
    try:
        return kind.load(name)
    except Exception as error:  # Prefect raises anything from ValueError to httpx's own errors.
        raise InputError(f"Cannot load the {kind.__name__} block {name!r}: {error}") from None


def run_with_client[T](block: str | None, work: Callable[[CargoClient], Awaitable[T]]) -> T:
    client = make_client(block)

    async def run() -> T:
        async with client:
            return await work(client)

    return asyncio.run(run())


def printable(text: object) -> str:
    """Records' and agents' text, without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", str(text).replace("\r\n", "\n"))
