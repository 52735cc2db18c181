"""Testing a candidate release on a scratch agent, while the old release keeps serving.

The scratch agent's chats are the only record of the answers. So they outlast a fault, a kill, or a failure
that is going to be retried, and the next apply finds them there instead of paying again.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from cargo_prefect.agents.cases import Judge
from cargo_prefect.agents.desired import DesiredAgent
from cargo_prefect.agents.events import CaseResult, GateReport, OnEvent, emit
from cargo_prefect.agents.gate_chats import CHAT_NAME, GateChats
from cargo_prefect.agents.gate_hooks import GateHooks
from cargo_prefect.agents.overrides import settings_to_test
from cargo_prefect.agents.spec import AgentSpec, Case, Gate, Harness, listed
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.concurrency import await_with_grace, map_concurrently
from cargo_prefect.api.errors import CargoError, GateError, InputError, ReplyError, ReplyTimeoutError
from cargo_prefect.api.lock import confirm_locks
from cargo_prefect.api.secrets import mask
from cargo_prefect.chat.handle import MessageHandle, digest
from cargo_prefect.chat.outgoing import Destination, OutgoingMessage
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.scratch import harness_of, scratch_destination
from cargo_prefect.chat.wait import wait_for_reply
lazy from cargo_prefect.agents.gate_table import GateTable


class GateRun:
    """One run of a gate. It checks the cases when it is made, and spends only in `passed`."""

    def __init__(self, spec: AgentSpec, base: JSON, wanted: JSON, settle: float) -> None:
        self._gate, self._settle = Gate.of(spec.gate), settle
        self.table: GateTable | None = None
        if self._gate.table is not None:
            self.table = GateTable(spec, settle)
        self._schema = spec.answer_schema() or OutputSchema.of_output(wanted["output"])
        self._harness_keys = tuple(Harness.of(spec.harness).to_json()) if spec.harness else ()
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
        desired: DesiredAgent,
        on_event: OnEvent | None,
        hooks: GateHooks,
    ) -> AsyncIterator[None]:
        """Run the cases, then the table, and enter only if they pass. The caller holds the agent's lock."""
        chats = GateChats(client, agent)
        remove = chats.remove
        try:
            cases = (
                await self._run_cases(client, agent, chats, desired.settings, hooks) if self._judges else []
            )
            report = GateReport(
                agent_name=agent.name,
                cases=cases,
                pass_rate=self._gate.pass_rate,
                min_accuracy=self._gate.min_accuracy,
            )
            if self.table and report.passed:
                report.evaluation = await self.table.evaluate(client, desired, on_event, hooks.watch_job)
            await confirm_locks()
            await emit(on_event, report)
            if not report.passed:
                raise self._error(report)
            yield
        except CargoError as error:
            remove = chats.end_heartbeats
            if isinstance(error, GateError) and not await hooks.will_retry():
                remove = chats.remove
            raise
        finally:
            await asyncio.shield(remove())

    def _error(self, report: GateReport) -> GateError:
        failed = ", ".join(case.name for case in report.cases if not case.passed)
        summary = str(report).splitlines()[0]
        which = f" Failed: {failed}." if failed else ""
        step = (
            f"Mend the agent or the labels, and apply again. To list every wrong row: {self.table.command()}"
            if self.table and report.evaluation
            else "The gate's report says why. Mend the agent or those cases, and apply again."
        )
        return GateError(f"{summary} Nothing was deployed.{which} {step}", report=report)

    async def _run_cases(
        self, client: CargoClient, agent: Agent, chats: GateChats, wanted: JSON, hooks: GateHooks
    ) -> list[CaseResult]:
        settings = await settings_to_test(client, wanted, self._schema, may_write=self._gate.actions)
        harness, settle = harness_of(wanted, self._harness_keys), self._settle
        paid = await chats.answers_on_agent(settings, harness)
        purpose = f"Tests a new release of {agent.name}. It is removed when the test is over."
        destination = await scratch_destination(
            client, chats.scratch_name, purpose, settings, harness, settle
        )

        async def send(prompt: str, name: str) -> MessageHandle:
            message = OutgoingMessage(
                client,
                agent,
                prompt,
                name,
                settle,
                schema=self._schema,
                asks_again=lambda reply: reply.is_final and reply.status != "success",
            )
            handle = await message.find() or await message.send(destination, elect=False)
            chats.opened.add(handle.chat_uuid)
            await hooks.paid(handle, None)
            return handle

        async def run_case(case: tuple[Judge, str]) -> CaseResult:
            judge, name = case
            # A send that was cut off would make the next apply wait `settle` seconds for it.
            handle = (
                paid[judge.prompt].pop()
                if paid[judge.prompt]
                else await await_with_grace(send(judge.prompt, name))
            )
            return await self._judge(client, judge, handle, hooks)

        return await map_concurrently(
            run_case, zip(self._judges, self._chat_names(agent, destination), strict=True)
        )

    def _chat_names(self, agent: Agent, destination: Destination) -> list[str]:
        """A name for each case that changes only with its prompt or the candidate. Repeats are numbered."""
        shape = self._schema.shape if self._schema else None
        candidate = mask(destination.settings | {"output": shape} | (destination.harness or {}))
        seen: Counter[str] = Counter()
        names = []
        for judge in self._judges:
            seen[judge.prompt] += 1
            names.append(f"{CHAT_NAME} {digest(agent.uuid, candidate, judge.prompt, seen[judge.prompt])}")
        return names

    async def _judge(
        self, client: CargoClient, judge: Judge, handle: MessageHandle, hooks: GateHooks
    ) -> CaseResult:
        schema = self._schema.source if self._schema else None
        try:
            answer = await wait_for_reply(client, handle, timeout=self._gate.timeout, output_schema=schema)
        except ReplyTimeoutError:
            return CaseResult(name=judge.name, failure=f"no answer after {self._gate.timeout:g} s")
        except ReplyError as error:
            await hooks.paid(handle, error)
            # Without the chat's uuid, since the chat is about to be deleted.
            why = str(error).rpartition(f"{handle.chat_uuid}: ")[2]
            return CaseResult(name=judge.name, failure=why, answer=error.text, credits=error.credits)
        await hooks.paid(handle, answer)
        failure = await judge.failure(answer)
        return CaseResult(name=judge.name, failure=failure, answer=answer.text, credits=answer.credits)
