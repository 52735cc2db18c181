"""Whether this machine and this token are fit to run anything."""

import asyncio
import contextlib
import re
import uuid
from collections.abc import Awaitable, Callable

from cargo_prefect.api.errors import (
    APIError,
    AuthenticationError,
    InputError,
    NotFoundError,
    PermissionDeniedError,
)
from cargo_prefect.api.transport import means_out_of_credits
from cargo_prefect.batch.journal.database import Database
from cargo_prefect.chat.wait import failure_of
from cargo_prefect.doctor.checks import check, explain
from cargo_prefect.doctor.samples import first_answer
from cargo_prefect.doctor.sandbox import Sandbox
from cargo_prefect.doctor.verdicts import Broken, NotTried


@check("setup", "journal", "The journal opens and takes a write.", needs="", spends=False)
async def journal(sandbox: Sandbox) -> str:
    def open_it() -> bool:
        with contextlib.closing(Database(sandbox.options.journal)) as database:
            return database.is_sqlite

    try:
        is_sqlite = await asyncio.to_thread(open_it)
    except InputError as error:
        # Its path, host and login can each name the user.
        text = re.sub(r"(?<=he journal) .*?(?=: | has format)", "", str(error))
        raise Broken(re.sub(r"\"[^\"]*\"|'[^']*'|\([\da-f.:]+\)", "…", text)) from None
    return "SQLite, writable. It serves this machine only." if is_sqlite else "PostgreSQL, writable."


@check("setup", "token", "Cargo can be reached, and accepts the token.", needs="", spends=False)
async def token(sandbox: Sandbox) -> str:
    try:
        await sandbox.client.request("GET", "workspaceManagement/workspaces/current", expect="workspace")
    except AuthenticationError as error:
        raise Broken(f"{explain(error)} Check CARGO_API_TOKEN, or the block's api_token.") from None
    except PermissionDeniedError:
        return "Cargo knows it."
    except APIError as error:
        if 300 <= error.status < 400:
            raise Broken("The address redirects. Check CARGO_BASE_URL, or the block's base_url.") from None
        raise
    return "Accepted."


@check("setup", "workspace", "The token is for the workspace that was named.", needs="token", spends=False)
async def workspace(sandbox: Sandbox) -> str:
    try:
        await sandbox.client.get_workspace()
    except InputError, PermissionDeniedError:
        if sandbox.client.workspace_uuid:
            raise Broken(
                "The token is not for the workspace uuid that was given, or may not read it."
            ) from None
        raise Broken("The token may not read its workspace (workspaceManagement:read).") from None
    return (
        "It is the token's."
        if sandbox.client.workspace_uuid
        else "None was named, so the token's own is used."
    )


@check("setup", "permissions", "The token may read all that the package uses.", spends=False)
async def permissions(sandbox: Sandbox) -> str:
    client, one = sandbox.client, {"limit": 1}
    reads: dict[str, Callable[[], Awaitable[object]]] = {
        "agents": client.list_agents,
        "chats": lambda: sandbox.page(limit=1),
        "templates": client.list_templates,
        "connectors": client.list_connectors,
        "batches": lambda: client.request("GET", "orchestration/batches/list", query=one, expect="batches"),
        "files": lambda: client.find_files(f"{sandbox.name}/"),
        "folders": client.list_folders,
    }
    denied = []
    for what, read in reads.items():
        try:
            await read()
        except PermissionDeniedError:
            denied.append(what)
    if denied:
        raise Broken(f"The token may not read {', '.join(denied)}.")
    return f"May read {', '.join(reads)}."


@check("setup", "credits", "The workspace has credits left.", spends=False)
async def credits(sandbox: Sandbox) -> str:
    try:
        sandbox.opening_balance = await sandbox.client.get_balance()
    except PermissionDeniedError:
        raise NotTried("Only an admin's token may read the balance. Runs do not need to.") from None
    if sandbox.opening_balance <= 0:
        raise Broken("The workspace has no credits left.")
    return "The balance is above zero."


@check("setup", "models", "The workspace has language models.", spends=False)
async def models(sandbox: Sandbox) -> str:
    if not (found := await sandbox.client.list_models()):
        raise Broken("No OpenAI, Anthropic or Gemini connector offers a model.")
    if sandbox.options.model:
        sandbox.model = await sandbox.client.find_model(sandbox.options.model)
    elif priced := [model for model in found if model.price is not None]:
        # A new agent starts on OpenAI, whose models are also the strictest about schemas.
        sandbox.model = min(
            priced, key=lambda model: (model.integration_slug != "openAi", model.price, model.slug)
        )
    else:
        return f"{len(found)} models, none with a price by the token."
    price = (
        "no stated price"
        if sandbox.model.price is None
        else f"{sandbox.model.price:g} credits per 1,000 tokens"
    )
    which = "chosen one" if sandbox.options.model else f"cheapest on {sandbox.model.integration_slug}"
    return f"{len(found)} models. The {which} is {sandbox.model.slug}, at {price}."


@check("unknown", "date-header", "Whether replies have a `Date` header", spends=False)
async def date_header(sandbox: Sandbox) -> str:
    last_reply = sandbox.client._last_reply
    return "Present." if last_reply and last_reply[0] else "Absent, so this machine's clock is used."


@check(
    "assumption",
    "not-found",
    "What does not exist gets a 404, or a reason that ends in `NotFound`.",
    "Loud. Applying a new agent, and resuming a record whose chat was deleted, stop with an error.",
    spends=False,
)
async def not_found(sandbox: Sandbox) -> str:
    try:
        await sandbox.client.get_chat(str(uuid.uuid4()))
    except NotFoundError as error:
        return explain(error)
    except AuthenticationError, PermissionDeniedError:
        raise
    except APIError as error:
        raise Broken(explain(error)) from None
    raise Broken("Cargo returned a chat that does not exist.")


@check("setup", "agent", "The token may create and deploy an agent.", needs="models")
async def agent(sandbox: Sandbox) -> str:
    if not hasattr(sandbox, "model"):
        raise Broken("No model has a price, so the cheapest is not known. Name one with --model.")
    description = "Made by cargo-prefect doctor, and safe to delete."
    create = sandbox.client.create_agent(sandbox.name, description=description, settle=sandbox.options.settle)
    sandbox.agent_uuid = (await sandbox.write("agent", create)).uuid
    await sandbox.deploy()
    return f"Created and deployed {sandbox.name}."


@check("setup", "answer", "The agent answers a message.", needs="agent")
async def answer(sandbox: Sandbox) -> str:
    reply = (await sandbox.once(first_answer)).reply
    if means_out_of_credits(reply.error_message):
        raise Broken("The message failed for lack of credits.")
    if failure_of(reply):
        raise Broken(f"The message ended as {reply.status!r}, with no answer.")
    return "The agent answered."
