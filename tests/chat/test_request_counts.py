"""A first try makes no request that it can do without, and a key that was not new still pays once."""

import asyncio
from uuid import uuid4

import pytest

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError
from cargo_prefect.chat.send import send_once
from cargo_prefect.chat.wait import wait_for_reply
from cargo_prefect.emulator import Quirks

pytestmark = pytest.mark.anyio


async def test_a_first_ask_takes_six_requests_and_a_later_one_five(cargo):
    cargo.configure(quirks=Quirks())

    for key, requests in (("one", 6), ("two", 5)):
        cargo.clear_requests()
        async with CargoClient(cargo.token, cargo.url, cargo.env()["CARGO_WORKSPACE_UUID"]) as client:
            await wait_for_reply(client, await send_once(client, "Scorer", "Hi", key=key, key_is_new=True))
        assert len(cargo.requests()) == requests


async def test_a_key_that_is_wrongly_called_new_pays_once(ask, cargo, chat):
    before = len(cargo.ledger())

    def again():
        return ask("Score Acme", chat=chat, key="key", key_is_new=True)

    replies = [*await asyncio.gather(again(), again(), again()), await again()]

    assert (len({reply.message_uuid for reply in replies}), len(cargo.ledger()) - before) == (1, 1)


async def test_listing_another_workspaces_agents_does_not_allow_a_write(cargo):
    cargo.configure(quirks=Quirks(ignores_workspace_header=True))
    async with CargoClient(cargo.token, cargo.url, str(uuid4())) as client:
        with pytest.raises(InputError, match="belongs to workspace"):
            await send_once(client, "Scorer", "Hi")
    assert cargo.writes() == []
