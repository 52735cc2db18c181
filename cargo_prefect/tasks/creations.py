"""The tasks that create or spend with each call, and how a retry of each finds its earlier result."""

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Concatenate, cast
from uuid import UUID

from pydantic import TypeAdapter

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.documents import Document
from cargo_prefect.api.drafts import read_deployed, read_draft, settings_of
from cargo_prefect.api.errors import NotFoundError
from cargo_prefect.api.once import SETTLE
from cargo_prefect.api.releases import Release
from cargo_prefect.batch import jobs
from cargo_prefect.tasks.once import CallRecovery, GoneError, TaskCall
from cargo_prefect.tasks.payments import add_payments, payment
from cargo_prefect.tasks.scope import task_scope

Arguments = dict[str, Any]
RecoveryFactory = Callable[[CargoClient, Arguments, str], CallRecovery[Any]]
"""Takes a client, a call's arguments, which it may change, and the call's key."""


def _once[**P, R](
    function: Callable[Concatenate[CargoClient, P], Coroutine[Any, Any, R]],
    plan: RecoveryFactory,
    *,
    may_bill: bool = False,
) -> Callable[Concatenate[CargoClient, P], Coroutine[Any, Any, R]]:
    """`function`, except that a retry returns the first result.

    Args:
        may_bill: Whether Cargo may bill the call, without saying how much.
    """

    @functools.wraps(function)
    async def run(client: CargoClient, /, *args: P.args, **kwargs: P.kwargs) -> R:
        bound = inspect.signature(function).bind(client, *args, **kwargs)
        bound.apply_defaults()
        named = dict(list(bound.arguments.items())[1:])
        settle = named.pop("settle", SETTLE)
        named.pop("journal", None)  # A job is the same job in any journal.
        async with task_scope(client) as scope:
            call = await TaskCall.identify(client, scope, function.__name__, named)
            recovery = plan(client, bound.arguments, call.key)
            made: R | None = None
            try:
                made = await call.once(lambda: function(*bound.args, **bound.kwargs), recovery, settle)
            finally:
                if may_bill and (made is not None or call.intent):
                    await add_payments({call.key: payment(function.__name__, None)})
            return cast(R, made)

    return run


def _listed(list_all: Callable[[CargoClient], Awaitable[Sequence[Any]]]) -> RecoveryFactory:
    """The recovery for things that Cargo lists with their names."""

    def plan(client: CargoClient, arguments: Arguments, key: str) -> CallRecovery[Any]:
        async def load(uuid: str) -> Any:
            for each in await list_all(client):
                if each.uuid == uuid:
                    return each
            raise GoneError

        async def search(client: CargoClient, since: float) -> list[str]:
            return [each.uuid for each in await list_all(client) if each.name == arguments["name"]]

        return CallRecovery(load, search=search)

    return plan


def _chat(client: CargoClient, arguments: Arguments, key: str) -> CallRecovery[Any]:
    """The recovery for a chat.

    An empty twin of a chat is free. But a retry that got another chat would pay for its messages again.
    """

    async def load(uuid: str) -> Any:
        with contextlib.suppress(NotFoundError):
            if not (chat := await client.get_chat(uuid)).deleted_at:
                return chat
        raise GoneError

    return CallRecovery(load, repeatable=True)


def _document(client: CargoClient, arguments: Arguments, key: str) -> CallRecovery[Document]:
    uuid = arguments["uuid"] = arguments["uuid"] or str(UUID(key, version=4))

    def save(version: Document) -> str:
        return f"{uuid} {version.created_at.isoformat()}"

    async def versions(client: CargoClient) -> dict[str, Document]:
        try:
            listed = await client.list_document_versions(uuid)
        except NotFoundError:
            return {}
        return {save(version): version for version in listed if version.content == arguments["content"]}

    async def load(saved: str) -> Document:
        if version := (await versions(client)).get(saved):
            return version
        raise GoneError

    async def search(client: CargoClient, since: float) -> list[str]:
        return list(await versions(client))

    return CallRecovery(load, save, search)


def _release(client: CargoClient, arguments: Arguments, key: str) -> CallRecovery[Release]:
    """An earlier deploy stands only while the draft holds nothing new."""

    async def search(client: CargoClient, since: float) -> list[str]:
        agent = (await client.get_agent(arguments["agent"])).uuid
        live, draft = await read_deployed(client, agent), await read_draft(client, agent)
        return [live["uuid"]] if live and settings_of(live) == settings_of(draft) else []

    async def load(uuid: str) -> Release:
        if live := await search(client, 0):
            return await client.get_release(live[0])
        raise GoneError

    return CallRecovery(load, search=search)


def _kept_whole(function: Callable[..., Any], *, repeatable: bool = False) -> RecoveryFactory:
    """The recovery for results that Cargo does not keep, which are saved whole."""

    def plan(client: CargoClient, arguments: Arguments, key: str) -> CallRecovery[Any]:
        kind = TypeAdapter(inspect.signature(function).return_annotation)

        async def load(saved: Any) -> Any:
            return kind.validate_python(saved)

        return CallRecovery(load, lambda made: kind.dump_python(made, mode="json"), repeatable=repeatable)

    return plan


def _prompt_task[**P, R](
    function: Callable[Concatenate[CargoClient, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[CargoClient, P], Coroutine[Any, Any, R]]:
    return _once(function, _kept_whole(function), may_bill=True)


create_agent = _once(CargoClient.create_agent, _listed(CargoClient.list_agents))
create_library = _once(CargoClient.create_library, _listed(CargoClient.list_libraries))
create_mcp_server = _once(CargoClient.create_mcp_server, _listed(CargoClient.list_mcp_servers))
create_chat = _once(CargoClient.create_chat, _chat)
create_document = _once(CargoClient.create_document, _document)
deploy_draft = _once(CargoClient.deploy_draft, _release)
optimize_prompt = _prompt_task(CargoClient.optimize_prompt)
generate_json_schema = _prompt_task(CargoClient.generate_json_schema)
generate_suggested_actions = _prompt_task(CargoClient.generate_suggested_actions)
# Forgetting a job again would drop the answers that the first attempt has paid for since.
forget_job = _once(jobs.forget_job, _kept_whole(jobs.forget_job, repeatable=True))
