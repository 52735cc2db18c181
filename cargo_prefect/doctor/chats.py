"""Chats and their list, by which paid work is found again."""

from datetime import timedelta

from cargo_prefect.api.base import PAGE_SIZE
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.errors import APIError, AuthenticationError, OutOfCreditsError
from cargo_prefect.doctor.checks import check, explain
from cargo_prefect.doctor.samples import WORDS, echo, first_answer
from cargo_prefect.doctor.sandbox import Sandbox
from cargo_prefect.doctor.verdicts import Broken, NotTried

LONGEST_NAME = 140
CLOCK_MARGIN = 5.0

_LISTS = "workspace listed-at-once"
_TOO_FEW = "The workspace has too few chats. --spend makes some."


@check(
    "assumption",
    "clock",
    "The `Date` header, or without one this machine's clock, is within 5 s of Cargo's `createdAt`.",
    "Loud. A bulk run stops before it sends.",
    needs="agent",
)
async def clock(sandbox: Sandbox) -> str:
    before = sandbox.client.now()
    created = (await sandbox.open_chat("clock")).created_at.timestamp()
    if (gap := max(before - created, created - sandbox.client.now())) > CLOCK_MARGIN:
        raise Broken(f"The clock is {gap:.0f} s {'ahead of' if before > created else 'behind'} createdAt.")
    return "The clocks agree."


@check(
    "assumption",
    "free-chats",
    "Creating a chat is free.",
    "Loud if the new chat shows the charge: the run stops. A charge that it does not show is paid for each "
    "record, unnoticed and outside the spending caps.",
    needs="agent",
)
async def free_chats(sandbox: Sandbox) -> str:
    before = await sandbox.balance()
    chat = await sandbox.open_chat("free")
    if cost := chat.credits_used_count or (await sandbox.client.get_chat(chat.uuid)).credits_used_count:
        raise Broken(f"An empty chat cost {cost:g} credits.")
    if before is None or (after := await sandbox.balance()) is None:
        return "An empty chat shows no cost. The balance could not be read to confirm it."
    if abs(before - after) > 1e-7:
        raise NotTried(
            f"An empty chat shows no cost, yet the balance fell by {before - after:.4g} meanwhile."
        )
    return "An empty chat shows no cost, and the balance did not move."


@check(
    "assumption",
    "chat-without-agent",
    "A chat can be created with no agent.",
    "Loud. A send to an existing chat fails before it spends. Changing an agent, stopping a heartbeat "
    "monitor, `jobs forget` and `jobs cancel` from another machine fail.",
    needs="agent",
)
async def chat_without_agent(sandbox: Sandbox) -> str:
    try:
        await sandbox.open_chat(None)
    except AuthenticationError:
        raise
    except APIError as error:
        raise Broken(explain(error)) from None
    return "Created."


@check(
    "assumption",
    "long-names",
    f"A chat's name of {LONGEST_NAME} characters is kept whole.",
    "Loud. A bulk run stops before it sends.",
    needs="agent",
)
async def long_names(sandbox: Sandbox) -> str:
    try:
        chat = await sandbox.open_chat("long", length=LONGEST_NAME)
    except APIError as error:
        if error.status not in (400, 422):
            raise
        raise Broken(f"{explain(error)} So every bulk run fails before it spends.") from None
    if (length := len((await sandbox.client.get_chat(chat.uuid)).name or "")) != LONGEST_NAME:
        raise Broken(f"It came back with {length} characters.")
    return "Kept whole."


@check(
    "assumption",
    "listed-at-once",
    "A chat is listed by its name as soon as it is created.",
    "Loud. A task or a bulk run waits until its chat is listed, and stops before it sends after `settle` "
    "seconds. A change to an agent stops after 15 s.",
    needs="agent",
)
async def listed_at_once(sandbox: Sandbox) -> str:
    chat = await sandbox.open_chat("listed")
    if not await sandbox.listed(chat):
        raise Broken("A new chat was not in the list.")
    return "It was in the first list asked for."


@check(
    "assumption",
    "names-stay",
    "A chat keeps its name once it has been answered.",
    "Loud at the first answer. `ask` returns it and restores the name, and that process opens no more chats "
    "with the agent. A bulk run warns and relies on its checkpoints; after a kill, a worker without its "
    "journal, or on another machine, stops, unless the job had yet to read its first answer. A heartbeat "
    "monitor deletes its chat and halts.",
    needs="answer",
)
async def names_stay(sandbox: Sandbox) -> str:
    chat = (await sandbox.once(first_answer)).chat
    if (await sandbox.client.get_chat(chat.uuid)).name != chat.name:
        raise Broken("The chat was renamed.")
    return "The name was kept."


@check(
    "assumption",
    "paging",
    "A list's `offset` skips that many items.",
    "Loud. Reading any list that is not empty stops with an error.",
    needs=_LISTS,
    spends=False,
)
async def paging(sandbox: Sandbox) -> str:
    for _ in range(3):
        pages = [
            await sandbox.page(limit=2),
            await sandbox.page(limit=1, offset=1),
            await sandbox.page(limit=2),
        ]
        first, second, again = ([chat.uuid for chat in page] for page in pages)
        if len(first) < 2:
            raise NotTried(_TOO_FEW)
        if first == again:
            if second[:1] != first[1:2]:
                raise Broken("Offset 1 did not give the second chat.")
            return "Offset 1 gave the second chat."
    raise NotTried("The list of chats kept changing.")


@check("unknown", "list-order", "The order of lists", needs=_LISTS, spends=False)
async def list_order(sandbox: Sandbox) -> str:
    times = [chat.created_at for chat in await sandbox.page()]
    if len(set(times)) < 2:
        raise NotTried(_TOO_FEW)
    if times == sorted(times):
        return "Oldest first."
    return "Newest first." if times == sorted(times, reverse=True) else "Not by the time of creation."


@check("unknown", "page-cap", "The most items on a page", needs=f"{_LISTS} paging", spends=False)
async def page_cap(sandbox: Sandbox) -> str:
    if (size := len(await sandbox.page())) >= PAGE_SIZE:
        return f"At least {PAGE_SIZE}."
    if size and await sandbox.page(offset=size) and len(await sandbox.page()) == size:
        return f"{size}."
    raise NotTried("The workspace's chats fit on one page.")


async def _named_chat(sandbox: Sandbox) -> Chat:
    page = await sandbox.page(agent_uuid=sandbox.agent_uuid if sandbox.is_ready else None)
    named = next((chat for chat in page if len(chat.name or "") > 3 and not chat.deleted_at), None)
    if named is None:
        raise NotTried(_TOO_FEW)
    return named


@check("unknown", "name-match", "Whether `name` matches exactly or by substring", needs=_LISTS, spends=False)
async def name_match(sandbox: Sandbox) -> str:
    chat = await sandbox.once(_named_chat)
    if not await sandbox.listed(chat):
        raise NotTried("The chat was not on the first page of those with its name.")
    return "Not only exactly." if await sandbox.listed(chat, name=(chat.name or "")[1:]) else "Exactly."


@check(
    "assumption",
    "created-after",
    "`createdAfter` is exact to the millisecond.",
    "Loud if it hides a run's own marker: the run stops before it sends. Otherwise a run can miss chats"
    " that another journal's run paid for, and pay again.",
    needs=_LISTS,
    spends=False,
)
async def created_after(sandbox: Sandbox) -> str:
    chat = await sandbox.once(_named_chat)
    if not await sandbox.listed(chat):
        raise NotTried("The chat was not on the first page of those with its name.")
    if not await sandbox.listed(chat, created_after=chat.created_at - timedelta(milliseconds=2)):
        raise Broken("A chat created 2 ms after the given time was left out.")
    return "A chat created 2 ms after the given time was listed."


@check(
    "unknown",
    "created-after-edge",
    "Whether `createdAfter` includes its own millisecond",
    needs=f"{_LISTS} created-after",
    spends=False,
)
async def created_after_edge(sandbox: Sandbox) -> str:
    chat = await sandbox.once(_named_chat)
    return "Inclusive." if await sandbox.listed(chat, created_after=chat.created_at) else "Exclusive."


@check(
    "assumption",
    "last-message",
    "A listed chat carries its `lastMessage`.",
    "Loud at a bulk run's first answer, as for a renamed chat.",
    needs="answer listed-at-once names-stay",
)
async def last_message(sandbox: Sandbox) -> str:
    chat, _, reply = await sandbox.once(first_answer)
    listed = await sandbox.listed(chat)
    if not (listed and listed.last_message and listed.last_message.uuid == reply.uuid):
        raise Broken("An answered chat was listed without its reply.")
    return "It was the reply."


async def _deleted_chat(sandbox: Sandbox) -> Chat:
    chat = await sandbox.open_chat("deleted")
    await sandbox.delete_chat(chat.uuid)
    return chat


@check(
    "assumption",
    "deleted-chats",
    "A deleted chat takes no message, and is listed with `deletedAt` or not at all.",
    "Unnoticed, and can cost money. A request that lands after `settle` is billed beside its repeat, or "
    "`jobs forget` does not make a job ask again.",
    needs="answer",
)
async def deleted_chats(sandbox: Sandbox) -> str:
    chat = await sandbox.once(_deleted_chat)
    if (listed := await sandbox.listed(chat)) and not listed.deleted_at:
        raise Broken("A deleted chat is listed like any other.")
    try:
        await sandbox.send(chat, echo(WORDS[0]))
    except AuthenticationError, OutOfCreditsError:
        raise
    except APIError as error:
        return explain(error)
    raise Broken("A deleted chat took a message.")


@check("unknown", "deleted-listed", "Whether deleted chats are listed", needs="agent listed-at-once")
async def deleted_listed(sandbox: Sandbox) -> str:
    return "Listed." if await sandbox.listed(await sandbox.once(_deleted_chat)) else "Not listed."
