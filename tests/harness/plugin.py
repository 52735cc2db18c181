"""Starts the fork servers and the Prefect server of a test run, and puts the longest tests first."""

import contextlib
import gc
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import certifi
import httpx
import pytest

from tests.harness.fork_server import GC_THRESHOLD, MODULES
from tests.harness.processes import python, run_folder
from tests.harness.statements import share_compiled_statements

HERE = Path(__file__).parent
PREFECT_URL = "CARGO_PREFECT_TEST_PREFECT_URL"
# NumPy and Arrow would each start a thread when imported, and a process that forks must have only one.
FORK_SERVER_ENV = {
    "PYTHONPATH": "",
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
ORDER = [
    "pipelines/test_deployments.py",
    "hypothesis",
    "batch/test_chaos.py",
    "batch/test_spending.py",
    "batch/test_journals.py",
    "test_docs.py",
    "tasks",
    "batch",
    "packing",
    "pipelines",
    "chat",
    "agents",
    "doctor",
    "cli",
    "api",
]


def pytest_configure(config):
    share_compiled_statements()
    if hasattr(config, "workerinput"):
        keep_to_one_core(int(config.workerinput["workerid"].removeprefix("gw")))
    else:
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        trust_one_authority()
        for kind in MODULES:
            start_fork_server(stack, kind)
        cache = config.cache.mkdir("prefect") if hasattr(config, "cache") else run_folder()
        start_prefect_server(stack, cache)


def trust_one_authority():
    """Spare each Prefect client the 30 ms that it takes to load every authority. None of them uses TLS."""
    end = "-----END CERTIFICATE-----\n"
    path = run_folder() / "authority.pem"
    path.write_text(certifi.contents().partition(end)[0] + end)
    os.environ["SSL_CERT_FILE"] = os.environ["PREFECT_API_SSL_CERT_FILE"] = str(path)


def start_script(stack, script, listener, *arguments, **options):
    """Run a server that takes over `listener`, until `stack` closes its input."""
    command = [sys.executable, HERE / script, str(listener.fileno()), *arguments]
    options |= {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "start_new_session": True}
    stack.enter_context(subprocess.Popen(command, **options))


def start_fork_server(stack, kind):
    address, program = str(run_folder() / kind), Path(python(kind))
    launch = shlex.join([sys.executable, "-IS", str(HERE / "launcher.py"), address])
    program.write_text(f'#!/bin/sh\nexec {launch} "$@"\n')
    program.chmod(0o700)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        start_script(stack, "fork_server.py", listener, kind, program, env=os.environ | FORK_SERVER_ENV)


def start_prefect_server(stack, cache):
    (home := run_folder() / "server").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener, server_log().open("w") as log:
        os.environ[PREFECT_URL] = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        start_script(stack, "prefect_server.py", listener, home, cache, stdout=log, stderr=log)


def server_log():
    return run_folder() / "server.log"


def keep_to_one_core(number):
    """Threads that pass the interpreter's lock between cores use a fifth more CPU."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[number % len(cores)]])


@pytest.fixture(scope="session")
def prefect_server():
    """The URL of the server that all workers share, in place of one each from `cargo_prefect.testing`.

    Tests that save a block or a limit under the same name need the same `xdist_group`.
    """
    from prefect.context import refresh_global_settings_context
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    url = os.environ[PREFECT_URL]
    try:
        httpx.get(f"{url}/health", timeout=240, trust_env=False).raise_for_status()
    except httpx.HTTPError:
        pytest.fail(f"The Prefect server did not start:\n{server_log().read_text()}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_URL", url)
        refresh_global_settings_context()
    yield url
    APILogWorker.drain_all()
    EventsWorker.drain_all()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "prefect_server" in item.fixturenames:
        report.sections.append(("End of the Prefect server's log", server_log().read_text()[-3000:]))
    return report


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    for spec in specs:
        spec.python = shlex.quote(python("worker"))


def pytest_collection_modifyitems(items):
    """Leave the shortest tests for last, so that the workers end together."""

    def rank(item):
        # Hypothesis objects when a thread that an earlier test left behind uses `random`.
        name = "hypothesis" if hasattr(item.obj, "hypothesis") else item.nodeid.removeprefix("tests/")
        return next((rank for rank, start in enumerate(ORDER) if name.startswith(start)), len(ORDER))

    items.sort(key=rank)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Nearly all that collection makes lives to the end, so the garbage collector need not look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()
