import asyncio
import re

import pytest
from pydantic import BaseModel, SecretStr, create_model

from cargo_prefect.agents import AgentSpec, apply_agent, plan_agent
from cargo_prefect.api.errors import CargoError, DraftConflictError, GateError, OutOfCreditsError
from cargo_prefect.emulator import Answer, Fault, Quirks
from tests.support import WRITE_ACTION, billed, coder, start

pytestmark = pytest.mark.anyio

HEARTBEAT = {"intervalMinutes": 1, "maxMessages": 50, "prompt": None}
CASE = {"prompt": "Hi", "contains": "YES"}


async def until_asked(emulator):
    while not emulator.ledger():
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("actions", [False, True])
async def test_the_candidate_answers_with_its_actions_off_unless_asked(
    client, cargo_emulator, questions, actions
):
    cargo_emulator.add_agent(
        "Scorer", systemPrompt="Old", output={"type": "jsonSchema", "jsonSchema": {"type": "object"}}
    )
    spec = AgentSpec(
        name="Scorer",
        system_prompt="Use {{actions.send}}",
        model="claude-sonnet-5",
        output_schema=None,
        knowledge={"name": "a", "text": "New"},
        actions={"slug": "send", "tool_uuid": "t"},
        mcp_clients={"name": "M", "url": "https://m.test"},
        capabilities=["memory", "webSearch"],
        resources={"slug": "crm", "model_uuid": "m", "is_read_only": False},
        output_folder="Out",
        gate={"cases": [CASE], "actions": actions},
    )
    release = (await apply_agent(client, spec)).deployed_release
    [question], [sent] = questions, cargo_emulator.requests("POST ai/messages")
    assert (question.model, question.schema, [*question.knowledge.values()]) == (
        "claude-sonnet-5",
        None,
        [b"New"],
    )
    assert question.system_prompt == ("Use {{actions.send}}" if actions else "Use [actions.send]")
    assert (
        len(sent.body["actions"])
        == len(sent.body["mcpClients"])
        == len(sent.body["capabilities"]) - 1
        == actions
    )
    assert sum(resource.get("isReadOnly") is False for resource in sent.body["resources"]) == 2 * actions
    assert (len(release.actions), release.system_prompt) == (1, "Use {{actions.send}}")


async def test_each_case_is_reported_with_its_cost(client, cargo_emulator, write):
    answers = {"fail": Answer(error="The model is down."), "prose": "Not JSON", "slow": Answer(latency=60)}
    cargo_emulator.configure(
        responder=lambda q: answers.get(q.prompt, {"n": 1, "tags": ["a"]}), credits_per_answer=0.5
    )
    write("checks.py", "def small(reply):\n    assert reply.data['n'] < 1, 'too big'")
    cases = [
        {"prompt": "ok", "expect": {"n": 1, "tags.0": "a"}, "check": lambda reply: reply.credits},
        {"prompt": "ok", "expect": {"n": True}},
        {"prompt": "ok", "check": lambda reply: re.search("z", reply.text)},
        {"prompt": "ok", "check": "checks.py:small"},
        *({"prompt": prompt, "contains": "n"} for prompt in answers),
    ]
    gate = {"cases": cases, "timeout": 0.3}
    trigger = {"name": "T", "cron": "@daily", "text": "Go"}
    schema = {
        "properties": {"n": {"type": "integer"}, "tags": {"type": "array", "items": {"type": "string"}}}
    }
    with pytest.raises(GateError) as error:
        await apply_agent(client, AgentSpec(name="S", output_schema=schema, gate=gate, triggers=trigger))
    assert [case.failure for case in error.value.report.cases] == [
        None,
        "n is 1, not true",
        "the check returned None",
        "the check raised AssertionError: too big",
        "The model is down.",
        "The answer is not JSON.",
        "no answer after 0.3 s",
    ]
    assert [case.credits for case in error.value.report.cases] == [0.5] * 6 + [None]
    agent = await client.get_agent("S")
    assert (agent.deployed_release, agent.triggers, await client.list_chats()) == (None, [], [])


async def test_the_pass_rate_decides(client, questions):
    cases = [CASE] * 7 + [{"prompt": "Hi", "contains": "never"}] * 3
    with pytest.raises(GateError, match="7 of 10"):
        await apply_agent(client, AgentSpec(name="S", gate={"cases": cases, "pass_rate": 0.71}))
    assert (
        await apply_agent(client, AgentSpec(name="S", gate={"cases": cases, "pass_rate": 0.7}))
    ).deployed_release


async def test_no_credits_is_not_a_failed_case(client, cargo_emulator):
    cargo_emulator.configure(credits=0)
    with pytest.raises(OutOfCreditsError):
        await apply_agent(client, AgentSpec(name="S", gate=[CASE]))
    cargo_emulator.configure(credits=10, responder=lambda question: "yes")
    assert (await apply_agent(client, AgentSpec(name="S", gate=[CASE]))).deployed_release
    assert (await client.list_chats(), len(await client.list_agents())) == ([], 1)


async def test_a_cancelled_gate_leaves_no_heartbeat(client, cargo_emulator):
    cargo_emulator.add_agent("S", heartbeat=HEARTBEAT)
    cargo_emulator.configure(latency=30)
    applying = asyncio.create_task(apply_agent(client, AgentSpec(name="S", max_steps=2, gate=[CASE])))
    await until_asked(cargo_emulator)
    applying.cancel()
    await asyncio.wait([applying])
    cargo_emulator.advance(3600)
    assert len(cargo_emulator.ledger()) == 1


@pytest.mark.parametrize(("next_spec", "charges"), [("same", 1), ("other", 2), ("live", 1)])
async def test_after_a_kill_the_next_apply_reuses_or_ends_the_chats(
    client, cargo_emulator, questions, write, next_spec, charges
):
    cargo_emulator.add_agent("S", heartbeat=HEARTBEAT, systemPrompt="live")
    cargo_emulator.configure(latency=30)
    spec = "name: S\nsystem_prompt: {}\ngate: [{{prompt: Hi, contains: yes}}]"
    write("a.yaml", spec.format("same"))
    with start("apply", "a.yaml") as child:
        try:
            await asyncio.wait_for(until_asked(cargo_emulator), 60)
        finally:
            child.kill()
    cargo_emulator.advance(31)
    cargo_emulator.configure(latency=0)
    agent = await apply_agent(client, write("a.yaml", spec.format(next_spec)))
    cargo_emulator.advance(3600)
    assert (agent.deployed_release.system_prompt, len(cargo_emulator.ledger())) == (next_spec, charges)
    if (
        next_spec == "live"
    ):  # With nothing to deploy, an apply leaves a young gate for whoever goes on with it.
        cargo_emulator.advance(60)
        await apply_agent(client, "a.yaml")
    assert (await client.list_chats(), len(await client.list_agents())) == ([], 1)


@pytest.mark.parametrize("deploys", [False, True])
async def test_what_someone_does_during_the_gate_is_not_overwritten(
    client, cargo_emulator, questions, deploys
):
    cargo_emulator.add_agent("S")

    async def meddle(reply):
        await client.update_draft("S", system_prompt="Theirs")
        return not deploys or await client.deploy_draft("S")

    with pytest.raises(DraftConflictError):
        await apply_agent(client, AgentSpec(name="S", max_steps=2, gate=[{"prompt": "Hi", "check": meddle}]))
    assert (await client.get_draft("S")).system_prompt == "Theirs"


FAULTY = ["GET ai/messages/{uuid}", "POST ai/releases/draft/deploy"]


@pytest.mark.parametrize("route", FAULTY)
async def test_a_fault_does_not_make_the_next_apply_pay_again(client, cargo_emulator, questions, route):
    spec = AgentSpec(name="S", gate=[CASE] * 3)
    cargo_emulator.inject(Fault("status", route, status=403))
    with pytest.raises(CargoError):
        await apply_agent(client, spec)
    assert (await apply_agent(client, spec)).deployed_release
    assert (len(cargo_emulator.ledger()), await client.list_chats()) == (3, [])


@pytest.mark.parametrize("route", FAULTY)
async def test_a_fault_leaves_no_chat_with_a_heartbeat(client, cargo_emulator, questions, route):
    cargo_emulator.add_agent("S", heartbeat=HEARTBEAT)
    cargo_emulator.inject(Fault("status", route, status=403))
    with pytest.raises(CargoError):
        await apply_agent(client, AgentSpec(name="S", heartbeat=None, gate=[CASE]))
    cargo_emulator.advance(3600)
    assert len(cargo_emulator.ledger()) == 1


@pytest.mark.parametrize("verdict", [(False, "too long"), [True, False]])
async def test_a_false_inside_a_checks_verdict_fails_the_case(client, questions, verdict):
    with pytest.raises(GateError, match="0 of 1"):
        await apply_agent(client, AgentSpec(name="S", gate=[{"prompt": "Hi", "check": lambda _: verdict}]))


async def test_an_unchanged_apply_elsewhere_leaves_a_running_gate_alone(
    client, cargo_emulator, questions, writes
):
    live = AgentSpec(name="S", max_steps=2, gate=[CASE])
    agent = await apply_agent(client, live)
    await client.create_chat("cargo-prefect gate", agent_uuid=agent.uuid)
    writes()
    await apply_agent(client, live)
    assert writes() == []
    cargo_emulator.advance(2 * 3600)
    await apply_agent(client, live)
    assert await client.list_chats() == []


@pytest.mark.parametrize("adds", [False, True])
async def test_a_case_gets_nothing_of_the_live_release(client, cargo_emulator, questions, adds):
    cargo_emulator.configure(quirks=Quirks.from_env(message_lists_add=adds))
    equipment = {
        "actions": {"slug": "send", "tool_uuid": "t"},
        "mcp_clients": {"name": "M", "url": "https://m.test"},
        "capabilities": ["memory", "webSearch"],
        "output_folder": "Out",
    }
    await apply_agent(client, AgentSpec(name="S", knowledge={"name": "a", "text": "Old"}, **equipment))
    await apply_agent(client, AgentSpec(name="S", knowledge={"name": "a", "text": "New"}, gate=[CASE]))

    [seen] = questions
    assert (seen.actions, seen.mcp_clients, seen.capabilities) == ([], [], ["webSearch"])
    assert (seen.resources, [*seen.knowledge.values()]) == (["synced_knowledge"], [b"New"])
    assert [agent.name for agent in await client.list_agents()] == ["S"]


async def test_a_gated_coding_agent_is_tested_with_its_harness(client, cargo_emulator, questions):
    harness = coder(cargo_emulator, SecretStr("hunter2"))
    spec = AgentSpec(name="S", harness=harness, gate={"cases": [CASE], "actions": True})

    assert (await apply_agent(client, spec)).deployed_release.harnessSlug == "claudeCode"
    [chat] = [each.body for each in cargo_emulator.requests("POST ai/chats") if "agentUuid" in each.body]
    assert (chat["harnessSlug"], "hunter2" in str(chat)) == ("claudeCode", True)


async def test_a_case_that_lands_after_settle_is_paid_once(client, cargo_emulator, questions):
    cargo_emulator.inject(Fault("late", "POST ai/messages", seconds=0.5))
    cargo_emulator.configure(latency=0.8)
    await apply_agent(client, AgentSpec(name="S", gate=[CASE]), settle=0.1)

    assert len(cargo_emulator.ledger()) == 1


async def test_after_a_fault_only_a_case_that_had_failed_is_asked_again(client, cargo_emulator):
    cargo_emulator.configure(responder=lambda q: Answer(error="Down.") if q.prompt == "Ho" else "yes")
    spec = AgentSpec(name="S", gate={"cases": [CASE, CASE | {"prompt": "Ho"}], "pass_rate": 0.5})
    cargo_emulator.inject(Fault("status", FAULTY[1], status=403))
    with pytest.raises(CargoError):
        await apply_agent(client, spec)
    await apply_agent(client, spec)

    assert billed(cargo_emulator) == {"Hi": 1, "Ho": 2}


class Verdict(BaseModel):
    fit: str
    note: str = "none"


OPEN = {"type": "jsonSchema", "jsonSchema": Verdict.model_json_schema()}


@pytest.mark.parametrize("heartbeat", [None, HEARTBEAT])
async def test_answers_in_gate_chats_on_the_agent_itself_are_reused(
    client, cargo_emulator, questions, heartbeat
):
    cargo_emulator.configure(quirks=Quirks.from_env(strict_schemas=False))
    cargo_emulator.add_agent("S", output=OPEN, actions=[WRITE_ACTION], heartbeat=heartbeat)
    agent = await client.get_agent("S")
    for prompt in ("Another candidate", "New"):
        chat = await client.create_chat("cargo-prefect gate", agent_uuid=agent.uuid)
        _, reply = await client.post_message(chat.uuid, "Hi", {"systemPrompt": prompt, "actions": []})
    spec = AgentSpec(name="S", system_prompt="New", output_schema=Verdict, gate=[CASE, CASE])
    await apply_agent(client, spec)
    cargo_emulator.advance(3600)

    assert (len(cargo_emulator.ledger()), await client.list_chats()) == (3, [])
    assert any(read.path.endswith(reply.uuid) for read in cargo_emulator.requests("GET ai/messages/{uuid}"))


async def test_a_case_goes_out_closed_although_the_live_schema_is_open(client, cargo_emulator):
    cargo_emulator.configure(
        responder=lambda q: {"fit": "yes", "note": None}, quirks=Quirks.from_env(strict_schemas=True)
    )
    cargo_emulator.add_agent("S", output=OPEN)
    case = {"prompt": "Hi", "check": lambda reply: reply.data == {"fit": "yes"}}

    assert await apply_agent(client, AgentSpec(name="S", max_steps=2, gate=[case]))


async def test_an_open_schema_or_a_renamed_class_is_no_change(client, cargo_emulator, writes):
    cargo_emulator.add_agent("Old", output=OPEN)
    new = await apply_agent(client, AgentSpec(name="New", output_schema=Verdict))
    assert new.deployed_release.output["jsonSchema"]["additionalProperties"] is False
    writes()
    for name in ("Old", "New"):
        spec = AgentSpec(name=name, output_schema=create_model("Other", __base__=Verdict), gate=[CASE])
        assert (await plan_agent(client, spec)).changes == []
        await apply_agent(client, spec)
    assert writes() == []

    spec = AgentSpec(name="Old", output_schema=create_model("Verdict", __base__=Verdict, n=(int, ...)))
    fields = [change.field.split(".", 2)[2] for change in (await plan_agent(client, spec)).changes]
    assert fields == ["properties.n", "required"]
