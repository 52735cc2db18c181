"""What a user is told when something is wrong, and what they are spared."""

import asyncio
import logging
import warnings

import pytest
from prefect import flow, get_run_logger, task
from prefect.settings import (
    PREFECT_LOGGING_TO_API_ENABLED,
    PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW,
    temporary_settings,
)

from cargo_prefect import BatchError, BatchResult, CargoAgent, CargoCredentials, InputError, tasks
from cargo_prefect.emulator import Fault
from tests.support import companies, write_csv
from tests.tasks.helpers import BATCH

pytestmark = pytest.mark.usefixtures("prefect_server")


def tracebacks(caplog):
    return [record.getMessage() for record in caplog.records if record.exc_info]


def test_our_errors_log_no_traceback_unless_the_user_does(cargo, caplog):
    caplog.set_level(logging.INFO, "prefect.task_runs")
    caplog.set_level(logging.INFO, "prefect.flow_runs")

    @flow
    def pipeline():
        try:
            tasks.run_batch(cargo, "Scorer", [{"Firm": "Acme"}], **BATCH)
        except InputError:
            get_run_logger().exception("My own line")
            raise

    with pytest.raises(InputError, match="Add or rename the column, or change the prompt"):
        pipeline()
    assert tracebacks(caplog) == ["My own line"]
    assert any(r.levelname == "ERROR" and "Add or rename" in r.getMessage() for r in caplog.records)


def test_a_bug_keeps_its_traceback(caplog):
    flow(lambda: 1 / 0)(return_state=True)
    assert tracebacks(caplog)


def test_a_task_outside_a_flow_gives_no_warning(cargo):
    settings = {PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW: "warn", PREFECT_LOGGING_TO_API_ENABLED: True}
    with temporary_settings(settings), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        assert tasks.run_batch(cargo, "Scorer", companies(1), **BATCH).sent == 1
    assert [each for each in caught if each.category is UserWarning] == []


def test_a_client_can_be_passed_to_a_cached_task_and_keeps_workspaces_apart(cargo, caplog):
    other = CargoCredentials(api_token="another", base_url=cargo.base_url)
    calls = []

    @task(persist_result=True)
    def mine(client):
        calls.append(client)

    flow(lambda: [mine(each.get_client()) for each in (cargo, cargo, other)])()
    assert (len(calls), tracebacks(caplog)) == (2, [])


@pytest.mark.parametrize("fields", [{}, {"api_token": ""}, {"api_token": " \n"}, {"api_token": None}])
def test_a_block_with_no_token_is_refused(fields):
    with pytest.raises(InputError, match="has no API token"):
        CargoCredentials(**fields)


def test_a_token_that_prefects_form_has_masked_is_named_as_the_cause():
    agent = CargoAgent(
        credentials={"api_token": "********", "base_url": "http://127.0.0.1:9"}, agent="Scorer"
    )
    with pytest.raises(InputError, match="Enter the token again"):
        agent.credentials.get_client()


@pytest.mark.parametrize(
    ("counts", "advised"),
    [
        ({"error": 1}, [True, False]),
        ({"unknown": 1}, [False, True]),
        ({"invalid": 1, "unknown": 1}, [True, True]),
    ],
)
def test_the_advice_for_failed_rows_fits_their_status(counts, advised):
    result = BatchResult(job="scores", agent_name="Scorer", agent_url="")
    result.counts |= counts
    assert [option in result.about_failures() for option in ("retry_failed", "resend_unknown")] == advised


def test_line_ends_after_what_was_pasted_are_trimmed(cargo, tmp_path):
    pasted = {name: f"{getattr(cargo, name)}\n" for name in ("base_url", "workspace_uuid")}
    credentials = CargoCredentials(api_token=f"{cargo.api_token.get_secret_value()}\r\n", **pasted)
    (tmp_path / "spec.yaml").write_text("name: Scorer 2")
    tasks.apply_agent(credentials, f"{tmp_path}/spec.yaml\n")
    paths = {"to": f"{tmp_path}/out.csv\n", "journal": f"{tmp_path}/journal.db\n"}
    agent = CargoAgent(credentials=credentials, agent="Scorer 2\n")
    agent.run_batch(f"{write_csv(tmp_path / 'in.csv', companies(1))}\n", **paths, **BATCH)
    assert {"out.csv", "journal.db"} <= {path.name for path in tmp_path.iterdir()}


def test_a_block_that_was_loaded_in_a_running_loop_names_aload(cargo):
    async def cell():
        tasks.ask(CargoCredentials.load("cargo"), "Scorer", "Hello")

    with pytest.raises(InputError, match=r"await CargoCredentials\.aload"):
        asyncio.run(cell())


@pytest.mark.parametrize(
    ("trouble", "tries"), [("column", 1), ("cap", 1), ("refusal", 3), ("no file yet", 3)]
)
def test_only_what_a_retry_could_mend_is_retried(cargo, cargo_emulator, trouble, tries, tmp_path, caplog):
    cargo_emulator.configure(credits_per_answer=1)
    if trouble == "refusal":
        cargo_emulator.inject(Fault("status", "POST ai/messages", status=400, times=99))
    columns = [{"Firm": "Acme"}] if trouble == "column" else companies(3)
    rows = tmp_path / "late.csv" if trouble == "no file yet" else write_csv(tmp_path / "in.csv", columns)
    with pytest.raises((InputError, BatchError)):
        tasks.run_batch.with_options(retries=2)(cargo, "Scorer", rows, max_credits=2, **BATCH)
    assert caplog.text.count("will start") == tries - 1
