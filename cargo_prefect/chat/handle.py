"""What a send returns, and finding the reply that belongs to it."""

import hashlib
import json
import math
from typing import Any

from pydantic import BaseModel

from cargo_prefect.api.base import JSON
from cargo_prefect.api.messages import Message

_IDLE_SECONDS = 60.0


class MessageHandle(BaseModel, frozen=True):
    """A sent message. It holds no text and no secret, so it can be stored and waited for elsewhere.

    Attributes:
        agent_name: The agent that was asked.
        agent_url: Its page in Cargo.
        chat_uuid: The chat that the message is in.
        question_uuid: The message that was sent.
        reply_uuid: The agent's reply, or None while the question is queued behind another.
        opened_chat: Whether this is the chat's first message.
        output_schema: The answer's JSON Schema as you wrote it, not in the closed form that was sent.
        release_uuid: The release of the chat, which should be the one that answers.
        chat_name: The name by which a retry finds a chat that this message opened.
    """

    agent_name: str
    agent_url: str
    chat_uuid: str
    question_uuid: str
    reply_uuid: str | None = None
    opened_chat: bool
    output_schema: JSON | None = None
    release_uuid: str | None = None
    chat_name: str | None = None


def pair_replies(messages: list[Message]) -> dict[str, Message | None]:
    """Each question's reply in a whole chat. No field links the two, but the queue is answered in order."""
    replies: dict[str, Message | None] = {}
    waiting: list[str] = []
    busy_until = 0.0
    for message in messages:
        at = message.created_at.timestamp()
        if message.type == "user":
            # A question that an idle chat has left unanswered is not in the queue; its reply may be deleted.
            if at > busy_until + _IDLE_SECONDS:
                waiting.clear()
            waiting.append(message.uuid)
            replies[message.uuid] = None
        elif message.type == "assistant":
            if waiting:
                replies[waiting.pop(0)] = message
            at = (message.finished_at or message.created_at).timestamp() if message.is_final else math.inf
        busy_until = max(busy_until, at)
    return replies


def first_reply(messages: list[Message]) -> Message | None:
    """The reply to the question that opened a chat. Unlike `pair_replies`, it ignores the question's time."""
    return next((message for message in messages if message.type == "assistant"), None)


def digest(*parts: Any) -> str:
    """A short, stable name for some JSON values. Names on Cargo and in journals depend on it."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]
