"""The manual's examples run, and its reference is complete."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from prefect import Task
from prefect.settings import get_current_settings

from cargo_prefect import tasks
from cargo_prefect.cli import main
from tests.harness.processes import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.M | re.S)


def lay_out(page, folder):
    """Write each block that has a title to that file. Returns the untitled Python."""
    code = []
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            (folder / title).parent.mkdir(parents=True, exist_ok=True)
            (folder / title).write_text(text)
        elif language == "python":
            code.append(text)
    return "\n".join(code)


def run_example(program, folder):
    env = os.environ | {"PREFECT_API_URL": get_current_settings().api.url}
    return subprocess.run([program, "example.py"], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.xdist_group("block-prod")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python\n" in p.read_text()], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, prefect_server, cargo_emulator, tmp_path):
    (tmp_path / "example.py").write_text(lay_out(page, tmp_path))
    ran = run_example(python("flow"), tmp_path)

    assert ran.returncode == 0, ran.stderr


@pytest.mark.xdist_group("block-prod")
def test_the_readmes_flow_runs(prefect_server, cargo_emulator, tmp_path):
    lay_out(ROOT / "docs/getting-started.md", tmp_path)
    [flow] = [
        text for language, _, text in BLOCK.findall((ROOT / "README.md").read_text()) if language == "py"
    ]
    (tmp_path / "example.py").write_text(flow)
    ran = run_example(sys.executable, tmp_path)

    assert (ran.returncode, len(cargo_emulator.ledger())) == (0, 2), ran.stderr


def test_the_example_test_passes(tmp_path):
    lay_out(ROOT / "docs/testing.md", tmp_path)
    env = os.environ | {"PREFECT_HOME": str(tmp_path / "home"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ran = subprocess.run(
        [python("flow"), "-m", "pytest"], cwd=tmp_path, env=env, capture_output=True, text=True
    )

    assert "1 passed" in ran.stdout, ran.stdout


def test_the_reference_names_every_task_and_command():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [name for name, value in vars(tasks).items() if isinstance(value, Task)]

    assert [
        name for name in [*names, *main.list_commands(None)] if not re.search(rf"`{name}\b", reference)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))

    assert [target for target in targets if not (page.parent / target).exists()] == []
