"""Planning a spec, and applying it."""

import os
from contextlib import nullcontext

from cargo_prefect.agents.events import Deployed, OnEvent, Plan, emit
from cargo_prefect.agents.gate import GateRun, clear_up
from cargo_prefect.agents.knowledge import INDEX_TIMEOUT
from cargo_prefect.agents.spec import AgentSpec
from cargo_prefect.agents.state import refuse
from cargo_prefect.agents.together import turn
from cargo_prefect.agents.work import Work
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError
from cargo_prefect.api.once import SETTLE
from cargo_prefect.api.reveal import BlockResolver

SpecLike = AgentSpec | str | os.PathLike[str]


async def plan_agent(
    client: CargoClient, spec: SpecLike, *, resolve_block: BlockResolver | None = None
) -> Plan:
    """What `apply_agent` would change. Nothing is written or spent."""
    work, _ = await _survey(client, _as_spec(spec), resolve_block)
    return await work.plan()


async def apply_agent(
    client: CargoClient,
    spec: SpecLike,
    *,
    force: bool = False,
    settle: float = SETTLE,
    index_timeout: float = INDEX_TIMEOUT,
    resolve_block: BlockResolver | None = None,
    on_event: OnEvent | None = None,
) -> Agent:
    """Make the deployed agent match `spec`. `force` discards unfinished edits in its draft."""
    spec = _as_spec(spec)
    # Two applies at once would each pay for the gate, and each make a release.
    async with turn(spec.name):
        work, gate = await _survey(client, spec, resolve_block)
        plan = await work.plan()
        await emit(on_event, plan)
        if not force:
            refuse(plan.agent_name, plan.conflicts)
        runs_gate = gate is not None and plan.deploys
        if work.agent and not runs_gate and (gate or (work.state.live or {}).get("heartbeat")):
            await clear_up(client, work.agent, work.state.live or {})
        agent = await work.prepare(settle, index_timeout, on_event)
        if plan.deploys:
            async with (
                gate.passed(client, agent, work.state, work.wanted, settle, on_event)
                if gate
                else nullcontext()
            ):
                description = work.description(plan)
                agent = await work.state.go_live(agent, work.wanted, description, force=force, settle=settle)
                await emit(on_event, Deployed(agent=agent, changes=plan.changes))
        return await work.update_profile(agent, settle)


def _as_spec(spec: SpecLike) -> AgentSpec:
    if isinstance(spec, (str, os.PathLike)):
        return AgentSpec.from_file(spec)
    if not isinstance(spec, AgentSpec):
        raise InputError(f"Expected an AgentSpec or the path of its file, not {type(spec).__name__}.")
    return spec


async def _survey(
    client: CargoClient, spec: AgentSpec, resolve_block: BlockResolver | None
) -> tuple[Work, GateRun | None]:
    work = Work(client, spec, resolve_block)
    await work.survey()
    return work, GateRun(spec, work.base, work.wanted) if spec.gate else None
