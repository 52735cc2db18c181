"""The deployments as a team runs them: a real server, a process worker and `prefect deploy --all`."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import httpx
import pytest

from cargo_prefect.emulator import Answer, Emulator
from flows.examples.responder import respond
from tests.harness.processes import python
from tests.pipelines.helpers import ROOT, read_csv, read_lines, until, write_leads

pytestmark = [pytest.mark.xdist_group("deployments"), pytest.mark.timeout(600)]

PATIENCE = 180
RESEARCH, NIGHTLY = "account-research/weekly", "lead-classification/nightly"
MONITOR, ENRICHMENT = "account-monitor/every-15-minutes", "lead-enrichment/nightly"


def forked(command):
    """The arguments that run a `python` or `prefect` command from the fork server."""
    program, *arguments = command.split()
    script = [] if program == "python" else [Path(sys.executable).with_name(program)]
    return [python("flow"), *script, *arguments]


class Site:
    def __init__(self, folder, url, cargo, stack):
        self.folder, self.cargo, self.stack = folder, cargo, stack
        self.api = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))
        self.env = {
            **os.environ,
            **cargo.env(),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PREFECT_HOME": str(folder / "home"),
            "PREFECT_API_URL": url,
            "PREFECT_WORKER_QUERY_SECONDS": "1",
        }

    def call(self, command):
        done = subprocess.run(forked(command), cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self, command):
        """Its output goes to the test's own, which pytest shows after a failure."""
        process = subprocess.Popen(forked(command), cwd=self.folder, env=self.env, start_new_session=True)
        self.stack.callback(process.wait)
        self.stack.callback(os.killpg, process.pid, signal.SIGKILL)

    def post(self, path, **body):
        return self.api.post(path, json=body).raise_for_status().json()

    def deployment(self, name):
        return self.api.get(f"deployments/name/{name}").raise_for_status().json()

    def run(self, name, **parameters):
        path = f"deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.post(path, parameters=parameters, idempotency_key=str(uuid.uuid4()))["id"]

    def wait(self, run, wanted="COMPLETED"):
        def reached():
            state = self.api.get(f"flow_runs/{run}").json()["state"]
            assert state["type"] in (wanted, "SCHEDULED", "PENDING", "RUNNING", "CANCELLING"), state
            return state["type"] == wanted and state

        return until(reached, PATIENCE)

    def artifacts(self, run):
        found = self.post("artifacts/filter", artifacts={"flow_run_id": {"any_": [run]}})
        return {artifact["metadata_"]["cargo"] for artifact in found}

    def paid(self, text):
        return [charge for charge in self.cargo.ledger() if text in charge.prompt]

    def event(self, name, *runs):
        wanted = {"event": {"name": [name]}, "related": {"id": [f"prefect.flow-run.{run}" for run in runs]}}
        return until(lambda: self.post("events/filter", filter=wanted)["events"], 60)


@pytest.fixture(scope="module")
def site(tmp_path_factory, prefect_server):
    folder = tmp_path_factory.mktemp("site")
    for part in ("flows", "blocks", "deployments"):
        shutil.copytree(ROOT / part, folder / part)
    with Emulator(respond, credits_per_answer=0.5) as cargo, contextlib.ExitStack() as stack:
        site = Site(folder, prefect_server, cargo, stack)
        site.call("prefect block register --module cargo_prefect.blocks")
        site.call("python blocks/save_blocks.py")
        site.call("prefect work-pool create cargo --type process")
        site.start("prefect worker start --pool cargo")
        site.call("prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml")
        yield site


def timetable(site):
    deployments = {name: site.deployment(name) for name in TIMETABLE}
    return {
        name: (
            [s["schedule"]["cron"] for s in d["schedules"] if s["active"]],
            d["global_concurrency_limit"]["limit"],
        )
        for name, d in deployments.items()
    }


TIMETABLE = {
    RESEARCH: (["0 6 * * 1"], 1),
    NIGHTLY: (["0 2 * * *"], 1),
    MONITOR: (["*/15 * * * *"], 1),
    ENRICHMENT: (["0 3 * * *"], 1),
}


def test_each_pipeline_has_its_schedule_and_no_overlap(site):
    assert timetable(site) == TIMETABLE


def test_all_three_run_to_completion_with_an_approval_on_the_way(site):
    leads = write_leads(site.folder / "leads.csv", range(60))
    nightly, research, monitor = site.run(NIGHTLY, leads=leads), site.run(RESEARCH), site.run(MONITOR)

    keys = site.wait(nightly, "PAUSED")["state_details"]["run_input_keyset"]
    question = until(
        lambda: (r := site.api.get(f"flow_runs/{nightly}/input/{keys['description']}")).is_success and r
    )
    assert "would cost this run about 30 credits" in question.text
    assert len(site.paid("Hello")) == 20
    assert site.post(f"flow_runs/{nightly}/resume", run_input={"decision": "approve"})["status"] == "ACCEPT"
    for run in (nightly, research, monitor):
        site.wait(run)

    assert len(site.paid("Hello")) == 60
    assert {
        row["cargo_status"] for row in read_csv(site.folder / "output/classification/classified.csv")
    } == {"success"}
    assert len(site.paid("brief")) == len(read_lines(site.folder / "output/research")) == 5
    topics = ("credits", "plan", "gate", "release", "estimate", "progress", "summary")
    until(lambda: site.artifacts(nightly) == set(topics))
    assert site.event("cargo.batch.finished", nightly)

    site.cargo.advance(901)
    site.wait(stopping := site.run(MONITOR, action="stop"))
    site.cargo.advance(9000)
    assert len(site.paid("Check for anything new")) == 1
    assert len(read_lines(site.folder / "output/heartbeat")) == 2
    assert site.event("cargo.heartbeat.finding", monitor, stopping)


def test_cancelling_in_mid_run_cancels_the_messages_on_cargo(site):
    (site.folder / "slow.csv").write_text("Company,Domain\n" + "".join(f"Slow,{n}\n" for n in range(10)))
    latencies = iter([0])  # A capped run goes on only once its first answer has shown the price.
    site.cargo.configure(responder=lambda question: Answer(latency=next(latencies, 3600)))
    run = site.run(RESEARCH, accounts="slow.csv", folder="cancelled")
    until(lambda: len(site.paid("Slow")) >= 3, PATIENCE)
    site.post(f"flow_runs/{run}/set_state", state={"type": "CANCELLING"})
    site.wait(run, "CANCELLED")
    site.cargo.configure(responder=respond)
    until(lambda: {charge.status for charge in site.paid("Slow")[1:]} == {"cancelled"})
    assert len(site.paid("Slow")) < 10


def test_the_serve_script_runs_the_same_deployments_without_a_pool(site):
    for name in TIMETABLE:
        site.api.delete(f"deployments/{site.deployment(name)['id']}").raise_for_status()
    site.env["PREFECT_RUNNER_POLL_FREQUENCY"] = "1"
    site.start("python deployments/serve.py")
    until(lambda: site.api.get(f"deployments/name/{MONITOR}").is_success, PATIENCE)
    assert timetable(site) == TIMETABLE
    site.wait(site.run(RESEARCH, folder="served"))
    assert len(read_lines(site.folder / "served")) == 5
