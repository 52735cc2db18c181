"""How much the tasks ask of Prefect's server, and what they do when it refuses."""

import time
import uuid

import httpx
import pytest
from prefect import flow, get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate
from prefect.concurrency import _leases

from cargo_prefect import tasks
from tests.support import companies, wait_until
from tests.tasks.helpers import BATCH

pytestmark = pytest.mark.usefixtures("prefect_server")


class Traffic:
    """Every HTTP request to Prefect. Those whose path ends in one of `refused` get a 410."""

    def __init__(self):
        self.paths, self.refused = [], ()

    def see(self, request):
        self.paths.append(request.url.path)
        return httpx.Response(410, json={}) if request.url.path.endswith(self.refused) else None


@pytest.fixture
def traffic(monkeypatch):
    seen = Traffic()
    send, asend = httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request

    async def handle(transport, request):
        return seen.see(request) or await asend(transport, request)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda t, r: seen.see(r) or send(t, r))
    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", handle)
    return seen


@pytest.fixture
def limit():
    name = f"limit-{uuid.uuid4().hex}"
    with get_client(sync_client=True) as prefect:
        prefect.create_global_concurrency_limit(GlobalConcurrencyLimitCreate(name=name, limit=2))
    return name


def test_a_worker_makes_under_30_requests_a_minute(cargo, cargo_emulator, traffic, limit):
    """In a subflow, with two jobs making progress and a third waiting for slots."""
    cargo_emulator.configure(latency=0.5)

    @flow
    def work():
        options = {"prompt": "{Company}", "concurrency": 2}
        runs = [
            tasks.run_batch.submit(cargo, "Scorer", companies(99), job=job, concurrency_limit=name, **options)
            for job, name in (("a", limit), ("b", limit), ("c", None))
        ]
        wait_until(lambda: len(cargo_emulator.ledger()) > 30)
        traffic.paths.clear()
        time.sleep(12)
        counted = [path for path in traffic.paths if "csrf" not in path]  # A client asks for that once.
        cargo_emulator.configure(latency=0)
        assert [run.result().sent for run in runs] == [99] * 3
        return counted

    counted = flow(lambda: work())()
    assert len(counted) <= 6, counted


@pytest.mark.parametrize("name", ["run_batch", "watch_heartbeat"])
def test_work_goes_on_when_its_lease_cannot_be_renewed_or_released(
    cargo, cargo_emulator, traffic, limit, monkeypatch, name
):
    monkeypatch.setattr(_leases, "_RENEWAL_RETRY_BASE_DELAY", 0.01)
    cargo_emulator.add_agent("Monitor", heartbeat={"intervalMinutes": 10, "maxMessages": 9, "prompt": None})
    cargo_emulator.configure(round_trip=0.1)
    traffic.refused = ("/renew", "/decrement-with-lease")

    @flow
    def pipeline():
        if name == "run_batch":
            return tasks.run_batch(cargo, "Scorer", companies(1), concurrency_limit=limit, **BATCH).sent
        return tasks.watch_heartbeat(cargo, "Monitor", "Begin.", name=limit).started

    assert pipeline()
    assert sum(path.endswith("/renew") for path in traffic.paths) == 3
