"""Planning a spec, and applying it."""

import os
from contextlib import nullcontext

from cargo_prefect.agents.desired import DesiredAgent, find_agent, read_desired
from cargo_prefect.agents.events import Deployed, OnEvent, Plan, emit
from cargo_prefect.agents.gate import GateRun
from cargo_prefect.agents.gate_chats import GateChats
from cargo_prefect.agents.gate_hooks import GateHooks
from cargo_prefect.agents.knowledge_upload import INDEX_TIMEOUT
from cargo_prefect.agents.planning import make_plan, release_description
from cargo_prefect.agents.release_state import current_agent, go_live, refuse
from cargo_prefect.agents.spec import AgentSpec
from cargo_prefect.agents.writing import locked, store_files, update_profile
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError
from cargo_prefect.api.once import SETTLE
from cargo_prefect.api.resolve_secrets import BlockResolver

SpecLike = AgentSpec | str | os.PathLike[str]


async def plan_agent(
    client: CargoClient, spec: SpecLike, *, resolve_block: BlockResolver | None = None
) -> Plan:
    """What `apply_agent` would change. Nothing is written or spent."""
    return await _plan(client, await _read(client, _as_spec(spec), resolve_block))


async def apply_agent(
    client: CargoClient,
    spec: SpecLike,
    *,
    force: bool = False,
    settle: float = SETTLE,
    index_timeout: float = INDEX_TIMEOUT,
    resolve_block: BlockResolver | None = None,
    on_event: OnEvent | None = None,
    gate_hooks: GateHooks | None = None,
) -> Agent:
    """Make the deployed agent match `spec`. `force` discards unfinished edits in its draft."""
    seen = await _read(client, _as_spec(spec), resolve_block)
    plan = await _plan(client, seen)
    if (agent := seen.found.agent) and not plan.has_changes:
        await emit(on_event, plan)
        await _remove_abandoned_gate(client, agent, seen, on_event)
        return await current_agent(client, agent, seen.state)
    async with locked(client, seen, resolve_block, settle, on_event) as (desired, agent):
        # Another run may have done the work meanwhile. If not, a new agent is shown as created.
        if not desired.found.is_new or desired.state.live:
            plan = await _plan(client, desired)
        await emit(on_event, plan)
        if not force:
            refuse(plan.agent_name, plan.conflicts)
        gate = _gate_of(desired, settle) if plan.deploys else None
        if gate is None:
            await _remove_abandoned_gate(client, agent, desired, on_event)
        desired = await store_files(client, agent, desired, settle, index_timeout, on_event)
        if plan.deploys:
            settings, description = desired.settings, release_description(desired, plan)
            hooks = gate_hooks or GateHooks()
            async with gate.passed(client, agent, desired, on_event, hooks) if gate else nullcontext():
                agent = await go_live(
                    client, agent, desired.state, settings, description, force=force, settle=settle
                )
                await emit(on_event, Deployed(agent=agent, changes=plan.changes))
        return await update_profile(client, agent, desired, settle)


def _as_spec(spec: SpecLike) -> AgentSpec:
    if isinstance(spec, (str, os.PathLike)):
        return AgentSpec.from_file(spec)
    if not isinstance(spec, AgentSpec):
        raise InputError(f"Expected an AgentSpec or the path of its file, not {type(spec).__name__}.")
    return spec


async def _read(client: CargoClient, spec: AgentSpec, resolve_block: BlockResolver | None) -> DesiredAgent:
    desired = await read_desired(client, spec, await find_agent(client, spec), resolve_block)
    _gate_of(desired)  # Refuses a case that could never pass.
    return desired


async def _plan(client: CargoClient, desired: DesiredAgent) -> Plan:
    """The plan, once a table that its gate would ask has been checked."""
    plan, gate = await make_plan(client, desired), _gate_of(desired)
    if plan.deploys and gate and gate.table:
        plan.gate_rows = await gate.table.count_rows(client, desired)
    return plan


def _gate_of(desired: DesiredAgent, settle: float = SETTLE) -> GateRun | None:
    return GateRun(desired.spec, desired.base, desired.settings, settle) if desired.spec.gate else None


async def _remove_abandoned_gate(
    client: CargoClient, agent: Agent, desired: DesiredAgent, on_event: OnEvent | None
) -> None:
    agents = list(desired.found.workspace_agents)
    await GateChats(client, agent).remove_if_abandoned(agents, has_gate=bool(desired.spec.gate))
    if (gate := _gate_of(desired)) and gate.table:
        await gate.table.remove_abandoned(client, agents, on_event)
