"""People's corrections stand in place of the agent's answers."""

import json
from datetime import date
from typing import Literal

import openpyxl
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    computed_field,
    field_serializer,
    field_validator,
    model_validator,
)

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch import labels
from cargo_prefect.batch.options import Hooks
from cargo_prefect.emulator import Answer
from cargo_prefect.records import Query, Table
from cargo_prefect.records.cells import as_text
from tests.support import billed, companies, edit_in_a_spreadsheet, once_each, prompts, read_csv, write_csv

pytestmark = pytest.mark.anyio


class Fit(BaseModel):
    tier: Literal["A", "B", "not_a_fit"]
    seats: int
    is_hiring: bool
    note: str | None = None


SAID = {"tier": "B", "seats": 10, "is_hiring": False, "note": "From the agent"}


@pytest.fixture(autouse=True)
def agent(cargo):
    cargo.configure(responder=lambda question: SAID if question.schema else "From the agent")


def answers(result):
    return [row["cargo_answer"] for row in result.rows()]


async def test_rows_edited_in_a_spreadsheet_survive_a_new_agent_job_and_journal(run, cargo, tmp_path, via):
    work = {"output_schema": Fit, "to": tmp_path / "out.xlsx", "via": via}
    await run(companies(5), **work)
    edits = {
        0: {"cargo_answer.tier": " a "},
        2: {"cargo_answer.tier": "Not a fit", "cargo_answer.note": None},
        3: {"cargo_answer.seats": 3.0, "cargo_answer.is_hiring": "TRUE"},
    }
    work["corrections"] = edit_in_a_spreadsheet(work["to"], tmp_path / "fixes.xlsx", edits)
    wanted = [
        SAID | {"tier": "A"},
        SAID,
        SAID | {"tier": "not_a_fit", "note": None},
        SAID | {"seats": 3, "is_hiring": True},
        SAID,
    ]

    again = await run(companies(5), **work)
    assert (answers(again), again.sent, again.corrected, again.reused) == (wanted, 0, 3, 2)
    assert [row["cargo_corrected"] for row in again.rows()] == [True, False, True, True, False]
    assert [answer for _, answer in again.answers()] == [Fit(**each) for each in wanted]
    assert "Corrected 3 rows." in again.summary()

    cargo.add_agent("Other", systemPrompt="New")
    anew = await run(companies(5), agent="Other", job="new", journal=tmp_path / "new.db", **work)
    assert (answers(anew), anew.counts["success"], anew.counts["skipped"]) == (wanted, 5, 0)
    assert billed(cargo) == once_each(prompts(5)) + once_each(["Score Company 1", "Score Company 4"])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
@pytest.mark.parametrize(
    "prompt", ["Score {Company} {Size} {Open}", json.dumps], ids=["template", "function"]
)
async def test_a_copy_of_any_output_matches_its_own_rows(run, cargo, tmp_path, suffix, prompt):
    names = ["=SUM(A1)", "+1 555 0100", " padded ", "two\r\nlines", "007", "Zoë", "'quoted"]
    rows = [{"Company": name, "Size": float(size), "Open": size % 2 == 0} for size, name in enumerate(names)]
    cargo.configure(responder=lambda question: SAID | {"note": "=1+1"})
    first = await run(rows, prompt=prompt, output_schema=Fit, to=(copy := tmp_path / f"copy.{suffix}"))

    result = await run(rows, prompt=prompt, output_schema=Fit, job="new", corrections=copy)

    assert (result.sent, result.corrected, result.unmatched_corrections) == (0, len(rows), [])
    assert answers(result) == answers(first)


async def test_some_fields_are_laid_over_the_agents_answer_for_every_equal_row(run, cargo):
    fixes = [{"Company": "Company 0", "tier": "A", "seats": ""}, {"Company": "Company 0", "seats": "7"}]
    result = await run([*companies(2), *companies(1)], output_schema=Fit, corrections=fixes)

    fixed = SAID | {"tier": "A", "seats": 7}
    assert (answers(result), billed(cargo)) == ([fixed, SAID, fixed], once_each(prompts(2)))


async def test_a_correction_mends_an_invalid_answer_and_leaves_a_failure(run, cargo):
    said = {"Score Company 0": SAID | {"tier": "Z"}, "Score Company 1": Answer(error="Down.")}
    cargo.configure(responder=lambda question: said[question.prompt])
    fixes = [row | {"tier": "A"} for row in companies(2)]
    result = await run(companies(2), output_schema=Fit, corrections=fixes, max_failure_rate=0.5)

    shown = [(row["cargo_status"], row["cargo_corrected"]) for row in result.rows()]
    assert (shown, result.new_failures) == ([("success", True), ("error", False)], 1)


async def test_removing_a_correction_brings_back_the_paid_answer_even_after_an_edit(run, cargo):
    await run(companies(3))
    fixes = [{"Company": "Company 1", "cargo_answer": "From a person"}]
    edited = {"prompt": "Rate {Company}", "on_prompt_change": "reuse"}
    assert answers(await run(companies(3), corrections=fixes, **edited))[1] == "From a person"

    result = await run(companies(3), prompt="Rate {Company}")

    assert (answers(result), billed(cargo)) == (["From the agent"] * 3, once_each(prompts(3)))


@pytest.mark.parametrize("options", [{}, {"max_credits": 5}, {"dry_run": True}])
async def test_an_input_that_is_all_corrected_costs_nothing(run, cargo, options):
    result = await run(companies(2), corrections=[row | {"answer": "Yes"} for row in companies(2)], **options)

    assert (result.total, result.new or 0, cargo.ledger()) == (2, 0, [])


async def test_one_that_is_not_used_is_reported_unless_a_limit_may_hide_its_row(run, tmp_path):
    fixes = write_csv(tmp_path / "fixes.csv", [row | {"cargo_answer": "X"} for row in companies(3, start=1)])
    notices = []
    result = await run(
        companies(3),
        Hooks(notice=notices.append),
        corrections=fixes,
        where=lambda row: row["Company"] != "Company 2",
    )

    assert (result.corrected, result.unmatched_corrections) == (
        1,
        ["line 4 of fixes.csv", "line 3 of fixes.csv"],
    )
    assert "2 corrections matched no row." in result.summary()
    assert any("line 4 of fixes.csv. A spreadsheet may" in notice for notice in notices)
    assert any("line 3 of fixes.csv are not used, as their rows are skipped" in notice for notice in notices)
    assert (await run(companies(3), corrections=fixes, limit=1)).unmatched_corrections == []


class Strict(BaseModel):
    tier: Literal["A", "B"]
    seats: int = Field(serialization_alias="Seats")

    @field_validator("seats")
    @classmethod
    def is_even(cls, seats):
        assert seats % 2 == 0
        return seats

    @model_validator(mode="after")
    def is_large_enough(self):
        assert self.tier == "B" or self.seats > 50
        return self

    @computed_field
    @property
    def price(self) -> int:
        return self.seats * 3


@pytest.mark.parametrize(
    ("fixes", "message"),
    [
        (
            [{"tier": "A"}, {"tier": "b"}],
            "row 1 and row 2 are for the same prompt, and disagree about 'tier'",
        ),
        ([{"tier": "C"}], "row 1, field 'tier': the schema cannot produce 'C'. Known: 'A', 'B'"),
        ([{"Seats": "2.5"}], "cannot produce '2.5'"),
        ([{"Seats": 3}], "row 1: The answer breaks the schema at seats"),
        ([{"tier": "A"}, {"Seats": 2}], "row 1: The answer breaks the schema"),
        ([{"label": "A"}], "no answer column, such as 'cargo_answer.tier'"),
    ],
)
async def test_bad_corrections_are_refused_before_spending(run, cargo, fixes, message):
    with pytest.raises(InputError, match=message):
        await run(companies(2), output_schema=Strict, corrections=[companies(1)[0] | fix for fix in fixes])
    assert cargo.ledger() == []


async def test_corrections_need_the_prompts_columns_and_a_file_of_their_own(run, cargo, tmp_path):
    with pytest.raises(InputError, match=r"\{Company\} matches no column of the corrections"):
        await run(companies(1), corrections=[{"Name": "Company 0", "cargo_answer": "X"}])
    await run(companies(1), to=(output := tmp_path / "out.csv"))
    with pytest.raises(InputError, match="`corrections` is the output"):
        await run(companies(1), to=output, corrections=output)


async def test_a_models_own_rules_apply_to_the_corrected_answer(run, stopped, cargo):
    cargo.configure(responder=lambda question: {"tier": "B", "seats": 10})
    fix = {"Company": "Company 0", "cargo_answer.Seats": 20, "cargo_answer.price": 30}
    result = await run(companies(1), output_schema=Strict, corrections=[fix])
    assert answers(result) == [{"tier": "B", "Seats": 20, "price": 60}]

    result = await stopped(
        companies(1), output_schema=Strict, corrections=[{"Company": "Company 0", "tier": "A"}]
    )
    assert "correction at row 1 does not fit" in next(result.rows("invalid"))["cargo_error"]


async def test_each_step_of_a_chain_takes_corrections_and_the_next_one_sees_them(run, cargo, tmp_path):
    fixes = [{"Company": "Company 0", "tier": "A"}]
    fit = await run(companies(2), output_schema=Fit, column_prefix="fit_", corrections=fixes)
    work = {
        "prompt": lambda row: f"Write to {row['Company']}, tier {row['fit_answer']['tier']}",
        "job": "mail",
    }
    await run(fit, to=tmp_path / "out.csv", **work)
    copy = write_csv(tmp_path / "fixes.csv", [read_csv(tmp_path / "out.csv")[1] | {"cargo_answer": "Hello"}])

    assert answers(await run(fit, corrections=copy, **work)) == ["From the agent", "Hello"]
    assert billed(cargo)["Write to Company 0, tier A"] == 1


async def test_corrections_come_from_a_table_and_reach_one(run, tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path / 'crm.db'}")
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE leads (Company TEXT PRIMARY KEY, tier TEXT, fixed BOOLEAN)")
        connection.exec_driver_sql("INSERT INTO leads (Company) VALUES ('Company 0'), ('Company 1')")
    leads = Table(
        engine, "leads", key="Company", columns={"tier": "cargo_answer.tier", "fixed": "cargo_corrected"}
    )
    fixes = Query(engine, "SELECT 'Company 1' AS Company, 'a' AS tier")
    await run(leads, output_schema=Fit, to=leads, corrections=fixes)

    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT tier, fixed FROM leads").all() == [("B", 0), ("A", 1)]
    with pytest.raises(InputError, match="`corrections` is the output"):
        await run(leads, output_schema=Fit, to=leads, corrections=Table(engine, "leads"))
    engine.dispose()


COLOURS = {"type": "string", "enum": ["red", "dark_blue", "1", "no"]}


@pytest.mark.parametrize(
    ("schema", "cell", "value"),
    [
        (COLOURS, " RED\xa0", "red"),
        (COLOURS, "Dark blue", "dark_blue"),
        (COLOURS, 1.0, "1"),
        (COLOURS, "No", "no"),
        ({"enum": ["a", "A"]}, "A", "A"),
        ({"enum": [1, 2, 3]}, "3.0", 3),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "boolean"}, 0, False),
        ({"type": "number"}, "+.5", 0.5),
        ({"type": ["integer", "null"]}, "NULL", None),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "'=A1", "=A1"),
        ({"type": "array", "items": COLOURS}, "Red; dark blue", ["red", "dark_blue"]),
        ({"type": "array", "items": COLOURS}, '["RED"]', ["red"]),
    ],
)
def test_a_label_is_read_as_people_type_it(schema, cell, value):
    read = labels.Field(schema).read(cell)

    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    ("schema", "cell"),
    [
        ({"enum": ["ab", "AB"]}, "Ab"),
        ({"type": "integer"}, "1,000"),
        ({"type": "integer"}, True),
        ({"type": "integer", "maximum": 5}, "6"),
        ({"type": "number"}, "nan"),
        ({"type": "string", "format": "date"}, "1/2/2024"),
        ({"type": "boolean"}, "maybe"),
    ],
)
def test_a_label_that_could_mean_anything_else_is_refused(schema, cell):
    with pytest.raises(InputError, match="cannot produce"):
        labels.Field(schema).read(cell)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.one_of(
        st.tuples(st.just({"type": "integer"}), st.integers()),
        st.tuples(st.just({"type": "number"}), st.floats(allow_nan=False, allow_infinity=False)),
        st.tuples(st.just({"type": "array", "items": {"type": "string"}}), st.lists(st.text())),
        st.lists(st.text(min_size=1), min_size=1).map(lambda words: ({"enum": words}, words[0])),
    )
)
def test_any_answer_reads_back_from_its_cell(case):
    field, value = labels.Field(case[0]), case[1]

    assert field.comparable(field.read(as_text(value))) == field.comparable(value)


def workbook(path, *rows, formats=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, code in formats:
        book.active[cell].number_format = code
    book.save(path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
async def test_a_row_with_formatted_numbers_matches_its_copy(run, tmp_path, suffix):
    formats = [("A2", "00000"), ("B2", "0%")]
    sheet = workbook(tmp_path / "in.xlsx", ["Zip", "Share"], [2134, 0.15], formats=formats)
    await run(sheet, prompt="{Zip} {Share}", to=(copy := tmp_path / f"copy.{suffix}"))

    assert (await run(sheet, prompt="{Zip} {Share}", corrections=copy)).corrected == 1


async def test_corrections_that_cannot_be_read_say_how_to_save_them(run, tmp_path):
    (legacy := tmp_path / "fixes.csv").write_bytes("Company,cargo_answer\nCompany 0,Café\n".encode("cp1252"))
    with pytest.raises(InputError, match="save them as UTF-8"):
        await run(companies(1), corrections=legacy)
    formula = workbook(tmp_path / "fixes.xlsx", ["Company", "cargo_answer"], ["Company 0", "=A2"])
    with pytest.raises(InputError, match="B2"):
        await run(companies(1), corrections=formula)


class Address(BaseModel):
    zip_code: str | None = Field(None, serialization_alias="zipCode")


class Renaming(BaseModel):
    tier: Literal["A", "B"]
    seats: int = Field(0, validation_alias=AliasChoices("seatCount", "seats"))
    address: Address
    thinking: str = Field(exclude=True)


class Scaling(BaseModel):
    tier: Literal["A", "B"]
    revenue: int
    since: date

    @field_validator("revenue")
    @classmethod
    def in_units(cls, thousands):
        return thousands * 1000

    @computed_field
    @property
    def monthly(self) -> int:
        return self.revenue // 12


class Derived(BaseModel):
    tier: Literal["A", "B"]
    score: float
    code: int = Field(exclude=True)

    @field_serializer("score")
    def in_percent(self, score) -> float:
        return score * 100

    @computed_field
    @property
    def label(self) -> str:
        return f"{self.code} is {'hot' if self.score > 0.7 else 'cold'}"


class Unions(BaseModel):
    tier: Literal["A", "B"]
    zip: int | str
    name: str | None
    flag: bool | str
    size: int | str


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (Renaming, {"seatCount": 10, "address": {"zip_code": "10115"}, "thinking": "Hm."}),
        (Scaling, {"revenue": 24, "since": "2027-01-04"}),
        (Derived, {"score": 0.5, "code": 7}),
        (Unions, {"zip": "01234", "name": "NULL", "flag": "n", "size": 3}),
    ],
)
@pytest.mark.parametrize("is_copy", [True, False], ids=["a copied row", "one field"])
async def test_correcting_one_field_leaves_the_others_as_they_were(
    run, cargo, tmp_path, model, said, is_copy
):
    cargo.configure(responder=lambda question: said | {"tier": "B"})
    first = await run(companies(1), output_schema=model, to=tmp_path / "out.csv")
    fix = (read_csv(tmp_path / "out.csv") if is_copy else companies(1))[0] | {"cargo_answer.tier": "A"}

    result = await run(companies(1), output_schema=model, corrections=[fix])

    [(_, instance)] = result.answers()
    written = instance.model_dump(mode="json", by_alias=True, warnings=False)
    assert answers(result) == [answers(first)[0] | {"tier": "A"}] == [written]


async def test_a_cleared_cell_is_empty_and_a_failed_row_needs_only_its_required_fields(run, cargo, tmp_path):
    class Contact(BaseModel):
        email: str | None
        tags: list[str]
        note: str | None = None

    said = {"email": "made@up.example", "tags": ["a"], "note": None}
    cargo.configure(responder=lambda question: said if "0" in question.prompt else Answer(error="Down."))
    work = {"output_schema": Contact, "max_failure_rate": 1}
    await run(companies(3), to=tmp_path / "out.csv", **work)
    cells = [("", ""), ("a@b.example", "[]"), ("", "[]")]
    fixes = [
        row | {"cargo_answer.email": email, "cargo_answer.tags": tags}
        for row, (email, tags) in zip(read_csv(tmp_path / "out.csv"), cells, strict=True)
    ]

    result = await run(companies(3), corrections=fixes, **work)

    empty = {"email": None, "tags": [], "note": None}
    assert answers(result) == [empty, empty | {"email": "a@b.example"}, None]
    assert "The correction at row 3 is not used" in next(result.rows("error"))["cargo_error"]


async def test_an_unedited_copy_of_half_an_answer_is_no_correction(run, cargo, tmp_path):
    cargo.configure(responder=lambda question: Answer(text="Dear", error="Cut off."))
    first = await run(companies(1), to=(copy := tmp_path / "out.csv"), max_failure_rate=1)
    assert answers(first) == ["Dear"]

    assert (await run(companies(1), corrections=copy)).counts["error"] == 1


@pytest.mark.parametrize(
    "fix",
    [
        {"tier": "A", "seatz": 3},
        {"cargo_answer": {"tier": "A", "seatz": 3}},
        {"cargo_answer.tier": "A", "cargo_answer.seatz": 3},
    ],
)
async def test_a_misspelt_field_is_named(run, fix):
    notices = []
    await run(
        companies(1), Hooks(notice=notices.append), output_schema=Fit, corrections=[companies(1)[0] | fix]
    )

    assert notices == ["The schema has no field 'seatz', so corrections to that are ignored."]


async def test_a_sheets_number_is_matched_and_taken_as_it_is_shown(run, tmp_path):
    formats = [("A2", '"$"0'), ("A3", '"¥"0')]
    prices = workbook(tmp_path / "in.xlsx", ["Price"], [5], [5], formats=formats)
    fixes = workbook(tmp_path / "fixes.xlsx", ["Price", "answer"], ["$5", 0.15], formats=[("B2", "0%")])

    assert answers(await run(prices, prompt="{Price}", corrections=fixes)) == ["15%", "From the agent"]
    with pytest.raises(InputError, match="differ only in a number's format"):
        await run(prices, prompt="{Price}", corrections=[{"Price": 5, "answer": "Cheap"}])
