"""Packing from the command line, the block and the classification pipeline."""

import json

import pytest
from click.testing import CliRunner

from cargo_prefect.cli import main
from cargo_prefect.emulator import PackFaults
from tests.packing.helpers import LABELS, asks, right_answer, sizes
from tests.support import companies, prompts, read_csv, write_csv


@pytest.fixture
def command(cargo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("in.csv", companies(100))
    (tmp_path / "schema.json").write_text(json.dumps(LABELS))
    job = ["run", "in.csv", "--agent", "Labeller", "--prompt", "Score {Company}", "--job", "labels"]
    return lambda *more: CliRunner().invoke(
        main, [*job, "--output-schema", "schema.json", "--to", "out.csv", *more]
    )


def test_the_command_shows_the_audit_and_what_disagreed(command, cargo):
    cargo.configure(pack_faults=PackFaults(wrong=0.3))
    ran = command("--pack", "10", "--min-agreement", "0.5")

    assert ran.exit_code == 0, ran.output
    assert "Disagreed: Score Company" in ran.stderr
    assert "The audit did not pass packs of" in ran.stdout
    assert f"asked again {asks(cargo).total() - 100} times" in ran.stdout
    assert [row["cargo_answer.label"] for row in read_csv("out.csv")] == [
        right_answer(p)["label"] for p in prompts(100)
    ]


def test_the_command_can_skip_the_audit(command, cargo):
    assert command("--min-agreement", "0").exit_code == 2
    assert command("--pack", "25", "--min-agreement", "2").exit_code == 2
    assert command("--pack", "25", "--min-agreement", "0").exit_code == 0
    assert sizes(cargo) == [25] * 4
