import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from cargo_prefect.api.errors import BatchError
from cargo_prefect.batch import engine
from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.batch.recovery import lease
from cargo_prefect.batch.runner import run_batch
from tests import short_lease
from tests.support import companies, start, wait_until, write_csv


@pytest.fixture
def cargo(cargo_emulator):
    cargo_emulator.add_agent("Scorer")
    return cargo_emulator


@pytest.fixture(params=["chat", "server"])
def via(request):
    return request.param


@pytest.fixture
def quick(monkeypatch):
    """A short lease and frequent checkpoints."""
    monkeypatch.setattr(lease, "LEASE_SECONDS", short_lease.LEASE_SECONDS)
    monkeypatch.setattr(engine, "CHECKPOINT_SECONDS", short_lease.CHECKPOINT_SECONDS)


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


@pytest.fixture(params=["one journal", "a fresh worker each time"])
def night(request, run, cargo, tmp_path):
    """Runs the job once more."""
    count = 0

    async def night(records, **options):
        nonlocal count
        count += "fresh" in request.param
        cargo.advance(1)
        return await run(records, journal=tmp_path / f"{count}.db", **options)

    return night


@pytest.fixture
def worker(tmp_path, quick):
    """Starts the job in another process, on the journal a.db."""
    with contextlib.ExitStack() as stack:

        def worker(count, *options):
            job = ["--agent", "Scorer", "--prompt", "Score {Company}", "--job", "scores", "--settle", 0.5]
            files = ["--journal", tmp_path / "a.db", "--to", tmp_path / "a.jsonl"]
            source = write_csv(tmp_path / "in.csv", companies(count))
            process = stack.enter_context(start("run", source, *job, *files, *options, short_lease=True))
            stack.callback(process.kill)
            return process

        yield worker


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    return request.getfixturevalue("postgres") if request.param == "postgres" else tmp_path / "shared.db"


@pytest.fixture
def pgbouncer(postgres):
    """That database's URL through PgBouncer in transaction mode, with one server connection for everyone."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("PgBouncer is not installed")
    server = urlsplit(postgres)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        (settings := Path(folder, "pgbouncer.ini")).write_text(
            f"[databases]\n* = host={server.hostname} port={server.port} user={server.username}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        # It refuses to run as root.
        with subprocess.Popen(
            [program, "-q", settings], user="nobody" if os.geteuid() == 0 else None
        ) as pool:
            try:
                wait_until(is_listening, 10)
                yield f"postgresql://{server.username}@127.0.0.1:{port}{server.path}"
            finally:
                pool.kill()
