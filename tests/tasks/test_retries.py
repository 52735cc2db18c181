"""A retry creates and spends nothing more, and equal calls that are meant stay separate."""

import subprocess
import sys
from uuid import uuid4

import pytest
from prefect import flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRunResult
from prefect.context import TaskRunContext
from prefect.states import Scheduled
from prefect.task_runners import ProcessPoolTaskRunner

from cargo_prefect import tasks
from cargo_prefect.api.errors import OutcomeUnknownError, OutOfCreditsError, UnavailableError
from cargo_prefect.chat.handle import digest
from cargo_prefect.emulator import Fault
from tests.harness.processes import Process
from tests.support import SUBMIT, billed, companies, once_each, prompts, wait_until
from tests.tasks import deployed
from tests.tasks.helpers import BATCH, RECORDS, fails_once, scorer_action, worker

pytestmark = pytest.mark.usefixtures("prefect_server")


def test_equal_asks_in_a_process_pool_are_separate_and_a_retry_bills_nothing(cargo, cargo_emulator):
    fail, seen = fails_once(), []

    @flow(task_runner=ProcessPoolTaskRunner(max_workers=2), retries=1)
    def pipeline():
        own = tasks.ask(cargo, "Scorer", "Hello")
        replies = tasks.ask.map(cargo, "Scorer", ["Hello"] * 3).result()
        seen.append({reply.message_uuid for reply in [own, *replies]})
        fail()

    pipeline()
    assert (len(seen[0]), seen[1], len(cargo_emulator.ledger())) == (4, seen[0], 4)


def test_a_message_keeps_the_chat_name_that_the_first_release_gave_it(cargo, cargo_emulator):
    state = flow(lambda: tasks.ask(cargo, "Scorer", "Hello"))(return_state=True)
    chat = tasks.get_chat(cargo, state.result().chat_uuid)
    call = digest(chat.agent_uuid, None, "Hello", {})
    assert chat.name == f"cargo-prefect message {digest(f'{state.state_details.flow_run_id} 0', call)}"


def creations(cargo, emulator):
    """For each route that creates or spends, a task that calls it and the task's arguments."""
    connector = emulator.add_connector("notion")["uuid"]
    return {
        "POST ai/agents": (tasks.create_agent, ["New"], {}),
        SUBMIT: (tasks.start_batch, [scorer_action(emulator), RECORDS], {}),
        "POST ai/mcpServers": (tasks.create_mcp_server, ["New"], {}),
        "POST content/libraries/create": (
            tasks.create_library,
            ["New"],
            {"connector_uuid": connector, "extractor_slug": "pages"},
        ),
        "POST ai/documents": (tasks.create_document, ["Title", "Text"], {}),
        "POST ai/chats": (tasks.create_chat, ["New"], {}),
        "POST ai/prompts/optimize": (tasks.optimize_prompt, ["Be brief"], {}),
        "POST ai/prompts/generateJsonSchema": (tasks.generate_json_schema, ["A score"], {}),
        "POST ai/suggestedActions/generate": (tasks.generate_suggested_actions, ["Scorer"], {}),
    }


@pytest.mark.parametrize("retried", ["flow", "task", "task outside a flow"])
def test_a_retry_repeats_no_creation_and_two_equal_calls_stay_two(cargo, cargo_emulator, retried):
    fail, seen, calls = fails_once(), [], creations(cargo, cargo_emulator)

    def step():
        made = [call(cargo, *args, **kwargs) for call, args, kwargs in [*calls.values()] * 2]
        seen.append([getattr(each, "uuid", each) for each in made])
        fail()

    as_task = task(step, retries=1, cache_policy=NO_CACHE)
    {"flow": flow(step, retries=1), "task": flow(lambda: as_task())}.get(retried, as_task)()
    assert {route: len(cargo_emulator.requests(route)) for route in calls} == dict.fromkeys(calls, 2)
    assert seen[0] == seen[1]


def test_another_flow_run_creates_afresh(cargo, cargo_emulator):
    action = scorer_action(cargo_emulator)
    pipeline = flow(lambda: tasks.start_batch(cargo, action, RECORDS).uuid)
    assert pipeline() != pipeline()


def test_a_retry_creates_again_what_the_flow_has_deleted(cargo):
    fail = fails_once()

    @flow(retries=1)
    def pipeline():
        agent = tasks.create_agent(cargo, "Scratch")
        tasks.get_draft(cargo, agent)
        tasks.delete_agent(cargo, agent)
        fail()

    pipeline()


def test_a_retry_does_not_deploy_or_forget_again(cargo, cargo_emulator):
    fail = fails_once()
    tasks.run_batch(cargo, "Scorer", companies(2), **BATCH)

    @flow(retries=1)
    def pipeline():
        tasks.deploy_draft(cargo, "Scorer")
        tasks.forget_job(cargo, BATCH["job"])
        tasks.run_batch(cargo, "Scorer", companies(2), **BATCH)
        fail()

    pipeline()
    assert len(cargo_emulator.requests("POST ai/releases/draft/deploy")) == 1
    assert len(cargo_emulator.ledger()) == 4


def test_a_retry_deploys_a_draft_that_has_changed(cargo):
    fail, texts = fails_once(), iter(["First.", "Second."])

    @flow(retries=1)
    def pipeline():
        tasks.update_draft(cargo, "Scorer", system_prompt=next(texts))
        tasks.deploy_draft(cargo, "Scorer")
        fail()

    pipeline()
    assert tasks.get_deployed_release(cargo, "Scorer").to_json()["systemPrompt"] == "Second."


@pytest.mark.parametrize(
    "fault",
    [Fault("drop", SUBMIT, when="after"), Fault("drop", SUBMIT), Fault("late", SUBMIT, seconds=0.2)],
    ids=["reply lost", "request lost", "request late"],
)
def test_a_batch_whose_reply_is_lost_is_billed_once(cargo, cargo_emulator, fault):
    action = scorer_action(cargo_emulator)
    other_runs = tasks.start_batch(cargo, action, RECORDS)
    cargo_emulator.inject(fault)

    batch = flow(lambda: tasks.start_batch(cargo, action, RECORDS, settle=1))()
    assert [charge.batch_uuid for charge in cargo_emulator.ledger()] == [other_runs.uuid] * 3 + [
        batch.uuid
    ] * 3


def test_a_lost_batch_is_not_mistaken_for_one_that_differs_in_a_record(cargo, cargo_emulator):
    action = scorer_action(cargo_emulator)
    cargo_emulator.inject(Fault("drop", SUBMIT))

    @flow
    def pipeline():
        lost = tasks.start_batch.submit(cargo, action, RECORDS, settle=2)
        wait_until(lambda: cargo_emulator.requests(SUBMIT))
        other = tasks.start_batch(cargo, action, [*RECORDS[:2], {"prompt": "Other"}])
        return {lost.result().uuid, other.uuid}

    assert (len(pipeline()), len(cargo_emulator.ledger())) == (2, 6)


@pytest.mark.parametrize(
    ("route", "listing"),
    [("POST ai/agents", "GET ai/agents/list"), (SUBMIT, "GET orchestration/batches/list")],
)
def test_a_tasks_retry_finds_what_its_first_attempt_could_not_look_up(cargo, cargo_emulator, route, listing):
    call, args, _ = creations(cargo, cargo_emulator)[route]
    cargo_emulator.inject(Fault("drop", route, when="after"))
    cargo_emulator.inject(Fault("status", listing, status=403, skip=1 if route == SUBMIT else 2))

    flow(lambda: call.with_options(retries=1)(cargo, *args))()
    assert len(cargo_emulator.requests(route)) == 1


def test_a_refused_batch_is_sent_again_at_once_by_a_retry(cargo, cargo_emulator):
    action = scorer_action(cargo_emulator)
    cargo_emulator.inject(Fault("status", SUBMIT, status=402, times=2))
    with pytest.raises(OutOfCreditsError):
        flow(lambda: tasks.start_batch(cargo, action, RECORDS))()

    flow(lambda: tasks.start_batch(cargo, action, RECORDS), retries=1, timeout_seconds=30)()
    assert billed(cargo_emulator) == once_each(prompts(3))


def test_a_paid_call_that_cannot_be_looked_up_is_not_repeated(cargo, cargo_emulator):
    cargo_emulator.inject(Fault("drop", "POST ai/prompts/optimize", when="after"))
    with pytest.raises(OutcomeUnknownError, match="new flow run"):
        flow(lambda: tasks.optimize_prompt(cargo, "Be brief"), retries=1)()
    assert len(cargo_emulator.requests("POST ai/prompts/optimize")) == 1


def test_a_run_killed_before_its_reply_is_retried_on_an_empty_disk(cargo, cargo_emulator, tmp_path):
    parameters = {"action": scorer_action(cargo_emulator), "records": RECORDS}
    cargo_emulator.inject(Fault("slow", SUBMIT, when="after", seconds=5))
    with get_client(sync_client=True) as prefect:
        run = prefect.create_flow_run(deployed.create_and_start, parameters=parameters)
        with Process(**worker("create_and_start", run.id, tmp_path / "first")) as process:
            wait_until(cargo_emulator.ledger, 120)
            process.kill()
        prefect.set_flow_run_state(run.id, Scheduled(), force=True)
    # A new interpreter, since the calls must be recognised under another hash seed.
    subprocess.run(**worker("create_and_start", run.id, tmp_path / "second", sys.executable), check=True)

    assert len(cargo_emulator.requests("POST ai/agents")) == 1
    assert [each.batch_uuid for each in cargo_emulator.ledger()] == [
        (tmp_path / "second/batch").read_text()
    ] * 3


def test_a_retry_far_above_a_process_pool_bills_nothing_and_equal_calls_stay_two(cargo, cargo_emulator):
    fail, seen = fails_once(), []

    @task(cache_policy=NO_CACHE)
    def submitting():
        return tasks.ask.submit(cargo, "Scorer", "Hello").result().message_uuid

    @task(cache_policy=NO_CACHE)
    def between():
        return submitting()

    @task(retries=1, cache_policy=NO_CACHE)
    def retried():
        seen.append({submitting(), between()})
        fail()

    flow(lambda: retried(), task_runner=ProcessPoolTaskRunner(max_workers=1))()
    assert (len(seen[0]), seen[1], len(cargo_emulator.ledger())) == (2, seen[0], 2)


def test_a_call_under_a_task_that_prefect_does_not_show_is_not_sent(cargo, cargo_emulator, monkeypatch):
    monkeypatch.setattr("cargo_prefect.tasks.ancestry.PATIENCE", 0.3)

    @task(cache_policy=NO_CACHE)
    def under_an_unrecorded_task():
        TaskRunContext.get().task_run.task_inputs["__parents__"] = [TaskRunResult(id=uuid4())]
        tasks.ask(cargo, "Scorer", "Hello")

    with pytest.raises(UnavailableError, match="cannot be told from a retry"):
        flow(lambda: under_an_unrecorded_task(), task_runner=ProcessPoolTaskRunner(max_workers=1))()
    assert cargo_emulator.ledger() == []
