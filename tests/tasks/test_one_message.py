"""Keys and schemas of `ask` inside real Prefect flows."""

import pytest
from prefect import flow
from prefect.runtime import flow_run
from prefect.task_runners import ProcessPoolTaskRunner
from pydantic import BaseModel, create_model

from cargo_prefect import tasks
from cargo_prefect.api.errors import ProtocolError
from cargo_prefect.emulator import Quirks
from cargo_prefect.tasks import ask
from tests.pipelines.helpers import artifacts, until

pytestmark = pytest.mark.usefixtures("prefect_server")


class Fit(BaseModel):
    score: int


@pytest.fixture
def cargo(cargo_emulator, cargo_credentials):
    cargo_emulator.add_agent("Scorer")
    return cargo_credentials


def test_three_submitted_asks_with_one_key_are_one_message(cargo, cargo_emulator):
    cargo_emulator.configure(round_trip=0.2)

    @flow
    def thrice():
        futures = [ask.submit(cargo, "Scorer", "Hi", idempotency_key="one") for _ in "abc"]
        return {future.result().message_uuid for future in futures}

    assert (len(thrice()), len(cargo_emulator.ledger())) == (1, 1)


def test_a_retry_with_a_renamed_class_pays_for_nothing(cargo, cargo_emulator):
    @flow(retries=1)
    def twice():
        schema = create_model(f"Fit{flow_run.run_count}", __base__=Fit)
        replies = [ask(cargo, "Scorer", "Hi", output_schema=schema) for _ in "ab"]
        assert flow_run.run_count == 2
        return {reply.message_uuid for reply in replies}

    assert (len(twice()), len(cargo_emulator.ledger())) == (2, 2)


def test_mapped_asks_stop_after_one_if_cargo_renames_their_chats(cargo, cargo_emulator):
    cargo_emulator.configure(quirks=Quirks.from_env(renames_answered_chats=True))

    @flow(retries=1)
    def many():
        ask.map(cargo, "Scorer", [f"Score {number}" for number in range(6)]).result()

    with pytest.raises(ProtocolError, match="renames"):
        many()
    assert len(cargo_emulator.ledger()) == 1


def test_the_processes_of_a_pool_add_up_to_one_total(prefect_server, cargo, cargo_emulator):
    cargo_emulator.configure(credits_per_answer=1)

    @flow(task_runner=ProcessPoolTaskRunner(max_workers=2))
    def pipeline():
        tasks.ask(cargo, "Scorer", "In the flow's own process")
        return tasks.ask.map(cargo, "Scorer", list("abcd")).result()

    run = pipeline(return_state=True).state_details.flow_run_id
    until(lambda: "has paid 5 credits." in artifacts(run)["credits"]["description"])
