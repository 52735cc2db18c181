"""Messages: a question, and the agent's reply to it."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from cargo_prefect.api.base import JSON, Model, Resource, segment
from cargo_prefect.api.connections import Guard
from cargo_prefect.api.errors import OutcomeUnknownError, ProtocolError

OPEN_STATUSES = ("pending", "generating", "cancelling")
FINAL_STATUSES = ("success", "error", "cancelled")


class Message(Model):
    """A question or a reply in a chat, as Cargo holds it.

    Attributes:
        uuid: Its id.
        chat_uuid: The chat that it is in.
        type: `user` for a question, and `assistant` for a reply.
        status: `pending`, `generating` or `cancelling` while it is open; then `success`, `error` or
            `cancelled`.
        agent_uuid: The agent that was asked.
        release_uuid: The release that answered.
        error_message: Why it failed.
        parts: Its text, tool calls and sources, in Cargo's form. `text` and `sources` read them.
        output: The format that was asked for, not the answer.
        usage: Its tokens and credits, if Cargo says.
        evaluation: What the agent's evaluator made of it.
        created_at: When it was created.
        finished_at: When it ended, or None while it is open.
    """

    uuid: str
    chat_uuid: str
    type: str
    status: str
    agent_uuid: str | None = None
    release_uuid: str | None = None
    error_message: str | None = None
    parts: list[JSON] = []
    output: JSON | None = None
    usage: JSON | None = None
    evaluation: JSON | None = None
    created_at: datetime
    finished_at: datetime | None = None

    @property
    def is_final(self) -> bool:
        """Whether the message has ended.

        An unfamiliar status is open until Cargo gives it an end time, and is never a success.
        """
        return self.status in FINAL_STATUSES or (self.status not in OPEN_STATUSES and bool(self.finished_at))

    @property
    def text(self) -> str:
        """The text of the last step. What the agent wrote before a tool call is not its answer."""
        pieces: list[str] = []
        for part in reversed(self.parts):
            kind = str(part.get("type"))
            if kind == "text":
                pieces.append(part.get("text") or "")
            elif any(pieces) and (kind in ("step-start", "dynamic-tool") or kind.startswith("tool-")):
                break
        return "".join(reversed(pieces))

    @property
    def sources(self) -> list[str]:
        """The addresses that the agent cited."""
        cited = (part.get("url") for part in self.parts if part.get("type") == "source-url")
        return list(dict.fromkeys(url for url in cited if url))

    @property
    def model_credits(self) -> float | None:
        credits: float | None = (self.usage or {}).get("creditsUsedCount")
        return credits

    @property
    def tool_credits(self) -> float:
        outputs = (part.get("output") for part in self.parts)
        return sum(output.get("creditsUsedCount") or 0 for output in outputs if isinstance(output, dict))


class Messages(Resource):
    async def post_message(
        self,
        chat_uuid: str,
        text: str,
        settings: Mapping[str, Any] | None = None,
        *,
        guard: Guard | None = None,
    ) -> tuple[Message, Message | None]:
        """Spend credits on one message. Returns the question, and the reply unless it was queued.

        Args:
            chat_uuid: The chat to send it to.
            text: The message.
            settings: Other fields of the request, in Cargo's spelling.
            guard: Called just before the request goes out. It raises to hold the request back.
        """
        body = {**(settings or {}), "chatUuid": chat_uuid, "parts": [{"type": "text", "text": text}]}
        sent = await self.request("POST", "ai/messages", body=body, expect="userMessage", guard=guard)
        try:
            reply = sent.get("assistantMessage")
            return Message.parse(sent["userMessage"]), Message.parse(reply) if reply else None
        except ProtocolError as error:
            raise OutcomeUnknownError(str(error)) from None

    async def get_message(self, uuid: str) -> Message:
        """Read one message as it stands, without waiting for it to end.

        Args:
            uuid: The message's uuid, such as a reply's `message_uuid`.
        """
        return await self._one(Message, "message", "GET", f"ai/messages/{segment(uuid)}")

    async def list_messages(self, chat_uuid: str) -> list[Message]:
        """List a chat's questions and replies, oldest first.

        Args:
            chat_uuid: The chat's uuid, such as a reply's `chat_uuid` or a result row's `cargo_chat`.
        """
        messages = await self._all(Message, "messages", "GET", "ai/messages/list", {"chatUuid": chat_uuid})
        # A question and its reply can share a timestamp.
        return sorted(messages, key=lambda message: (message.created_at, message.type != "user"))

    async def has_messages(self, chat_uuid: str) -> bool:
        """Whether Cargo lists any message in a chat, for one request.

        Args:
            chat_uuid: The chat's uuid.
        """
        return (
            await anext(self._pages("messages", "GET", "ai/messages/list", {"chatUuid": chat_uuid}), None)
            is not None
        )

    async def cancel_messages(self, uuids: Sequence[str]) -> None:
        """Stop replies that are still being written.

        Args:
            uuids: The uuids of the replies, not of their questions. With a handle, use `cancel_reply`.
        """
        for start in range(0, len(uuids), 100):
            body = {"uuids": list(uuids[start : start + 100])}
            await self.request("POST", "ai/messages/cancel", body=body, safe=True)
