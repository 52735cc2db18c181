"""What a flow run says that it paid is what Cargo billed."""

import uuid

import pytest
from prefect import flow
from prefect.runtime import flow_run

from cargo_prefect import AgentSpec, tasks
from cargo_prefect.reporting import spending
from tests.pipelines.helpers import post, until
from tests.tasks.helpers import RECORDS, fails_once, scorer_action


def shown_total(run):
    """The description of the run's one artifact of credits."""
    found = post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [str(run)]}})
    [total] = [each["description"] for each in found if each["key"] == "cargo-credits"]
    return total


def test_every_task_that_pays_counts_once_over_retries_in_new_processes(cargo, cargo_emulator):
    cargo_emulator.configure(credits_per_answer=0.25)
    spec = AgentSpec(name="Gated", gate=[{"prompt": "Hello", "check": lambda reply: True}])
    action, fail = scorer_action(cargo_emulator), fails_once()

    @flow
    def child(agent):
        tasks.ask(cargo, agent, "From a subflow")

    @flow(retries=1)
    def pipeline():
        spending._by_flow_run.clear()  # As on another worker.
        agent = tasks.apply_agent(cargo, spec)
        child(agent)
        tasks.wait_for_batch(cargo, tasks.start_batch(cargo, action, RECORDS).uuid)
        fail()
        tasks.ask(cargo, agent, "Only on the retry")
        return flow_run.id

    run = pipeline()
    assert len(cargo_emulator.ledger()) == 6
    until(lambda: f"has paid {cargo_emulator.spent():g} credits." in shown_total(run))


def test_an_answer_that_an_earlier_flow_run_paid_for_is_free(cargo, cargo_emulator):
    cargo_emulator.add_agent("Scorer")
    cargo_emulator.configure(credits_per_answer=2)

    @flow
    def pipeline(key):
        tasks.ask(cargo, "Scorer", "Hello", idempotency_key=key)
        return flow_run.id

    first = pipeline(key := uuid.uuid4().hex)
    cargo_emulator.advance(60)
    second = pipeline(key)
    assert cargo_emulator.spent() == pytest.approx(2)
    until(lambda: "has paid 2 credits." in shown_total(first))
    until(lambda: "has paid 0 credits." in shown_total(second))
