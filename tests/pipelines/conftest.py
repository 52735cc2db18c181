import pytest

from flows.examples.responder import respond
from tests.pipelines.helpers import BLOCK, ROOT


@pytest.fixture
def cargo(prefect_server, cargo_emulator, cargo_credentials, monkeypatch):
    """The block that the flows load. Their default specs are relative to the repository."""
    monkeypatch.chdir(ROOT)
    cargo_emulator.configure(responder=respond)
    cargo_credentials.save(BLOCK, overwrite=True)
    return cargo_credentials
