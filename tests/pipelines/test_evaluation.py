"""An evaluation on a flow run's page."""

import uuid

import pytest
from prefect import flow

from cargo_prefect import EvaluationError, tasks
from tests.evaluation.helpers import SCHEMA, SOL, Model, labelled
from tests.pipelines.helpers import events, post


def test_the_page_and_the_event_have_the_report_and_all_that_the_run_paid(cargo, cargo_emulator):
    cargo_emulator.add_agent("Sorter", languageModelSlug="gpt-6-luna")
    cargo_emulator.configure(responder=Model(), credits_per_answer=1)
    job = str(uuid.uuid4())
    work = {"prompt": "{text}", "job": job, "expected": {"colour": "truth"}, "output_schema": SCHEMA}
    work["candidates"] = {"luna": {}, "sol": SOL}

    @flow
    def choose():
        with pytest.raises(EvaluationError, match="cap"):
            tasks.evaluate_agent(cargo, "Sorter", labelled(12), max_credits=15, **work)
        return tasks.evaluate_agent(cargo, "Sorter", labelled(12), **work)

    state = choose(return_state=True)

    assert (state.result().best, state.result().credits, cargo_emulator.spent()) == ("sol", 9, 24)
    shown = post(
        "/artifacts/filter", artifacts={"flow_run_id": {"any_": [str(state.state_details.flow_run_id)]}}
    )
    [page] = [each["data"] for each in shown if "Best: sol" in each["description"]]
    for part in ("Accuracy against credits", "sol is better", "this flow run has paid 24 credits"):
        assert part in page
    emitted = {each["event"]: each["payload"] for each in events("cargo.evaluation", f"cargo.job.{job}", 2)}
    assert emitted["cargo.evaluation.failed"]["unfinished"] == ["sol"]
    assert emitted["cargo.evaluation.finished"]["candidates"]["luna"]["accuracy"] == 0.5
    assert emitted["cargo.evaluation.finished"]["flow_run_credits"] == 24
