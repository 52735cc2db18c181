"""The manual's examples run and print what it shows, its links lead somewhere, and its reference is complete.

On a page, the `python` blocks and the commands of `console` blocks run in order, as one program. An `output`
block is what the block before it prints, where "…" stands for text that varies. A block with a title is a
file, which is written first. Any other block, such as `py` or `sh`, is not run.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from textwrap import indent

import pytest
from prefect import Task
from prefect.settings import get_current_settings

from cargo_prefect import tasks
from cargo_prefect.cli import main
from cargo_prefect.emulator import Quirks
from tests.harness.processes import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.M | re.S)
END_OF_STEP = "<end of step>"
# Its examples run as a notebook's cells do: inside an event loop, where they may use `await`.
NOTEBOOK = "notebooks.md"


def lay_out(page, folder):
    """Write each block that has a title to that file. Returns each step's code, and its output if shown."""
    steps = []
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            (folder / title).parent.mkdir(parents=True, exist_ok=True)
            (folder / title).write_text(text)
        elif language == "python":
            steps.append([text, None])
        elif language == "output":
            steps[-1][1] = text
        elif language == "console" and steps:
            command, _, output = text.partition("\n")
            arguments = shlex.split(command.removeprefix("$ cargo-prefect "))
            run = f"import cargo_prefect.cli\ncargo_prefect.cli.main({arguments}, standalone_mode=False)\n"
            steps.append([run, output])
    return steps


def run_example(program, code, folder):
    (folder / "example.py").write_text(code)
    env = os.environ | {"PREFECT_API_URL": get_current_settings().api.url}
    return subprocess.run([program, "example.py"], cwd=folder, env=env, capture_output=True, text=True)


def is_shown(printed, shown):
    """Whether a page shows what was printed, however it wraps the lines."""
    pattern = ".*?".join(map(re.escape, " ".join(shown.split()).split("…")))
    return re.fullmatch(pattern, " ".join(printed.split())) is not None


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python\n" in p.read_text()], ids=lambda page: page.name
)
def test_a_pages_examples_run_and_print_what_it_shows(page, prefect_server, cargo_emulator, tmp_path):
    steps = lay_out(page, tmp_path)
    code = "".join(f"{text}\nprint({END_OF_STEP!r})\n" for text, _ in steps)
    if page.name == NOTEBOOK:
        code = f"import asyncio\nasync def cells():\n{indent(code, '    ')}\nasyncio.run(cells())\n"
    ran = run_example(python("flow"), code, tmp_path)

    assert ran.returncode == 0, ran.stderr
    if cargo_emulator.quirks == Quirks():  # Other quirks bill other amounts.
        printed = zip(ran.stdout.split(END_OF_STEP), steps, strict=False)
        assert [text for text, (_, shown) in printed if shown and not is_shown(text, shown)] == []


@pytest.mark.parametrize("page", sorted((ROOT / "docs/guides").glob("*.md")), ids=lambda page: page.name)
def test_each_guide_has_an_example(page, tmp_path):
    assert lay_out(page, tmp_path)


def test_the_readmes_flow_runs(prefect_server, cargo_emulator, tmp_path):
    (tmp_path / "accounts.csv").write_text("Company,Website\nAcme,acme.example\nBolt,bolt.example\n")
    [flow] = [
        text for language, _, text in BLOCK.findall((ROOT / "README.md").read_text()) if language == "py"
    ]
    ran = run_example(sys.executable, flow, tmp_path)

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


def anchors(page):
    """The anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")

    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()

    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []
