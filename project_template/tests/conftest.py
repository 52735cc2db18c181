"""Every test runs on an emulated Cargo and a temporary Prefect server, so none spends a credit.

The fixtures `cargo_emulator`, `cargo_credentials` and `prefect_server` come from `cargo_prefect.testing`.
"""

import shutil

import pytest

from flows.examples.responder import respond


@pytest.fixture(autouse=True)
def project(request, prefect_server, cargo_emulator, cargo_credentials, tmp_path, monkeypatch):
    """Save the block that the flows load, and work in a copy of the project, to leave its `output/` alone."""
    cargo_credentials.save("cargo", overwrite=True)
    cargo_emulator.configure(responder=respond)
    for folder in ("blocks", "flows"):
        shutil.copytree(request.config.rootpath / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
