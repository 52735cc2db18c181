"""Pytest fixtures for testing flows against the emulator, at no cost.

```python
# conftest.py
pytest_plugins = ["cargo_prefect.testing"]
```
"""

from collections.abc import Iterator
from pathlib import Path

import pytest
lazy from prefect.testing.utilities import prefect_test_harness

from cargo_prefect.emulator import Emulator
lazy from cargo_prefect.blocks import CargoCredentials


@pytest.fixture
def cargo_emulator(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[Emulator]:
    """A fresh local Cargo. The `CARGO_*` variables point at it, and the default journal is a new one."""
    with Emulator() as emulator:
        for name, value in emulator.env().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("CARGO_PREFECT_JOURNAL", str(tmp_path / ".journal" / "journal.db"))
        yield emulator


@pytest.fixture
def cargo_credentials(cargo_emulator: Emulator) -> CargoCredentials:
    """A block for `cargo_emulator`. Save it under the name that your flow loads."""
    return CargoCredentials.from_env()


@pytest.fixture(scope="session")
def prefect_server() -> Iterator[None]:
    """A temporary Prefect server for the whole test run, so that your own is left alone."""
    with prefect_test_harness(server_startup_timeout=120):
        yield
