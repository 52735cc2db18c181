"""Steps that read each other's results, rows that are skipped, and what a result gives."""

import contextlib
import itertools
import json
import pickle
import sqlite3
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, create_model, field_serializer

from cargo_prefect import BatchResult, InputError, Query, Table
from cargo_prefect.api.errors import BatchError, PromptChangedError
from cargo_prefect.batch.definition import model_digest
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.send import send_once
from cargo_prefect.chat.wait import wait_for_reply
from cargo_prefect.emulator import Answer, Quirks, default_answer
from cargo_prefect.records.sql.address import resolve
from tests.support import billed, companies, read_csv

pytestmark = pytest.mark.anyio


class Fit(BaseModel):
    tier: Literal["A", "B"]
    reason: str = Field(serialization_alias="why")
    size: int = 0


def answer(question):
    """Company 0 fails, company 1 is invalid, and of the others the even ones are of tier A."""
    if not question.prompt.startswith("Score"):
        return None
    number = int(question.prompt.split()[-1])
    fit = {"tier": "AB"[number % 2], "reason": f"<b>{number}</b>", "size": number}
    return {0: Answer(error="Overloaded"), 1: "No idea"}.get(number, fit)


@pytest.fixture
async def fit(run, cargo):
    cargo.configure(responder=answer)
    return await run(companies(6), output_schema=Fit, column_prefix="fit_", max_failure_rate=1)


def statuses(result):
    return [row[f"{result.column_prefix}status"] for row in result.rows()]


def opened(cargo):
    return sorted(prompt for prompt in billed(cargo).elements() if not prompt.startswith("Score"))


async def test_a_chain_ends_in_one_flat_table_with_every_row(run, cargo, fit, via, tmp_path):
    step = {
        "prompt": "Open {Company}: {fit_answer.why}",
        "job": "open",
        "via": via,
        "to": tmp_path / "out.csv",
    }
    for sent in (2, 0):
        result = await run(fit, where=lambda row: row["fit_answer"]["tier"] == "A", **step)
        assert (result.sent, result.total, result.counts["skipped"]) == (sent, 6, 4)

    asked = ["Open Company 2: <b>2</b>", "Open Company 4: <b>4</b>"]
    assert opened(cargo) == asked
    columns = ("fit_status", "fit_answer.tier", "cargo_status", "cargo_answer", "cargo_error")
    assert [tuple(map(row.get, columns)) for row in read_csv(tmp_path / "out.csv")] == [
        ("error", "", "skipped", "", "It has no fit_answer."),
        ("invalid", "", "skipped", "", "It has no fit_answer."),
        ("success", "A", "success", default_answer(asked[0]), ""),
        ("success", "B", "skipped", "", ""),
        ("success", "A", "success", default_answer(asked[1]), ""),
        ("success", "B", "skipped", "", ""),
    ]


@pytest.mark.parametrize(
    ("prompt", "skipped"),
    [
        ("Open {Company}", 0),
        ("Open {Company}: {FIT_answer.Tier}", 2),
        ("Open {fit_answer}", 2),
        (lambda row: f"Open {row['Company']}", 0),
        (lambda row: f"Open {row['Company']}: {row.get('fit_answer')}", 2),
        (lambda row: f"Open {row['fit_answer']['why']}", 2),
        (lambda row: f"Open {json.dumps(row)}", 2),
    ],
)
async def test_only_a_prompt_that_needs_a_missing_answer_is_skipped(run, cargo, fit, prompt, skipped):
    result = await run(fit, prompt=prompt, job="open")

    assert statuses(result) == ["skipped"] * skipped + ["success"] * (6 - skipped)
    assert len(opened(cargo)) == 6 - skipped
    assert not any(text.endswith(": ") for text in opened(cargo))


async def test_a_third_step_sees_both_earlier_ones(run, fit):
    second = await run(
        fit, prompt="Two {Company}", job="b", column_prefix="b_", where=lambda r: r["fit_answer"]["size"] > 3
    )
    either = await run(
        second, prompt="Three {fit_answer.why}", job="c", where=lambda row: row["b_answer"] is None
    )
    looks_in = await run(second, prompt="Three {Company}", job="d", where=lambda row: row["b_answer"].strip())

    assert statuses(either) == ["skipped"] * 2 + ["success"] * 2 + ["skipped"] * 2
    assert statuses(looks_in) == ["skipped"] * 4 + ["success"] * 2


async def test_an_edit_of_a_later_step_is_noticed_and_can_be_reused(run, fit):
    await run(fit, prompt="Open {fit_answer.why}", job="open")
    with pytest.raises(InputError, match="would pay again for 4 answers"):
        await run(fit, prompt="Greet {fit_answer.why}", job="open")
    assert (await run(fit, prompt="Greet {fit_answer.why}", job="open", on_prompt_change="reuse")).sent == 0


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
async def test_a_failed_later_step_leaves_its_output_but_a_narrower_one_replaces_it(
    run, stopped, cargo, fit, tmp_path, name
):
    step = {"prompt": "Open {fit_answer.why}", "to": tmp_path / name}
    await run(fit, job="open", **step)
    cargo.configure(responder=lambda question: Answer(error="Down"))
    await stopped(fit, "was left as it was", job="again", **step)

    assert (await run(fit, job="open", where=lambda row: row["fit_answer"]["size"] == 2, **step)).output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"column_prefix": "fit_"}, "already has a column 'fit_status'"),
        ({"prompt": "{fit_answer.wyh}"}, "matches no column.*fit_answer.why"),
        (
            {"where": lambda row: row["fit_anwser"]},
            "At row 3: The `where` function raised KeyError at line .*fit_answer",
        ),
        ({"where": "tier = 'A'"}, "`where` must be a function"),
    ],
    ids=["prefix", "field", "where raises", "where is text"],
)
async def test_a_bad_step_is_refused_before_spending(run, cargo, fit, options, words):
    with pytest.raises(InputError, match=words):
        await run(fit, **{"job": "open", "prompt": "Open {Company}"} | options)
    assert not opened(cargo)


async def test_where_keeps_the_order_of_a_long_input_and_needs_no_prompt_for_what_it_refuses(run):
    rows = [
        {"n": number, "Company": f"Company {number}" if number % 1500 == 1499 else ""}
        for number in range(4600)
    ]
    options = {"prompt": "{Company}", "where": lambda row: row["Company"]}
    dry, result = await run(rows, dry_run=True, **options), await run(rows, **options)

    assert "4,600 rows (4,597 skipped), 3 new prompts" in dry.summary()
    assert [row["n"] for row in result.rows()] == list(range(4600))
    assert [(row["n"], text) for row, text in result.answers()] == [
        (number, default_answer(f"Company {number}")) for number in (1499, 2999, 4499)
    ]


async def test_a_result_gives_models_frames_and_the_jobs_cost(run, cargo, fit):
    later = await run(
        companies(8), output_schema=Fit, where=lambda row: row["Company"] != "Company 3", max_failure_rate=1
    )

    assert [(row["Company"], fit) for row, fit in later.answers()] == [
        (f"Company {n}", Fit(tier="AB"[n % 2], reason=f"<b>{n}</b>", size=n)) for n in (2, 4, 5, 6, 7)
    ]
    assert later.credits < later.job_credits == pytest.approx(cargo.spent())
    assert str(fit.to_pandas()["fit_answer.size"].dtype) == "Int64"
    assert fit.to_pandas()["fit_answer.size"].dropna().tolist() == [2, 3, 4, 5]
    assert fit.to_polars()["fit_answer.size"].to_list() == [None, None, 2, 3, 4, 5]


async def test_a_stored_result_has_no_rows_and_says_so(run, fit):
    with pytest.raises(InputError, match="has only counts"):
        await run(pickle.loads(pickle.dumps(fit)), job="open")


async def test_results_and_replies_show_in_a_notebook_as_text(client, fit):
    handle = await send_once(client, "Scorer", "Score Company 2", output_schema=Fit)
    reply = await wait_for_reply(client, handle, output_schema=Fit)

    for page in (fit._repr_html_(), reply._repr_html_()):
        assert "<td>&lt;b&gt;2&lt;/b&gt;</td>" in page
    assert "<td>Overloaded</td>" in fit._repr_html_()


async def test_details_are_kept_with_each_answer_and_reach_other_workers(run, cargo, tmp_path):
    cargo.configure(quirks=Quirks())
    cargo.add_agent(
        "Judged",
        capabilities=[{"slug": "webSearch", "config": {}}],
        evaluator={"rubric": "Good?", "threshold": 0.5},
    )
    plain = await run(companies(2), agent="Judged")
    result = await run(companies(2), agent="Judged", details=True, journal=tmp_path / "empty.db")

    assert "cargo_tokens" not in next(plain.rows())
    assert result.sent == 0
    for row in result.rows():
        assert row["cargo_sources"][0].startswith("https://")
        assert row["cargo_tokens"] > 10
        assert 0 <= row["cargo_score"] <= 1


async def test_an_earlier_step_that_was_cut_short_does_not_cut_the_last_ones_output(
    run, stopped, cargo, tmp_path
):
    first = {"column_prefix": "a_", "on_prompt_change": "ask_again"}
    last = {"prompt": "Open {a_answer}", "job": "open", "to": tmp_path / "out.csv"}
    await run(await run(companies(6), **first), **last)
    with pytest.raises(InputError, match="limit=2 would cut it down"):
        await run(await run(companies(6), limit=2, **first), **last)

    cargo.configure(credits_per_answer=1)
    capped = await stopped(companies(6), prompt="Rate {Company}", max_credits=4, **first)
    await stopped(capped, "was left as it was", **last)
    assert {row["cargo_status"] for row in read_csv(tmp_path / "out.csv")} == {"success"}


async def test_a_refresh_with_the_same_answers_asks_no_later_step_again(run):
    for sent in (3, 0):
        first = await run(companies(3), column_prefix="a_", max_age=0)
        assert (first.sent, (await run(first, prompt=json.dumps, job="open")).sent) == (3, sent)


async def test_a_typed_parameter_keeps_a_results_rows(fit):
    assert list(TypeAdapter(BatchResult[Fit]).validate_python(fit).rows()) == list(fit.rows())


@pytest.fixture
def crm(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "crm.db")) as crm:
        crm.executescript(
            "CREATE TABLE leads (id INTEGER, Company TEXT, note TEXT, status TEXT, zip STRING);"
            "INSERT INTO leads (id, Company) VALUES (1, 'Acme'); CREATE VIEW recent AS SELECT * FROM leads"
        )
    return f"sqlite:///{tmp_path}/crm.db"


@pytest.mark.parametrize("source", ["query", "view", "earlier step"])
async def test_a_prompt_that_reads_what_is_written_back_is_refused(run, cargo, crm, source):
    leads = Table(crm, "leads", key="id", columns={"note": "cargo_answer"})
    records = Query(crm, "SELECT * FROM leads") if source == "query" else Table(crm, "recent")
    options = {"to": leads}
    if source == "earlier step":
        records, options = await run(leads, to=leads), {"column_prefix": "b_"}
    with pytest.raises(InputError, match="paid for on every run"):
        await run(records, prompt="Open {Company}: {note}", job="open", **options)
    assert not opened(cargo)


async def test_a_row_that_is_skipped_for_its_status_keeps_it(run, crm):
    leads = Table(crm, "leads", key="id", columns={"note": "cargo_answer", "status": "cargo_status"})
    nights = [await run(leads, to=leads, where=lambda row: row["status"] != "success") for _ in range(3)]

    assert [night.written for night in nights] == [1, 0, 0]


async def test_text_that_sqlite_would_turn_into_a_number_is_not_written(stopped, cargo, crm):
    cargo.configure(responder=lambda question: "01234")
    leads = Table(crm, "leads", key="id", columns={"zip": "cargo_answer"})

    assert (await stopped(leads, "declare the column as TEXT", to=leads)).written == 0


@pytest.mark.parametrize("end", ["&password=hunter2", ";password=hunter2", "?password=ab@hunter2"])
def test_a_password_in_the_wrong_place_is_not_shown(end):
    with pytest.raises(InputError, match="is not a URL like") as caught:
        resolve(f"postgresql://ann@127.0.0.1:9/db{end}")
    assert "hunter2" not in str(caught.value)


class Reordered(BaseModel):
    size: int = 0
    tier: Literal["A", "B"]
    reason: str = Field(serialization_alias="why")
    tags: list[str] = []


def reads_a_field(row):
    return f"Write about {row['Company']}: {row['fit_answer']['why']}"


def reads_it_anew(row):
    return f"Write briefly about {row['Company']}: {row['fit_answer']['why']}"


@pytest.mark.parametrize("choice", ["reuse", "ask_again"])
@pytest.mark.parametrize(
    ("before", "after"),
    [("Write: {fit_answer}",) * 2, (json.dumps,) * 2, (reads_a_field, reads_it_anew)],
    ids=["template", "whole row", "edited function"],
)
async def test_an_edit_of_an_earlier_steps_model_is_an_edit_of_the_steps_that_show_it(
    night, cargo, before, after, choice
):
    async def chain(count, schema, prompt, **options):
        first = {"output_schema": schema, "on_prompt_change": "reuse", "max_failure_rate": 1}
        corrections = [{"Company": "Company 2", "fit_answer.tier": "B"}]
        fit = await night(companies(count), column_prefix="fit_", corrections=corrections, **first)
        return await night(fit, prompt=prompt, job="opener", **options)

    cargo.configure(responder=answer)
    assert (await chain(5, Fit, before)).sent == 3
    with pytest.raises(PromptChangedError, match="would pay again for 3 answers"):
        await chain(6, Reordered, after)
    result = await chain(6, Reordered, after, on_prompt_change=choice)

    assert (result.counts["success"], result.sent) == (4, 1 if choice == "reuse" else 4)
    assert (await chain(6, Reordered, after)).sent == 0
    assert all(column.isprintable() for row in result.rows() for column in row)


async def test_a_step_that_shows_only_unchanged_fields_ignores_an_edit_of_the_earlier_model(night, cargo):
    cargo.configure(responder=answer)
    sent = []
    for schema in (Fit, Reordered):
        options = {"output_schema": schema, "on_prompt_change": "reuse", "max_failure_rate": 1}
        fit = await night(companies(5), column_prefix="fit_", **options)
        sent.append((await night(fit, prompt="Write: {fit_answer.why}", job="opener")).sent)

    assert sent == [3, 0]


@pytest.mark.parametrize("change", ["prefix", "confirmed", "dict to model"])
async def test_an_edited_function_finds_its_rows_when_the_earlier_answer_has_the_same_value(
    run, cargo, change
):
    class Plain(BaseModel):
        tier: str

    def before(row):
        return f"Write to {row['Company']}: {row['fit_answer']['tier']}"

    def after(row):
        return f"Mail {row['Company']}: {row[prefix + 'answer']['tier']}"

    cargo.configure(responder=lambda question: {"tier": "A"} if question.schema else None)
    schema = Plain.model_json_schema() if change == "dict to model" else Plain
    await run(
        await run(companies(3), output_schema=schema, column_prefix="fit_"), prompt=before, job="opener"
    )
    prefix = "score_" if change == "prefix" else "fit_"
    confirmed = [row | {"fit_answer.tier": "A"} for row in companies(3)] if change == "confirmed" else None
    fit = await run(companies(3), output_schema=Plain, column_prefix=prefix, corrections=confirmed)
    await run(fit, prompt=after, job="opener", on_prompt_change="reuse")

    assert len(cargo.ledger()) == 6


async def test_a_schema_that_becomes_a_model_with_a_default_is_an_edit_of_the_next_step(run, cargo):
    cargo.configure(
        responder=lambda question: {"tier": "A", "reason": question.prompt} if question.schema else None
    )
    for schema in (
        {"type": "object", "properties": {"tier": {"type": "string"}, "reason": {"type": "string"}}},
        Fit,
    ):
        fit = await run(companies(3), output_schema=schema, column_prefix="fit_", on_prompt_change="reuse")
        await run(fit, prompt="Write: {fit_answer}", job="opener", on_prompt_change="reuse")

    assert len(cargo.ledger()) == 6


class Score(BaseModel):
    score: int


class Percent(Score):
    @field_serializer("score")
    def times_ten(self, score):
        return score * 10


def scores(question):
    """Company 0 scores 1, and every other 10. A later step's answer is its prompt."""
    if question.prompt.startswith("Score"):
        return json.dumps({"score": 1 if question.prompt.endswith(" 0") else 10}, indent=1)
    return question.prompt


async def test_a_row_whose_earlier_answer_is_rescaled_does_not_take_anothers_answer(run, cargo):
    cargo.configure(responder=scores)
    for schema, scale in ((Score, 10), (Percent, 100)):
        fit = await run(companies(2), output_schema=schema, column_prefix="fit_", on_prompt_change="reuse")
        advise = partial(lambda scale, row: f"{row['fit_answer']['score']} of {scale}", scale)
        result = await run(fit, prompt=advise, job="advice", on_prompt_change="reuse")

        assert [row["cargo_answer"] for row in result.rows()] == ["1 of 10", "10 of 10"]


@pytest.mark.parametrize("before", ["no schema", "confirmed", "other rows"])
async def test_one_reuse_covers_an_earlier_steps_new_model(run, cargo, before):
    async def chain(rows, schema, choice, **first):
        fit = await run(rows, output_schema=schema, column_prefix="fit_", on_prompt_change=choice, **first)
        return await run(fit, prompt="{Company}: {fit_answer}", job="advice", on_prompt_change=choice)

    cargo.configure(responder=scores)
    confirmed = [{"Company": "Company 1", "fit_answer.score": 10}] if before == "confirmed" else None
    await chain(companies(2), None if before == "no schema" else Score, "stop")
    await chain(companies(2), None if before == "no schema" else Score, "stop", corrections=confirmed)
    await chain(companies(1, 2) if before == "other rows" else companies(3), Percent, "reuse")

    assert (await chain(companies(3), Percent, "stop")).sent == 0
    assert len(cargo.ledger()) == 6


async def test_a_key_that_only_some_rows_had_does_not_stop_a_later_step(run):
    for rows in ([{"Company": "Company 0", "phone": "1"}, *companies(1, 1)], companies(2, 2)):
        fit = await run(rows, column_prefix="fit_")

        assert (await run(fit, prompt=json.dumps, job="opener")).sent == 2


REUSE = {"on_prompt_change": "reuse"}


class Named(Score):
    name: str


def named(question):
    return {"name": question.prompt, "score": 7} if question.schema else question.prompt


def shown(result):
    return [row["cargo_answer"] for row in result.rows()]


@pytest.mark.parametrize("prompt", ["{fit_answer}", lambda row: json.dumps(row["fit_answer"])])
@pytest.mark.parametrize("was_reused", [False, True])
async def test_rows_that_differed_only_in_a_dropped_field_are_asked_once_more(
    night, cargo, prompt, was_reused
):
    async def chain(count, schema, prompt):
        fit = await night(companies(count), output_schema=schema, column_prefix="fit_", **REUSE)
        return await night(fit, prompt=prompt, job="advice", **REUSE)

    cargo.configure(responder=named)
    await chain(1, Named, "Once: {fit_answer}" if was_reused else prompt)
    await chain(2, Named, prompt)
    results = [await chain(2, Score, prompt) for _ in range(2)]

    assert [result.sent for result in results] == [1, 0]
    assert shown(results[0]) == shown(results[1]) == ['{"score": 7}'] * 2


@pytest.mark.parametrize("failing", [(), ("Company 1", "Company 2")])
async def test_rows_that_an_edited_function_no_longer_tells_apart_are_asked_once_more(night, cargo, failing):
    cargo.configure(responder=lambda q: Answer(error="Overloaded.") if q.prompt in failing else q.prompt)
    await night(companies(3), prompt=lambda row: row["Company"], max_failure_rate=1)
    result = await night(companies(3), prompt=lambda row: row["Company"][:7], on_prompt_change="reuse")

    assert (result.sent, shown(result)) == (1, ["Company"] * 3)


async def test_a_new_row_that_shares_a_reworded_functions_prompt_pays_for_nothing(night, cargo):
    for count, word in ((1, "A"), (2, "B"), (3, "B"), (3, "C")):
        await night(companies(count), prompt=lambda row, word=word: word + row["Company"][:7], **REUSE)

    assert len(cargo.ledger()) == 1


async def test_other_words_that_an_unchanged_model_reads_alike_are_the_same_answer(night, cargo):
    class Sector(BaseModel):
        sector: Annotated[str, AfterValidator(str.lower)]

    spellings = iter(["SaaS", "saas"])
    cargo.configure(responder=lambda question: {"sector": next(spellings)} if question.schema else None)
    for word in "AB":
        fit = await night(companies(1), output_schema=Sector, column_prefix="fit_", max_age=0.001)
        await night(fit, prompt=word + " {Company}: {fit_answer.sector}", job="advice", **REUSE)

    assert (next(spellings, None), len(cargo.ledger())) == (None, 3)


async def test_a_correction_that_a_new_validator_agrees_with_keeps_its_answer(night, cargo):
    class Capped(Score):
        score: Annotated[int, AfterValidator(lambda score: min(score, 5))]

    cargo.configure(responder=named)
    corrections = [{"Company": "Company 0", "fit_answer.score": 5}]
    for schema, fixes, word in ((Score, None, "A"), (Score, corrections, "A"), (Capped, corrections, "B")):
        first = {"output_schema": schema, "corrections": fixes, "on_prompt_change": "reuse"}
        fit = await night(companies(1), column_prefix="fit_", **first)
        result = await night(fit, prompt=word + " {fit_answer.score}", job="advice", on_prompt_change="reuse")

    assert (shown(result), len(cargo.ledger())) == (["A 5"], 3)


@pytest.mark.parametrize("nights", [["new", "old"], ["new old"], ["old", "new"]], ids=" then ".join)
async def test_a_new_row_does_not_take_the_answer_to_its_value_on_the_old_scale(night, cargo, nights):
    async def chain(names, schema, scale):
        records = [{"Company": f"Company {['new', 'old'].index(name)}"} for name in names.split()]
        fit = await night(records, output_schema=schema, column_prefix="fit_", **REUSE)
        return await night(fit, prompt="{fit_answer.score} of " + scale, job="advice", **REUSE)

    cargo.configure(responder=scores)
    await chain("old", Score, "10")
    for names in nights:
        await chain(names, Percent, "100")

    assert shown(await chain("new old", Percent, "100")) == ["10 of 100", "10 of 10"]
    assert len(cargo.ledger()) == 4


@pytest.mark.parametrize("schema", [Score, Percent])
async def test_a_row_keeps_its_reused_answer_when_the_earlier_step_says_the_same_again(night, cargo, schema):
    async def chain(schema, word, choice="reuse", **first):
        fit = await night(companies(2), output_schema=schema, column_prefix="fit_", **REUSE, **first)
        return await night(
            fit, prompt=word + " {Company}: {fit_answer.score}", job="advice", on_prompt_change=choice
        )

    spaces = itertools.count()
    cargo.configure(responder=lambda q: f'{{"score":{" " * next(spaces)}7}}' if q.schema else q.prompt)
    answers = shown(await chain(Score, "A"))
    await chain(schema, "B")
    await chain(schema, "B", max_age=0.001)
    with pytest.raises(PromptChangedError, match="2 answers"):
        await chain(schema, "C", "stop")

    assert (shown(await chain(schema, "C")), len(cargo.ledger())) == (answers, 6)


async def test_a_row_keeps_its_answer_when_its_correction_becomes_the_whole_earlier_answer(night, cargo):
    cargo.configure(responder=named)
    corrections = [{"Company": "Company 0", "fit_answer.score": 5}]
    for schema in (Named, Score):
        fit = await night(
            companies(2), output_schema=schema, column_prefix="fit_", corrections=corrections, **REUSE
        )
        await night(fit, prompt="{Company}: {fit_answer}", job="advice", **REUSE)

    assert len(cargo.ledger()) == 4


async def test_rows_that_were_to_be_asked_together_keep_their_own_answers_if_they_never_were(night, cargo):
    cargo.configure(responder=named)
    bo, bea = ({"Company": name, "Tier": "x"} for name in ("Bo", "Bea"))
    await night([bo], prompt="A {Company} {Tier}")
    await night([bea, bo], prompt="B {Company} {Tier}", **REUSE)
    with pytest.raises(BatchError, match="cap"):
        await night([bea, bo], prompt=lambda row: row["Company"][0], max_credits=0, **REUSE)

    assert shown(await night([bea, bo], prompt="D {Company}", **REUSE)) == ["B Bea x", "A Bo x"]


async def test_a_shorter_prompt_in_between_does_not_give_a_row_anothers_answer(night, cargo):
    cargo.configure(responder=named)
    bo, ann = ({"Company": name, "Tier": "x"} for name in ("Bo", "Ann"))
    await night([bo], prompt="A {Company} {Tier}")
    await night([ann, bo], prompt="B {Company} {Tier}", **REUSE)
    await night([ann, bo], prompt="C {Tier}", limit=1, **REUSE)

    assert shown(await night([ann, bo], prompt="D {Company}", **REUSE)) == ["B Ann x", "A Bo x"]


async def test_an_edit_of_a_model_that_a_step_does_not_read_gives_up_none_of_its_answers(run, cargo):
    async def chain(count, schema, word, choice):
        fit = await run(
            companies(count), output_schema=schema, column_prefix="fit_", on_prompt_change="reuse"
        )
        return await run(fit, prompt=lambda row: word + row["Company"], job="mail", on_prompt_change=choice)

    cargo.configure(responder=named)
    await chain(3, Score, "Mail ", "stop")
    await chain(1, Named, "Mail ", "ask_again")

    assert (await chain(3, Named, "Write ", "reuse")).sent == 0


def test_a_models_digest_shows_an_edit_that_its_schema_does_not():
    models = [
        create_model("Score", score=Annotated[int, AfterValidator(lambda score: score * 10)]),
        create_model("Score", score=Annotated[int, AfterValidator(lambda score: score * 100)]),
    ]
    before, after = map(OutputSchema, models)

    assert before.written == after.written
    assert model_digest(OutputSchema(models[0])) == model_digest(before) != model_digest(after)
