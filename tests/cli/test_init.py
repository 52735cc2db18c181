"""`cargo-prefect init`. CI also runs it from a built wheel, and then runs the new project's own tests."""

import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from cargo_prefect import AgentSpec
from cargo_prefect.cli import main

ROOT = Path(__file__).parents[2]
SPECS = {
    "classification": ["classifier"],
    "enrichment": ["classifier", "researcher", "writer"],
    "heartbeat": ["monitor"],
    "research": ["researcher"],
}


def init(folder, *pipelines):
    return CliRunner().invoke(main, ["init", str(folder), *(f"--pipeline={name}" for name in pipelines)])


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def deployments(file):
    return {entry["entrypoint"]: entry for entry in yaml.safe_load(file.read_bytes())["deployments"]}


def test_every_flow_spec_and_example_is_copied_as_it_is(tmp_path):
    assert init(tmp_path).exit_code == 0

    for part in ("flows", "blocks"):
        ours = {name: text for name, text in contents(ROOT / part).items() if "__pycache__" not in name}
        assert contents(tmp_path / part) == ours


def test_the_deployments_are_the_repositorys_with_their_schedules_paused(tmp_path):
    init(tmp_path)

    made, ours = deployments(tmp_path / "prefect.yaml"), deployments(ROOT / "deployments/prefect.yaml")
    assert len(made) == len(SPECS)
    for entrypoint, entry in made.items():
        assert [schedule.pop("active") for schedule in entry["schedules"]] == [False]
        assert entry == ours[entrypoint]


@pytest.mark.parametrize("pipeline", SPECS)
def test_a_pipeline_comes_with_what_it_needs_and_no_other_agent(tmp_path, pipeline):
    init(tmp_path, pipeline)

    assert [path.stem for path in tmp_path.glob("flows/*.py")] == [pipeline]
    assert [path.stem for path in tmp_path.glob("tests/test_*")] == [f"test_{pipeline}"]
    specs = sorted(tmp_path.glob("blocks/agents/*.yaml"))
    assert [path.stem for path in specs] == SPECS[pipeline]
    for path in specs:
        assert all((path.parent / each.path).is_file() for each in AgentSpec.from_file(path).knowledge or ())
    [entry] = deployments(tmp_path / "prefect.yaml").values()
    assert all((tmp_path / path).is_file() for path in entry.get("parameters", {}).values())


def test_the_readme_runs_a_deployment_that_the_project_has(tmp_path):
    init(tmp_path, "research", "heartbeat")

    readme = (tmp_path / "README.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| `(\S+/\S+)` \| `flows/", readme, re.M)
    assert listed == ["account-monitor/every-15-minutes", "account-research/weekly"]
    assert set(re.findall(r"prefect deployment run (\S+)", readme)) <= set(listed)


@pytest.mark.parametrize("own", ["prefect.yaml", "flows/research.py", "README.md/notes.txt"])
def test_a_folder_with_its_own_file_of_that_name_is_left_as_it_was(tmp_path, own):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("Mine")

    refused = init(tmp_path)

    assert refused.exit_code == 2
    assert f"has its own {own.removesuffix('/notes.txt')}." in refused.stderr
    assert contents(tmp_path) == {own: b"Mine"}


def test_a_second_run_adds_only_what_is_missing(tmp_path):
    (tmp_path / "notes.txt").write_text("Mine")
    init(tmp_path)
    whole = contents(tmp_path)
    (tmp_path / "flows/research.py").unlink()

    again = init(tmp_path)

    assert re.findall(r"^  (\S+\.py)$", again.stdout, re.M) == ["flows/research.py"]
    assert contents(tmp_path) == whole
    assert whole["notes.txt"] == b"Mine"


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()

    refused = init(tmp_path / "file/project")

    assert refused.exit_code == 2
    assert f"Cannot write {tmp_path / 'file/project'}: Not a directory" in refused.stderr


def test_a_name_that_yaml_or_a_shell_would_misread_stays_text(tmp_path):
    folder = tmp_path / "été: $name #1"

    made = init(folder)

    assert yaml.safe_load((folder / "prefect.yaml").read_bytes())["name"] == folder.name
    assert f"cd '{folder}'" in made.stdout
