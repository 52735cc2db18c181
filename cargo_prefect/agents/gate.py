"""Testing a candidate release through per-message overrides, while the old one keeps serving.

Each case has a chat of its own, and all those chats have one name. So one look finds whatever an
interrupted apply left: answers that need not be paid for again, and chats whose heartbeat must be ended.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from cargo_prefect.agents.cases import Judge
from cargo_prefect.agents.diff import differing
from cargo_prefect.agents.events import CaseResult, GateReport, OnEvent, emit
from cargo_prefect.agents.spec import OUTPUT_SLUG, AgentSpec, Case, Gate, listed
from cargo_prefect.agents.state import State
from cargo_prefect.agents.together import each
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.base import JSON
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import (
    CargoError,
    GateError,
    InputError,
    ReplyError,
    ReplyTimeoutError,
    UnavailableError,
)
from cargo_prefect.api.messages import Message
from cargo_prefect.api.once import create_once
from cargo_prefect.api.prompts import render
from cargo_prefect.api.secrets import mask
from cargo_prefect.chat.handle import MessageHandle
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.wait import wait_for_reply

CHAT_NAME = "cargo-prefect gate"

_ABANDONED_AFTER = 3600.0
_NOT_PER_MESSAGE = ("suggestedActions", "heartbeat", "evaluator", "harnessSlug")
# Listed, not excluded, so that a capability that Cargo adds later is off too.
_HARMLESS = ("webSearch", "documentationSearch", "fileSearch", "codeInterpreter", "sandbox", "context")

Exchange = tuple[Message, Message | None]


class GateRun:
    """Checks the cases when it is made, and spends only in `passed`."""

    def __init__(self, spec: AgentSpec, base: JSON, wanted: JSON) -> None:
        self._gate = Gate.of(spec.gate)
        self._schema = spec.answer_schema() or OutputSchema.of_output(wanted["output"])
        cases = listed(Case, self._gate.cases)
        self._judges = [Judge(case, n, self._schema, spec) for n, case in enumerate(cases, 1)]
        if not self._gate.actions and (wanted.get("harnessSlug") or base.get("harnessSlug")):
            raise InputError(
                "A coding agent cannot be tested with its actions off, as it can always change its "
                "repository. Set the gate's `actions` to true, or remove the gate."
            )

    @contextlib.asynccontextmanager
    async def passed(
        self,
        client: CargoClient,
        agent: Agent,
        state: State,
        wanted: JSON,
        settle: float,
        on_event: OnEvent | None,
    ) -> AsyncIterator[None]:
        """Enters only if the candidate passes.

        The chats are the only record of the answers, so they outlast a fault in the gate or in the deploy,
        for the next apply to find. Not where a heartbeat could keep them spending.
        """
        release = state.live or state.draft or {}
        beats = bool(release.get("heartbeat") or wanted["heartbeat"])
        opened: list[str] = []
        delete = True
        try:
            report = await self._run(client, agent, release, wanted, settle, opened)
            await emit(on_event, report)
            if not report.passed:
                failed = ", ".join(case.name for case in report.cases if not case.passed)
                summary = str(report).splitlines()[0]
                raise GateError(f"{summary} Nothing was deployed. Failed: {failed}.", report=report)
            if not beats:
                yield
        except CargoError as error:
            delete = beats or isinstance(error, GateError)
            raise
        finally:
            if delete:
                await asyncio.shield(delete_gate_chats(client, agent, opened))
        if beats:
            yield

    async def _run(
        self, client: CargoClient, agent: Agent, release: JSON, wanted: JSON, settle: float, opened: list[str]
    ) -> GateReport:
        overrides = await self._overrides(client, wanted)
        paid = await _paid_for(client, agent, overrides)

        async def send(prompt: str) -> Exchange:
            chat = await client.create_chat(
                CHAT_NAME,
                agent_uuid=agent.uuid,
                release_uuid=release["uuid"],
                harness=wanted.get("harnessSlug"),
                repeatable=True,
            )
            opened.append(chat.uuid)
            return await create_once(
                lambda: client.post_message(chat.uuid, prompt, overrides),
                lambda: _exchange_in(client, chat.uuid),
                settle,
            )

        async def run_case(judge: Judge) -> CaseResult:
            question, reply = paid[judge.prompt].pop() if paid.get(judge.prompt) else await send(judge.prompt)
            handle = MessageHandle(
                agent_name=agent.name,
                chat_uuid=question.chat_uuid,
                question_uuid=question.uuid,
                reply_uuid=reply.uuid if reply else None,
                agent_url=agent.url,
                opened_chat=True,
            )
            schema = (self._schema.model or self._schema.json) if self._schema else None
            try:
                answer = await wait_for_reply(
                    client, handle, timeout=self._gate.timeout, output_schema=schema
                )
            except ReplyTimeoutError:
                return CaseResult(name=judge.name, failure=f"no answer after {self._gate.timeout:g} s")
            except ReplyError as error:
                # Without the chat's uuid, since the chat is about to be deleted.
                why = str(error).rpartition(f"{question.chat_uuid}: ")[2]
                return CaseResult(name=judge.name, failure=why, answer=error.text, credits=error.credits)
            failure = await judge.failure(answer)
            return CaseResult(name=judge.name, failure=failure, answer=answer.text, credits=answer.credits)

        results = await each(run_case, self._judges)
        return GateReport(agent_name=agent.name, cases=results, pass_rate=self._gate.pass_rate)

    async def _overrides(self, client: CargoClient, wanted: JSON) -> JSON:
        """Every setting is given, since one that is left out would be the live release's."""
        fields = {key: value for key, value in wanted.items() if key not in _NOT_PER_MESSAGE}
        fields["output"] = wanted["output"] or {"type": "text"}
        if self._gate.actions:
            return fields
        if "{{" in wanted.get("systemPrompt", ""):  # It may refer to what is about to be taken away.
            fields["systemPrompt"] = await render(client, wanted["systemPrompt"], wanted)
        confined = {"context": {"isReadOnly": True}, "sandbox": {"scope": "chat"}}
        return fields | {
            "actions": [],
            "mcpClients": [],
            "capabilities": [
                {**capability, "config": capability["config"] | confined.get(capability["slug"], {})}
                for capability in wanted["capabilities"]
                if capability["slug"] in _HARMLESS
            ],
            "resources": [_read_only(each) for each in wanted["resources"] if each["slug"] != OUTPUT_SLUG],
        }


def _read_only(resource: JSON) -> JSON:
    plain = {key: value for key, value in resource.items() if key != "isReadOnly"}
    return plain if resource["kind"] == "file" else plain | {"isReadOnly": True}


async def _gate_chats(client: CargoClient, agent: Agent) -> list[Chat]:
    return [chat async for chat in client.iter_chats({"agentUuid": agent.uuid, "name": CHAT_NAME})]


async def _exchange_in(client: CargoClient, chat_uuid: str) -> Exchange | None:
    messages = await client.list_messages(chat_uuid)
    return (messages[0], next((m for m in messages if m.type == "assistant"), None)) if messages else None


async def _paid_for(client: CargoClient, agent: Agent, overrides: JSON) -> dict[str, list[Exchange]]:
    """By prompt, what an interrupted apply has already asked of this same candidate."""
    paid: dict[str, list[Exchange]] = {}
    asked = mask(overrides)
    for chat in await _gate_chats(client, agent):
        exchange = await _exchange_in(client, chat.uuid)
        if exchange and (reply := exchange[1]) and (reply.status == "success" or not reply.is_final):
            used = reply.to_json()
            if not differing({key: used.get(key) for key in asked}, asked):
                paid.setdefault(exchange[0].text, []).append(exchange)
    return paid


async def clear_up(client: CargoClient, agent: Agent, live: JSON) -> None:
    """Delete what an interrupted gate left. New chats may be those of a gate that is running elsewhere."""
    chats = await _gate_chats(client, agent)
    beats = live.get("heartbeat") or any(chat.heartbeat for chat in chats)
    ages = (client.now() - chat.created_at.timestamp() for chat in chats)
    if chats and (beats or min(ages) > _ABANDONED_AFTER):
        await delete_gate_chats(client, agent)


async def delete_gate_chats(client: CargoClient, agent: Agent, known: list[str] | None = None) -> None:
    """Stop and delete the gate's chats. On a release with a heartbeat, each would go on spending."""
    uuids = set(known or ())
    # Whatever the look finds, the chats that are known must go.
    with contextlib.suppress(*([CargoError] if uuids else [])):
        chats = await _gate_chats(client, agent)
        uuids |= {chat.uuid for chat in chats}
        last = [chat.last_message for chat in chats if chat.last_message]
        await client.cancel_messages([message.uuid for message in last if not message.is_final])

    async def delete(uuid: str) -> str | None:
        try:
            await client.delete_chat(uuid)
        except CargoError as error:
            return f"{uuid} ({error})"
        return None

    if left := [failure for failure in await each(delete, sorted(uuids)) if failure]:
        raise UnavailableError(
            f"Could not delete {len(left)} of the chats named {CHAT_NAME!r} of agent {agent.name!r}, "
            f"such as {left[0]}. Apply again, or delete them in Cargo: a heartbeat would keep them spending."
        )
