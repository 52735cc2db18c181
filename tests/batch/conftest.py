import os
import uuid

import pytest

from cargo_prefect.api.errors import BatchError
from cargo_prefect.batch.request import BatchRequest
from cargo_prefect.batch.run import run_batch


@pytest.fixture
def cargo(cargo_emulator):
    cargo_emulator.add_agent("Scorer")
    return cargo_emulator


@pytest.fixture(params=["chat", "server"])
def via(request):
    return request.param


@pytest.fixture
def run(client, cargo):
    async def run(records, hooks=None, agent="Scorer", **options):
        options = {"prompt": "Score {Company}", "job": "scores", "settle": 0.5} | options
        return await run_batch(client, BatchRequest(agent, records, **options), hooks)

    return run


@pytest.fixture
def stopped(run):
    """A run that must raise; gives its result."""

    async def stopped(records, match=None, **options):
        with pytest.raises(BatchError, match=match) as caught:
            await run(records, **options)
        return caught.value.result

    return stopped


@pytest.fixture
def postgres():
    """The URL of a new, empty database on the server that CARGO_PREFECT_TEST_POSTGRES names."""
    if not (server := os.environ.get("CARGO_PREFECT_TEST_POSTGRES")):
        pytest.skip("CARGO_PREFECT_TEST_POSTGRES is not set")
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield f"{server.rsplit('/', 1)[0]}/{name}"
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    return request.getfixturevalue("postgres") if request.param == "postgres" else tmp_path / "shared.db"
