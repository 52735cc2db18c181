"""What the commands share. Everything heavy is imported when a command runs, not when it is listed."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from cargo_prefect.api.environment import credentials_from_env
from cargo_prefect.api.errors import InputError

if TYPE_CHECKING:
    from cargo_prefect.api.client import CargoClient

T = TypeVar("T")

credential_options = click.option(
    "--block", metavar="NAME", help="Use this saved CargoCredentials block, not the CARGO_* variables."
)
schema_option = click.option(
    "--output-schema", metavar="FILE", help="A JSON Schema, in JSON or YAML, that each answer must fit."
)


def make_client(block: str | None) -> "CargoClient":
    if block is None:
        credentials = credentials_from_env()
        from cargo_prefect.api.client import CargoClient

        return CargoClient(*credentials)
    from cargo_prefect.blocks import CargoCredentials

    loaded: CargoCredentials = load_block(CargoCredentials, block)
    return loaded.get_client()


def load_block(kind: Any, name: str) -> Any:
    try:
        return kind.load(name)
    except Exception as error:  # Prefect raises anything from ValueError to httpx's own errors.
        raise InputError(f"Cannot load the {kind.__name__} block {name!r}: {error}") from None


def run_with_client(block: str | None, work: "Callable[[CargoClient], Awaitable[T]]") -> T:
    client = make_client(block)

    async def run() -> T:
        async with client:
            return await work(client)

    return asyncio.run(run())


def printable(text: object) -> str:
    """Records' and agents' text, without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", str(text).replace("\r\n", "\n"))
