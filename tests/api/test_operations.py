"""Every operation, through its task, against the emulator."""

import asyncio
import inspect
import re
from pathlib import Path

import pytest
from prefect import Task, flow
from pydantic import SecretStr

from cargo_prefect import tasks
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError, NotFoundError
from cargo_prefect.api.secrets import mask
from cargo_prefect.emulator import Fault
from cargo_prefect.tasks import aio

pytestmark = pytest.mark.anyio

PLUMBING = {
    "aclose",
    "download",
    "export_runs",
    "fetch_runs",
    "has_messages",
    "post_message",
    "request",
    "submit_batch",
}
OPERATIONS = {
    name
    for name, _ in inspect.getmembers(CargoClient, inspect.iscoroutinefunction)
    if not name.startswith("_") and name not in PLUMBING
}
TOOL = {"slug": "enrich", "tool_uuid": "t-1"}


@pytest.fixture
def do(cargo_credentials):
    """Calls the async tasks' own functions, which needs no Prefect server."""

    class Do:
        def __getattr__(self, name):
            return lambda *args, **kwargs: getattr(aio, name).fn(cargo_credentials, *args, **kwargs)

    return Do()


def test_every_operation_is_a_task_twice_over_and_is_tested_here():
    assert set(re.findall(r"\bdo\.(\w+)\(", Path(__file__).read_text(encoding="utf-8"))) == OPERATIONS
    for name in OPERATIONS:
        for task in (getattr(tasks, name), getattr(aio, name)):
            assert isinstance(task, Task)
            assert task.name == name
            if name not in ("start_batch", "wait_for_batch"):  # These do more than their methods.
                lines = inspect.getdoc(getattr(CargoClient, name)).splitlines()
                assert set(lines) < set(task.description.splitlines())


def test_operations_run_in_a_real_flow(prefect_server, cargo_credentials):
    @flow
    def tidy():
        agent = tasks.create_agent(cargo_credentials, "A", description="Kept")
        tasks.update_draft(cargo_credentials, agent, max_steps=2)
        return tasks.update_agent.submit(cargo_credentials, agent, name="B").result()

    agent = tidy()
    assert (agent.name, agent.description) == ("B", "Kept")


async def test_agents_drafts_and_releases(do):
    agent = await do.create_agent(
        "A",
        description="D",
        triggers=[{"type": "cron", "name": "T", "description": None, "cron": "@daily", "text": "Go"}],
    )
    assert await do.get_deployed_release(agent) is None
    updated = await do.update_agent("A", name="B", description=None, triggers=agent.triggers)
    assert (updated.description, len(updated.triggers), (await do.get_agent("B")).uuid) == (
        None,
        1,
        agent.uuid,
    )
    with pytest.raises(InputError, match="Did you mean 'system_prompt'"):
        await do.update_draft(agent, systemprompt="P")
    await do.update_draft(agent, system_prompt="P", maxSteps=3)
    assert (await do.get_draft(agent)).max_steps == 3
    deployed = [(await do.deploy_draft(agent)).uuid for _ in range(27)]
    assert [release.uuid for release in await do.list_releases(agent)][:27] == deployed
    assert (await do.get_release(deployed[0])).system_prompt == "P"
    await do.delete_agent("B")
    assert await do.list_agents() == []


async def test_templates_models_and_identity(do, cargo_emulator):
    assert "master_agent" in [template.slug for template in await do.list_templates()]
    assert (await do.get_template("context_agent")).capabilities[0]["slug"] == "context"
    prices = {model.slug: model.price for model in await do.list_models()}
    assert (prices["gpt-6-luna"], prices["claude-fable-5-1"]) == (0.003, 4)
    model = await do.find_model("Claude-Sonnet-5")
    assert (model.connector_uuid, model.is_reasoning) == (
        (await do.list_connectors("anthropic"))[0].uuid,
        True,
    )
    cargo_emulator.configure(credits=42)
    assert (await do.get_balance(), (await do.get_workspace()).uuid) == (42, cargo_emulator.workspace_uuid)
    assert (await do.get_user()).email == "emulator@example.com"


async def test_folders_files_and_libraries(do):
    folder = await do.create_folder("Docs", "file")
    assert (await do.create_folder("Docs", "file")).uuid == folder.uuid
    await do.update_folder(folder.uuid, name="Über uns")
    assert (await do.get_folder(folder.uuid)).name == "Über uns"
    file = await do.upload_file("Über uns/50% #1?.md", "Text")
    assert (file.folder_uuid, file.content_type, file.is_searchable) == (folder.uuid, "text/markdown", True)
    assert await do.read_file(file.path) == await do.read_file(file.uuid) == b"Text"
    assert (await do.get_file(file.path)).uuid == (await do.get_file(file.uuid)).uuid
    await do.update_file(file.uuid, name="b.md")
    assert [each.path for each in await do.find_files("Über")] == ["Über uns/b.md"]
    with pytest.raises(InputError):
        await do.upload_file("../a.md", "Text")
    await do.delete_file("Über uns/b.md")
    await do.delete_folder(folder.uuid)
    assert await do.list_files() == await do.list_folders() == []

    connector = (await do.list_connectors("github"))[0]
    library = await do.create_library("Wiki", connector_uuid=connector.uuid, extractor_slug="pages")
    await do.update_library(library.uuid, name="Handbook")
    assert (await do.get_library(library.uuid)).name == "Handbook"
    await do.delete_library(library.uuid)
    assert [each.name for each in await do.list_libraries()] == ["Files"]


async def test_files_are_listed_past_one_page(client):
    await asyncio.gather(*(client.upload_file(f"a/{number}.txt", "x") for number in range(1001)))
    assert len({file.path for file in await client.find_files("a/")}) == 1001


async def test_mcp_servers_keep_what_they_have(do, cargo_emulator):
    secret = {"slug": "post", "tool_uuid": "t-2", "config": {"apiKey": SecretStr("hunter2")}}
    await do.create_mcp_server("Sales", actions=[secret], capabilities=["webSearch"])
    added = await do.add_to_mcp_server(
        "Sales", actions=[TOOL], resources=[{"slug": "crm", "model_uuid": "m"}]
    )
    assert [action["slug"] for action in added.actions] == ["post", "enrich"]
    assert "hunter2" not in repr(added)
    assert "hunter2" in str(cargo_emulator.requests("PUT ai/mcpServers/{uuid}")[0].body)
    with pytest.raises(InputError, match="in place of a secret"):
        await do.update_mcp_server(added, actions=added.actions)
    cargo_emulator.clear_requests()
    await do.add_to_mcp_server("Sales", actions=[TOOL])
    assert cargo_emulator.writes() == []
    await do.remove_from_mcp_server(added, actions=["post"], capabilities="webSearch")
    await do.update_mcp_server(added, name="Tools")
    server = await do.get_mcp_server("Tools")
    assert (len(server.actions), server.resources[0]["isReadOnly"], server.capabilities) == (1, True, [])
    await do.delete_mcp_server("Tools")
    assert await do.list_mcp_servers() == []
    for outside in ({"url": "https://m.test", "token": SecretStr("t")}, {"integration_slug": "hubspot"}):
        assert [tool.slug for tool in await do.connect_mcp_client({"name": "M", **outside})] == [
            "search",
            "fetch",
        ]


def test_a_key_in_an_address_is_hidden_but_its_host_is_not():
    hidden = mask({"url": "https://u:p@a-rather-long-host-name.example/s/abcdefghij0123456789/mcp?k=1"})
    assert (
        hidden
        == mask(hidden)
        == {"url": "https://<hidden>@a-rather-long-host-name.example/s/<hidden>/mcp?<hidden>"}
    )


async def test_memories(do, cargo_emulator):
    agent = cargo_emulator.add_agent("A")
    memory = cargo_emulator.add_memory("Old", agent_uuid=agent["uuid"])["mem0Id"]
    await do.update_memory(memory, "New", agent="A")
    assert [(m.mem0_id, m.content) for m in await do.list_memories("A")] == [(memory, "New")]
    with pytest.raises(InputError, match="The user has no memory"):
        await do.delete_memory(memory)
    await do.delete_memory(memory, agent="A")
    assert await do.list_memories("A") == await do.list_memories() == []


async def test_chats_messages_and_votes(do, client, cargo_emulator):
    cargo_emulator.configure(latency=60)
    chat = await do.create_chat("One", agent_uuid=cargo_emulator.add_agent("A")["uuid"])
    _, reply = await client.post_message(chat.uuid, "Hi")
    await do.cancel_messages([reply.uuid])
    assert (await do.get_message(reply.uuid)).status == "cancelled"
    assert [message.type for message in await do.list_messages(chat.uuid)] == ["user", "assistant"]
    await do.set_vote(chat.uuid, reply.uuid, up=False)
    assert [vote.is_upvoted for vote in await do.list_votes(chat.uuid)] == [False]
    await do.rename_chat(chat.uuid, "Two")
    assert [each.name for each in await do.list_chats("A")] == ["Two"]
    await do.delete_chat(chat.uuid)
    with pytest.raises(NotFoundError):
        await do.get_chat(chat.uuid)


async def test_documents(do):
    first = await do.create_document("Brief", "One")
    await do.create_document("Brief", "Two", uuid=first.uuid)
    assert [version.content for version in await do.list_document_versions(first.uuid)] == ["One", "Two"]
    await do.reset_document(first.uuid, first.created_at)
    assert (await do.get_document(first.uuid)).content == "One"


async def test_prompt_helpers(do):
    assert (await do.optimize_prompt("Score")).startswith("Score\n")
    assert await do.evaluate_prompt("Use {{enrich}}", actions=[TOOL]) == "Use [enrich]"
    with pytest.raises(InputError, match="enrich is not defined"):
        await do.evaluate_prompt("Use {{enrich}}")
    assert (await do.generate_json_schema("A score"))["type"] == "object"
    assert (await do.generate_suggested_actions(actions=[TOOL]))[0].actions == [{"slug": "enrich"}]


@pytest.mark.parametrize(
    ("action", "kind"),
    [({"tool_uuid": "t"}, "tool"), ({"integration_slug": "hubspot", "actionSlug": "find"}, "connector")],
)
async def test_a_batch_carries_its_config_in_each_record(do, cargo_emulator, action, kind):
    batch = await do.start_batch(
        {**action, "config": {"limit": 1, "domain": "-"}}, [{"domain": "a"}, {"domain": "b"}]
    )
    assert (
        cargo_emulator.requests("POST orchestration/actions/execute-batch")[0].body["action"]["kind"] == kind
    )
    assert (await do.wait_for_batch(batch.uuid)).status == "success"
    cargo_emulator.advance(1)
    inputs = sorted(
        (each.input["domain"], each.input["limit"]) for each in await do.get_batch_results(batch.uuid)
    )
    assert inputs == [("a", 1), ("b", 1)]
    assert sorted(row["domain"] for row in await do.download_batch(batch.uuid)) == ["a", "b"]
    assert (await do.get_run((await do.list_runs(batch.uuid))[0].uuid)).input["limit"] == 1
    assert [each.uuid for each in await do.list_batches()] == [batch.uuid]


async def test_a_batch_is_cancelled_and_a_wrong_one_is_never_sent(do, cargo_emulator):
    cargo_emulator.configure(latency=60)
    with pytest.raises(InputError, match="Did you mean 'tool_uuid'"):
        await do.start_batch({"tool_id": "t"}, [{}])
    batch = await do.start_batch({"agent_uuid": cargo_emulator.add_agent("A")["uuid"]}, [{"prompt": "Hi"}])
    await do.cancel_batch(batch.uuid)
    assert (await do.get_batch(batch.uuid)).status == "cancelled"


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_lost_reply_creates_no_twin(do, cargo_emulator, when):
    first = await do.create_document("Brief", "Same")
    connector = (await do.list_connectors("github"))[0].uuid
    for route in ("POST ai/mcpServers", "POST ai/documents", "POST content/libraries/create"):
        cargo_emulator.inject(Fault("status", route, when=when))
    await do.create_mcp_server("Sales", settle=0.05)
    await do.create_document("Brief", "Same", uuid=first.uuid, settle=0.05)
    await do.create_library("Wiki", connector_uuid=connector, extractor_slug="pages", settle=0.05)
    lists = (
        await do.list_mcp_servers(),
        await do.list_document_versions(first.uuid),
        await do.list_libraries(),
    )
    assert list(map(len, lists)) == [1, 2, 2]
