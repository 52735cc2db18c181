import contextlib
import dataclasses
import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.cli import main
from cargo_prefect.cli.run import run as run_command
from cargo_prefect.emulator import Answer, default_answer
from tests.support import (
    SCHEMA,
    billed,
    companies,
    once_each,
    prompts,
    read_csv,
    start,
    wait_until,
    write_csv,
)

RUN = [
    "run",
    "in.csv",
    "--agent",
    "Scorer",
    "--prompt",
    "Score {Company}",
    "--job",
    "scores",
    "--to",
    "out.csv",
]


@pytest.fixture(autouse=True)
def cargo(cargo_emulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("in.csv", companies(6))
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    cargo_emulator.add_agent("Scorer")
    return cargo_emulator


def command(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_run_writes_the_output_and_a_repeat_is_free(cargo):
    assert "6 new prompts" in command(*RUN, "--dry-run").output
    assert "Sent 6" in command(*RUN, "--output-schema", "schema.json").output
    assert "Sent 0, reused 6" in command(*RUN, "--output-schema", "schema.json", "--max-age", "7d").output

    assert [row["cargo_answer.note"] for row in read_csv("out.csv")] == [
        default_answer(p, SCHEMA)["note"] for p in prompts(6)
    ]
    assert billed(cargo) == once_each(prompts(6))


def test_run_has_every_option_of_run_batch():
    options = {field.name for field in dataclasses.fields(BatchRequest)}
    needs_python_or_prefect = {"where", "concurrency_limit"}
    assert options - {p.name for p in run_command.params} == needs_python_or_prefect


@pytest.mark.parametrize("name", ["run", "eval"])
@pytest.mark.parametrize(("prompt", "warns"), [("C:\\new {Company}", True), ("Score\n{Company}", False)])
def test_a_backslash_n_is_sent_as_typed_after_a_warning(cargo, name, prompt, warns):
    write_csv("in.csv", [{"Company": "Acme", "Label": "good"}])
    rest = ["--to", "out.csv"] if name == "run" else ["--expected", "Label"]
    ran = command(name, "in.csv", "--agent", "Scorer", "--prompt", prompt, "--job", "j", *rest)

    assert (ran.output.startswith("Warning"), "$'One\\nTwo'" in ran.stderr) == (warns, warns)
    assert [charge.prompt for charge in cargo.ledger()] == [prompt.format(Company="Acme")]


def test_run_can_estimate(cargo):
    assert "4 of 6 rows are still to send" in command(*RUN, "--estimate", "2").output
    assert len(cargo.ledger()) == 2


def test_an_incomplete_run_exits_1_with_its_causes(cargo):
    cargo.configure(responder=lambda question: Answer(error="Overloaded \x1b[2J"))
    result = command(*RUN, status=1)

    assert "6 × Overloaded \ufffd[2J" in result.stderr
    assert "6 of the 6 rows" in result.stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--agent", "scorer"], "Did you mean 'Scorer'"),
        (["--prompt", "Score {Compny}"], "Did you mean 'Company'"),
        (["--to", "in.csv"], "it is the input"),
        (["--to", "out.pdf"], ".parquet"),
        (["--output-schema", "none.json"], "none.json"),
        (["--output-schema", "in.csv"], "does not hold a JSON Schema"),
        (["--journal", "."], "journal"),
    ],
)
def test_bad_input_exits_2_with_one_message(cargo, change, cause):
    result = command(*RUN, *change, status=2)

    assert (cause in result.stderr, result.stderr.count("\n"), cargo.writes()) == (True, 1, [])


def test_a_missing_token_is_an_error_and_no_emulator_stands_in(monkeypatch):
    monkeypatch.delenv("CARGO_API_TOKEN")

    assert "CARGO_API_TOKEN is not set" in command("ask", "--agent", "Scorer", "Hello", status=2).stderr


def test_ask_prints_only_the_answer_and_can_go_on_with_its_chat(cargo):
    first = command("ask", "--agent", "Scorer", "Hello")
    chat = re.search(r"Chat (\S+),", first.stderr)[1]
    second = command("ask", "--agent", "Scorer", "More", "--chat", chat, "--output-schema", "schema.json")

    assert (first.stdout, json.loads(second.stdout)) == (
        default_answer("Hello") + "\n",
        default_answer("More", SCHEMA),
    )
    assert {charge.chat_uuid for charge in cargo.ledger()} == {chat}


def test_jobs_are_listed_shown_forgotten_and_pruned(cargo):
    assert "has no jobs" in command("jobs", "list").output
    command(*RUN)
    assert re.search(r"scores +Scorer +6 +0", command("jobs", "list").output)
    assert "6 stored answers" in command("jobs", "show", "scores").output
    for action in (["show"], ["cancel"], ["forget", "--yes"]):
        assert "Did you mean 'scores'" in command("jobs", *action, "score", status=2).stderr
    command("jobs", "forget", "scores", "--yes")

    assert "Sent 6" in command(*RUN).output
    assert "'scores'" in command("jobs", "prune", "--older-than", "0").output


@pytest.mark.parametrize("via", ["chat", "server"])
def test_jobs_show_agrees_with_the_run_on_any_machine(cargo, via):
    wrong = {"Score Company 4": "Not JSON", "Score Company 5": Answer(error="Overloaded.")}
    cargo.configure(responder=lambda question: wrong.get(question.prompt))
    ran = command(*RUN, "--output-schema", "schema.json", "--via", via, status=1)
    assert "4 success, 1 error, 1 invalid" in ran.stderr

    for journal in ([], ["--journal", "another.db"]):
        shown = command("jobs", "show", "scores", *journal).output
        for line in (
            "4 stored answers, including",
            "1 answered in a way that breaks",
            "1 failed",
            "1 The answer is not JSON",
        ):
            assert line in shown
        assert f"Paid {cargo.spent():g} credits" in shown


def test_a_dry_run_leaves_no_job(cargo):
    command(*RUN, "--dry-run")
    assert "has no jobs" in command("jobs", "list").output
    assert "only had dry runs" in command("jobs", "show", "scores", status=2).stderr


def test_credits_in_an_output_are_rounded(cargo):
    cargo.configure(credits_per_answer=0.1 + 0.2)
    command(*RUN)
    assert {row["cargo_credits"] for row in read_csv("out.csv")} == {"0.3"}


def test_ctrl_c_leaves_the_work_running_until_the_job_is_cancelled(cargo):
    cargo.configure(latency=600)
    with start(*RUN) as process:
        wait_until(lambda: len(cargo.ledger()) == 6)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    assert (process.returncode, "Traceback" in output, "same command" in output) == (1, False, True)
    assert "cancelled" not in {charge.status for charge in cargo.ledger()}

    assert "Cancelled 6" in command("jobs", "cancel", "scores").output
    assert {charge.status for charge in cargo.ledger()} == {"cancelled"}


def test_a_terminal_gets_a_progress_bar(cargo):
    cargo.configure(latency=0.4)
    screen, terminal = pty.openpty()
    with start(*RUN, "--concurrency", 3, stderr=terminal, env={"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = ""
        with contextlib.suppress(OSError):  # The terminal closes with the process.
            while chunk := os.read(screen, 100_000):
                shown += chunk.decode(errors="replace")
        process.communicate()
    os.close(screen)

    assert re.search(r"[0-6]/6", shown)


def test_run_does_not_import_prefect():
    script = f"from cargo_prefect.cli import main; main({RUN}, standalone_mode=False)"
    script += "; import sys; sys.exit('prefect' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert len(read_csv("out.csv")) == 6


def test_the_emulator_command_serves_until_it_is_stopped(monkeypatch):
    with start("emulator", "--latency", 0) as process:
        try:
            for line in [process.stdout.readline() for _ in range(5)][1:4]:
                monkeypatch.setenv(*line.split()[1].split("=", 1))
            assert "Emulated" in command("ask", "--agent", "Assistant", "Hello").stdout
        finally:
            process.kill()
