import pytest

from cargo_prefect import Packing
from cargo_prefect.api.errors import BatchError
from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.batch.runner import run_batch
from tests.packing.helpers import LABELS, label_it


@pytest.fixture
def cargo(cargo_emulator):
    cargo_emulator.add_agent("Labeller")
    cargo_emulator.configure(responder=label_it)
    return cargo_emulator


@pytest.fixture(params=["chat", "server"])
def via(request):
    return request.param


@pytest.fixture
def request_for(cargo):
    """By default in packs of 10, with no audit."""

    def request_for(records, agent="Labeller", **options):
        usual = {"prompt": "Score {Company}", "job": "labels", "settle": 0.5, "output_schema": LABELS}
        return BatchRequest(agent, records, **usual | {"pack": Packing(10, min_agreement=0)} | options)

    return request_for


@pytest.fixture
def run(client, request_for):
    return lambda records, hooks=None, **options: run_batch(client, request_for(records, **options), hooks)


@pytest.fixture
def stopped(run):
    """A run that must raise; gives its result."""

    async def stopped(records, match=None, **options):
        with pytest.raises(BatchError, match=match) as caught:
            await run(records, **options)
        return caught.value.result

    return stopped
