"""Reading what an agent has written in a chat since the last look."""

from datetime import datetime
from itertools import takewhile

from pydantic import BaseModel

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError
from cargo_prefect.api.messages import Message
from cargo_prefect.chat.schema import OutputSchema, SchemaLike
from cargo_prefect.chat.wait import Reply, read_reply


class Replies(BaseModel):
    """What an agent has written in a chat since the last look.

    Attributes:
        replies: The finished replies, oldest first.
        cursor: Pass this to `read_replies` next time, to get only what is newer.
    """

    replies: list[Reply]
    cursor: str | None


async def read_replies(
    client: CargoClient, chat: str, *, cursor: str | None = None, output_schema: SchemaLike | None = None
) -> Replies:
    """Read the finished replies in a chat, oldest first. Failed ones have an `error`. It spends nothing.

    Args:
        chat: The chat's uuid.
        cursor: The `cursor` of the last call, to get only what is newer. Without it, all replies are read.
        output_schema: A Pydantic model or a JSON Schema by which to parse each reply into its `data`.
    """
    schema = None if output_schema is None else OutputSchema(output_schema)
    return replies_after(await client.list_messages(chat), cursor, schema)


def replies_after(messages: list[Message], cursor: str | None, schema: OutputSchema | None) -> Replies:
    written = sorted((m for m in messages if m.type == "assistant"), key=_position)
    if cursor is not None:
        after = _read_cursor(cursor)
        written = [message for message in written if _position(message) > after]
    # The cursor must not pass a reply that is still being written.
    finished = list(takewhile(lambda message: message.is_final, written))
    return Replies(
        replies=[read_reply(message, schema, message.model_credits) for message in finished],
        cursor=f"{finished[-1].created_at.isoformat()} {finished[-1].uuid}" if finished else cursor,
    )


def _position(message: Message) -> tuple[datetime, str]:
    return message.created_at, message.uuid


def _read_cursor(cursor: str) -> tuple[datetime, str]:
    try:
        moment, uuid = cursor.split(" ")
        return datetime.fromisoformat(moment).astimezone(), uuid
    except ValueError:
        raise InputError("`cursor` must be the cursor that read_replies last returned.") from None
