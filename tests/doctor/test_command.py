import re
import signal
import socket
import subprocess
import time
import uuid

import pytest
from click.testing import CliRunner
from prefect.settings import PREFECT_API_URL, PREFECT_SERVER_EPHEMERAL_ENABLED, temporary_settings

from cargo_prefect.cli import main
from cargo_prefect.emulator import Fault, Quirks
from tests.harness.processes import Process, python


def run(*arguments, prefect_url=None, ephemeral=True):
    with temporary_settings({PREFECT_API_URL: prefect_url, PREFECT_SERVER_EPHEMERAL_ENABLED: ephemeral}):
        return CliRunner().invoke(main, ["doctor", *arguments], catch_exceptions=False)


def failed(result):
    assert result.exit_code == 1, result.output
    return re.findall(r"^(?:FAILED|ERROR) +(\S+)", result.output, re.M)


def test_a_plain_run_passes_without_writing_or_starting_a_prefect_server(cargo, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kwargs: pytest.fail("A process was started."))
    result = run()
    assert (result.exit_code, cargo.writes()) == (0, [])
    assert re.search(r"^not tried +prefect +PREFECT_API_URL is not set", result.output, re.M)


def test_the_report_of_a_full_run_holds_nothing_private(cargo_emulator, tmp_path):
    cargo_emulator.add_agent("Secret project")
    result = run("--spend", "--heartbeat-interval", "0")
    assert result.exit_code == 0, result.output
    assert re.search(r"^ok +record-prompt", result.output, re.M)
    private = [
        *cargo_emulator.env().values(),
        "Emulated workspace",
        "Secret project",
        "@",
        "://",
        str(tmp_path),
    ]
    assert [text for text in private if text in result.output] == []
    assert not re.search(r"[0-9a-f]{8}-[0-9a-f]{4}", result.output)


def test_cargos_own_words_stay_out_of_the_report(cargo):
    cargo.inject(Fault("status", "GET ai/agents/list", status=400, reason="ann@acme.example is suspended"))
    result = run()
    assert failed(result) == ["permissions"]
    assert "acme" not in result.output


def test_an_address_that_redirects_fails_with_the_setting_to_mend(cargo):
    cargo.inject(Fault("status", status=301, times=None))
    result = run()
    assert failed(result) == ["token"]
    assert "CARGO_BASE_URL" in result.output


def test_a_bad_token_fails_once_and_nothing_is_made(cargo):
    cargo.revoke_token()
    assert (failed(run("--spend")), cargo.writes()) == (["token"], [])


@pytest.mark.parametrize("ignored", [False, True])
def test_another_workspace_fails_before_any_write(cargo, monkeypatch, ignored):
    cargo.configure(quirks=Quirks.from_env(ignores_workspace_header=ignored))
    monkeypatch.setenv("CARGO_WORKSPACE_UUID", str(uuid.uuid4()))
    result = run("--spend")
    assert (failed(result), cargo.writes()) == (["workspace"], [])
    assert "Emulated workspace" not in result.output


def test_a_missing_permission_is_named(cargo):
    cargo.inject(Fault("status", "GET orchestration/batches/list", status=403))
    result = run()
    assert failed(result) == ["permissions"]
    assert "may not read batches." in result.output


def test_a_token_that_may_not_write_fails_only_when_asked_to_spend(cargo):
    cargo.configure(quirks=Quirks.from_env(token_read_only=True))
    assert run().exit_code == 0
    assert failed(run("--spend")) == ["agent"]


def test_an_empty_balance_fails(cargo):
    cargo.configure(credits=0, indexing_delay=0)
    assert failed(run("--spend")) == ["credits", "answer"]


def test_an_unknown_model_fails_before_any_write(cargo):
    result = run("--spend", "--model", "gpt-6-lune")
    assert (failed(result), cargo.writes()) == (["models"], [])
    assert "gpt-6-luna" in result.output


def test_a_file_that_is_no_journal_fails_without_its_path(cargo, tmp_path):
    (journal := tmp_path / "ann.db").write_text("Company,Website\n" * 100)
    result = run("--journal", str(journal))
    assert failed(result) == ["journal"]
    assert "not a database" in result.output
    assert "ann.db" not in result.output


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_journal_server_that_is_down_fails_without_its_login(cargo, closed_port):
    result = run("--journal", f"postgresql://annika:hunter2@127.0.0.1:{closed_port}/acme")
    assert failed(result) == ["journal"]
    assert not re.search(r"annika|hunter2|acme|127\.0", result.output)


def test_prefect_fails_when_no_flow_could_run(cargo, closed_port):
    result = run(prefect_url=f"http://127.0.0.1:{closed_port}/acme/api")
    assert failed(result) == ["prefect"]
    assert "acme" not in result.output
    assert failed(run(ephemeral=False)) == ["prefect"]


def test_a_prefect_server_and_saved_blocks_pass(cargo_credentials, prefect_server, tmp_path):
    from prefect.blocks.system import Secret

    cargo_credentials.save("doctor", overwrite=True)
    Secret(value=str(tmp_path / "shared.db")).save("doctor", overwrite=True)
    result = CliRunner().invoke(main, ["doctor", "--block", "doctor", "--journal-block", "doctor"])
    assert result.exit_code == 0, result.output
    assert re.search(r"^ok +prefect", result.output, re.M)
    assert (tmp_path / "shared.db").exists()


def test_missing_credentials_are_bad_usage():
    result = run()
    assert result.exit_code == 2
    assert "CARGO_API_TOKEN" in result.output


@pytest.mark.anyio
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_ends_in_a_clean_workspace_and_a_report(cargo, belongings, number):
    cargo.configure(latency=1000)
    command = [python("flow"), "-m", "cargo_prefect", "doctor", "--spend"]
    with Process(command, stdout=subprocess.PIPE, text=True) as process:
        while not cargo.ledger() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, await belongings()) == (1, set())
    assert [charge.status for charge in cargo.ledger()] == ["cancelled"]
    assert "Interrupted." in output
    assert "Removed all that it made." in output
