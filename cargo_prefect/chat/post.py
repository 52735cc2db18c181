"""The steps that every paid message takes: post it, and look it up if the reply is lost.

Asks, gates, heartbeats, bulk runs and the doctor all send through here. They differ in how they name and
remember a chat, and not in what counts as sent.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, NamedTuple

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.connections import Guard
from cargo_prefect.api.errors import (
    APIError,
    CargoError,
    OutcomeUnknownError,
    OutOfCreditsError,
    UnavailableError,
)
from cargo_prefect.api.messages import Message
from cargo_prefect.api.polling import Pause, Polling, poll_until, write_pause
from cargo_prefect.chat.handle import first_reply, pair_replies
from cargo_prefect.chat.wait import ABOUT_THE_TOKEN

MAX_SENDS = 5
"""How often a message is posted, if each post is shown not to have landed."""


class Exchange(NamedTuple):
    """A question that Cargo has, and its reply unless that has yet to begin."""

    question: Message
    reply: Message | None


class FailedPost(NamedTuple):
    """A post that Cargo did not acknowledge."""

    kind: Literal["unknown", "not taken", "refused"]
    """`unknown`: it may have landed, so it must be looked up. `not taken`: it did not, for a reason that any
    other message would meet too. `refused`: Cargo objects to this message."""
    error: CargoError


ReadExchange = Callable[[], Awaitable[Exchange | None]]
"""One look on Cargo for a message."""


async def post(
    client: CargoClient,
    chat_uuid: str,
    text: str,
    settings: Mapping[str, Any] | None = None,
    *,
    guard: Guard | None = None,
) -> Exchange | FailedPost:
    """Make the one request that spends, and classify its failure. `guard` can raise to hold it back."""
    try:
        return Exchange(*await client.post_message(chat_uuid, text, settings, guard=guard))
    except OutcomeUnknownError as error:
        return FailedPost("unknown", error)
    except (UnavailableError, OutOfCreditsError, *ABOUT_THE_TOKEN) as error:
        return FailedPost("not taken", error)
    except APIError as error:
        return FailedPost("refused", error)


async def look_up(
    read: ReadExchange, settle: float, pause: Pause = write_pause, *, waited: float = 0.0
) -> Exchange | None:
    """Look for a post whose outcome is unknown. None means that it did not land.

    A request can land late, so that takes a look that begins `settle` seconds after the post, of which
    `waited` have passed.
    """
    return await poll_until(read, Polling(settle, pause, waited=waited))


async def post_and_look_up(
    client: CargoClient,
    chat_uuid: str,
    text: str,
    settings: Mapping[str, Any] | None,
    *,
    read: ReadExchange,
    settle: float,
) -> Exchange | FailedPost:
    """`post`, then `look_up` if need be. After a failure of any kind, the message is not on Cargo."""
    sent = await post(client, chat_uuid, text, settings)
    if isinstance(sent, FailedPost) and sent.kind == "unknown":
        return await look_up(read, settle) or sent
    return sent


async def discard_chat(client: CargoClient, uuid: str, timeout: float | None = None) -> None:
    """Try to delete a chat whose message did not land, which shuts out a request that lands later still."""
    with contextlib.suppress(CargoError, TimeoutError):
        async with asyncio.timeout(timeout):
            await client.delete_chat(uuid)


def opening_exchange(messages: list[Message]) -> Exchange | None:
    """The message that opened a chat, with its first reply, as someone may have gone on talking."""
    if not messages:
        return None
    question = next((each for each in messages if each.type == "user"), messages[0])
    return Exchange(question, first_reply(messages))


def later_exchange(messages: list[Message], text: str, is_new: Callable[[Message], bool]) -> Exchange | None:
    """The first question in a whole chat that says `text` and `is_new`, with its reply."""
    for message in messages:
        if message.type == "user" and message.text.strip() == text.strip() and is_new(message):
            return Exchange(message, pair_replies(messages)[message.uuid])
    return None
