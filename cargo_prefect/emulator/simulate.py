"""Turns a prompt into its outcome: the answer, how long it takes and what it costs."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from random import Random
from typing import Any

from pydantic_core import from_json, to_json

from . import packs
from .answers import Answer, Question, answer_latency, default_answer
from .catalog import MODELS, OUTPUT_TOKENS, PACKAGE_TOKENS, uses_own_key
from .strict_schema import strict_mode_error
from .world import Json, Refusal, World, find, new_uuid

TOOL_CREDITS = 0.1
"""What an agent that has actions spends on them in each answer, beside the model."""

_TOKENS_PER_LATENCY = 200
"""A pack's reply takes the median latency once more for each so many tokens."""

_log = logging.getLogger(__name__)
_DEFAULT = Answer()


@dataclass(frozen=True, slots=True)
class SimulatedAnswer:
    status: str
    text: str = ""
    data: Any = None
    error: str | None = None
    latency: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    model_credits: float = 0.0
    tool_credits: float = 0.0

    @property
    def credits(self) -> float:
        return self.model_credits + self.tool_credits


NO_CREDITS = SimulatedAnswer("error", error="Not enough credits (notEnoughCredits).")


def schema_of(output: Json | None) -> Json | None:
    return output.get("jsonSchema") if output else None


def check_output(world: World, output: Json | None) -> None:
    if not world.quirks.accepts_schema_refs and b'"$ref":"' in to_json(output):
        raise Refusal(400, message="output.jsonSchema: $ref is not supported.")


def answering_release(world: World, agent_uuid: str | None, release_uuid: str | None) -> Json:
    """The release that was asked for, or else the agent's deployed one."""
    if agent_uuid is not None:
        find(world.agents, agent_uuid, "agent")
    if release_uuid is None:
        release = find(world.deployed, agent_uuid or "", "release")
    else:
        release = find(world.releases, release_uuid, "release")
    retired = release["status"] == "archived" and not world.quirks.archived_releases_answer
    if retired or agent_uuid not in (None, release["agentUuid"]):
        raise Refusal(404, "releaseNotFound")
    return release


def served_by(world: World, release: Json) -> Json:
    """The release that really answers."""
    return release | {"uuid": new_uuid()} if world.quirks.replies_from_other_release else release


class AnswerSimulator:
    """One release's settings, ready to answer any number of prompts."""

    def __init__(self, world: World, release: Json) -> None:
        self._world, self._release = world, release
        self._last_checked: tuple[Json | None, str | None] = (None, None)

    @cached_property
    def _knowledge(self) -> dict[str, bytes]:
        items = [item for resource in self._release["resources"] for item in resource.get("items", ())]
        attached = {item.get("fileUuid") or item.get("folderUuid") for item in items}
        return {
            file.fields["name"]: file.content
            for uuid, file in self._world.files.items()
            if uuid in attached or not attached.isdisjoint(file.ancestors(self._world))
        }

    def think(
        self,
        prompt: str,
        schema: Json | None,
        history: Callable[[], list[tuple[str, str]]] = list,
        *,
        is_heartbeat: bool = False,
    ) -> SimulatedAnswer:
        release = self._release
        if refusal := self._schema_error(schema):
            return SimulatedAnswer("error", error=refusal, latency=self._latency(prompt))
        try:
            if (row_schema := packs.item_schema(schema)) and (items := packs.items_in(prompt)):
                answer = self._respond_to_pack(prompt, items, row_schema)
            else:
                answer = self._respond(prompt, schema, history, is_heartbeat)
            text, data = answer.text, answer.data
            if text is None and data is None and answer.error is None:
                made = default_answer(prompt, schema)
                text, data = (made, None) if schema is None else (to_json(made).decode(), made)
            elif text is None:
                text = "" if data is None else json.dumps(data, ensure_ascii=False)
        except Exception as error:
            _log.exception("The emulator could not make an answer.")
            answer, text, data = Answer(error=f"The emulator could not make an answer: {error!r}"), "", None
        tokens_in = (len(release["systemPrompt"]) + len(prompt)) // 4 + 1
        tokens_out = len(text) // 4 + 1
        credits = self._model_credits(answer, tokens_in + tokens_out)
        latency = self._latency(prompt) if answer.latency is None else answer.latency
        status = answer.status or ("success" if answer.error is None else "error")
        tools = TOOL_CREDITS if release["actions"] else 0.0
        return SimulatedAnswer(
            status, text, data, answer.error, latency, tokens_in, tokens_out, credits, tools
        )

    def _schema_error(self, schema: Json | None) -> str | None:
        if schema is None or not self._world.quirks.strict_schemas:
            return None
        if self._release["integrationSlug"] != "openAi":
            return None
        # A batch's records nearly always share one schema.
        if schema != self._last_checked[0]:
            self._last_checked = (schema, strict_mode_error(schema))
        return self._last_checked[1]

    def _latency(self, prompt: str) -> float:
        settings = self._world.settings
        return answer_latency(prompt, settings.latency, settings.latency_sigma, settings.seed)

    def _model_credits(self, answer: Answer, tokens: int) -> float:
        world = self._world
        if uses_own_key(world, self._release):
            return 0.0
        fixed = world.settings.credits_per_answer if answer.credits is None else answer.credits
        if fixed is not None:
            return fixed
        packages = tokens / PACKAGE_TOKENS
        price = MODELS[self._release["languageModelSlug"]].price
        return price * (packages if world.quirks.exact_tokens else ceil(packages))

    def _respond_to_pack(self, prompt: str, items: list[dict[str, str]], schema: Json) -> Answer:
        """Ask the responder about each row. A row that fails makes the whole message fail."""
        settings = self._world.settings
        said = [self._respond(item["prompt"], schema, list, False, len(items)) for item in items]
        costs = [answer.credits for answer in said if answer.credits is not None]
        credits = sum(costs) if costs else None
        if failure := next(
            (each for each in said if each.error or each.status not in (None, "success")), None
        ):
            return replace(failure, text="", data=None, credits=credits)
        values = [
            (item["id"], _value(answer, item["prompt"], schema))
            for item, answer in zip(items, said, strict=True)
        ]
        text = packs.reply_text(values, schema, settings.pack_faults, Random(f"{settings.seed} {prompt}"))
        text = text[: 4 * OUTPUT_TOKENS]
        slowest = max(
            (each.latency for each in said if each.latency is not None), default=self._latency(prompt)
        )
        writing = settings.latency * len(text) / 4 / _TOKENS_PER_LATENCY
        return Answer(text=text, latency=slowest + writing, credits=credits)

    def _respond(
        self,
        prompt: str,
        schema: Json | None,
        history: Callable[[], list[tuple[str, str]]],
        is_heartbeat: bool,
        pack_size: int = 1,
    ) -> Answer:
        world, release = self._world, self._release
        if world.settings.responder is None:
            return _DEFAULT
        question = Question(
            prompt=prompt,
            schema=schema,
            system_prompt=release["systemPrompt"],
            model=release["languageModelSlug"],
            agent_name=world.agents.get(release["agentUuid"], {}).get("name", ""),
            knowledge=self._knowledge,
            history=history(),
            is_heartbeat=is_heartbeat,
            pack_size=pack_size,
            actions=[each["slug"] for each in release["actions"]],
            resources=[each["slug"] for each in release["resources"]],
            capabilities=[each["slug"] for each in release["capabilities"]],
            mcp_clients=[each["name"] for each in release["mcpClients"]],
        )
        said = world.settings.responder(question)
        if isinstance(said, Answer):
            return said
        return Answer(text=said) if isinstance(said, str) else Answer(data=said)


def _value(answer: Answer, prompt: str, schema: Json) -> Any:
    """What stands for a row's answer in its pack's reply. Text that is not JSON stays a string."""
    if answer.text is None:
        return default_answer(prompt, schema) if answer.data is None else answer.data
    try:
        return from_json(answer.text)
    except ValueError:
        return answer.text
