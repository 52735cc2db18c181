import pytest

from tests.pipelines.helpers import BLOCK, ROOT


@pytest.fixture
def cargo(prefect_server, cargo_credentials, monkeypatch):
    """The block that the flows load. Their default specs are relative to the repository."""
    monkeypatch.chdir(ROOT)
    cargo_credentials.save(BLOCK, overwrite=True)
    return cargo_credentials
