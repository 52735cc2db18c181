"""Jobs and agents that the first release made go on for free. That release's own code makes them here."""

import asyncio
import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
from pydantic import create_model

from cargo_prefect.agents import AgentSpec, apply_agent, plan_agent
from cargo_prefect.api.errors import AgentChangedError, PromptChangedError
from cargo_prefect.emulator import Quirks
from tests.harness.processes import python
from tests.records.workbooks import save

pytestmark = [pytest.mark.anyio, pytest.mark.xdist_group("first-release")]

FIRST_RELEASE = "c66a39f"
FIT = create_model("Fit", score=(int, ...), note=(str, "none"))
ROWS = [{"Company": f"Company {number}\r\nLtd", "Size": float(number)} for number in range(13)]
PROMPT = "Score {Company} of {Size}"
GATE = {"cases": [{"prompt": "Score Acme", "contains": "score"}]}
PROGRAM = f"""
import asyncio, os, sys
from pydantic import create_model

# The fork server has imported the present release.
for name in [name for name in sys.modules if name.startswith("cargo_prefect")]:
    del sys.modules[name]
import cargo_prefect
from cargo_prefect.agents import AgentSpec, apply_agent
from cargo_prefect.api.client import CargoClient
from cargo_prefect.batch.request import BatchRequest
from cargo_prefect.batch.run import run_batch

assert cargo_prefect.__file__.startswith(os.getcwd())
Fit = create_model("Fit", score=(int, ...), note=(str, "none"))
via, whose, path = sys.argv[1:]

async def main():
    async with CargoClient(os.environ["CARGO_API_TOKEN"], os.environ["CARGO_BASE_URL"]) as client:
        await apply_agent(client, AgentSpec(name="Typed", output_schema=Fit, gate={GATE!r}))
        schema = Fit if whose == "the job's" else None
        job = dict(prompt={PROMPT!r}, job="scores", via=via, output_schema=schema)
        await run_batch(client, BatchRequest("Typed", path or {ROWS[:12]!r}, **job))

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    command = ["git", "archive", FIRST_RELEASE, "cargo_prefect"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip("this checkout lacks the project's history")
    folder = tmp_path_factory.mktemp("first-release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def old_job(first_release, cargo, unrecorded):
    async def old_job(via, whose="the job's", path=""):
        # A Cargo on which that release worked at all.
        lenient = {"strict_schemas": False, "batch_kind": "records", "outputs_export_refuses_batches": False}
        cargo.configure(quirks=Quirks.from_env(**lenient))
        command, env = (
            [python("command"), "-c", PROGRAM, via, whose, str(path)],
            os.environ | {"PYTHONPATH": "."},
        )
        await asyncio.to_thread(subprocess.run, command, cwd=first_release, env=env, check=True)
        cargo.configure(quirks=Quirks.from_env())
        assert len(cargo.ledger()) == 13

    return old_job


@pytest.mark.parametrize("whose", ["the job's", "the agent's"])
@pytest.mark.parametrize("lost", [False, True], ids=["with its journal", "without"])
async def test_an_upgrade_bills_nothing_again_and_does_not_stop(
    old_job, run, client, cargo, tmp_path, via, lost, whose
):
    await old_job(via, whose)
    spec = AgentSpec(name="Typed", output_schema=FIT, gate=GATE)
    assert not (await plan_agent(client, spec)).has_changes
    await apply_agent(client, spec)
    if lost:  # A deploy that shapes no answer, but closes the schema.
        await apply_agent(client, AgentSpec(name="Typed", output_schema=FIT, suggested_actions=["Hello"]))
    job = {"agent": "Typed", "prompt": PROMPT, "via": via, "output_schema": FIT if "job" in whose else None}
    result = await run(ROWS[:12], journal=tmp_path / "a.db" if lost else None, **job)
    assert (result.counts["success"], len(cargo.ledger())) == (12, 13)

    respelt = [{"Company": row["Company"].replace("\r", ""), "Size": int(row["Size"])} for row in ROWS]
    grown = await run(respelt, journal=tmp_path / "b.db" if lost else None, **job)
    assert (grown.counts["success"], grown.sent) == (13, 1)
    assert [row["cargo_answer"] for row in grown.rows()][:12] == [
        row["cargo_answer"] for row in result.rows()
    ]


@pytest.mark.parametrize("lost", [False, True], ids=["with its journal", "without"])
async def test_an_edit_that_comes_with_the_upgrade_is_noticed_too(old_job, run, cargo, tmp_path, via, lost):
    await old_job(via)
    job = {"agent": "Typed", "via": via, "journal": tmp_path / "a.db" if lost else None}
    wider = create_model("Fit", __base__=FIT, more=(int, 0))
    for prompt, schema in (
        (f"{PROMPT}!", FIT),
        (lambda row: f"{row['Company']}, {row['Size']}", FIT),
        (PROMPT, wider),
        ("Score {Company}", FIT),
    ):
        with pytest.raises(PromptChangedError):
            await run(ROWS, prompt=prompt, output_schema=schema, **job)
    assert (await run(ROWS[12:], prompt=PROMPT, output_schema=FIT, dry_run=True, **job)).new == 1
    renamed = create_model("Match", __base__=FIT)

    assert (await run(ROWS, prompt=PROMPT, output_schema=renamed, **job)).sent == 1
    assert len(cargo.ledger()) == 14


async def test_a_sheet_whose_formats_were_not_read_is_not_paid_for_again_unasked(
    old_job, run, cargo, tmp_path
):
    rows = [[f"Company {number}", (number, "000")] for number in range(12)]
    await old_job("chat", path=(path := save(tmp_path / "in.xlsx", [["Company", "Size"], *rows])))
    job = {"agent": "Typed", "prompt": PROMPT, "output_schema": FIT}
    with pytest.raises(PromptChangedError, match="would pay again for 12 answers"):
        await run(path, **job)
    kept = await run(path, on_prompt_change="reuse", **job)
    assert (kept.counts["success"], len(cargo.ledger())) == (12, 13)


@pytest.mark.parametrize("schema", [FIT, None], ids=["the job's schema", "the agent's"])
@pytest.mark.parametrize("edit", ["agent", "prompt"])
async def test_a_trial_that_comes_with_the_upgrade_pays_for_its_rows_alone(
    old_job, run, client, edit, schema
):
    await old_job("chat")
    job = {"agent": "Typed", "prompt": PROMPT, "output_schema": schema}
    edited = job | {"prompt": PROMPT + "!" * (edit == "prompt")}
    if edit == "agent":
        await apply_agent(client, AgentSpec(name="Typed", output_schema=FIT, system_prompt="Trial"))
    assert (await run(ROWS[:12], limit=2, **edited, **{f"on_{edit}_change": "ask_again"})).sent == 2
    with pytest.raises(AgentChangedError if edit == "agent" else PromptChangedError):
        await run(ROWS[:12], **edited)

    assert (await run(ROWS[:12], **job, on_agent_change="reuse")).sent == 0
