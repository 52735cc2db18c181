"""What the leases on Cargo say of other runs: which may still send, and which began first."""

import contextlib
import math

from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import NotFoundError
from cargo_prefect.api.polling import Polling, poll_until
from cargo_prefect.batch.journal.async_journal import AsyncJournal
from cargo_prefect.batch.journal.exchange import Exchange, Knowledge
from cargo_prefect.batch.journal.worker import BEAT_SECONDS
from cargo_prefect.batch.names import LeaseName, Names
from cargo_prefect.batch.options import CLOCK_MARGIN
from cargo_prefect.batch.recovery import lease as leases
from cargo_prefect.batch.recovery.scan import ChatScan, FoundLease, markers_after, scan_chats, scan_starts

_TIME_TO_WITHDRAW = 10.0
_TIME_TO_BEAT = 4 * BEAT_SECONDS


class OtherRuns:
    """The leases that one journal has seen, of runs whose work it may not have in full."""

    def __init__(
        self, client: CargoClient, journal: AsyncJournal, exchange: Exchange, names: Names, settle: float
    ) -> None:
        self._client, self._journal, self._exchange, self._names = client, journal, exchange, names
        self._settle = settle
        self.leases: dict[str, FoundLease] = {}
        self.active_at: dict[str, float] = {}
        """On Cargo's clock."""
        self.over: set[str] = set()
        """Those that were seen to be over. Only a scan that begins after that holds all of their work."""
        self.went_on: set[str] = set()
        """Runs of this journal that did more than it knows of, as it is a restored copy."""
        self._scanned_at = 0.0

    def is_foreign(self, run: str, known: Knowledge) -> bool:
        return run not in known.complete and (run not in known.ours or run in self.went_on)

    def may_have_sent_more(self, run: str, known: Knowledge) -> bool:
        """Whether a run must be over before Cargo is sure to show all that the journal lacks of it."""
        return self.is_foreign(run, known) or run in known.unconfirmed

    async def await_beats(self) -> Knowledge:
        """What the journal knows, once its live runs on other machines have had time to beat."""
        return await poll_until(
            lambda: self._journal.do(self._exchange.knowledge),
            Polling(_TIME_TO_BEAT, lambda _: BEAT_SECONDS / 5),
            lambda known: known.unconfirmed.isdisjoint(known.alive),
        )

    async def read(self, known: Knowledge) -> None:
        """Read the leases of the runs that the journal knows of, but not in full."""
        for name, run in known.unread.items():
            self.active_at.setdefault(name, self._client.now() - run.silent_for)
            if run.lease and name not in self.over | (known.alive - known.unconfirmed):
                await self._read_lease(name, run.lease)
                term = self.leases[name].name.term if name in self.leases else None
                renewed_ago = self._client.now() - (term.until - leases.LEASE_SECONDS) if term else math.inf
                if name in known.ours and renewed_ago + CLOCK_MARGIN < run.silent_for:
                    self.went_on.add(name)
        self.still_working(known)

    def take_in(self, scan: ChatScan, began_at: float) -> None:
        self.leases |= scan.leases
        self.active_at |= scan.active_at
        self._scanned_at = began_at

    def still_working(self, known: Knowledge) -> set[str]:
        """Those that may still send, or whose last requests may still land or be listed."""
        for run, lease in self.leases.items():
            # A format 1 lease has no term, so only a scan can show that its run has been silent.
            now = self._client.now() if lease.name.term else self._scanned_at
            if self.may_have_sent_more(run, known) and now >= self.last_landing(run):
                self.over.add(run)
        return {run for run in self.leases.keys() - self.over if self.may_have_sent_more(run, known)}

    async def working(self) -> set[str]:
        """`still_working`, after reading those leases again."""
        known = await self._journal.do(self._exchange.knowledge)
        for run in self.still_working(known):
            await self._read_lease(run, self.leases[run].chat.uuid)
        return self.still_working(known)

    async def live(self) -> set[str]:
        """Those that have not ended, and whose lease has not run out."""
        terms = {run: self.leases[run].name.term for run in await self.working()}
        # A term that was ended reads up to two seconds late, by rounding and by Cargo's clock.
        return {run for run, term in terms.items() if not term or term.until - 2 > self._client.now()}

    def last_landing(self, run: str) -> float:
        """The time on Cargo's clock after which nothing of a run's can appear, as its lease stands."""
        name = self.leases[run].name
        if term := name.term:
            return term.until + max(term.settle, self._settle)
        # A run of format 1 is silent for as long as it retries.
        return (
            0.0 if name.is_reported else self.active_at.get(run, 0.0) + self._client.patience + self._settle
        )

    async def has_rival(self, mine: Chat, my_marker: Chat) -> bool:
        """Whether another journal's run has begun since the catch-up, and does not give way to `mine`."""
        known = await self.await_beats()
        markers = await markers_after(self._client, self._names, known.read_through)
        scan = ChatScan()
        if any(marker.uuid != my_marker.uuid for marker in markers):
            scan = await scan_chats(self._client, self._names, scan_starts(markers), known.complete)
            known = await self._journal.do(self._exchange.knowledge)  # A worker of ours may have just begun.
        me = self._parse(mine)
        assert me
        rivals = [lease for run, lease in scan.leases.items() if self.may_have_sent_more(run, known)]
        is_behind = any(self.may_have_sent_more(run, known) for run in known.unread)
        if is_behind or any(rival.order < me.order for rival in rivals):
            return True
        # A later one has almost surely seen ours, but only its withdrawal proves that.
        async for _ in Polling(_TIME_TO_WITHDRAW):
            for rival in rivals:
                await self._read_lease(rival.run, rival.chat.uuid)
            if not (rivals := [rival for rival in rivals if rival.run in self.leases]):
                return False
        return True

    async def _read_lease(self, run: str, uuid: str) -> None:
        self.leases.pop(run, None)
        with contextlib.suppress(NotFoundError):
            if found := self._parse(await self._client.get_chat(uuid)):
                self.leases[run] = found

    def _parse(self, chat: Chat) -> FoundLease | None:
        named = self._names.parse(chat.name)
        return FoundLease(named[0], chat, named[1]) if named and isinstance(named[1], LeaseName) else None
