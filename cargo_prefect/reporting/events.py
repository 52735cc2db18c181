"""Events for automations. They carry names, ids and numbers, and never a record or an answer."""

from collections.abc import Sequence
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from prefect import get_client
from prefect.events import Event, emit_event
from prefect.events.clients import get_events_client
from prefect.events.filters import EventFilter, EventIDFilter
from prefect.events.related import related_resources_from_run_context

from cargo_prefect.reporting.cards import logger
from cargo_prefect.reporting.markup import plain

_PAGE = 50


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
            ids = EventIDFilter(id=[event.id for event in page])
            known = {event.id for event in (await client.read_events(EventFilter(id=ids), _PAGE)).events}
            related = await related_resources_from_run_context(client)
        async with get_events_client(checkpoint_every=1) as stream:
            for event in page:
                if event.id not in known:
                    await stream.emit(event.model_copy(update={"related": related}))
