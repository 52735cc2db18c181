"""Events for automations. They carry names, ids and numbers, and never a record or an answer."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import NAMESPACE_URL, UUID, uuid5

import httpx
from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.events import Event, emit_event
from prefect.events.clients import get_events_client
from prefect.events.filters import EventFilter, EventIDFilter, EventOccurredFilter
from prefect.events.related import related_resources_from_run_context

from cargo_prefect.markup import plain
from cargo_prefect.reporting.artifacts import logger

_PAGE = 50
# Prefect's default is 180 days, and Prefect Cloud refuses more than 14.
_LOOK_BACK = timedelta(days=7)


def _resource(kind: str, name: str) -> dict[str, str]:
    return {"prefect.resource.id": f"cargo.{kind}.{plain(name)}", "prefect.resource.name": plain(name)}


def emit(event: str, kind: str, name: str, **payload: Any) -> None:
    """Queue `cargo.<event>` about the resource `cargo.<kind>.<name>`."""
    try:
        emit_event(f"cargo.{event}", _resource(kind, name), payload=payload)
    except Exception as error:
        logger.warning("Could not emit the event cargo.%s (%s).", event, type(error).__name__)


def unique(event: str, kind: str, name: str, identity: str, **payload: Any) -> Event:
    """An event that has the same id whenever it is made for the same `identity`."""
    fields = {"event": f"cargo.{event}", "resource": _resource(kind, name), "payload": payload}
    return Event.model_validate({**fields, "id": uuid5(NAMESPACE_URL, f"cargo.{event} {identity}")})


async def deliver(events: Sequence[Event]) -> None:
    """Send those of the events that Prefect does not have yet, and raise unless it has received them."""
    for start in range(0, len(events), _PAGE):
        page = events[start : start + _PAGE]
        async with get_client() as client:
            known = await _already_sent(client, page)
            related = await related_resources_from_run_context(client)
        async with get_events_client(checkpoint_every=1) as stream:
            for event in page:
                if event.id not in known:
                    await stream.emit(event.model_copy(update={"related": related}))


async def _already_sent(client: PrefectClient, events: Sequence[Event]) -> set[UUID]:
    """The ids of those that Prefect has. If it will not say, a repeated event is better than a lost one."""
    recent = EventOccurredFilter.model_validate({"since": datetime.now(UTC) - _LOOK_BACK})
    wanted = EventFilter(id=EventIDFilter(id=[event.id for event in events]), occurred=recent)
    try:
        return {event.id for event in (await client.read_events(wanted, _PAGE)).events}
    except httpx.HTTPStatusError as error:
        logger.warning(
            "Could not look up earlier events (%s), so some may repeat.", error.response.status_code
        )
        return set()
