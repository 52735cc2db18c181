"""The emulated workspace: its settings, clock, entities and ledger."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, islice
from math import inf
from random import Random
from threading import RLock
from typing import Any, Protocol

from .answers import Responder
from .faults import ArmedFault, RateLimit, SlidingRateLimit
from .packs import PackFaults, items_in
from .quirks import Quirks

Json = dict[str, Any]

# Ids come from their own generator: seeding the global one must not make two workspaces alike.
_IDS = Random()


def new_uuid() -> str:
    digits = f"{_IDS.getrandbits(120):030x}"
    return f"{digits[:8]}-{digits[8:12]}-4{digits[12:15]}-a{digits[15:18]}-{digits[18:]}"


@lru_cache(maxsize=4096)
def _iso_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def milliseconds(moment: float) -> int:
    return round(moment * 1000)


def iso(moment: float) -> str:
    second, rest = divmod(milliseconds(moment), 1000)
    return f"{_iso_second(second)}.{rest:03}Z"


class Refusal(Exception):
    """An error reply."""

    def __init__(self, status: int, reason: str | None = None, message: str | None = None) -> None:
        super().__init__(status, reason, message)
        self.status, self.reason, self.message = status, reason, message


def find[T](entities: Mapping[str, T], key: str, noun: str) -> T:
    if key not in entities:
        raise Refusal(404, f"{noun}NotFound")
    return entities[key]


@dataclass(frozen=True, slots=True)
class Charge:
    """One billed message, heartbeat or batch record.

    Attributes:
        kind: What was billed, such as "message".
        prompt: The text that the agent was sent.
        credits: What it cost.
        status: Where the answer stands, such as "success".
        chat_uuid: Its chat, unless it is a batch record.
        batch_uuid: Its batch, if it is a batch record.
        agent_uuid: The agent that was asked.
        release_uuid: The release that answered.
    """

    kind: str
    prompt: str
    credits: float
    status: str
    chat_uuid: str | None = None
    batch_uuid: str | None = None
    agent_uuid: str | None = None
    release_uuid: str | None = None

    @property
    def prompts(self) -> list[str]:
        """Those of its rows: several if it was a pack."""
        return [item["prompt"] for item in items_in(self.prompt)] or [self.prompt]


class Billed(Protocol):
    def charges(self, now: float) -> Iterable[Charge]: ...


@dataclass(slots=True)
class RequestRecord:
    """One request that reached the emulator.

    Attributes:
        route: Its method and the pattern of its path, such as "GET ai/messages/{uuid}".
        path: Its actual path.
        query: Its query. The names of arrays have no `[]`.
        body: Its JSON body, with only the first five of a batch's records.
        time: When it arrived, on the emulator's clock.
        authorized: Whether it had an `Authorization` header.
        status: What the client was sent, or 0 for no reply.
    """

    route: str
    path: str
    query: Json
    body: Any
    time: float
    authorized: bool
    status: int = 0


@dataclass
class Settings:
    responder: Responder | None = None
    latency: float = 0.0
    latency_sigma: float = 0.0
    round_trip: float = 0.0
    indexing_delay: float = 0.0
    credits: float = 1e6
    """The remaining balance."""
    credits_per_answer: float | None = None
    rate_limit: float | None = None
    sliding_rate_limit: bool = False
    quirks: Quirks = field(default_factory=Quirks.from_env)
    pack_faults: PackFaults = field(default_factory=PackFaults)
    seed: int = 0


class World:
    """All state but chats and batches, which build on it. Hold `lock` and call `tick` before touching it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lock = RLock()
        self.random = Random(settings.seed)
        self.token = f"emulator-{new_uuid()}"
        self.token_revoked = False
        self.workspace_uuid = new_uuid()
        self.user_uuid = new_uuid()
        self.subscription_uuid = new_uuid()
        self.workflow_uuid = new_uuid()
        self.library_uuid = new_uuid()
        self.download_url = ""

        self.epoch = time.time() - time.monotonic()
        self.now = self.born = self.clock()
        self.was_advanced = False
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._event_order = count()

        self.connectors: dict[str, Json] = {}
        self.templates: dict[str, Json] = {}
        self.agents: dict[str, Json] = {}
        self.releases: dict[str, Json] = {}
        self.drafts: dict[str, Json] = {}
        self.deployed: dict[str, Json] = {}
        self.folders: dict[str, Json] = {}
        self.libraries: dict[str, Json] = {}
        self.files: dict[str, StoredFile] = {}
        self.paths: dict[str, StoredFile] = {}
        self.downloads: dict[str, tuple[str, Callable[[], bytes]]] = {}
        self.mcp_servers: dict[str, Json] = {}
        self.memories: dict[str, Json] = {}
        self.votes: dict[str, Json] = {}
        self.documents: dict[str, list[Json]] = {}

        self.billed: list[Billed] = []
        self.spent = 0.0
        self.faults: list[ArmedFault] = []
        self.rate_limit = RateLimit()
        self.sliding_rate_limit = SlidingRateLimit()
        self.requests: list[RequestRecord] = []
        self.writes: list[str] = []

    @property
    def quirks(self) -> Quirks:
        return self.settings.quirks

    def clock(self) -> float:
        return self.epoch + time.monotonic()

    def schedule(self, moment: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (moment, next(self._event_order), action))

    def tick(self) -> None:
        """Catches up with the clock. Whatever fell due runs in order, with `now` at its own moment."""
        now = self.clock()
        while self._events and self._events[0][0] <= now:
            moment, _, action = heapq.heappop(self._events)
            self.now = max(self.now, moment)
            action()
        self.now = max(self.now, now)

    @property
    def has_credits(self) -> bool:
        return self.settings.credits > 1e-9

    def spend(self, credits: float) -> None:
        self.settings.credits -= credits
        self.spent += credits

    def entity(self, **fields: Any) -> Json:
        """A new entity, with the fields that nearly all of them have."""
        now = iso(self.now)
        common = {"uuid": new_uuid(), "workspaceUuid": self.workspace_uuid}
        return common | fields | {"createdAt": now, "updatedAt": now, "deletedAt": None}

    def update(self, entity: Json, changes: Json) -> Json:
        entity.update(changes, updatedAt=iso(self.now))
        return entity

    def check_folder(self, uuid: str | None, kind: str) -> None:
        if uuid is not None and find(self.folders, uuid, "folder")["kind"] != kind:
            raise Refusal(404, "folderNotFound")

    def ordered[T](self, oldest_first: list[T]) -> Iterator[T]:
        return reversed(oldest_first) if self.quirks.newest_first else iter(oldest_first)

    def page[T](self, items: Iterable[T], query: Json) -> list[T]:
        cap, offset = self.quirks.page_cap, 0 if self.quirks.ignores_offset else query.get("offset", 0)
        return list(islice(items, offset, offset + min(query.get("limit", cap), cap)))


def folder_lineage(world: World, folder_uuid: str | None) -> Iterator[str]:
    while folder_uuid is not None:
        yield folder_uuid
        folder_uuid = world.folders[folder_uuid]["parentUuid"]


@dataclass
class StoredFile:
    fields: Json
    content: bytes = b""
    indexed_at: float = inf

    def ancestors(self, world: World) -> Iterator[str]:
        return folder_lineage(world, self.fields["folderUuid"])

    def path(self, world: World) -> str:
        folders = [world.folders[uuid]["name"] for uuid in self.ancestors(world)]
        return "/".join([*reversed(folders), self.fields["name"]])

    def view(self, world: World) -> Json:
        indexed = world.now >= self.indexed_at
        withheld = {"openAiFileId": None} if world.quirks.file_id_only_once_indexed and not indexed else {}
        return self.fields | withheld | {"isIndexedInOpenAiVectorStore": indexed}


def matching(entities: Iterable[Json], query: Json, *keys: str) -> list[Json]:
    """The entities that equal `query` on whichever of `keys` it has."""
    return [each for each in entities if all(each.get(key) == query[key] for key in keys if key in query)]
