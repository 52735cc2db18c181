import multiprocessing
import sys
from multiprocessing import resource_tracker

import pytest

from tests.harness.processes import python


@pytest.fixture(autouse=True)
def forked_pools():
    """Process pools get their processes from the fork server."""
    resource_tracker.ensure_running()  # Not that one, which outlives the fork server.
    multiprocessing.set_executable(python("flow"))
    yield
    multiprocessing.set_executable(sys.executable)


@pytest.fixture
def cargo(cargo_emulator, cargo_credentials):
    cargo_emulator.add_agent("Scorer")
    return cargo_credentials
