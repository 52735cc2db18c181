"""Only a run that was neither retried nor resumed skips the look for an earlier message."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from prefect.client.schemas.objects import FlowRun
from prefect.states import Running

from cargo_prefect.tasks.runs import RunAttempt

START = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("number", "running_since", "is_first"),
    [(1, START, True), (2, START, False), (1, START + timedelta(hours=1), False)],
    ids=["first", "retried", "resumed"],
)
def test_a_flow_run_is_on_its_first_try_until_it_runs_again(number, running_since, is_first):
    run = FlowRun(flow_id=uuid4(), start_time=START, state=Running(timestamp=running_since))
    assert RunAttempt(run, number, retries=0).is_first is is_first
