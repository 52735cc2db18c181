"""Whether an agent may be sent packs, and how much its model allows in one."""

import contextlib
import json
from typing import Any, NamedTuple

from cargo_prefect.api.agents import Agent
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError, NotFoundError, PermissionDeniedError
from cargo_prefect.api.releases import Release
from cargo_prefect.batch.options import Packing
from cargo_prefect.batch.packing.agreement import Agreement
from cargo_prefect.chat.pack import ANSWER_CHARACTERS, ITEM_CHARACTERS
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.scratch import harness_of, message_settings, taken_away, without_writes

# For a model whose limits Cargo does not show.
_CONTEXT_TOKENS, _OUTPUT_TOKENS = 100_000, 4000
_MOST_CHARACTERS = 200_000
# A token of JSON has about four characters, and half of the tokens are left for reasoning.
_CHARACTERS_PER_OUTPUT_TOKEN = 2
# What is expected of text and lists that the schema does not bound.
_TEXT_CHARACTERS, _LIST_ITEMS = 300, 4
_LISTS = {
    "actions": "actions",
    "mcpClients": "MCP servers",
    "resources": "resources",
    "capabilities": "capabilities",
}


class Limits(NamedTuple):
    """What one pack may hold."""

    rows: int
    characters: int
    """Of its prompts."""
    price: float | None = None
    """The model's credits for 1,000 tokens, if Cargo shows them."""


def why_not_packable(packing: Packing, agent: Agent, schema: OutputSchema | None) -> str | None:
    """What keeps an agent's rows from being packed, with the remedy. None if nothing does."""
    if schema is None:
        return "a pack's answers need a schema. Give output_schema, or give the agent one."
    fields = agent.live_release().to_json()
    ways = [_LISTS[key] for key in taken_away(fields, without_writes(message_settings(fields)))]
    if ways := ways + ["coding harness"] * bool(harness_of(fields)):
        return (
            f"agent {agent.name!r} can write through its {' and '.join(ways)}, and one row's text could "
            "make it act on another's. Use an agent that only reads."
        )
    if packing.min_agreement and not Agreement(packing, schema).can_compare:
        return (
            "the schema has no enum or boolean field by which to compare packed answers with single ones. "
            "Give Packing an `agrees` function, or set min_agreement to 0 to skip the audit."
        )
    return None


async def find_limits(
    client: CargoClient, release: Release, schema: OutputSchema, size: int, prompt_characters: float
) -> Limits:
    """`size`, or as many usual prompts and answers as fit the model if that is fewer."""
    context, output, price = _CONTEXT_TOKENS, _OUTPUT_TOKENS, None
    with contextlib.suppress(InputError, NotFoundError, PermissionDeniedError):
        model = await client.find_model(
            release.language_model_slug or "", connector_uuid=release.connector_uuid
        )
        context, output = model.context_window_tokens_limit or context, model.output_tokens_limit or output
        price = model.price
    # In some scripts each character is a token.
    characters = min(_MOST_CHARACTERS, max(context - output, context // 2) - len(release.system_prompt or ""))
    answer = expected_length(schema.output["jsonSchema"]) + ANSWER_CHARACTERS
    fitting = min(
        characters / (prompt_characters + ITEM_CHARACTERS), _CHARACTERS_PER_OUTPUT_TOKEN * output / answer
    )
    return Limits(max(1, min(size, int(fitting))), characters, price)


def expected_length(schema: Any) -> int:
    """How many characters a long answer to a closed schema has."""
    if not isinstance(schema, dict):
        return _TEXT_CHARACTERS
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return max(len(json.dumps(choice)) for choice in choices)
    if branches := schema.get("anyOf"):
        return max(map(expected_length, branches))
    if fields := schema.get("properties"):
        return sum(len(name) + 6 + expected_length(field) for name, field in fields.items())
    if "items" in schema:
        count = max(schema.get("minItems", 0), min(schema.get("maxItems", _LIST_ITEMS), _LIST_ITEMS))
        return int(2 + count * (2 + expected_length(schema["items"])))
    if schema.get("type") in ("integer", "number", "boolean", "null"):
        return 8
    return int(
        max(schema.get("minLength", 0), min(schema.get("maxLength", _TEXT_CHARACTERS), _TEXT_CHARACTERS))
    )
