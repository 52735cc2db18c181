"""Chats and their messages. A message's state follows from its timestamps, so nothing runs for it."""

from collections import deque
from collections.abc import Iterator
from math import inf

from .catalog import uses_own_key
from .chat_index import FINAL, ChatIndex
from .samples import draw
from .simulate import NO_CREDITS, AnswerSimulator, SimulatedAnswer, schema_of
from .world import Charge, Json, World, iso, milliseconds, new_uuid

_ECHOED = (
    "actions",
    "resources",
    "capabilities",
    "mcpClients",
    "systemPrompt",
    "withReasoning",
    "temperature",
    "maxSteps",
    "integrationSlug",
    "connectorUuid",
    "languageModelSlug",
    "output",
)
_HEARTBEAT_PROMPT = "Heartbeat: carry on with your task."
_STEP = {"type": "step-start"}


class Message:
    """A user's message, or an assistant's when it has `outcome`."""

    __slots__ = (
        "cancelled",
        "chat",
        "created",
        "finishes",
        "kind",
        "outcome",
        "parts",
        "prompt",
        "release",
        "started",
        "uuid",
    )

    def __init__(self, chat: Chat, release: Json, parts: list[Json], kind: str) -> None:
        self.uuid = new_uuid()
        self.chat, self.release, self.parts, self.kind = chat, release, parts, kind
        self.prompt = "\n".join(part["text"] for part in parts if part["type"] == "text")
        self.outcome: SimulatedAnswer | None = None
        self.created = self.started = self.finishes = self.cancelled = inf

    def status(self, now: float) -> str:
        if self.outcome is None:
            return "success"
        if now >= self.cancelled:
            return "cancelled" if now >= self.finishes else "cancelling"
        if now >= self.started + self.outcome.latency:
            return self.outcome.status
        if now < self.started + min(self.outcome.latency / 10, 0.5):
            return self.first_status()
        return "generating"

    def first_status(self) -> str:
        return "warmingUp" if self.chat.world.quirks.unknown_status else "pending"

    def charges(self, now: float) -> Iterator[Charge]:
        assert self.outcome is not None
        yield Charge(
            self.kind,
            self.prompt,
            self.outcome.credits,
            self.status(now),
            chat_uuid=self.chat.uuid,
            agent_uuid=self.release["agentUuid"],
            release_uuid=self.release["uuid"],
        )

    def summary(self, status: str) -> Json:
        world = self.chat.world
        created = iso(self.created - (1 if self.outcome and world.quirks.replies_predate_questions else 0))
        finished = iso(max(self.finishes, self.created)) if status in FINAL else None
        return {
            "uuid": self.uuid,
            "workspaceUuid": world.workspace_uuid,
            "agentUuid": self.release["agentUuid"],
            "releaseUuid": self.release["uuid"],
            "chatUuid": self.chat.uuid,
            "userUuid": world.user_uuid,
            "status": status,
            "errorMessage": self.outcome.error if self.outcome and status == "error" else None,
            "type": "assistant" if self.outcome else "user",
            "createdAt": created,
            "updatedAt": finished or created,
            "finishedAt": finished,
            "deletedAt": None,
        }

    def view(self, status: str | None = None) -> Json:
        status = status or self.status(self.chat.world.now)
        view, outcome = self.summary(status), self.outcome
        for key in _ECHOED:
            view[key] = self.release[key]
        view.update(
            parts=self._parts(outcome, status) if outcome else self.parts,
            evaluatedTools={},
            usage=self._usage(outcome) if outcome and status in FINAL else None,
            evaluation=self._evaluation(outcome) if outcome and status == "success" else None,
            meta=None,
            suggestedActions=[],
            temporalWorkflowId=f"message-{self.uuid}" if outcome else None,
        )
        return view

    def _parts(self, outcome: SimulatedAnswer, status: str) -> list[Json]:
        if status == "generating":
            return [
                _STEP,
                {"type": "text", "text": outcome.text[: len(outcome.text) // 2], "state": "streaming"},
            ]
        if status != outcome.status or (outcome.error and not outcome.text):
            return []
        quirks = self.chat.world.quirks
        parts: list[Json] = [_STEP]
        if self.release["withReasoning"]:
            parts.append({"type": "reasoning", "text": "Emulated reasoning.", "state": "done"})
        if quirks.text_before_tools:
            parts.append({"type": "text", "text": "Let me look that up first.", "state": "done"})
        if quirks.text_before_tools or outcome.tool_credits:
            parts += [self._tool_call("lookUp", outcome.tool_credits), _STEP]
        capabilities = {each["slug"] for each in self.release["capabilities"]}
        if "documentationSearch" in capabilities:
            parts += [self._tool_call("searchDocumentation", 0.0), _STEP]
        if "webSearch" in capabilities:
            url = f"https://example.com/emulated/{draw(self.prompt):x}"
            parts.append({"type": "source-url", "sourceId": "1", "url": url, "title": "An emulated source"})
        if quirks.structured_output_not_in_text and schema_of(self.release["output"]) is not None:
            parts.append({"type": "data-output", "data": outcome.data})
            parts.append({"type": "text", "text": "The emulated result is attached.", "state": "done"})
        else:
            parts.append({"type": "text", "text": outcome.text, "state": "done"})
        if quirks.unknown_parts:
            parts.append({"type": "footnote", "text": "A part of a kind that no client knows."})
        return parts

    def _tool_call(self, tool: str, credits: float) -> Json:
        return {
            "type": f"tool-{tool}",
            "toolCallId": f"{tool}-{self.uuid[:8]}",
            "state": "output-available",
            "input": {},
            "output": {"outcome": "executed", "data": {}, "creditsUsedCount": credits},
        }

    def _usage(self, outcome: SimulatedAnswer) -> Json | None:
        quirks = self.chat.world.quirks
        if quirks.null_usage or quirks.costs_hidden or outcome is NO_CREDITS:
            return None
        if quirks.own_keys_hide_usage and uses_own_key(self.chat.world, self.release):
            return None
        return {
            "tokensUsedCount": outcome.input_tokens + outcome.output_tokens,
            "billableTokensCount": outcome.input_tokens + outcome.output_tokens,
            "inputTokensCount": outcome.input_tokens,
            "outputTokensCount": outcome.output_tokens,
            "cacheReadTokensCount": 0,
            "cacheWriteTokensCount": 0,
            "reasoningTokensCount": 0,
            "creditsUsedCount": outcome.credits if quirks.usage_includes_tools else outcome.model_credits,
            "languageModelSlug": self.release["languageModelSlug"],
            "connectorUuid": self.release["connectorUuid"],
        }

    def _evaluation(self, outcome: SimulatedAnswer) -> Json | None:
        evaluator = self.release["evaluator"]
        if evaluator is None:
            return None
        score = (50 + draw(evaluator["rubric"] + outcome.text) % 51) / 100
        passed = score >= evaluator["threshold"]
        criterion = {"name": "Rubric", "passed": passed, "reason": "An emulated verdict."}
        return {"score": score, "passed": passed, "criteria": [criterion], "summary": "An emulated verdict."}


class Chat:
    def __init__(
        self,
        world: World,
        index: ChatIndex[Chat],
        all_messages: dict[str, Message],
        fields: Json,
        release: Json | None,
    ) -> None:
        self._index, self._all_messages = index, all_messages
        self.world = world
        self.uuid = new_uuid()
        self.name: str | None = fields.get("name") and fields["name"][: world.quirks.chat_name_limit]
        self.trigger: Json = fields.get("trigger", {"type": "draft"})
        self.harness: str | None = fields.get("harnessSlug")
        self.agent_uuid: str | None = release["agentUuid"] if release else fields.get("agentUuid")
        self.pinned_release: str | None = fields.get("releaseUuid")
        self.release_uuid: str | None = release["uuid"] if release else None
        self.heartbeat: Json | None = release["heartbeat"] if release else None
        self.evaluator: Json | None = release["evaluator"] if release else None
        self.created_ms = milliseconds(world.now)
        self.position = 0
        self.deleted = False
        self._deleted_at: str | None = None
        self.messages: list[Message] = []
        self._release = release
        self._created = iso(world.now)
        self._opening_credits = world.quirks.chat_creation_credits
        self._replies: list[Message] = []
        self._queue: deque[Message] | None = None
        self._settled_view: Json | None = None
        index.add(self)
        if self._opening_credits:
            world.spend(self._opening_credits)
            world.billed.append(self)

    def charges(self, now: float) -> Iterator[Charge]:
        yield Charge("chat", "", self._opening_credits, "success", self.uuid, agent_uuid=self.agent_uuid)

    @property
    def busy(self) -> bool:
        return bool(self._queue) or (bool(self._replies) and self._replies[-1].finishes > self.world.now)

    def status(self, now: float) -> str | None:
        return self.messages[-1].status(now) if self.messages else None

    def has_status(self, statuses: list[str], now: float) -> bool:
        judged = self.messages if self.world.quirks.statuses_match_any_message else self.messages[-1:]
        return any(message.status(now) in statuses for message in judged)

    def send(self, release: Json, parts: list[Json], kind: str = "message") -> tuple[Message, Message | None]:
        """Bills a question at once. Its reply is None while it waits for an earlier one."""
        world = self.world
        question, reply = Message(self, release, parts, kind), Message(self, release, parts, kind)
        if world.has_credits:
            reply.outcome = AnswerSimulator(world, release).think(
                reply.prompt, schema_of(release["output"]), self._history, is_heartbeat=kind == "heartbeat"
            )
            world.spend(reply.outcome.credits)
            world.billed.append(reply)
        else:
            reply.outcome = NO_CREDITS
        if world.quirks.renames_answered_chats:
            self.rename("An emulated title")
        if self.heartbeat and not self._replies:
            self._schedule_beat(self.heartbeat)
        if kind == "message" or world.quirks.heartbeat_prompt_is_listed:
            self._append(question)
        if not self.busy:
            self._append(reply)
            return question, reply
        self._queue = self._queue or deque()
        self._queue.append(reply)
        world.schedule(self._replies[-1].finishes, self._start_queued)
        return question, None

    def cancel(self, message: Message) -> None:
        now = self.world.now
        if message.finishes > now and message.cancelled == inf:
            message.cancelled, message.finishes = now, now + self.world.quirks.cancel_delay
            self.world.schedule(message.finishes, self._start_queued)

    def rename(self, name: str | None) -> None:
        self._index.rename(self, name)
        self._settled_view = None

    def remove(self, message: Message) -> None:
        self.messages.remove(message)
        del self._all_messages[message.uuid]
        self._changed()

    def delete(self) -> None:
        self.deleted, self._deleted_at, self._settled_view = True, iso(self.world.now), None
        self._index.deleted[self.uuid] = self._index.by_uuid.pop(self.uuid)

    def view(self) -> Json:
        if self._settled_view is not None:
            return self._settled_view
        world = self.world
        last = self.messages[-1].summary(self.messages[-1].status(world.now)) if self.messages else None
        paid = sum(m.outcome.credits for m in self._replies if m.outcome and m.finishes <= world.now)
        view = {
            "uuid": self.uuid,
            "slug": self.uuid[:8],
            "traceUuid": self.uuid,
            "workspaceUuid": world.workspace_uuid,
            "userUuid": world.user_uuid,
            "agentUuid": self.agent_uuid,
            "releaseUuid": self.release_uuid,
            "name": self.name,
            "trigger": self.trigger,
            "heartbeat": self.heartbeat,
            "evaluator": self.evaluator,
            "activeStreamUuid": self._replies[-1].uuid if self.busy else None,
            "creditsUsedCount": 0 if world.quirks.costs_hidden else paid + self._opening_credits,
            "createdAt": self._created,
            "updatedAt": last["updatedAt"] if last else self._created,
            "deletedAt": self._deleted_at,
            "lastMessage": last,
        }
        if self.harness:
            view["harnessSlug"] = self.harness
        if not self.busy:
            self._settled_view = view
        return view

    def _changed(self) -> None:
        self._settled_view = None
        self._index.stir(self)

    def _history(self) -> list[tuple[str, str]]:
        return [("assistant", m.outcome.text) if m.outcome else ("user", m.prompt) for m in self.messages]

    def _append(self, message: Message) -> None:
        now = self.world.now
        # Only the order of `createdAt` links a reply to its question, so no two share a millisecond.
        earliest = (milliseconds(self.messages[-1].created) + 1) / 1000 if self.messages else now
        message.created, message.started, message.finishes = max(now, earliest), now, now
        if message.outcome:
            ends = message.outcome.status in FINAL
            message.finishes = now + message.outcome.latency if ends else inf
            self._replies.append(message)
        self.messages.append(message)
        self._all_messages[message.uuid] = message
        self._changed()

    def _start_queued(self) -> None:
        if self._queue and self._replies[-1].finishes <= self.world.now:
            self._append(self._queue.popleft())
            self.world.schedule(self._replies[-1].finishes, self._start_queued)

    def _schedule_beat(self, heartbeat: Json) -> None:
        self.world.schedule(self.world.now + heartbeat["intervalMinutes"] * 60, lambda: self._beat(heartbeat))

    def _beat(self, heartbeat: Json) -> None:
        world, quirks = self.world, self.world.quirks
        counted = self.messages if quirks.heartbeat_counts == "all" else self._replies
        live = world.deployed.get(self.agent_uuid or "")
        if (
            self._release is None
            or self.agent_uuid not in world.agents
            or len(counted) >= heartbeat["maxMessages"]
            or (self.deleted and not quirks.heartbeat_survives_delete)
            or (live and live["heartbeat"] is None and not quirks.heartbeat_survives_redeploy)
        ):
            return
        if not self.busy:
            prompt = heartbeat["prompt"] or _HEARTBEAT_PROMPT
            self.send(self._release, [{"type": "text", "text": prompt}], "heartbeat")
        self._schedule_beat(heartbeat)
