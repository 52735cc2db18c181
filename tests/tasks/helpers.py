import os

from prefect import get_client
from prefect.settings import get_current_settings
from prefect.states import Cancelling

from tests.harness.processes import python
from tests.support import prompts

BATCH = {"prompt": "Score {Company}", "job": "scores"}
RECORDS = [{"prompt": text} for text in prompts(3)]


def fails_once():
    attempts = []

    def fail():
        attempts.append(1)
        if len(attempts) == 1:
            raise RuntimeError("After the answer was paid for")

    return fail


def scorer_action(emulator):
    return {"agent_uuid": emulator.add_agent("Batch scorer")["uuid"]}


def statuses(emulator):
    return [charge.status for charge in emulator.ledger()]


def cancel(flow_run_id):
    with get_client(sync_client=True) as prefect:
        prefect.set_flow_run_state(flow_run_id, Cancelling(), force=True)


def worker(flow_name, flow_run_id, folder, program=None):
    """Arguments for `Process` that run a flow of `deployed.py` as a worker would, on an empty disk."""
    folder.mkdir()
    entrypoint = f"{os.path.dirname(__file__)}/deployed.py:{flow_name}"
    env = {
        "PREFECT_API_URL": get_current_settings().api.url,
        "PREFECT_HOME": str(folder),
        "PREFECT__FLOW_RUN_ID": str(flow_run_id),
    }
    command = [program or python("flow"), "-m", "prefect.flow_engine", entrypoint]
    return {"args": command, "cwd": folder, "env": os.environ | env}
