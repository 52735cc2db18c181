"""Template, knowledge, deploy and batch, with the flow and the emulator each in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest
from prefect.settings import get_current_settings

from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.emulator import EmulatorProcess, default_answer
from tests.harness.processes import Process, python
from tests.support import billed, once_each, read_csv, wait_until
from tests.tasks import classify

pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.mark.parametrize("ending", [None, signal.SIGKILL, signal.SIGTERM], ids=["whole", "killed", "evicted"])
def test_every_listing_is_classified_once(shared_data, tmp_path, ending):
    source = shared_data / "sp500.csv"
    listings = read_csv(source)
    asked = [classify.PROMPT.format_map(row) for row in listings]
    (tmp_path / "buyers.md").write_text("A buyer is a business, a consumer or a government.")
    with EmulatorProcess(latency=0.1, latency_sigma=0.5, indexing_delay=0.2) as cargo:
        settings = {"PREFECT_API_URL": get_current_settings().api.url, "CARGO_PREFECT_JOURNAL": "journal.db"}
        arguments = [classify.__file__, source, "buyers"]
        options = {"cwd": tmp_path, "env": os.environ | cargo.env() | settings}
        with Process([python("flow"), *arguments], **options) as process:
            if ending:
                wait_until(lambda: len(cargo.ledger()) >= 250, seconds=120)
                process.send_signal(ending)
        assert (process.returncode != 0, len(cargo.ledger()) < 503) == (bool(ending), bool(ending))
        print(f"{len(cargo.ledger())} messages after the first run")
        cargo.clear_requests()
        # Once in a new interpreter, since the work must be recognised under another hash seed.
        subprocess.run([python("flow") if ending else sys.executable, *arguments], check=True, **options)

        assert billed(cargo) == once_each(asked)
        assert len(cargo.ledger()) == 503
        assert [
            write
            for write in cargo.writes()
            if not ending or not ("chats" in write or "objects" in write or write.endswith("messages"))
        ] == []
    rows = read_csv(tmp_path / "out.csv")
    assert [row["Symbol"] for row in rows] == [row["Symbol"] for row in listings]
    schema = OutputSchema(classify.Listing).json
    assert [row["cargo_answer.reason"] for row in rows] == [
        default_answer(text, schema)["reason"] for text in asked
    ]
