"""Waiting for a reply, reading it, and cancelling it."""

import contextlib
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from cargo_prefect import markup
from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import (
    APIError,
    AuthenticationError,
    InvalidAnswerError,
    NotFoundError,
    OutOfCreditsError,
    PermissionDeniedError,
    ReplyError,
    ReplyTimeoutError,
)
from cargo_prefect.api.messages import Message
from cargo_prefect.api.once import SETTLE
from cargo_prefect.api.polling import Polling, message_pause, poll_until
from cargo_prefect.api.secrets import scrub
from cargo_prefect.api.transport import means_out_of_credits
from cargo_prefect.chat.chat_names import check_chat_name, is_check_due
from cargo_prefect.chat.handle import MessageHandle, first_reply, pair_replies
from cargo_prefect.chat.release_check import check_answering_release
from cargo_prefect.chat.schema import OutputSchema, SchemaOf

DEFAULT_TIMEOUT = 1800.0
NO_ANSWER = "The agent finished without writing an answer."
ABOUT_THE_TOKEN = (AuthenticationError, PermissionDeniedError)

_CHECK_SECONDS = 0.06


class Reply[AnswerT: BaseModel = Any](BaseModel):
    """An agent's answer.

    Attributes:
        text: What the agent wrote in its last step.
        data: The structured answer: an instance of the Pydantic model, or the JSON value.
        credits: What it cost, or None when Cargo does not say.
        error: Why it failed. Only `read_replies` sets this, since waiting for a failed reply raises.
        sources: The addresses that the agent cited.
        evaluation: What the agent's evaluator made of it, in Cargo's form.
        chat_uuid: Its chat. Pass it to `ask` as `chat` to go on with the conversation.
        message_uuid: Its own id, for `set_vote` or `get_message`.
        created_at: When the agent began it.
    """

    text: str
    data: AnswerT = None  # type: ignore[assignment]
    credits: float | None = None
    error: str | None = None
    sources: list[str] = []
    evaluation: JSON | None = None
    chat_uuid: str
    message_uuid: str
    created_at: datetime

    def _repr_html_(self) -> str:
        """The answer, its sources and its cost, for a notebook."""
        value = self.data.model_dump(mode="json") if isinstance(self.data, BaseModel) else self.data
        return markup.page(
            markup.table(["Field", "Answer"], value.items(), 2000)
            if isinstance(value, dict)
            else markup.listing(self.text),
            markup.table(["Sources"], [[source] for source in self.sources]),
            markup.paragraph(f"{self.error or ''} Credits: {markup.credits(self.credits)}"),
        )


async def read_acknowledged[T](get: Callable[[str], Awaitable[T]], uuid: str, seconds: float) -> T:
    """Fetch something that Cargo has said exists. For `seconds`, a refusal is only a failed poll."""
    async for _ in Polling(seconds, lambda waited: 2 * message_pause(waited)):
        try:
            return await get(uuid)
        except ABOUT_THE_TOKEN:
            raise
        except APIError as error:
            refusal = error
    raise refusal


def ran_out_of_credits(message: Message) -> bool:
    return message.status == "error" and means_out_of_credits(message.error_message)


def failure_of(message: Message) -> str | None:
    """Why a finished message is not an answer, if it is not."""
    if message.status == "success":
        return None if message.text.strip() else NO_ANSWER
    if message.status == "cancelled":
        return "The message was cancelled."
    return scrub(message.error_message or "") or f"The message ended with the status {message.status!r}."


async def credits_of(client: CargoClient, message: Message, *, only_reply: bool) -> float | None:
    """What a finished message cost. Its `usage` may be missing, and may leave out its tool calls."""
    model, tools = message.model_credits, message.tool_credits
    if model is not None and not tools:
        return model
    if only_reply:
        with contextlib.suppress(NotFoundError):
            chat = await client.get_chat(message.chat_uuid)
            # Beside a success, a chat's total of 0 only means that the cost is not shown.
            stated = chat.credits_used_count or (chat.credits_used_count == 0 and message.status == "error")
            if stated and (not chat.last_message or chat.last_message.uuid == message.uuid):
                return max(chat.credits_used_count or 0, model or 0)
    return None if model is None else round(model + tools, 9) if tools > model else model


def read_reply(message: Message, schema: OutputSchema | None, credits: float | None) -> Reply:
    """A finished message as a `Reply`, whose `error` says why it is no answer."""
    reply = Reply(
        text=message.text,
        credits=credits and round(credits, 9),
        error=failure_of(message),
        sources=message.sources,
        evaluation=message.evaluation,
        chat_uuid=message.chat_uuid,
        message_uuid=message.uuid,
        created_at=message.created_at,
    )
    if not reply.error and (schema := schema or OutputSchema.of_output(message.output)):
        try:
            reply.data = schema.parse(reply.text)
        except InvalidAnswerError as error:
            reply.error = str(error)
    return reply


async def wait_for_reply[AnswerT: BaseModel = Any](
    client: CargoClient,
    handle: MessageHandle,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    output_schema: SchemaOf[AnswerT] | None = None,
) -> Reply[AnswerT]:
    """Poll until the reply is finished. After a timeout it goes on, and can be waited for again."""
    source = handle.output_schema if output_schema is None else output_schema
    schema = None if source is None else OutputSchema(source)
    who = f"Agent {handle.agent_name!r}, chat {handle.chat_uuid}"

    def pause(waited: float) -> float:
        """Shorter by about a round trip, if a check of the chat's name will hold up the answer."""
        return message_pause(waited) - (_CHECK_SECONDS if is_check_due(client, handle, answered=True) else 0)

    async for _ in Polling(timeout, pause):
        if message := await _fetch(client, handle, timeout):
            if message.is_final:
                break
            handle = handle.model_copy(update={"reply_uuid": message.uuid})
    else:
        raise ReplyTimeoutError(f"{who}: no answer after {timeout:g} s. It is still running on Cargo.")
    await check_chat_name(client, handle, answered=True)
    await check_answering_release(client, handle, message)
    reply = read_reply(message, schema, await credits_of(client, message, only_reply=handle.opened_chat))
    if reply.error is None:
        return reply
    if ran_out_of_credits(message):
        raise OutOfCreditsError(
            f"{who}: {reply.error} Add credits, then run again.", reason="notEnoughCredits"
        )
    if message.status == "error" and (schema := schema or OutputSchema.of_output(message.output)):
        reply.error = schema.explain(reply.error)
    kind = ReplyError if failure_of(message) else InvalidAnswerError
    raise kind(f"{who}: {reply.error}", text=reply.text, credits=reply.credits, created_at=reply.created_at)


async def cancel_reply(client: CargoClient, handle: MessageHandle, *, timeout: float = 20.0) -> None:
    """Stop the reply to a message. A queued question has none yet, so its turn is waited for.

    Args:
        handle: What `send_message` returned.
        timeout: Seconds to wait for a queued question's turn, before `ReplyTimeoutError` is raised.
    """
    if (message := await poll_until(lambda: _fetch(client, handle, timeout), Polling(timeout))) is None:
        raise ReplyTimeoutError(f"The message in chat {handle.chat_uuid} is still queued; cancel it later.")
    if not message.is_final:
        await client.cancel_messages([message.uuid])


async def _fetch(client: CargoClient, handle: MessageHandle, timeout: float) -> Message | None:
    seconds = min(timeout, SETTLE)
    if handle.reply_uuid:
        return await read_acknowledged(client.get_message, handle.reply_uuid, seconds)
    messages = await read_acknowledged(client.list_messages, handle.chat_uuid, seconds)
    return first_reply(messages) if handle.opened_chat else pair_replies(messages).get(handle.question_uuid)
