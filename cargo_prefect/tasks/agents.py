"""The agent tasks: `agents/`, with secrets read from Prefect blocks and progress in the run's log."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any

from prefect import get_run_logger
from prefect.blocks.system import Secret
from prefect.exceptions import MissingContextError

from cargo_prefect import agents
from cargo_prefect.agents.apply import SpecLike
from cargo_prefect.agents.drafting import KnowledgeLike
from cargo_prefect.agents.events import Event, GateReport, Notice, Plan
from cargo_prefect.agents.gate_hooks import GateHooks
from cargo_prefect.agents.knowledge_upload import INDEX_TIMEOUT
from cargo_prefect.api.agents import Agent, AgentRef
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError, InputError
from cargo_prefect.api.once import SETTLE
from cargo_prefect.api.releases import Release
from cargo_prefect.api.templates import Template
from cargo_prefect.batch.options import BatchRequest, Hooks
from cargo_prefect.chat.handle import MessageHandle
from cargo_prefect.chat.wait import Reply
from cargo_prefect.reporting.agents import show_event, show_plan
from cargo_prefect.tasks.batch import within_run
from cargo_prefect.tasks.payments import add_message, add_payments
from cargo_prefect.tasks.runs import logger
from cargo_prefect.tasks.scope import enclosing_attempts


async def create_agent_from_template(
    client: CargoClient,
    /,
    template: str | Template,
    name: str | None = None,
    *,
    force: bool = False,
    settle: float = SETTLE,
    index_timeout: float = INDEX_TIMEOUT,
    **overrides: Any,
) -> Agent:
    """Create an agent and fill its draft. A repeat finds the same agent, and keeps what was attached.

    ```python
    agent = create_agent_from_template(cargo, "master_agent", name="Researcher", model="gpt-6-sol")
    ```

    Args:
        template: A template's slug or name, or a `Template` from `list_templates`.
        name: The agent's name, if it is not to be the template's.
        force: Whether to discard unfinished edits in the agent's draft. Without it, they are an error.
        settle: Seconds to look for the result of a request that got no reply, before it is sent again.
        index_timeout: Seconds to wait for Cargo to index new knowledge files.
        **overrides: Fields of an `AgentSpec` that replace the template's, such as `model`.
    """
    return await agents.create_agent_from_template(
        client,
        template,
        name,
        force=force,
        settle=settle,
        index_timeout=index_timeout,
        resolve_block=read_secret_block,
        on_event=report,
        **overrides,
    )


async def attach_knowledge(
    client: CargoClient,
    agent: AgentRef,
    sources: KnowledgeLike | Sequence[KnowledgeLike],
    *,
    index_timeout: float = INDEX_TIMEOUT,
) -> Agent:
    """Store the files that changed, wait for indexing, and add them to the draft.

    ```python
    attach_knowledge(cargo, agent, ["docs/profile.md", "playbooks/"])
    ```

    Args:
        agent: The agent's name, its uuid or an `Agent`.
        sources: One item or a list, in any form that a spec's `knowledge` takes, such as a file or a folder.
        index_timeout: Seconds to wait for Cargo to index new knowledge files.
    """
    return await agents.attach_knowledge(client, agent, sources, index_timeout=index_timeout, on_event=report)


async def deploy_agent(
    client: CargoClient, agent: AgentRef, *, description: str | None = None, settle: float = SETTLE
) -> Agent:
    """Deploy the draft, whole. Writes nothing if it equals the deployed release.

    ```python
    agent = deploy_agent(cargo, agent)
    ```

    Args:
        agent: The agent's name, its uuid or an `Agent`.
        description: A note that Cargo keeps with the release.
        settle: Seconds to look for the result of a request that got no reply, before it is sent again.
    """
    return await agents.deploy_agent(client, agent, description=description, settle=settle, on_event=report)


async def plan_agent(client: CargoClient, spec: SpecLike) -> Plan:
    """Show what `apply_agent` would change, without writing or spending.

    ```python
    print(plan_agent(cargo, "agents/scorer.yaml"))
    ```

    Args:
        spec: An `AgentSpec`, or the path of its YAML file.
    """
    plan = await agents.plan_agent(client, spec, resolve_block=read_secret_block)
    await report(plan)
    if not plan.has_changes:
        show_plan(plan)
    return plan


async def apply_agent(
    client: CargoClient,
    spec: SpecLike,
    *,
    force: bool = False,
    settle: float = SETTLE,
    index_timeout: float = INDEX_TIMEOUT,
) -> Agent:
    """Make the deployed agent match a spec. Writes nothing if it does already.

    ```python
    agent = apply_agent(cargo, AgentSpec(name="Account scorer", model="gpt-6-luna"))
    ```

    Args:
        spec: An `AgentSpec`, or the path of its YAML file.
        force: Whether to discard unfinished edits in the agent's draft. Without it, they are an error.
        settle: Seconds to look for the result of a request that got no reply, before it is sent again.
        index_timeout: Seconds to wait for Cargo to index new knowledge files.
    """
    return await agents.apply_agent(
        client,
        spec,
        gate_hooks=_gate_hooks(client),
        force=force,
        settle=settle,
        index_timeout=index_timeout,
        resolve_block=read_secret_block,
        on_event=report,
    )


def _gate_hooks(client: CargoClient) -> GateHooks:
    @contextlib.asynccontextmanager
    async def watch_job(request: BatchRequest) -> AsyncIterator[Hooks]:
        async with within_run(client, request) as (hooks, _):
            yield hooks

    async def paid(handle: MessageHandle, outcome: Reply | CargoError | None) -> None:
        await add_message(client, f"Gate of {handle.agent_name}", handle, outcome)

    async def will_retry() -> bool:
        attempts = await enclosing_attempts()
        # The innermost task run is this task's own, whose retries are not used on a failed gate.
        return any(each.has_retry_left for each in attempts if each.is_flow or each is not attempts[0])

    return GateHooks(watch_job, paid, will_retry)


async def rollback_agent(
    client: CargoClient,
    agent: AgentRef,
    to: str | Release | None = None,
    *,
    force: bool = False,
    settle: float = SETTLE,
) -> Agent:
    """Restore an earlier release with its knowledge.

    ```python
    rollback_agent(cargo, "Account scorer", to="1.0.3")
    ```

    Args:
        agent: The agent's name, its uuid or an `Agent`.
        to: A release, or its version or uuid. Without it, the release before the live one.
        force: Whether to discard unfinished edits in the agent's draft. Without it, they are an error.
        settle: Seconds to look for the result of a request that got no reply, before it is sent again.
    """
    return await agents.rollback_agent(client, agent, to, force=force, settle=settle, on_event=report)


async def report(event: Event) -> None:
    """Show an event of an apply on the run's page and in its log."""
    if isinstance(event, GateReport):
        await add_payments({})  # Prefect must have the cases' cost before their chats are deleted.
    show_event(event)
    level = logging.WARNING if isinstance(event, Notice) else logging.INFO
    try:
        get_run_logger().log(level, "%s", event)
    except MissingContextError:
        logger.log(level, "%s", event)


async def read_secret_block(name: str) -> str:
    """The text in the Prefect Secret block of this name."""
    try:
        block: Any = await Secret.aload(name.removeprefix("secret/"))
    except Exception as error:  # Prefect raises anything from ValueError to httpx's own errors.
        raise InputError(f"Cannot load the Secret block {name!r}: {error}") from None
    value = block.get()
    if not isinstance(value, (str, int)):
        raise InputError(f"The Secret block {name!r} must hold one text, not a {type(value).__name__}.")
    return str(value)
