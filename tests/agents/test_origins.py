"""The record of where attached files came from is told from whatever else arrives in its place."""

import pytest

from cargo_prefect.agents import attach_knowledge
from cargo_prefect.api.errors import InputError
from cargo_prefect.emulator import Fault

pytestmark = pytest.mark.anyio

READ = "GET content/objects/{path}"


@pytest.fixture
async def agent(client, cargo_emulator, write):
    cargo_emulator.add_agent("Scorer")
    return await attach_knowledge(client, "Scorer", write("acme/profile.md", "Acme"))


@pytest.mark.parametrize(
    "fault",
    [Fault("garbage", READ, times=2), Fault("status", READ, status=200, reason="pleaseWait", times=2)],
    ids=["page", "json"],
)
async def test_a_proxys_reply_in_place_of_the_record_does_not_let_a_file_be_dropped(
    client, cargo_emulator, write, agent, fault
):
    before = (await client.get_draft(agent)).resources
    cargo_emulator.inject(fault)

    with pytest.raises(InputError, match="came from another place"):
        await attach_knowledge(client, agent, write("globex/profile.md", "Globex"))
    assert (await client.get_draft(agent)).resources == before


@pytest.mark.parametrize("content", ["<html>Notes</html>", "[1]", '{"a": 1}'])
async def test_a_record_that_someone_overwrote_is_started_again(client, write, agent, content):
    await client.upload_file(f"cargo-prefect/{agent.uuid}/origins.json", content, index=False)

    await attach_knowledge(client, agent, write("acme/prices.md", "Prices"))

    with pytest.raises(InputError, match="came from another place"):
        await attach_knowledge(client, agent, write("globex/prices.md", "Other prices"))
