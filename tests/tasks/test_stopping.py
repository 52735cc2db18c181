"""What a cancellation, a timeout or a signal does to the work that is open on Cargo."""

import asyncio
import contextlib
import signal
import subprocess
import threading
import time

import pytest
from prefect import flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import CancelledRun
from prefect.runtime import flow_run
from prefect.task_runners import ProcessPoolTaskRunner

from cargo_prefect import tasks
from cargo_prefect.emulator import Fault
from cargo_prefect.tasks import aio
from tests.harness.processes import Process
from tests.support import SEND, SUBMIT, companies, prompts, wait_until
from tests.tasks import deployed
from tests.tasks.helpers import BATCH, RECORDS, cancel, scorer_action, statuses, worker

pytestmark = [
    pytest.mark.usefixtures("prefect_server"),
    # Prefect uses SIGALRM for its timeouts, as it does for users, only if nothing else has taken it.
    pytest.mark.timeout(300, method="thread"),
]

TIMEOUT = 2
LEFT = "may still be running on Cargo"


@pytest.fixture(autouse=True)
def slow_answers(cargo_emulator, monkeypatch):
    cargo_emulator.configure(latency=600)
    monkeypatch.setattr("cargo_prefect.tasks.watch.POLL_SECONDS", 0.3)


@pytest.fixture
def action(cargo_emulator):
    return scorer_action(cargo_emulator)


def all_cancelled(emulator):
    return set(statuses(emulator)) == {"cancelled"}


def none_cancelled(emulator):
    return statuses(emulator) and "cancelled" not in statuses(emulator)


def cancel_when(condition):
    run_id = flow_run.id
    threading.Thread(target=lambda: (wait_until(condition), cancel(run_id)), daemon=True).start()


WAITS = {
    "ask": lambda cargo, _: tasks.ask(cargo, "Scorer", "Hello"),
    "ask submitted": lambda cargo, _: tasks.ask.submit(cargo, "Scorer", "Hello").result(),
    "ask in a subflow": lambda cargo, _: flow(lambda: tasks.ask(cargo, "Scorer", "Hello"))(),
    "sends not yet waited for": lambda cargo, _: tasks.wait_for_reply(
        cargo, tasks.send_message.map(cargo, "Scorer", prompts(3)).result()[0]
    ),
    "batch": lambda cargo, _: tasks.run_batch(cargo, "Scorer", companies(3), **BATCH),
    "server batch submitted": lambda cargo, _: tasks.run_batch.submit(
        cargo, "Scorer", companies(3), via="server", **BATCH
    ).result(),
    "wait_for_batch": lambda cargo, action: tasks.wait_for_batch(
        cargo, tasks.start_batch(cargo, action, RECORDS).uuid, timeout=15
    ),
}


@pytest.mark.parametrize("way", WAITS)
def test_cancelling_the_flow_run_cancels_its_work_on_cargo(cargo_emulator, cargo, action, way):
    expected, checked = 1 if way.startswith("ask") else 3, []

    @flow
    def pipeline():
        cancel_when(lambda: len(cargo_emulator.ledger()) == expected)
        with pytest.raises(CancelledRun):
            WAITS[way](cargo, action)
        with pytest.raises(CancelledRun):
            tasks.ask(cargo, "Scorer", "One more")
        checked.append(statuses(cargo_emulator))

    pipeline(return_state=True)
    assert checked == [["cancelled"] * expected]


STARTS = {
    "send_message": lambda cargo, _: tasks.send_message(cargo, "Scorer", "Hello"),
    "in a subflow": lambda cargo, _: flow(lambda: tasks.send_message(cargo, "Scorer", "Hello"))(),
    "start_batch": lambda cargo, action: tasks.start_batch(cargo, action, RECORDS),
}


@pytest.mark.parametrize("way", STARTS)
def test_a_cancellation_between_two_tasks_cancels_the_work(cargo, cargo_emulator, action, way):
    checked = []

    @flow
    def pipeline():
        STARTS[way](cargo, action)
        cancel(flow_run.id)
        wait_until(lambda: all_cancelled(cargo_emulator), 10)
        checked.append(way)

    pipeline(return_state=True)
    assert checked == [way]


def test_a_cancellation_reaches_work_that_a_process_pool_started(cargo, cargo_emulator):
    @flow(task_runner=ProcessPoolTaskRunner(max_workers=1))
    def pipeline():
        tasks.send_message.submit(cargo, "Scorer", "Hello").result()
        cancel(flow_run.id)

    pipeline(return_state=True)
    assert all_cancelled(cargo_emulator)


@pytest.mark.parametrize("via", ["chat", "server"])
def test_a_cancellation_while_run_batch_waits_for_its_retry(cargo, cargo_emulator, caplog, via):
    checked = []

    @flow
    def pipeline():
        patient = tasks.run_batch.with_options(timeout_seconds=TIMEOUT, retries=1, retry_delay_seconds=4)
        future = patient.submit(cargo, "Scorer", companies(3), via=via, **BATCH)
        wait_until(lambda: "Retry 1/1 will start" in caplog.text)
        checked.append(none_cancelled(cargo_emulator))
        cancel(flow_run.id)
        wait_until(lambda: all_cancelled(cargo_emulator), 3)
        checked.append(True)
        future.wait()

    pipeline(return_state=True)
    assert checked == [True, True]
    cargo_emulator.configure(latency=0)
    assert tasks.run_batch(cargo, "Scorer", companies(3), via=via, **BATCH).counts["success"] == 3


@pytest.mark.parametrize("route", [SEND, SUBMIT])
def test_work_whose_reply_never_came_is_cancelled_too(cargo, cargo_emulator, action, route):
    cargo_emulator.inject(Fault("slow", route, when="after", seconds=12))
    call, *arguments = (
        (tasks.ask, "Scorer", "Hello") if route == SEND else (tasks.start_batch, action, RECORDS)
    )
    with pytest.raises(TimeoutError):
        flow(lambda: call.with_options(timeout_seconds=TIMEOUT)(cargo, *arguments))()
    assert all_cancelled(cargo_emulator)


@pytest.mark.parametrize(
    ("name", "cancelled", "sent"),
    [
        ("send_and_sleep", True, signal.SIGTERM),
        ("send_and_sleep", False, signal.SIGTERM),
        ("send_and_await", True, signal.SIGTERM),
        ("send_and_await", False, signal.SIGINT),
    ],
)
def test_a_signal_cancels_the_work_only_if_the_run_is_cancelled(
    cargo, cargo_emulator, tmp_path, name, cancelled, sent
):
    with get_client(sync_client=True) as prefect:
        run = prefect.create_flow_run(getattr(deployed, name))
    options = worker(name, run.id, tmp_path / "disk")
    with Process(**options, stderr=subprocess.PIPE, text=True) as process:
        wait_until((tmp_path / "disk/sent").exists, 100)
        if cancelled:
            cancel(run.id)
        process.send_signal(sent)
        log = process.communicate()[1]
    assert (all_cancelled(cargo_emulator), LEFT in log) == (cancelled, not cancelled)


def waiting_call(module, name, cargo, action):
    """A task that waits for slow work, and its arguments."""
    arguments = {
        "ask": lambda: {"agent": "Scorer", "text": "Hello"},
        "wait_for_reply": lambda: {"handle": tasks.send_message(cargo, "Scorer", "Hello")},
        "run_batch": lambda: {"agent": "Scorer", "records": companies(3), **BATCH},
        "wait_for_batch": lambda: {"uuid": tasks.start_batch(cargo, action, RECORDS).uuid},
    }
    return getattr(module, name), {"cargo": cargo, **arguments[name]()}


@pytest.mark.parametrize("name", ["ask", "wait_for_reply", "run_batch", "wait_for_batch"])
@pytest.mark.parametrize(
    ("level", "module"), [("task", tasks), ("task", aio), ("flow", tasks), ("flow", aio)]
)
def test_a_timeout_with_no_retry_left_cancels_the_work(cargo, cargo_emulator, action, name, level, module):
    call, arguments = waiting_call(module, name, cargo, action)
    call = call.with_options(**{"timeout_seconds": TIMEOUT} if level == "task" else {"retries": 1})
    options = {"timeout_seconds": TIMEOUT} if level == "flow" else {}

    async def pipeline():
        await call(**arguments)

    with pytest.raises(TimeoutError):
        asyncio.run(flow(pipeline, **options)()) if call.isasync else flow(
            lambda: call(**arguments), **options
        )()
    assert all_cancelled(cargo_emulator)


def sleep_after_start(cargo, action):
    tasks.start_batch(cargo, action, RECORDS)
    time.sleep(60)


@pytest.mark.parametrize("way", ["flow", "task", "submitted"])
def test_a_timeout_outside_our_tasks_cancels_the_work(cargo, cargo_emulator, action, way):
    steps = task(sleep_after_start, timeout_seconds=TIMEOUT, cache_policy=NO_CACHE)
    pipeline = {
        "flow": flow(lambda: sleep_after_start(cargo, action), timeout_seconds=TIMEOUT),
        "task": flow(lambda: steps(cargo, action)),
        "submitted": flow(lambda: WAITS["server batch submitted"](cargo, action), timeout_seconds=TIMEOUT),
    }[way]
    with pytest.raises(TimeoutError):
        pipeline()
    assert all_cancelled(cargo_emulator)


def test_a_timeout_that_prefect_cannot_deliver_cancels_the_work(cargo, cargo_emulator):
    inner = flow(
        lambda: tasks.ask.submit(cargo, "Scorer", "Hello", timeout=20).result(), timeout_seconds=TIMEOUT
    )
    started = time.monotonic()
    with pytest.raises((TimeoutError, CancelledRun)):  # Prefect may notice only after the task has ended.
        flow(lambda: task(lambda: inner()).submit().result())()
    assert all_cancelled(cargo_emulator)
    assert time.monotonic() - started < 20


def test_a_timeout_cancels_only_the_work_of_the_run_that_timed_out(cargo, cargo_emulator):
    @flow
    def pipeline():
        tasks.send_message(cargo, "Scorer", "Kept")
        with pytest.raises(TimeoutError):
            tasks.ask.with_options(timeout_seconds=TIMEOUT)(cargo, "Scorer", "Late")

    pipeline()
    assert [status == "cancelled" for status in statuses(cargo_emulator)] == [False, True]


@pytest.mark.parametrize("retried", ["the task", "a task around it", "the flow", "the parent flow"])
def test_a_timeout_leaves_the_work_to_a_retry_and_says_so(cargo, cargo_emulator, caplog, retried):
    def retries(level):
        return {"retries": int(level == retried)}

    def finish_the_answers(*_):
        if cargo_emulator.ledger():
            time.sleep(0.5)  # Time for the last attempt to be mistaken for "no retry left".
            cargo_emulator.advance(601)

    hasty = tasks.run_batch.with_options(timeout_seconds=TIMEOUT + 4, **retries("the task"))
    hasty.on_running(finish_the_answers)
    around = task(lambda: hasty(cargo, "Scorer", companies(3), **BATCH), **retries("a task around it"))
    inner = flow(lambda: around(), **retries("the flow"))

    assert flow(lambda: inner(), **retries("the parent flow"))().counts["success"] == 3
    assert statuses(cargo_emulator) == ["success"] * 3
    assert LEFT in caplog.text


def test_the_last_attempts_timeout_cancels_the_work(cargo, cargo_emulator):
    with pytest.raises(TimeoutError):
        flow(lambda: tasks.ask(cargo, "Scorer", "Hello"), timeout_seconds=TIMEOUT, retries=1)()
    assert statuses(cargo_emulator) == ["cancelled"]


def test_timed_out_work_is_cancelled_once_its_retry_cannot_come(cargo, cargo_emulator):
    @flow(retries=1)
    def pipeline():
        with contextlib.suppress(TimeoutError):
            tasks.ask.with_options(timeout_seconds=TIMEOUT)(cargo, "Scorer", "Hello")
        return none_cancelled(cargo_emulator)

    assert pipeline()
    assert all_cancelled(cargo_emulator)


def test_a_flow_may_send_a_message_and_end(cargo, cargo_emulator, caplog):
    flow(lambda: tasks.send_message(cargo, "Scorer", "Hello"))()
    assert none_cancelled(cargo_emulator)
    assert LEFT not in caplog.text
