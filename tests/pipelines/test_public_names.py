"""What `help()` and the reference say of the package and the example flows."""

import ast
import inspect
import re

import pytest

import cargo_prefect
from cargo_prefect import (
    CargoAgent,
    CargoCredentials,
    Estimate,
    ResultsFolder,
    RunHistory,
    approve_spend,
    tasks,
)
from cargo_prefect.docstrings import described_args
from tests.pipelines.helpers import ROOT

EXAMPLES = [
    path for folder in ("flows", "blocks", "deployments") for path in sorted((ROOT / folder).glob("*.py"))
]
OUR_TASKS = """send_message wait_for_reply ask watch_heartbeat cancel_job forget_job start_batch
wait_for_batch create_agent_from_template attach_knowledge deploy_agent plan_agent apply_agent
rollback_agent"""


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_imports_only_documented_names(example):
    reference = (ROOT / "docs/reference.md").read_text()
    for node in ast.walk(ast.parse(example.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cargo_prefect"):
            public = {"cargo_prefect": cargo_prefect.__all__, "cargo_prefect.tasks": dir(tasks)}[node.module]
            for name in (alias.name for alias in node.names):
                assert name in public
                assert re.search(rf"`{name}\b", reference), name


def test_the_import_paths_of_the_first_release_still_work():
    from cargo_prefect.batch.result import FAILURES
    from cargo_prefect.chat.heartbeat import HeartbeatResult
    from cargo_prefect.tasks import approval, folders, history

    assert (FAILURES, HeartbeatResult) == (cargo_prefect.FAILURES, cargo_prefect.HeartbeatResult)
    assert (approval.approve_spend, folders.Folder, history.RunHistory) == (
        approve_spend,
        ResultsFolder,
        RunHistory,
    )


@pytest.mark.parametrize(
    "public",
    [
        *(getattr(tasks, name).fn for name in OUR_TASKS.split()),
        *(CargoAgent, CargoCredentials, Estimate, ResultsFolder, RunHistory, approve_spend),
        *(CargoAgent.ask, CargoAgent.aask, CargoAgent.run_batch, CargoAgent.arun_batch),
        *(ResultsFolder.write, RunHistory.report_changes),
    ],
    ids=lambda public: public.__name__,
)
def test_help_describes_each_parameter(public):
    parameters = getattr(public, "model_fields", None) or inspect.signature(public).parameters
    assert set(re.findall(r"^\**(\w+):", described_args(public), re.M)) == parameters.keys() - {"self"}
