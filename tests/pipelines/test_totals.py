"""What a flow run says that it paid is what Cargo billed."""

import contextlib
import uuid

import pytest
from prefect import flow
from prefect.exceptions import Abort
from prefect.runtime import flow_run

from cargo_prefect import AgentSpec, tasks
from cargo_prefect.emulator import Answer, Fault
from cargo_prefect.reporting import batches, spending
from cargo_prefect.tasks import approval, watch
from flows.classification import classification
from tests.pipelines.helpers import BLOCK, after_the_gate, artifacts, events, post, until, write_leads
from tests.support import companies
from tests.tasks.helpers import BATCH, RECORDS, cancel, fails_once, scorer_action


def shown_total(run):
    """The description of the run's one artifact of credits."""
    found = post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [str(run)]}})
    [total] = [each["description"] for each in found if each["key"] == "cargo-credits"]
    return total.replace("<br>", "")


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


@pytest.mark.parametrize("answer", [Answer(text="Hi"), Answer(error="Overloaded.")])
def test_an_answer_that_an_earlier_flow_run_paid_for_is_free(cargo, cargo_emulator, answer):
    cargo_emulator.add_agent("Scorer")
    cargo_emulator.configure(credits_per_answer=2, responder=lambda question: answer)

    @flow
    def pipeline(key):
        tasks.ask(cargo, "Scorer", "Hello", idempotency_key=key, return_state=True)
        return flow_run.id

    first = pipeline(key := uuid.uuid4().hex)
    cargo_emulator.advance(60)
    second = pipeline(key)
    assert cargo_emulator.spent() == pytest.approx(2)
    until(lambda: "has paid 2 credits." in shown_total(first))
    until(lambda: "has paid 0 credits." in shown_total(second))


def classify(tmp_path, rows, pipeline=classification, **options):
    """Run the nightly flow on a new job. Returns its state, its run's id and the job."""
    leads, job = write_leads(tmp_path / "leads.csv", range(rows)), str(uuid.uuid4())
    state = pipeline(leads, str(tmp_path), credentials=BLOCK, job=job, return_state=True, **options)
    return state, state.state_details.flow_run_id, job


def test_a_night_whose_rows_are_all_in_the_sample_shows_them_and_the_gate(
    cargo, cargo_emulator, tmp_path, caplog
):
    cargo_emulator.configure(credits_per_answer=0.25)
    _, run, job = classify(tmp_path, 15)

    assert cargo_emulator.spent() == 9.75
    assert "has paid 9.75 credits." in shown_total(run)
    shown = artifacts(run)
    assert "15 answered, 0 failed, 3.75 credits." in shown["summary"]["description"]
    assert "3.75 credits" in shown["progress"]["description"]
    assert f"Output: {tmp_path}/classified.csv" in shown["summary"]["data"]
    assert (
        "Sent 15 (15 by an estimate or an earlier try), reused 0, 3.75 credits. "
        f"Wrote {tmp_path}/classified.csv. In all, this flow run has paid 9.75 credits."
    ) in caplog.text
    [payload] = [event["payload"] for event in events("cargo.batch", f"cargo.job.{job}")]
    assert [payload[name] for name in ("sent", "reused", "credits", "flow_run_credits")] == [
        15,
        0,
        3.75,
        9.75,
    ]


def test_the_sample_counts_towards_the_approval(cargo, cargo_emulator, tmp_path, monkeypatch):
    cargo_emulator.configure(credits_per_answer=0.25)
    forms = []
    monkeypatch.setattr(approval, "pause_flow_run", lambda wait_for_input, **_: forms.append(wait_for_input))
    state, _, job = classify(tmp_path, 50, approve_above=10)

    assert (state.is_cancelled(), cargo_emulator.spent()) == (True, 11)
    assert "30 leads were not sent. The sample cost 5 credits" in state.message
    for fact in (
        f"Job {job} would cost this run about 12.5 credits",
        "Lead classifier",
        "nobody decides by 20",
    ):
        assert fact in forms[0]._description


def test_a_sample_that_fails_ends_the_run_with_its_cause(cargo, cargo_emulator, tmp_path):
    cargo_emulator.configure(responder=after_the_gate(lambda question: Answer(error="Overloaded.")))
    state, run, _ = classify(tmp_path, 50)

    assert "All 20 rows of the estimate's sample failed" in state.message
    assert "cause: Overloaded. Mend that, then run again with retry_failed." in state.message
    assert "<td>20</td><td>Overloaded.</td>" in artifacts(run)["summary"]["data"]


def test_a_retry_of_a_capped_run_fails_at_once_with_what_was_paid(cargo, cargo_emulator, tmp_path):
    cargo_emulator.configure(credits_per_answer=0.25)
    state, run, _ = classify(tmp_path, 40, classification.with_options(retries=1), max_credits=8)

    assert cargo_emulator.spent() == 14
    assert "Start a new run to go on" in state.message
    assert "has paid 8 credits on the job" in state.message
    assert "has paid 14 credits." in shown_total(run)


def test_a_long_run_logs_its_progress_and_a_cancelled_one_is_summed_up(
    cargo, cargo_emulator, monkeypatch, caplog
):
    monkeypatch.setattr(batches, "_FIRST_LOG_SECONDS", 0)
    monkeypatch.setattr(watch, "POLL_SECONDS", 0.2)
    cargo_emulator.add_agent("Scorer")
    latencies = iter([0] * 4)
    cargo_emulator.configure(credits_per_answer=1, responder=lambda q: Answer(latency=next(latencies, 3600)))
    runs = []

    @flow
    def pipeline():
        runs.append(flow_run.id)
        work = tasks.run_batch.submit(cargo, "Scorer", companies(9), concurrency=2, **BATCH)
        until(lambda: len(cargo_emulator.ledger()) == 6)
        cancel(flow_run.id)
        work.wait()

    with contextlib.suppress(Abort):
        pipeline(return_state=True)
    assert "Job 'scores': 0 of 9 rows, 0 failed, 0 credits" in caplog.text
    summary = until(lambda: artifacts(runs[0]).get("summary"))
    assert (
        "Cancelled. 4 of 9 rows done, 4 credits, plus 2 messages of unknown cost." in summary["description"]
    )


def test_a_row_that_the_estimate_has_retried_is_not_retried_again(cargo, cargo_emulator, tmp_path):
    cargo_emulator.configure(responder=after_the_gate(lambda question: "Junk"))
    leads = write_leads(tmp_path / "leads.csv", range(3))
    for retry_failed in (False, True):
        classification(leads, str(tmp_path), credentials=BLOCK, retry_failed=retry_failed, return_state=True)

    assert sum(charge.prompt.endswith("Hello") for charge in cargo_emulator.ledger()) == 6


@pytest.mark.parametrize("flow_retries", [0, 1])
def test_a_failed_gate_is_not_retried_until_it_passes(cargo, cargo_emulator, flow_retries):
    said = iter(["Bad", "Good"])
    cargo_emulator.configure(responder=lambda question: next(said), credits_per_answer=2)
    spec = AgentSpec(name="Gated", gate=[{"prompt": "Hello", "contains": "Good"}])
    apply = tasks.apply_agent.with_options(retries=1)
    state = flow(lambda: apply(cargo, spec), retries=flow_retries)(return_state=True)

    assert (state.is_failed(), len(cargo_emulator.ledger())) == (True, 1)
    assert [agent.name for agent in tasks.list_agents.fn(cargo)] == ["Gated"]
    until(lambda: "has paid 2 credits." in shown_total(state.state_details.flow_run_id))


def test_a_gate_that_is_cut_short_counts_for_the_run_that_sent_its_cases(cargo, cargo_emulator):
    cargo_emulator.configure(credits_per_answer=2, latency=30)
    cargo_emulator.inject(Fault("status", "GET ai/messages/{uuid}", status=403))
    spec = AgentSpec(name="Gated", gate=[{"prompt": "Hello", "check": lambda reply: True}])
    pipeline = flow(lambda: tasks.apply_agent(cargo, spec))
    first = pipeline(return_state=True).state_details.flow_run_id
    cargo_emulator.advance(60)
    second = pipeline(return_state=True).state_details.flow_run_id

    assert len(cargo_emulator.ledger()) == 1
    until(lambda: "1 message of unknown cost" in shown_total(first))
    until(lambda: "has paid 0 credits." in shown_total(second))


def test_prompt_tasks_count_once_unless_cargo_refused_them(cargo, cargo_emulator):
    route = "POST ai/prompts/optimize"
    cargo_emulator.inject(Fault("status", route, status=400))
    cargo_emulator.inject(Fault("drop", route, when="after"))

    @flow(retries=1)
    def pipeline():
        for prompt in ("Refused", "Lost", "Answered")[flow_run.run_count - 1 :]:
            tasks.optimize_prompt(cargo, prompt, return_state=True)
        raise RuntimeError

    run = pipeline(return_state=True).state_details.flow_run_id
    until(lambda: "2 messages of unknown cost" in shown_total(run))


def test_a_flows_retry_does_not_ask_a_gates_table_until_its_answers_are_valid(cargo, cargo_emulator):
    said = iter(["Junk"])
    cargo_emulator.configure(responder=lambda question: next(said, '{"is_red": true}'))
    schema = {"type": "object", "properties": {"is_red": {"type": "boolean"}}, "required": ["is_red"]}
    table = [{"thing": thing, "label": True} for thing in ("rose", "ruby")]
    gate = {"table": table, "prompt": "{thing}", "expected": {"is_red": "label"}}
    spec = AgentSpec(name="Gated", model="gpt-6-luna", output_schema=schema, gate=gate)
    state = flow(lambda: tasks.apply_agent(cargo, spec), retries=1)(return_state=True)

    assert ("1 of 2 labelled rows" in state.message, len(cargo_emulator.ledger())) == (True, 2)
