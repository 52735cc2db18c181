"""What a file's details mean for a run: what is paid for, and what is written."""

import codecs
import json

import pyarrow.parquet as pq
import pytest
from pydantic import create_model

from cargo_prefect.api.errors import InputError, PromptChangedError
from cargo_prefect.batch.routes import server
from tests.records.workbooks import save
from tests.support import companies, edit_in_a_spreadsheet

pytestmark = pytest.mark.anyio


def sheet(tmp_path, code):
    return save(tmp_path / "in.xlsx", [["Company", "N"], ["Ash", (1200, code)], ["Elm", (0.25, code)]])


@pytest.mark.parametrize("prompt", ["{Company} {N}", lambda row: f"{row['Company']} {row['N']}"])
async def test_a_format_that_only_respells_a_number_pays_for_nothing(night, cargo, tmp_path, prompt):
    first = await night(sheet(tmp_path, "General"), prompt=prompt)
    again = await night(sheet(tmp_path, "#,##0.00"), prompt=prompt)
    assert (again.sent, len(cargo.ledger())) == (0, 2)
    assert [row["cargo_chat"] for row in again.rows()] == [row["cargo_chat"] for row in first.rows()]


@pytest.mark.parametrize(("choice", "paid"), [("reuse", 2), ("ask_again", 4)])
async def test_a_format_that_says_more_is_paid_for_only_if_the_user_says_so(
    night, cargo, tmp_path, choice, paid
):
    await night(sheet(tmp_path, "General"), prompt="{Company} {N}")
    with pytest.raises(PromptChangedError, match="would pay again for 2 answers"):
        await night(sheet(tmp_path, "0%"), prompt="{Company} {N}")
    await night(sheet(tmp_path, "0%"), prompt="{Company} {N}", on_prompt_change=choice)
    later = await night(sheet(tmp_path, "0%"), prompt="{Company} {N}")
    assert (later.counts["success"], len(cargo.ledger())) == (2, paid)


async def test_one_number_in_two_currencies_is_two_questions(run, cargo, tmp_path):
    rows = [["N"], [5], [(5, '"$"0')], [(5, '"€"0')]]
    for count in (2, 3, 4):
        await run(save(tmp_path / "in.xlsx", rows[:count]), prompt="{N}")
    assert [charge.prompt for charge in cargo.ledger()] == ["5", "$5", "€5"]


async def test_a_function_that_needs_an_uncalculated_formula_spends_nothing(run, cargo, tmp_path):
    path = save(tmp_path / "in.xlsx", [["Company", "Site"], ["Ash", "=A2"]])
    with pytest.raises(InputError, match="cell B2"):
        await run(path, prompt=lambda row: f"Visit {row['Site']}")
    assert not cargo.ledger()
    assert (await run(path, prompt=lambda row: row["Company"])).sent == 1


@pytest.mark.parametrize(
    "where",
    [
        lambda row: row["Site"] != "",
        lambda row: "ash.example" in row.values(),
        lambda row: create_model("Lead", Site=(str, ""))(**row).Site,
        lambda row: "ash.example" in json.dumps(row),
    ],
    ids=["by name", "by value", "by a model", "as JSON"],
)
async def test_where_does_not_take_an_uncalculated_formula_for_a_blank(run, tmp_path, where):
    path = save(tmp_path / "in.xlsx", [["Company", "Site"], ["Ash", "=A2"]])
    with pytest.raises(InputError, match="cell B2 has no saved result"):
        await run(path, where=where)


async def test_where_sees_each_row_once_beside_a_formula_that_it_does_not_use(run, tmp_path):
    path = save(
        tmp_path / "in.xlsx", [["Company", "Site"], *([name, "=1"] for name in ("Ash", "Ash", "Elm"))]
    )
    seen = set()
    result = await run(
        path, where=lambda row: not (row.copy()["Company"] in seen or seen.add(row["Company"]))
    )

    assert [row["cargo_status"] for row in result.rows()] == ["success", "skipped", "success"]
    with pytest.raises(InputError, match="raised TypeError"):
        await run(path, where=lambda row: row["Company"] > 5)


async def test_a_finished_export_may_have_no_rows(run, tmp_path):
    (export := tmp_path / "export").mkdir()
    (export / "part-0.jsonl").touch()
    with pytest.raises(InputError, match="_SUCCESS"):
        await run(export)
    (export / "_SUCCESS").touch()

    assert (await run(export)).total == 0


@pytest.mark.parametrize("code", ["General", "#,##0.00"])
async def test_a_correction_outlasts_a_format_that_only_respells_its_number(run, tmp_path, code):
    job = {"prompt": "{Company} {N}", "to": tmp_path / "out.xlsx"}
    await run(sheet(tmp_path, "#,##0"), **job)
    fixes = edit_in_a_spreadsheet(job["to"], tmp_path / "fixes.xlsx", {0: {"cargo_answer": "Right"}})
    result = await run(sheet(tmp_path, code), corrections=fixes, on_prompt_change="reuse", **job)

    assert (next(result.rows())["cargo_answer"], result.unmatched_corrections) == ("Right", [])


@pytest.mark.parametrize(("name", "has_mark"), [("in.xlsx", True), ("marked.csv", True), ("in.csv", False)])
async def test_csv_has_a_byte_order_mark_if_the_input_came_from_excel(run, tmp_path, name, has_mark):
    save(tmp_path / "in.xlsx", [["Company"], ["Zoë"]])
    (tmp_path / "marked.csv").write_text("Company\nZoë\n", "utf-8-sig")
    (tmp_path / "in.csv").write_text("Company\nZoë\n", "utf-8")
    first = await run(tmp_path / name, to=tmp_path / "out.csv")
    chained = await run(first, job="next", column_prefix="next_", to=tmp_path / "out.jsonl")
    chained.write(tmp_path / "out.tsv")
    marks = [
        (tmp_path / f"out.{kind}").read_bytes().startswith(codecs.BOM_UTF8)
        for kind in ("csv", "tsv", "jsonl")
    ]
    assert marks == [has_mark, has_mark, False]


async def test_an_answers_list_is_a_list_in_parquet(run, cargo, tmp_path):
    cargo.configure(responder=lambda question: '{"tags": [], "score": 1}')
    schema = create_model("Fit", tags=(list[str], ...), score=(float, ...))
    await run(companies(1), output_schema=schema, to=tmp_path / "out.parquet")
    types = pq.read_schema(tmp_path / "out.parquet")
    found = [str(types.field(f"cargo_answer.{name}").type) for name in ("tags", "score")]
    assert found == ["list<element: string>", "double"]


async def test_a_formatted_number_goes_to_a_frame_as_a_number(run, tmp_path):
    result = await run(sheet(tmp_path, "0.0"))
    assert result.to_pandas()["N"].tolist() == result.to_polars()["N"].to_list() == [1200, 0.25]


async def test_batches_are_smaller_when_answers_are_long(run, cargo, client, monkeypatch):
    monkeypatch.setattr(server, "_CHUNK_ANSWER_CHARACTERS", 20_000)
    cargo.configure(responder=lambda question: "x" * 1000)
    result = await run(companies(130), via="server")
    sizes = [batch.runs_count async for batch in client.iter_batches({})]
    assert (result.counts["success"], sum(sizes), max(sizes)) == (130, 130, 20)
