"""What a flow run has paid, over all of its tasks, attempts and processes.

Each process keeps the payments that it knows of. It shares them through the flow run's inputs on Prefect's
server, from the thread that writes artifacts, so a retry on another machine goes on from the same total.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from uuid import UUID, uuid4

import httpx
from cachetools import LRUCache
from prefect.client.orchestration import SyncPrefectClient

from cargo_prefect import markup
from cargo_prefect.reporting.artifacts import Artifact, Render

_PAYMENTS, _ARTIFACT = "cargo-paid-", "cargo-credits-artifact"
_PAGE = 200


class Payment(NamedTuple):
    """Credits that were paid for one thing, or for several."""

    what: str
    """Its line on the run's page, such as "Job scores"."""
    credits: float = 0.0
    unpriced: int = 0
    """Messages that `credits` leaves out, as their cost is not known."""

    def __str__(self) -> str:
        return markup.cost(self.credits, self.unpriced)


def total_of(what: str, payments: Iterable[Payment]) -> Payment:
    """Several payments as one."""
    every = list(payments)
    return Payment(what, round(sum(each.credits for each in every), 9), sum(each.unpriced for each in every))


class Spending(Artifact):
    """One flow run's payments, and the artifact that totals them."""

    def __init__(self, flow_run: UUID) -> None:
        super().__init__("cargo", "credits", whole_flow=True)
        self.flow_run: UUID = flow_run
        self._lock = threading.Lock()
        self._payments: dict[str, Payment] = {}
        self._unshared: dict[str, Payment] = {}
        self._inputs_read: set[str] = set()

    def add(self, payments: Mapping[str, Payment], *, wait: bool) -> None:
        """Count payments by their keys, so that one which is reported again counts once."""
        with self._lock:
            self._unshared |= self._merge(payments)
        self.show(self._render, wait=wait)

    def total(self, what: str | None = None) -> Payment:
        """The sum of the payments that this process knows of, or of those for one thing."""
        with self._lock:
            return total_of("In all", (each for each in self._payments.values() if what in (None, each.what)))

    def write(self, client: SyncPrefectClient, render: Render) -> None:
        """Share this process's payments, read those of the others, and show the total."""
        self._share(client)
        self._read_shared(client)
        if not self._payments:
            return
        if self._id is None:
            super().write(client, render)
            if self._is_first_artifact(client):
                return
        super().write(client, render)
        while self._read_shared(client):  # Or this write may have replaced a larger total.
            super().write(client, render)

    def _merge(self, payments: Mapping[str, Payment]) -> dict[str, Payment]:
        """Take in the payments that say more than those under their keys. Returns them."""
        news = {
            key: new
            for key, new in payments.items()
            if (old := self._payments.get(key)) is None
            or (new.credits, -new.unpriced) > (old.credits, -old.unpriced)
        }
        self._payments |= news
        return news

    def _share(self, client: SyncPrefectClient) -> None:
        with self._lock:
            payments = dict(self._unshared)
        if payments:
            client.create_flow_run_input(self.flow_run, name := _PAYMENTS + uuid4().hex, json.dumps(payments))
            self._inputs_read.add(name)
            with self._lock:
                self._unshared = dict(self._unshared.items() - payments.items())

    def _read_shared(self, client: SyncPrefectClient) -> bool:
        """Read the payments that other processes have shared. Returns whether any were new."""
        has_news = False
        while page := client.filter_flow_run_input(self.flow_run, _PAYMENTS, _PAGE, self._inputs_read):
            for shared in page:
                payments = {key: Payment(*fields) for key, fields in json.loads(shared.value).items()}
                self._inputs_read.add(shared.key)
                with self._lock:
                    has_news |= bool(self._merge(payments))
        return has_news

    def _is_first_artifact(self, client: SyncPrefectClient) -> bool:
        """Whether the new artifact is the flow run's first. If not, it is swapped for the first."""
        try:
            client.create_flow_run_input(self.flow_run, _ARTIFACT, json.dumps(self._id))
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.CONFLICT:
                raise
            spare, self._id = self._id, json.loads(client.read_flow_run_input(self.flow_run, _ARTIFACT))
            client.delete_artifact(UUID(spare))
            return False
        return True

    def _render(self) -> tuple[str, str]:
        by_subject = defaultdict(list)
        with self._lock:
            for payment in self._payments.values():
                by_subject[payment.what].append(payment)
        lines = [total_of(what, payments) for what, payments in by_subject.items()]
        total = total_of("In all", lines)
        rows = [(line.what, str(line)) for line in (*lines, total)]
        return f"This flow run has paid {total}.", markup.table(["For", "Paid"], rows)


_lock = threading.Lock()
_by_flow_run: LRUCache[UUID, Spending] = LRUCache(100)


def spending_of(flow_run: UUID) -> Spending:
    with _lock:
        if flow_run not in _by_flow_run:
            _by_flow_run[flow_run] = Spending(flow_run)
        return _by_flow_run[flow_run]
