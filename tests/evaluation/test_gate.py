"""A gate's labelled table, and the loop from an evaluation to a gate made of corrections."""

import contextlib
import itertools
import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from cargo_prefect.agents import AgentSpec, apply_agent, plan_agent
from cargo_prefect.api.errors import EvaluationError, GateError, InputError
from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.batch.runner import run_batch
from cargo_prefect.cli import main
from cargo_prefect.emulator import Answer
from cargo_prefect.loading import load_function
from tests.evaluation.helpers import labelled
from tests.support import WRITE_ACTION, edit_in_a_spreadsheet, read_csv, write_csv

ROOT = Path(__file__).parents[2]


def spec(system_prompt, **gate):
    gate = {"table": labelled(4), "prompt": "{text}", "expected": {"colour": "truth"}} | gate
    return AgentSpec(name="Sorter", system_prompt=system_prompt, gate=gate)


@pytest.mark.anyio
async def test_a_release_goes_live_only_at_the_least_accuracy_and_is_paid_for_once(
    client, cargo, left_on_cargo
):
    assert "The gate asks 4 labelled rows" in str(await plan_agent(client, spec("Be quick.")))
    for _ in range(2):
        with pytest.raises(GateError, match=r"2 of 4 labelled rows were right \(100% needed\)"):
            await apply_agent(client, spec("Be quick."))
    assert (await client.get_agent("Sorter")).deployed_release.system_prompt == "Sort it."

    agent = await apply_agent(client, spec("Be quick.", min_accuracy=0.5))
    assert (agent.deployed_release.system_prompt, len(cargo.ledger()), await left_on_cargo()) == (
        "Be quick.",
        4,
        [],
    )


@pytest.mark.anyio
async def test_a_failed_case_spares_the_table(client, cargo):
    with pytest.raises(GateError, match=r"0 of 1 cases.*Mend the agent or those cases"):
        await apply_agent(client, spec("Be careful.", cases=[{"prompt": "Thing 0", "contains": "green"}]))
    assert len(cargo.ledger()) == 1


@pytest.mark.anyio
@pytest.mark.parametrize("actions", [False, True])
async def test_the_table_is_asked_with_actions_only_if_the_gate_says_so(client, cargo, model, actions):
    cargo.add_agent(
        "Writer", actions=[WRITE_ACTION], output=(await client.get_agent("Sorter")).deployed_release.output
    )
    await apply_agent(client, spec("Be careful.", actions=actions).model_copy(update={"name": "Writer"}))

    assert {len(question.actions) for question in model.asked} == {int(actions)}


@pytest.mark.anyio
async def test_an_outage_or_a_cap_deploys_nothing_and_the_next_apply_goes_on(client, cargo, model):
    cargo.configure(responder=lambda question: Answer(error="Down."), credits_per_answer=1)
    with pytest.raises(EvaluationError, match=r"Nothing was deployed.*Down"):
        await apply_agent(client, spec("Be careful."))
    cargo.configure(responder=model)
    cargo.advance(1)
    with pytest.raises(EvaluationError, match=r"Nothing was deployed.*cap"):
        await apply_agent(client, spec("Be careful.", max_credits=2))

    await apply_agent(client, spec("Be careful."))
    assert len(model.asked) == 4


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"table": [{"text": "Thing 0", "truth": "pink"}]}, "The gate's table: In 'truth' at row 1"),
        ({"table": "missing.csv"}, "The gate's table: .*missing.csv"),
        ({"prompt": None}, "needs the prompt"),
        ({"pass_rate": 0.5}, "set min_accuracy"),
        ({"table": None, "cases": [{"prompt": "Hi", "contains": "a"}]}, "need a table"),
    ],
)
async def test_a_bad_table_is_refused_before_any_write(client, cargo, gate, message):
    with pytest.raises(InputError, match=message):
        await apply_agent(client, spec("New", **gate))
    assert cargo.writes() == []


@pytest.mark.anyio
async def test_the_example_classifier_passes_its_gate_only_with_its_knowledge(client, cargo_emulator):
    cargo_emulator.configure(responder=load_function(f"{ROOT}/flows/examples/responder.py:respond", "it"))
    classifier = AgentSpec.from_file(ROOT / "blocks/agents/classifier.yaml")
    swapped = (ROOT / "blocks/agents/knowledge/lead-intents.md").read_text().replace("| buy |", "| learn |")
    with pytest.raises(GateError):
        await apply_agent(
            client, classifier.model_copy(update={"knowledge": {"name": "a.md", "text": swapped}})
        )

    assert (await apply_agent(client, classifier)).deployed_release


def test_evaluate_pick_run_correct_and_gate_from_the_command_line(cargo, model, tmp_path, monkeypatch):
    def command(*arguments, status=0):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    write_csv("labelled.csv", labelled(20))
    Path("candidates.yaml").write_text("luna:\ncareful: {system_prompt: 'Please, be careful.'}\n")
    ask = ["--agent", "Sorter", "--prompt", "{text}"]
    evaluate = ["eval", "labelled.csv", *ask, "--job", "eval", "--expected", "colour=truth"]
    evaluate += ["--candidates", "candidates.yaml", "--candidate", "sol:model=gpt-6-sol,temperature=0.5"]
    assert command(*evaluate).startswith("Best: careful, 100.0% right")
    assert [json.loads(command(*evaluate, "--json"))[name] for name in ("best", "credits")] == ["careful", 0]
    assert "other is unfinished" in command(
        *evaluate, "--candidate", "other:pack=5", "--max-credits", "0", status=1
    )

    write_csv("things.csv", [{"text": row["text"]} for row in labelled(6)])
    run = ["run", "things.csv", *ask, "--job", "things"]
    command(*run, "--to", "out.xlsx")
    edits = {1: "Green", 3: "RED", 5: "dark blue"}
    edit_in_a_spreadsheet("out.xlsx", "fixes.xlsx", {n: {"cargo_answer.colour": c} for n, c in edits.items()})
    assert "Corrected 3 rows" in command(*run, "--to", "out.csv", "--corrections", "fixes.xlsx")
    assert [row["cargo_answer.colour"] for row in read_csv("out.csv")] == [
        row["truth"] for row in labelled(6)
    ]

    gated = "name: Sorter\nsystem_prompt: {}\ngate: {{table: fixes.xlsx, prompt: '{{text}}'}}\n"
    Path("next.yaml").write_text(gated.format("Be quick."))
    assert "0 of 3 labelled rows were right" in command("apply", "next.yaml", status=1)
    Path("next.yaml").write_text(gated.format("Be careful."))
    assert "3 of 3 labelled rows were right" in command("apply", "next.yaml")
    assert len(model.asked) == 60 + 6 + 3 + 3


@pytest.mark.parametrize(("sample_rows", "shown"), [("", 2), ("1", 1), ("0", 0)])
def test_a_failed_gate_shows_wrong_rows_and_a_free_command_that_lists_them(
    cargo, tmp_path, monkeypatch, sample_rows, shown
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CARGO_PREFECT_SAMPLE_ROWS", sample_rows)
    write_csv("rows.csv", labelled(4))
    gate = {"table": "rows.csv", "prompt": "{text}", "expected": {"colour": "truth"}, "sample": 4}
    Path("next.yaml").write_text(json.dumps({"name": "Sorter", "system_prompt": "Be quick.", "gate": gate}))

    failed = CliRunner().invoke(main, ["apply", "next.yaml"])

    wrong = [("3", "green", "dark_blue"), ("5", "red", "green")]
    assert re.findall(r"line (\d) of rows.csv +(\w+) +(\w+)", failed.stdout) == wrong[:shown]
    assert ("green" in failed.stdout, "green" in failed.stderr) == (bool(shown), False)
    filled = {"TABLE": "rows.csv", "SPEC": "next.yaml", "PROMPT": "{text}"}
    words = shlex.split(failed.stderr.partition(": cargo-prefect ")[2])
    assert "Sent 0" in CliRunner().invoke(main, [filled.get(word, word) for word in words]).stdout
    assert [row["text"] for row in read_csv("wrong.csv")] == ["Thing 1", "Thing 3"]


@pytest.mark.anyio
async def test_an_evaluation_with_no_wrong_row_says_so(evaluate, tmp_path):
    report = await evaluate(1, wrong_to=tmp_path / "wrong.csv")

    assert ("No row was wrong" in str(report), "wrong rows" in str(report).lower()) == (True, False)


@pytest.mark.parametrize("place", ["responder.py", "missing.py:respond", "json:missing", "json:__name__"])
def test_a_responder_that_cannot_be_loaded_is_named(place):
    result = CliRunner().invoke(main, ["emulator", "--responder", place])

    assert (result.exit_code, place in result.output) == (2, True)


@pytest.mark.anyio
@pytest.mark.parametrize("edit", [{"seats": "3"}, {"rival": ""}, {"email": "new@b.example"}, {}])
async def test_any_corrected_cell_of_a_chains_last_step_is_a_test(client, cargo, tmp_path, edit):
    kinds = {"seats": "integer", "rival": ["string", "null"], "email": "string", "reason": "string"}
    schema = {"properties": {name: {"type": kind} for name, kind in kinds.items()}, "required": [*kinds]}
    reasons = (f"It is so, for reason {number}." for number in itertools.count())
    said = {"seats": 10, "rival": "Acme", "email": "a@b.example"}
    cargo.configure(responder=lambda question: said | {"reason": next(reasons)})
    first = await run_batch(
        client, BatchRequest("Sorter", labelled(1), prompt="{text}", job="a", output_schema=schema)
    )
    work = {"prompt": "Check {cargo_answer}", "output_schema": schema, "column_prefix": "check_"}
    await run_batch(client, BatchRequest("Sorter", first, job="b", to=tmp_path / "out.csv", **work))
    fixes = [
        read_csv(tmp_path / "out.csv")[0] | {f"check_answer.{name}": cell for name, cell in edit.items()}
    ]
    gated, events = (
        AgentSpec(name="Sorter", output_schema=schema, gate={"table": fixes, "prompt": work["prompt"]}),
        [],
    )

    with pytest.raises(GateError) if edit else contextlib.nullcontext():
        await apply_agent(client, gated, on_event=events.append)
    assert cargo.ledger()[2].prompt == cargo.ledger()[1].prompt
    assert any("Not compared, for holding sentences: 'check_answer.reason'" in str(each) for each in events)


@pytest.mark.anyio
async def test_a_list_of_numbers_is_compared_however_long_it_is(client, cargo):
    fields = {"is_red": {"type": "boolean"}, "years": {"type": "array", "items": {"type": "integer"}}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    cargo.configure(responder=lambda question: {"is_red": True, "years": [1, 2]})
    gate = {"table": [{"text": "Rose", "is_red": True, "years": "[1, 2, 3, 4]"}], "prompt": "{text}"}
    with pytest.raises(GateError):
        await apply_agent(client, AgentSpec(name="Sorter", output_schema=schema, gate=gate))
