"""Artifacts, written by a thread of their own so that a slow or absent server costs the work nothing."""

import asyncio
import atexit
import contextlib
import contextvars
import logging
import re
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.settings import get_current_settings
from prefect.utilities.context import get_task_and_flow_run_ids

from cargo_prefect import markup

logger = logging.getLogger("prefect.cargo")

# Between updates that nobody waits for, over the whole process, since Prefect Cloud limits requests.
UPDATE_SECONDS = 10.0
PATIENCE = 3.0
_IDLE_SECONDS = 30.0
# Prefect's server copies an artifact that has a key into an event, so one that quotes answers has none.
_KEYED = ("credits", "plan", "release", "estimate", "progress")

Log = logging.Logger | logging.LoggerAdapter[logging.Logger]
Render = Callable[[], tuple[str, Any]]
"""Gives an artifact's one-line description, as plain text, and its data."""

_awaited: contextvars.ContextVar[set[Artifact]] = contextvars.ContextVar("cargo_artifacts")


class Artifact:
    """One artifact of the current run. Only its newest content is written."""

    def __init__(self, subject: str, topic: str, kind: str = "markdown", *, whole_flow: bool = False) -> None:
        slug = re.sub("[^a-z0-9]+", "-", subject.lower())[:60].strip("-") or "cargo"
        self._key = f"{slug}-{topic}" if topic in _KEYED else None
        self._title = "" if self._key else f"{topic.capitalize()}: {subject}"
        self._topic = topic
        self._kind = kind
        task_run, self.flow_run = get_task_and_flow_run_ids()
        self._task_run = None if whole_flow and self.flow_run else task_run
        self._id: str | None = None
        self.context = contextvars.copy_context()
        self.urgent = True
        """Whether its next write skips the queue of updates, as its first does."""

    def show(self, render: Render, *, wait: bool = True) -> None:
        """Returns at once. With `wait`, the enclosing `delivered()` gives it a moment to arrive."""
        if wait:
            self.urgent = True
            _awaited.get(set()).add(self)
        _writer.post(self, render)

    def write(self, client: SyncPrefectClient, render: Render) -> None:
        description, data = render()
        fields: dict[str, Any] = {"description": markup.card(self._title, description), "data": data}
        # Not through the client's artifact methods, which copy the content into an event too.
        if self._id:
            client.request("PATCH", "/artifacts/{id}", path_params={"id": self._id}, json=fields)
        else:
            runs: dict[str, Any] = {"flow_run_id": self.flow_run, "task_run_id": self._task_run}
            artifact = ArtifactCreate(
                key=self._key, type=self._kind, metadata_={"cargo": self._topic}, **runs, **fields
            )
            self._id = client.request("POST", "/artifacts/", json=artifact.model_dump(mode="json")).json()[
                "id"
            ]


class _ArtifactWriter:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pending: dict[Artifact, Render] = {}
        self._writing: Artifact | None = None
        self._thread: threading.Thread | None = None
        self._next_update = 0.0
        self._answering = True
        """False from a failed or slow write until a good one, so that an outage is waited for only once."""

    def post(self, artifact: Artifact, render: Render) -> None:
        with self._changed:
            is_news = artifact not in self._pending or artifact.urgent
            self._pending[artifact] = render
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._serve, name="cargo-reporting", daemon=True)
                with contextlib.suppress(RuntimeError):  # No thread can be had; the next post tries again.
                    self._thread.start()
            elif is_news:
                self._changed.notify_all()

    def wait(self, is_wanted: Callable[[Artifact], bool]) -> None:
        """Write the wanted artifacts now, and wait for that up to `PATIENCE` seconds."""
        with self._changed:
            wanted = {
                artifact for artifact in (*self._pending, self._writing) if artifact and is_wanted(artifact)
            }
            for artifact in wanted & self._pending.keys():
                artifact.urgent = True
            self._changed.notify_all()
            if not self._changed.wait_for(
                lambda: not self._answering or wanted.isdisjoint([*self._pending, self._writing]), PATIENCE
            ):
                self._answering = False

    def finish(self) -> None:
        """Write all that is queued as the process ends, even to a server that was slow."""
        self._answering = True
        self.wait(lambda artifact: True)

    def _next(self) -> tuple[Artifact, Render] | None:
        with self._changed:
            self._writing = None
            self._changed.notify_all()
            while self._pending or self._changed.wait_for(lambda: self._pending, _IDLE_SECONDS):
                artifact = max(
                    self._pending, key=lambda artifact: artifact.urgent
                )  # Or else the longest waiting.
                if (early := self._next_update - time.monotonic()) <= 0 or artifact.urgent:
                    self._writing, artifact.urgent = artifact, False
                    self._next_update = time.monotonic() + UPDATE_SECONDS
                    return artifact, self._pending.pop(artifact)
                self._changed.wait(early)
            self._thread = None
            return None

    def _serve(self) -> None:
        clients: dict[str, SyncPrefectClient] = {}

        def write(artifact: Artifact, render: Render) -> None:
            address = str(get_current_settings().api.url)
            if address not in clients:
                client = get_client(sync_client=True, httpx_settings={"timeout": 10})
                clients[address] = stack.enter_context(client)
            artifact.write(clients[address], render)

        with contextlib.ExitStack() as stack:
            while job := self._next():
                try:
                    job[0].context.run(write, *job)
                    self._answering = True
                except Exception as error:
                    level = logging.WARNING if self._answering else logging.DEBUG
                    logger.log(level, "Could not write an artifact (%s).", type(error).__name__)
                    self._answering = False


_writer = _ArtifactWriter()
atexit.register(_writer.finish)


def flush(flow_run: UUID | None = None) -> None:
    """Write the queued updates of one flow run's artifacts, or of all."""
    _writer.wait(lambda artifact: flow_run in (None, artifact.flow_run))


@contextlib.asynccontextmanager
async def delivered() -> AsyncIterator[None]:
    """Once the work inside is over, give its artifacts up to `PATIENCE` seconds to reach the server."""
    artifacts: set[Artifact] = set()
    token = _awaited.set(artifacts)
    try:
        yield
    finally:
        _awaited.reset(token)
        if artifacts:
            await asyncio.to_thread(_writer.wait, artifacts.__contains__)
