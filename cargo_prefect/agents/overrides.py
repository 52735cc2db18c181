"""Trying a release that is not live, by sending its settings with each message."""

from cargo_prefect.agents.spec import OUTPUT_SLUG
from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.prompts import render
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.scratch import message_settings, without_writes


async def settings_to_test(
    client: CargoClient, wanted: JSON, schema: OutputSchema | None, *, may_write: bool
) -> JSON:
    """A release that is not live, as a message's overrides."""
    settings = as_overrides(wanted, schema, may_write)
    if not may_write and "{{" in wanted.get("systemPrompt", ""):  # It may refer to what has been taken away.
        settings["systemPrompt"] = await render(client, wanted["systemPrompt"], wanted)
    return settings


def as_overrides(wanted: JSON, schema: OutputSchema | None, may_write: bool) -> JSON:
    """The same before its system prompt is rendered, which may give other text each day."""
    settings = message_settings(wanted) | ({"output": schema.output} if schema else {})
    resources = [resource for resource in wanted["resources"] if resource["slug"] != OUTPUT_SLUG]
    return settings if may_write else without_writes(settings | {"resources": resources})
