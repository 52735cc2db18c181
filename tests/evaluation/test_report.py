"""What an evaluation measures, and of which rows."""

import json
import pickle
from random import Random

import pytest
from pydantic import BaseModel

from cargo_prefect.agents import AgentSpec
from cargo_prefect.api.errors import EvaluationError, InputError
from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.batch.runner import run_batch
from cargo_prefect.emulator import Answer, Quirks
from cargo_prefect.evaluation.report import EvaluationReport
from tests.evaluation.helpers import SCHEMA, SOL, labelled
from tests.support import WRITE_ACTION, read_csv

pytestmark = pytest.mark.anyio


async def test_each_candidate_is_scored_and_priced_and_the_cheapest_good_one_is_best(
    evaluate, cargo, tmp_path
):
    cargo.configure(quirks=Quirks())  # Such short rows gain from packs only where tokens are rounded up.
    careful = {"system_prompt": "Be careful."}
    candidates = {"sol": SOL, "luna": {}, "careful": careful, "packed": careful | {"pack": 12}}
    report = await evaluate(24, candidates, wrong_to=tmp_path / "wrong.csv")

    sol, luna, careful, packed = report.candidates.values()
    assert [each.accuracy for each in (sol, luna, careful, packed)] == [1, 0.5, 1, 1]
    assert luna.low < 0.5 < luna.high < sol.low
    assert luna.recall == dict.fromkeys(("dark_blue", "green", "red"), (4, 8))
    assert set(luna.confusions) == {("red", "green", 4), ("green", "dark_blue", 4), ("dark_blue", "red", 4)}
    assert sol.credits_per_row > luna.credits_per_row > packed.credits_per_row
    assert sum(24 * each.credits_per_row for each in report.candidates.values()) == pytest.approx(
        cargo.spent()
    )
    assert (report.credits, report.sent, len(cargo.ledger())) == (pytest.approx(cargo.spent()), 96, 74)
    assert {each.worse for each in report.differences if each.is_real} == {"luna"}
    assert report.best == "packed"
    wrong = read_csv(tmp_path / "wrong.csv")
    assert (len(wrong), list(wrong[0].values())) == (
        12,
        ["Thing 1", "green", "luna", "success", "dark_blue", ""],
    )
    for shown in (str(report), report._repr_html_()):
        for part in (
            "Best: packed",
            "packs of 12",
            "29.1% to 70.9%",
            "sol is better",
            "Recall by",
            "confusions",
        ):
            assert part in shown
    assert pickle.loads(pickle.dumps(report)) == EvaluationReport.model_validate_json(
        report.model_dump_json()
    )


async def test_a_cheaper_candidate_that_may_only_be_unlucky_is_best_with_a_caution(evaluate):
    report = await evaluate(6, {"sol": SOL, "luna": {}})

    assert (report.best, "sol got 3 more rows right, which could be chance" in report.verdict()) == (
        "luna",
        True,
    )


async def test_known_accuracies_are_found_and_told_apart_on_public_data(evaluate, cargo, shared_data):
    """BANKING77's test set, by PolyAI. It is asked in packs only so that the test is quick."""
    truth = {row["text"].strip(): row["category"] for row in read_csv(shared_data / "banking77/test.csv")}
    labels, accuracy = sorted(set(truth.values())), {"gpt-6-luna": 0.8, "gpt-6-sol": 0.95}

    def respond(question):
        right, chance = truth[question.prompt.strip()], Random(question.model + question.prompt)
        others = [label for label in labels if label != right]
        return {"label": right if chance.random() < accuracy[question.model] else chance.choice(others)}

    cargo.configure(responder=respond)
    work = {
        "records": shared_data / "banking77/test.csv",
        "candidates": {"luna": {"pack": 50}, "sol": SOL | {"pack": 50}},
        "output_schema": {"properties": {"label": {"enum": labels}}, "required": ["label"]},
        "expected": {"label": "category"},
    }
    report = await evaluate(**work)

    luna, sol = report.candidates.values()
    assert luna.low < 0.8 < luna.high < sol.low < 0.95 < sol.high
    assert (report.rows + report.repeated, report.best, len(luna.recall)) == (3080, "sol", 77)


async def test_no_candidate_can_write_and_nothing_goes_live(evaluate, client, cargo, model):
    cargo.add_agent("Writer", actions=[WRITE_ACTION], capabilities=[{"slug": "memory", "config": {}}])
    before = await client.list_releases("Writer")
    report = await evaluate(2, {"sol": SOL}, agent="Writer", output_schema=SCHEMA)

    assert [(each.actions, each.capabilities) for each in model.asked] == [([], [])] * 2
    assert (await client.list_releases("Writer"), cargo.requests("POST ai/releases/draft/deploy")) == (
        before,
        [],
    )
    assert "No candidate can write" in str(report)


async def test_labels_are_matched_as_typed_and_other_rows_are_counted(evaluate, cargo):
    class Reading(BaseModel):
        size: int
        is_new: bool
        maker: str

    cargo.configure(responder=lambda question: {"size": 3, "is_new": True, "maker": "Acme  Ltd"})
    typed = [("3.0", "TRUE", " acme ltd"), ("", "yes", ""), (4, "", ""), ("", " ", None)]
    rows = [
        dict(zip(("size", "is_new", "maker"), cells, strict=True), text=f"Row {cells}") for cells in typed
    ]
    expected = {name: name for name in Reading.model_fields}
    report = await evaluate([*rows, rows[2] | {"size": "4"}], output_schema=Reading, expected=expected)

    [result] = report.candidates.values()
    assert (result.right, report.rows, report.unlabelled, report.repeated) == (2, 3, 1, 1)
    assert result.confusions == [("size: 4", "size: 3", 1)]
    assert "left out: 1 with no label, 1 repeated" in report.summary()


async def test_answers_that_are_text_or_nested_are_compared_too(evaluate, cargo):
    cargo.add_agent("Talker")
    cargo.configure(responder=lambda question: {"fit": {"tier": "red"}} if question.schema else " RED\n")
    nested = {"properties": {"fit": {"properties": {"tier": {"type": "string"}}}}}

    text = await evaluate(3, agent="Talker", expected="truth")
    deep = await evaluate(3, agent="Talker", expected={"fit.tier": "truth"}, output_schema=nested)
    assert text.candidates["Talker"].right == deep.candidates["Talker"].right == 1


async def test_a_failed_row_counts_as_wrong_and_a_broken_candidate_fails_the_run(evaluate, cargo, model):
    def respond(question):
        fails = question.model == "claude-sonnet-5" or question.prompt == "Thing 0"
        return Answer(error="The model is down.") if fails else model(question)

    cargo.configure(responder=respond)
    with pytest.raises(EvaluationError, match=r"'broken' is unfinished.*The model is down") as caught:
        await evaluate(100, {"broken": {"model": "claude-sonnet-5"}, "sol": SOL}, concurrency=4)

    report = caught.value.report
    assert (report.best, report.candidates["sol"].failed, report.candidates["sol"].accuracy) == (
        None,
        1,
        0.99,
    )
    assert (len(cargo.ledger()) < 140, report.credits) == (True, pytest.approx(cargo.spent()))


async def test_a_connector_with_ones_own_key_does_not_pass_for_free(evaluate, cargo):
    own = {
        "model": "claude-sonnet-5",
        "connector_uuid": cargo.add_connector("anthropic", use_credits=False)["uuid"],
    }
    report = await evaluate(3, {"own": own, "sol": SOL})

    assert (report.candidates["own"].credits_per_row, report.best) == (None, "sol")


async def test_a_function_is_not_shown_the_labels(evaluate, model):
    await evaluate(1, prompt=json.dumps)

    assert model.asked[0].prompt == '{"text": "Thing 0"}'


async def test_an_earlier_steps_result_serves_as_records(evaluate, client):
    first = await run_batch(client, BatchRequest("Sorter", labelled(4), prompt="{text}", job="first"))
    report = await evaluate(first, {"sol": SOL}, expected={"colour": "cargo_answer.colour"})

    assert report.candidates["sol"].accuracy == 0.5


async def test_other_peoples_text_stays_text(evaluate, cargo):
    cargo.add_agent("Talker")
    cargo.configure(responder=lambda question: "<b>[red]\x1b[2J:smile:")
    report = await evaluate(1, agent="Talker", expected="truth")

    assert ("<b>[red]\ufffd[2J:smile:" in str(report), "<b>" in report.page()) == (True, False)
    assert "smile" not in report.page(sample=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"records": [*labelled(2), {"text": "Thing 2", "truth": "gren"}]},
            "In 'truth' at row 3: the schema cannot produce 'gren'. Did you mean 'green'",
        ),
        (
            {"candidates": {"a": {}, "b": {"output_schema": {"properties": {"colour": {"enum": ["red"]}}}}}},
            "row 2, for the candidate 'b': the schema cannot produce 'green'",
        ),
        ({"records": [{"text": "Thing 0", "truth": " "}]}, "No row has a label in 'truth'"),
        ({"records": []}, "no rows to evaluate"),
        ({"expected": {"color": "truth"}}, "no field 'color'. Did you mean 'colour'"),
        ({"expected": {"colour": "trut"}}, "no column 'trut'. Did you mean 'truth'"),
        ({"expected": None}, "Set `expected`"),
        ({"expected": "truth"}, "several fields"),
        ({"expected": ["truth"]}, "`expected` must name"),
        ({"prompt": "{text} {Truth}"}, "would show the agent its label"),
        ({"candidates": {"a": {}, "b": {"prompt": "{txt}"}}}, r"\{txt\} matches no column"),
        ({"candidates": {"a": {}, "b": {"model": "gpt-6-sool"}}}, "The candidate 'b': .*gpt-6-sol"),
        ({"candidates": {"a": {"modle": "x"}}}, "cannot change 'modle'. Did you mean 'model'"),
        ({"candidates": {"a": {"temperature": 9}}}, "The candidate 'a': temperature"),
        ({"candidates": {"a": {"pack": 0}}}, "`pack` must be"),
        ({"candidates": {"a": "gpt-6-sol"}}, "must be its changes"),
        ({"agent": AgentSpec(name="New")}, "no model yet"),
        ({"sample": 0}, "`sample` must be"),
        ({"wrong_to": "wrong.doc"}, "wrong.doc"),
    ],
)
async def test_bad_input_is_refused_before_anything_is_made_or_spent(evaluate, cargo, options, message):
    with pytest.raises(InputError, match=message):
        await evaluate(**options)
    assert cargo.writes() == []


async def test_an_evaluation_and_a_bulk_run_cannot_share_a_job(evaluate, client, cargo):
    await evaluate(1)
    with pytest.raises(InputError, match="that of an evaluation"):
        await run_batch(client, BatchRequest("Sorter", labelled(1), prompt="{text}", job="eval"))
    await run_batch(client, BatchRequest("Sorter", labelled(1), prompt="{text}", job="bulk"))
    with pytest.raises(InputError, match="that of a bulk run"):
        await evaluate(1, job="bulk")
    assert (len(cargo.ledger()), len(await client.list_agents())) == (2, 1)
