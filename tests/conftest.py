import atexit
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.harness.processes import RUN_FOLDER

# Set before Prefect is imported, and inherited by the workers and every process that a test starts.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ[RUN_FOLDER] = os.environ["PREFECT_HOME"] = tempfile.mkdtemp(prefix="cargo-prefect-")
    atexit.register(shutil.rmtree, os.environ[RUN_FOLDER], ignore_errors=True)
# Journals sync every commit, which is quicker in memory than on a disk.
if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 4 * 2**30:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")
os.environ["DO_NOT_TRACK"] = "1"
os.environ["PREFECT_SERVER_ANALYTICS_ENABLED"] = "false"
# The server needs no such token, and each new client would ask for one.
os.environ["PREFECT_CLIENT_CSRF_SUPPORT_ENABLED"] = "false"
os.environ["PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW"] = "ignore"
for name in ("CARGO_API_TOKEN", "CARGO_WORKSPACE_UUID", "PREFECT_API_URL", "PREFECT_API_KEY"):
    os.environ.pop(name, None)
# Many tests start Python, which would otherwise compile the package each time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A test that forgets the emulator must not fall back on Cargo's real address.
os.environ["CARGO_BASE_URL"] = "http://127.0.0.1:9"

pytest_plugins = ["cargo_prefect.testing", "tests.harness.plugin"]


@pytest.fixture
def shared_data():
    """Other people's data files, kept beside the checkout rather than in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside data sets are absent")
    return folder


@pytest.fixture
def unrecorded(monkeypatch):
    """For a test that breaks the protocol on purpose, which the conformance check must not see."""
    monkeypatch.delenv("CARGO_EMULATOR_RECORD", raising=False)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client(cargo_emulator):
    from cargo_prefect.api.client import CargoClient

    async with CargoClient(cargo_emulator.token, cargo_emulator.url) as client:
        yield client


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
