"""`cargo-prefect ask`"""

import json

import click

from cargo_prefect.cli.common import (
    credential_options,
    printable,
    read_schema,
    run_with_client,
    schema_option,
)
lazy from cargo_prefect.api.client import CargoClient
lazy from cargo_prefect.chat.send import send_once
lazy from cargo_prefect.chat.wait import Reply, wait_for_reply


@click.command()
@click.argument("text")
@click.option("--agent", required=True, help="The agent's name or uuid.")
@click.option("--chat", metavar="UUID", help="Go on with this chat.")
@schema_option
@click.option("--idempotency-key", metavar="KEY", help="A repeat with this key gets the first answer, free.")
@click.option(
    "--timeout", type=click.FloatRange(min=0), default=1800, show_default=True, help="Seconds to wait."
)
@credential_options
def ask(
    text: str,
    agent: str,
    chat: str | None,
    output_schema: str | None,
    idempotency_key: str | None,
    timeout: float,
    block: str | None,
) -> None:
    """Send TEXT to an agent and print its answer. Its chat and cost go to standard error."""
    schema = read_schema(output_schema)

    async def work(client: CargoClient) -> Reply:
        handle = await send_once(client, agent, text, chat=chat, output_schema=schema, key=idempotency_key)
        return await wait_for_reply(client, handle, timeout=timeout)

    reply = run_with_client(block, work)
    click.echo(printable(reply.text if reply.data is None else json.dumps(reply.data, ensure_ascii=False)))
    cost = "cost unknown" if reply.credits is None else f"{reply.credits:g} credits"
    click.echo(f"Chat {reply.chat_uuid}, {cost}.", err=True)
