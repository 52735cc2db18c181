import asyncio
import logging
import re
import subprocess

import pytest
from prefect import flow, get_client
from prefect.client.schemas.filters import LogFilter
from prefect.logging.handlers import APILogWorker
from prefect.runtime import flow_run

from cargo_prefect import tasks
from cargo_prefect.api import errors, request_log
from cargo_prefect.emulator import Fault
from tests.support import SEND, start, wait_until

AGENTS = "GET ai/agents/list"


def logged(caplog, level):
    return [r.getMessage() for r in caplog.records if (r.name, r.levelno) == ("prefect.cargo", level)]


@pytest.mark.anyio
async def test_each_try_is_a_debug_line_and_a_retry_is_a_warning(client, cargo_emulator, caplog):
    caplog.set_level(logging.DEBUG, "prefect.cargo")
    cargo_emulator.inject(Fault("status", AGENTS, status=503))

    await client.list_agents()

    assert [re.sub(r" in \d+ ms", "", line) for line in logged(caplog, logging.DEBUG)] == [
        f"{AGENTS}: 503",
        f"{AGENTS}: 200",
    ]
    assert logged(caplog, logging.WARNING) == [f"Cargo answered {AGENTS} with 503. Trying again."]


@pytest.mark.anyio
async def test_an_outage_is_one_warning_at_a_time_which_counts_the_rest(
    client, cargo_emulator, caplog, monkeypatch
):
    monkeypatch.setattr(request_log, "QUIET_SECONDS", 1.0)
    cargo_emulator.inject(Fault("status", AGENTS, times=10))
    await asyncio.gather(*(client.list_agents() for _ in range(10)))
    await asyncio.sleep(1.0)
    cargo_emulator.inject(Fault("status", AGENTS))
    await client.list_agents()

    warnings = logged(caplog, logging.WARNING)
    counted = [int(count) for count in re.findall(r"last warning: (\d+)", " ".join(warnings))]
    assert len(warnings) < 5
    assert len(warnings) + sum(counted) == 11


@pytest.mark.anyio
@pytest.mark.parametrize("status", [429, 500])
async def test_no_line_quotes_a_record_a_query_or_the_token(client, cargo_emulator, caplog, status):
    caplog.set_level(logging.DEBUG)
    chat = await client.create_chat(agent_uuid=cargo_emulator.add_agent("Scorer")["uuid"])
    cargo_emulator.inject(Fault("status", SEND, status=status, reason="Cannot score Acme", retry_after=0))
    cargo_emulator.inject(Fault("drop", SEND, when="after"))

    await client.list_chats(name="Acme")
    with pytest.raises(errors.OutcomeUnknownError):
        await client.post_message(chat.uuid, "Score Acme")

    [warning] = logged(caplog, logging.WARNING)
    assert warning.startswith(f"Cargo answered {SEND} with {status}.")
    assert ("not simply repeated" in warning) == (status == 500)
    assert "Acme" not in caplog.text
    assert cargo_emulator.token not in caplog.text


def test_requests_and_retries_are_in_the_task_runs_log(
    prefect_server, cargo_credentials, cargo_emulator, caplog
):
    caplog.set_level(logging.DEBUG, "prefect.cargo")
    cargo_emulator.inject(Fault("status", AGENTS))

    @flow
    def look():
        tasks.list_agents(cargo_credentials)
        return flow_run.id

    of_run = LogFilter(flow_run_id={"any_": [look()]})
    APILogWorker.drain_all(timeout=10)

    def lines():
        with get_client(sync_client=True) as prefect:
            logs = prefect.read_logs(of_run)
        return sorted(log.level for log in logs if log.task_run_id and AGENTS in log.message)

    wait_until(lambda: len(lines()) >= 3)
    assert lines() == [logging.DEBUG, logging.DEBUG, logging.WARNING]


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_the_command_warns_of_retries_and_logs_requests_if_asked(cargo_emulator, flags):
    cargo_emulator.add_agent("Scorer")
    cargo_emulator.inject(Fault("status", AGENTS))

    command = start(*flags, "ask", "--agent", "Scorer", "Hello", stderr=subprocess.PIPE)
    _, log = command.communicate(timeout=60)

    assert "with 502. Trying again." in log
    assert (f"{SEND}: 20" in log) == bool(flags)
