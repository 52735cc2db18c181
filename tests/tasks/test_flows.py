"""The tasks inside real Prefect flows."""

import asyncio
import inspect
import pickle
import time

import pytest
from prefect import Task, flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate
from pydantic import BaseModel

import cargo_prefect
from cargo_prefect import AgentSpec, BatchError, CargoAgent, CargoCredentials, InputError, tasks
from cargo_prefect.emulator import Answer, Fault, default_answer
from cargo_prefect.tasks import aio, apply_agent, ask, run_batch
from tests.support import billed, companies, once_each, prompts, read_csv, write_csv
from tests.tasks.helpers import BATCH, fails_once

pytestmark = pytest.mark.usefixtures("prefect_server")


class Fit(BaseModel):
    segment: str
    score: int


def test_the_main_flow_run_twice_creates_deploys_and_bills_nothing(
    cargo_emulator, cargo, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/profile.md").write_text("We sell to data teams.")
    write_csv("accounts.csv", [row | {"Website": "example.com"} for row in companies(25)])
    cargo.save("main-flow", overwrite=True)

    @flow
    def score_accounts(path: str) -> None:
        cargo = CargoCredentials.load("main-flow")
        spec = AgentSpec(
            name="Account scorer",
            model="gpt-6-luna",
            system_prompt="Score each company against our customer profile.",
            knowledge=["docs/profile.md"],
        )
        agent = apply_agent(cargo, spec)
        run_batch(
            cargo, agent, path,
            prompt="Score {Company} ({Website})",
            output_schema=Fit, job="account-scores", to="scored.csv", max_credits=50,
        )  # fmt: skip

    score_accounts("accounts.csv")
    first = read_csv("scored.csv")
    cargo_emulator.clear_requests()
    score_accounts("accounts.csv")

    assert (cargo_emulator.writes(), len(cargo_emulator.ledger())) == ([], 25)
    assert read_csv("scored.csv") == first
    assert {row["cargo_status"] for row in first} == {"success"}


def test_a_retried_flow_gets_its_first_answers_and_equal_asks_stay_two(cargo_emulator, cargo):
    fail, seen = fails_once(), []

    @flow(retries=1)
    def pipeline():
        seen.append([ask(cargo, "Scorer", "Hello").message_uuid for _ in range(2)])
        fail()

    pipeline()
    assert (seen[0], len(set(seen[0])), len(cargo_emulator.ledger())) == (seen[1], 2, 2)
    pipeline()
    assert len(cargo_emulator.ledger()) == 4


@pytest.mark.parametrize("retried", ["task around it", "subflow", "parent of the subflow"])
def test_a_retry_at_any_level_bills_nothing_more(cargo_emulator, cargo, retried):
    fail = fails_once()

    def step():
        reply = ask(cargo, "Scorer", "Hello")
        if retried != "parent of the subflow":
            fail()
        return reply.message_uuid

    inner = (
        task(step, retries=1, cache_policy=NO_CACHE) if retried == "task around it" else flow(step, retries=1)
    )

    @flow(retries=1)
    def pipeline():
        messages = {ask(cargo, "Scorer", "Hello").message_uuid, inner(), inner()}
        fail()
        return messages

    assert len(pipeline()) == len(cargo_emulator.ledger()) == 3


def test_a_tasks_own_retry_is_the_same_call(cargo_emulator, cargo):
    cargo_emulator.inject(Fault("status", "GET ai/messages/{uuid}", status=403))
    patient = ask.with_options(retries=1)

    assert flow(lambda: patient(cargo, "Scorer", "Hello"))().text == default_answer("Hello")
    assert len(cargo_emulator.ledger()) == 1
    assert patient.cache_policy is NO_CACHE


def test_ask_maps_over_200_prompts(cargo_emulator, cargo):
    @flow
    def pipeline():
        return ask.map(cargo, tasks.get_agent(cargo, "Scorer"), prompts(200)).result()

    assert [reply.text for reply in pipeline()] == [default_answer(text) for text in prompts(200)]
    assert billed(cargo_emulator) == once_each(prompts(200))


def test_an_async_flow_has_the_same_tasks(cargo):
    @flow
    async def pipeline():
        handle = await aio.send_message(cargo, "Scorer", "Hello")
        return await asyncio.gather(
            aio.wait_for_reply(cargo, handle), aio.run_batch(cargo, "Scorer", companies(3), **BATCH)
        )

    reply, result = asyncio.run(pipeline())
    assert (reply.text, result.counts["success"]) == (default_answer("Hello"), 3)


def test_records_can_come_from_another_task_a_mapped_one_or_a_generator(cargo):
    make = task(companies)

    @flow
    def pipeline():
        one = task(lambda number: {"Company": f"Company {number}"})
        sources = (make.submit(3), one.map(range(3)), (row for row in companies(3)))
        return [
            list(run_batch.submit(cargo, "Scorer", source, **BATCH).result().rows()) for source in sources
        ]

    first, *others = pipeline()
    assert (len(first), others) == (3, [first, first])


def test_prefect_does_not_walk_the_records(cargo):
    class Counted(dict):
        walked = 0

        def items(self):
            Counted.walked += 1
            return super().items()

    records = [{"Company": "A"}, Counted(Company="B")]
    for batch in (run_batch, run_batch.with_options(name="other")):
        flow(lambda: batch(cargo, "Scorer", records, limit=1, **BATCH))()  # noqa: B023

    assert Counted.walked == 0


def test_max_age_asks_again_in_a_loop_but_not_in_a_retry(cargo_emulator, cargo):
    fail = fails_once()

    @flow(retries=1)
    def pipeline():
        run_batch(cargo, "Scorer", companies(2), max_age=0, **BATCH)
        fail()
        assert len(cargo_emulator.ledger()) == 2
        run_batch(cargo, "Scorer", companies(2), max_age=0, **BATCH)

    pipeline()
    assert len(cargo_emulator.ledger()) == 4


def test_a_flow_runs_retries_share_its_cap(cargo_emulator, cargo):
    cargo_emulator.configure(credits_per_answer=1)

    with pytest.raises(BatchError, match="spending cap"):
        flow(lambda: run_batch(cargo, "Scorer", companies(50), max_credits=5, **BATCH), retries=2)()
    assert cargo_emulator.spent() == 5


def test_a_global_concurrency_limit_bounds_the_records_in_flight_across_runs(cargo_emulator, cargo):
    with get_client(sync_client=True) as prefect:
        prefect.create_global_concurrency_limit(GlobalConcurrencyLimitCreate(name="three", limit=3))
    times = []
    cargo_emulator.configure(responder=lambda question: times.append(time.monotonic()), latency=0.5)

    @flow
    def pipeline():
        with pytest.raises(InputError, match="no global concurrency limit 'trhee'"):
            run_batch(cargo, "Scorer", companies(1), concurrency_limit="trhee", **BATCH)
        run_batch.map(
            cargo,
            "Scorer",
            [companies(4), companies(4, 4)],
            concurrency_limit="three",
            prompt="Score {Company}",
            job=["a", "b"],
        ).result()

    pipeline()
    assert len(times) == 8
    assert min(later - earlier for earlier, later in zip(times, times[3:], strict=False)) > 0.45


def test_a_saved_agent_block_asks_and_runs_batches(cargo):
    CargoAgent(credentials=cargo, agent="Scorer").save("saved-scorer", overwrite=True)

    @flow
    def pipeline():
        scorer = CargoAgent.load("saved-scorer")
        return scorer.ask("Hello").text, scorer.run_batch(companies(2), **BATCH).sent

    @flow
    async def async_pipeline():
        scorer = await CargoAgent.aload("saved-scorer")
        return (await scorer.aask("Hello")).text, (await scorer.arun_batch(companies(3), **BATCH)).sent

    assert pipeline() == (default_answer("Hello"), 2)
    assert asyncio.run(async_pipeline()) == (default_answer("Hello"), 1)


def test_blocks_as_the_first_release_saved_them_still_open():
    stored = {"api_token": "token", "base_url": "http://127.0.0.1:9", "workspace_uuid": None}
    block = CargoAgent.model_validate({"credentials": stored, "agent": "Scorer"})

    assert (block.credentials.api_token.get_secret_value(), block.agent) == ("token", "Scorer")
    assert [each.get_block_type_slug() for each in (block, block.credentials)] == [
        "cargo-agent",
        "cargo-credentials",
    ]


def test_blocks_hide_the_token_and_refuse_a_misspelt_field(cargo_emulator, cargo, monkeypatch):
    agent = CargoAgent(credentials=cargo, agent="Scorer")
    assert cargo_emulator.token not in f"{agent!r} {agent} {agent.model_dump_json()}"
    assert pickle.loads(pickle.dumps(agent)) == agent
    with pytest.raises(InputError, match=r"^(?!.*hunter2).*Did you mean 'api_token'"):
        CargoCredentials(api_token="x", api_tokn="hunter2")
    monkeypatch.delenv("CARGO_API_TOKEN")
    with pytest.raises(InputError, match="CARGO_API_TOKEN is not set"):
        CargoCredentials.from_env()


def test_every_task_is_a_real_uncached_task_with_an_async_twin():
    def listed(module):
        return {name: value for name, value in vars(module).items() if isinstance(value, Task)}

    assert listed(tasks).keys() == listed(aio).keys() > {"ask", "run_batch", "apply_agent"}
    for name, sync in listed(tasks).items():
        twin = getattr(aio, name)
        assert (sync.isasync, twin.isasync, sync.cache_policy, twin.cache_policy) == (
            False,
            True,
            NO_CACHE,
            NO_CACHE,
        )
        assert inspect.signature(sync.fn) == inspect.signature(twin.fn)
        assert next(iter(inspect.signature(sync.fn).parameters)) == "cargo"
    assert [name for name in cargo_prefect.__all__ if not hasattr(cargo_prefect, name)] == []


def test_outside_a_flow_a_run_does_not_retry_what_its_estimate_has(cargo, cargo_emulator):
    cargo_emulator.configure(responder=lambda question: Answer(error="Down."))
    for call in (run_batch, tasks.estimate_batch, run_batch):
        call(cargo, "Scorer", companies(3), retry_failed=True, max_failure_rate=1, **BATCH)

    assert len(cargo_emulator.ledger()) == 6


def test_outside_a_flow_the_rows_of_a_failed_estimate_can_be_retried(cargo, cargo_emulator):
    job = BATCH | {"retry_failed": True}
    cargo_emulator.configure(responder=lambda question: Answer(error="Down."))
    with pytest.raises(BatchError, match="run again with retry_failed"):
        tasks.estimate_batch(cargo, "Scorer", companies(4), sample=2, **job)
    cargo_emulator.configure(responder=None)

    assert run_batch(cargo, "Scorer", companies(4), **job).counts["success"] == 4
