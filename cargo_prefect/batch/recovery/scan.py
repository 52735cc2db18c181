"""Reading a job's runs and attempts back from the names of its chats and the records of its batches."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from cargo_prefect.api.base import payload
from cargo_prefect.api.batches import Batch
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import NotFoundError, UnavailableError
from cargo_prefect.api.polling import Polling, search_pause
from cargo_prefect.batch.attempt import Attempt, Phase, RunIdentity
from cargo_prefect.batch.definition import salt_for
from cargo_prefect.batch.keys import keyer, keys_in_pack, pack_key
from cargo_prefect.batch.names import BatchName, LeaseName, Names, PackName
from cargo_prefect.batch.routes import batch_results
from cargo_prefect.chat.pack import item_output, prompts_in_pack
from cargo_prefect.chat.post import opening_exchange
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.wait import DEFAULT_TIMEOUT


def just_before(moment: float | None) -> datetime | None:
    """A value for `createdAfter`, since it is not known whether that includes its own millisecond."""
    return None if moment is None else datetime.fromtimestamp(moment - 0.002, UTC)


@dataclass
class FoundLease:
    """A run's lease as Cargo shows it."""

    run: str
    chat: Chat
    name: LeaseName

    @property
    def identity(self) -> RunIdentity:
        chat = self.chat
        return RunIdentity(
            self.run, self.name.scope, chat.agent_uuid or "", chat.release_uuid, self.name.salt
        )

    @property
    def order(self) -> tuple[datetime, str]:
        """Of two runs that start together, the later in this order gives way."""
        return self.chat.created_at, self.run


@dataclass
class ChatScan:
    """What some of a job's chats show. Times are on Cargo's clock."""

    leases: dict[str, FoundLease] = field(default_factory=dict)
    messages: defaultdict[str, list[tuple[bytes, str, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """By run: the key, uuid and creation time of each chat that has a message."""
    packs: defaultdict[str, list[tuple[PackName, str, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """The same for packs."""
    unreadable: set[str] = field(default_factory=set)
    """The runs with a pack whose message does not show the rows that it was named for."""
    batches: dict[str, BatchName] = field(default_factory=dict)
    unfinished: set[str] = field(default_factory=set)
    """The chats whose message is still being answered."""
    active_at: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    async def attempts(self, client: CargoClient, sender: RunIdentity) -> list[Attempt]:
        """A run's messages. Each pack takes a request, since only its text says which rows it holds."""

        def found(keys: list[bytes], chat: str, at: float, who: RunIdentity = sender) -> Attempt:
            return Attempt(chat, "chat", keys, who, at, Phase.SENT, chat=chat, sent_at=at, adopted=True)

        attempts = [found([key], chat, at) for key, chat, at in self.messages[sender.id]]
        packs = self.packs[sender.id]
        contents = await asyncio.gather(*(_keys_of_pack(client, name, chat) for name, chat, _ in packs))
        for (name, chat, at), keys in zip(packs, contents, strict=True):
            if pack_key(keys) == name.key:
                attempts.append(replace(found(keys, chat, at, replace(sender, salt=name.salt)), packs=[keys]))
            else:
                self.unreadable.add(sender.id)
        return attempts


async def _keys_of_pack(client: CargoClient, name: PackName, chat: str) -> list[bytes]:
    with contextlib.suppress(NotFoundError):
        if exchange := opening_exchange(await client.list_messages(chat)):
            return keys_in_pack(exchange.question.text, name.salt, name.prefix)
    return []


async def markers_after(client: CargoClient, names: Names, moment: float | None) -> list[Chat]:
    """The markers that runs have left since a time, oldest first."""
    markers = await client.list_chats(name=names.marker, created_after=just_before(moment))
    return [marker for marker in markers if marker.created_at.timestamp() > (moment or 0)]


async def has_marker_after(client: CargoClient, names: Names, moment: float | None) -> bool:
    async for marker in client.iter_chats(payload(name=names.marker, created_after=just_before(moment))):
        if marker.created_at.timestamp() > (moment or 0):
            return True
    return False


def scan_starts(markers: list[Chat], more: Iterable[tuple[str, float]] = ()) -> dict[str, float]:
    """For each agent, the earliest time of these markers and of `more`.

    Nothing older than its markers counts, which is how deleting them makes a job be forgotten.
    """
    starts = [*((marker.agent_uuid or "", marker.created_at.timestamp()) for marker in markers), *more]
    return {agent: start for agent, start in sorted(starts, reverse=True) if agent and start > 0}


async def scan_chats(
    client: CargoClient, names: Names, since: Mapping[str, float], skipping: Collection[str]
) -> ChatScan:
    """Read the job's chats among those that each agent has had since its time, apart from some runs'."""
    scan = ChatScan()
    for agent, start in since.items():
        async for chat in client.iter_chats(payload(agent_uuid=agent, created_after=just_before(start))):
            named, created = names.parse(chat.name), chat.created_at.timestamp()
            if not named or named[0] in skipping or created < start:
                continue
            run, what = named
            if isinstance(what, LeaseName):
                if run not in scan.leases or what.is_reported:  # Format 1 could leave a twin.
                    scan.leases[run] = FoundLease(run, chat, what)
            elif isinstance(what, BatchName):
                scan.batches[what.uuid] = what
            elif last := chat.last_message:
                if isinstance(what, PackName):
                    scan.packs[run].append((what, chat.uuid, created))
                else:
                    scan.messages[run].append((what, chat.uuid, created))
                created = (last.finished_at or last.created_at).timestamp()
                if not last.is_final:
                    scan.unfinished.add(chat.uuid)
                    created = min(client.now(), created + DEFAULT_TIMEOUT)
            scan.active_at[run] = max(scan.active_at[run], created)
    return scan


@dataclass
class BatchScan:
    """Finds the batches of some runs among those of their agent."""

    client: CargoClient
    senders: Mapping[str, RunIdentity]
    noted: Mapping[str, BatchName]
    generations: Mapping[str, str]
    """By run. With a record's schema, it gives the salt of a format 1 run."""
    patience: float
    """How long to wait for a running batch that does not show whose it is, or what it holds."""
    passed_over: list[str] = field(default_factory=list)
    """Such batches, if there is no patience."""
    unfinished: set[str] = field(default_factory=set)
    """The attempts whose batch is still running."""

    async def attempts(self, agent: str, since: float, until: float) -> list[Attempt]:
        batches = await batch_results.recent_batches(self.client, agent, since)
        in_time = (batch for batch in batches if batch.created_at.timestamp() <= until)
        return [attempt for batch in in_time if (attempt := await self._attempt(batch))]

    async def _attempt(self, batch: Batch) -> Attempt | None:
        async for waited in Polling(self.patience, search_pause):
            batch = await self.client.get_batch(batch.uuid) if waited > 0.1 else batch
            if noted := self.noted.get(batch.uuid):
                name, contents = noted.attempt, noted.contents
            else:
                nonce = (await batch_results.sample_record(self.client, batch)).get(
                    batch_results.NONCE_COLUMN
                )
                name, _, contents = str(nonce or "").partition(":")
            if (sender := self.senders.get(name.partition("-")[0])) is None:
                if name or batch.is_final:
                    return None
                continue
            size, prefix = batch_results.read_contents(contents)
            expected = batch.runs_count if batch.is_final or not size else size
            prompts = await batch_results.read_prompts(self.client, batch, expected)
            if batch.is_final or (size and len(prompts) >= expected):
                self.unfinished.update([] if batch.is_final else [name])
                sender = replace(sender, salt=sender.salt or await self._format_1_salt(batch, sender))
                return _found_batch(name, batch, sender, prompts, prefix)
        if self.patience:
            raise UnavailableError(
                f"{hidden_batch(batch.uuid)} Nothing was sent. Run the job again once it has ended."
            )
        self.passed_over.append(batch.uuid)
        return None

    async def _format_1_salt(self, batch: Batch, sender: RunIdentity) -> str:
        return salt_for(
            self.generations[sender.id], await schema_of_batch(self.client, batch, sender.release)
        )


def _found_batch(
    name: str, batch: Batch, sender: RunIdentity, texts: set[str], prefix: bytes | None
) -> Attempt:
    salt, at, packs = sender.salt or "", batch.created_at.timestamp(), None
    if prefix is None:
        keys = list(map(keyer(salt), texts))
    else:
        packs = [keys for text in texts if (keys := keys_in_pack(text, salt, prefix))]
        keys = [key for pack in packs for key in pack]
    return Attempt(
        name, "server", keys, sender, at, Phase.SENT, None, batch.uuid, at, adopted=True, packs=packs
    )


def hidden_batch(uuid: str) -> str:
    return f"Batch {uuid} may be this job's, but does not show its records while it runs."


async def schema_of_batch(client: CargoClient, batch: Batch, release: str | None) -> OutputSchema | None:
    """The schema that a batch's records were answered under: their own, or else their release's."""
    record = await batch_results.first_input(client, batch)
    output = record.get("output")
    if prompts_in_pack(str(record.get("prompt"))):
        output = item_output(output) or output
    if not output and release:
        # With its agent gone the keys come out otherwise, which is noticed as an edit would be.
        with contextlib.suppress(NotFoundError):
            output = (await client.get_release(release)).output
    return OutputSchema.of_output(output)
