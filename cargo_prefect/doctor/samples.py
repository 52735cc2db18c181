"""Experiments that checks of several kinds read."""

from typing import NamedTuple

from cargo_prefect.api.chats import Chat
from cargo_prefect.api.messages import Message
from cargo_prefect.doctor.lab import Lab

WORDS = ("marmalade", "trombone")
SCHEMA = {
    "type": "object",
    "properties": {"legs": {"type": "integer"}},
    "required": ["legs"],
    "additionalProperties": False,
}
# It does not ask for JSON, so only the schema can bring that about.
SCHEMA_PROMPT = "How many legs has a spider?"


def echo(word: str) -> str:
    return f"Reply with this one word: {word}"


class Exchange(NamedTuple):
    chat: Chat
    question: Message
    reply: Message


async def first_answer(lab: Lab) -> Exchange:
    chat = await lab.open_chat("answer")
    return Exchange(chat, *await lab.ask(chat, echo(WORDS[0])))
