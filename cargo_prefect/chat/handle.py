"""What a send returns, and finding the reply that belongs to it."""

import hashlib
import json
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from cargo_prefect.api.base import JSON
from cargo_prefect.api.messages import Message


class MessageHandle(BaseModel, frozen=True):
    """A sent message. It holds no text and no secret, so it can be stored and waited for elsewhere."""

    agent_name: str
    chat_uuid: str
    question_uuid: str
    reply_uuid: str | None = None
    """None while the question is queued behind another."""
    since: datetime
    """No question of the chat was waiting its turn at this time."""
    opened_chat: bool
    output_schema: JSON | None = None

    def reply_in(self, messages: list[Message]) -> Message | None:
        return pair_replies([m for m in messages if m.created_at >= self.since]).get(self.question_uuid)


def pair_replies(messages: list[Message]) -> dict[str, Message | None]:
    """Each question's reply. No field links the two, but queued questions are answered in order."""
    replies: dict[str, Message | None] = {}
    waiting: list[str] = []
    for message in messages:
        if message.type == "user":
            waiting.append(message.uuid)
            replies[message.uuid] = None
        elif message.type == "assistant" and waiting:
            replies[waiting.pop(0)] = message
    return replies


def digest(*parts: Any) -> str:
    """A short, stable name for some JSON values. Names on Cargo and in journals depend on it."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]
