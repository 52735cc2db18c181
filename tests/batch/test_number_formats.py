"""A changed number format pays for nothing unasked, and gives no row the answer to another question."""

import openpyxl
import pytest

from cargo_prefect.api.errors import PromptChangedError
from cargo_prefect.batch.edits import formats
from cargo_prefect.batch.journal.links import Links
from tests.batch.helpers import answers
from tests.records.workbooks import save
from tests.support import edit_in_a_spreadsheet

pytestmark = pytest.mark.anyio

TEMPLATE, EDITED = "{C} {N}", "{C}: {N}"
DOLLARS, EUROS = '"$"#,##0', '"€"#,##0'


def function(row):
    return f"{row['C']} {row['N']}"


@pytest.fixture
def ask(night, cargo, tmp_path):
    """Runs the job on a sheet with these cells in column N. Each answer is its question."""
    cargo.configure(responder=lambda question: question.prompt)

    async def ask(*cells, prompt=TEMPLATE, c="x", **options):
        path = save(tmp_path / "in.xlsx", [["C", "N"], *([c, cell] for cell in cells)])
        return await night(path, prompt=prompt, **options)

    return ask


@pytest.mark.parametrize("prompt", [TEMPLATE, function])
async def test_formats_that_only_respell_a_number_are_one_question(ask, cargo, prompt):
    for code in ("#,##0", "General", "#,##0.00", "#,##0.0;(#,##0.0)"):
        assert answers(await ask((1200, code), (-3400, code), prompt=prompt)) == ["x 1,200", "x -3,400"]
    assert len(cargo.ledger()) == 2


async def test_respelling_a_second_column_is_free_beside_a_format_that_says_more(ask):
    await ask(2000, c=(1000, DOLLARS))
    assert (await ask((2000, "#,##0"), c=(1000, DOLLARS))).sent == 0


@pytest.mark.parametrize("prompt", [TEMPLATE, function])
async def test_each_format_that_says_something_else_stops_until_the_user_chooses(ask, cargo, prompt):
    await ask((1200.4, DOLLARS), prompt=prompt)
    for code in ('"$"#,##0.00', "General", "0"):
        with pytest.raises(PromptChangedError, match=r"number formats.* 1 answer\b"):
            await ask((1200.4, code), prompt=prompt)
        await ask((1200.4, code), prompt=prompt, on_prompt_change="reuse")
        assert answers(await ask((1200.4, code), prompt=prompt)) == ["x $1,200"]
    assert len(cargo.ledger()) == 1


async def test_reuse_keeps_the_answer_that_replaced_an_older_one(ask):
    await ask(0.15)
    await ask((0.15, "0%"), on_prompt_change="ask_again")
    assert answers(await ask((0.15, "0.0%"), on_prompt_change="reuse")) == ["x 15%"]


@pytest.mark.parametrize("prompt", [TEMPLATE, function])
@pytest.mark.parametrize("codes", [("General", "#,##0"), ("General", DOLLARS), (DOLLARS, "General")])
async def test_a_format_does_not_hide_an_edit_that_comes_with_it(ask, cargo, prompt, codes):
    first = await ask((1200, codes[0]), prompt=prompt)
    with pytest.raises(PromptChangedError, match="1 answer"):
        await ask((1200, codes[1]), prompt=EDITED)
    await ask((1200, codes[1]), prompt=EDITED, on_prompt_change="reuse")
    assert (answers(await ask((1200, codes[1]), prompt=EDITED)), len(cargo.ledger())) == (answers(first), 1)


@pytest.mark.parametrize("keeps_column", [True, False])
async def test_a_format_after_a_reused_edit_finds_the_reused_answer(ask, night, tmp_path, keeps_column):
    async def later(code, **options):
        rows = [["N", "C"], [(1200, code), "x"]]
        path = save(tmp_path / "later.xlsx", rows if keeps_column else [row[:1] for row in rows])
        return answers(await night(path, prompt="Rate {N}", **options))

    await ask(1200)
    await ask(1200, prompt="Rate {N}", on_prompt_change="reuse")
    assert await later("#,##0") == ["x 1200"]
    with pytest.raises(PromptChangedError, match="number formats"):
        await later(DOLLARS)
    assert await later(DOLLARS, on_prompt_change="reuse") == await later(DOLLARS) == ["x 1200"]


async def test_the_jobs_own_output_as_its_input_is_not_paid_for_unasked(ask, night, tmp_path):
    await ask((0.15, "0%"), c=(2134, "00000"), to=(output := tmp_path / "out.csv"))
    with pytest.raises(PromptChangedError, match="number formats"):
        await night(output, prompt=TEMPLATE, column_prefix="new_")
    kept = await night(output, prompt=TEMPLATE, column_prefix="new_", on_prompt_change="reuse")
    assert [row["new_answer"] for row in kept.rows()] == ["02134 15%"]


@pytest.mark.parametrize("answered", [(0.6, 1.4), (0.6,)])
async def test_rows_that_rounding_merges_do_not_share_one_of_their_answers(ask, answered):
    await ask(*answered)
    with pytest.raises(PromptChangedError, match="number formats"):
        await ask((0.6, "0"), (1.4, "0"))
    assert answers(await ask((0.6, "0"), (1.4, "0"), on_prompt_change="reuse")) == ["x 1", "x 1"]


async def test_a_rounded_row_does_not_pass_its_answer_to_an_exact_one_that_looks_the_same(ask):
    await ask(1.504)
    assert answers(await ask((1.504, "0.00"), (1.5, "0.00"), on_prompt_change="reuse")) == ["x 1.50"] * 2


@pytest.mark.parametrize("choice", ["stop", "reuse"])
@pytest.mark.parametrize("old", [5, (5, DOLLARS)])
async def test_a_new_row_does_not_take_the_answer_of_one_that_is_still_there(ask, choice, old):
    first = await ask(old)
    later = await ask(old, (5, EUROS), (5, "0%"), on_prompt_change=choice)
    assert answers(later) == [*answers(first), "x €5", "x 500%"]


async def test_two_currencies_that_are_both_reformatted_do_not_swap_answers(ask):
    await ask((5, DOLLARS), (5, EUROS))
    later = await ask((5, f"{DOLLARS}.0"), (5, f"{EUROS}.0"), on_prompt_change="reuse")
    assert answers(later) == ["x $5.0", "x €5.0"]


async def test_a_row_is_noticed_although_another_still_shows_what_it_was_rounded_to(ask):
    await ask((0.6, "0"), 1)
    with pytest.raises(PromptChangedError, match=r"1 answer\b"):
        await ask(0.6, 1)


async def test_rows_without_formats_gain_no_links_and_are_not_searched(ask, monkeypatch):
    added = []
    monkeypatch.setattr(Links, "add", lambda _, pairs: added.extend(pairs))
    monkeypatch.setattr(formats.FormatChanges, "_stored_forms", None)
    await ask(1)
    assert ((await ask(1, 2)).sent, added) == (1, [])


@pytest.mark.parametrize("codes", [("General", DOLLARS), (DOLLARS, "General"), (DOLLARS, EUROS)])
async def test_a_format_does_not_hide_an_edit_of_a_function(ask, codes):
    await ask((1200, codes[0]), prompt=function)
    for edited in (lambda row: f"Rate {row['C']} {row['N']}", lambda row: f"Rate {row['C']}"):
        with pytest.raises(PromptChangedError):
            await ask((1200, codes[1]), prompt=edited)


async def test_a_functions_answer_is_reused_through_two_formats_and_an_edit(ask):
    await ask(1200, prompt=function)
    await ask((1200, DOLLARS), prompt=function, on_prompt_change="reuse")

    assert (await ask((1200, f"{DOLLARS}.00"), prompt=EDITED, on_prompt_change="reuse")).sent == 0


@pytest.mark.parametrize(
    "not_asked",
    [{"where": lambda row: "€" in str(row["N"])}, {"corrections": [{"C": "x", "N": "$5", "answer": "Mine"}]}],
    ids=["skipped", "corrected"],
)
async def test_a_row_that_is_not_asked_still_owns_its_answer(ask, not_asked):
    await ask((5, DOLLARS))
    result = await ask((5, DOLLARS), (5, EUROS), on_prompt_change="reuse", **not_asked)

    assert answers(result)[1] == "x €5"


async def test_a_format_on_a_field_that_was_added_with_reuse_is_not_paid_for(ask, cargo):
    await ask(1200, prompt="{C}")
    await ask(1200, on_prompt_change="reuse")
    with pytest.raises(PromptChangedError):
        await ask((1200, DOLLARS))
    await ask((1200, DOLLARS), on_prompt_change="reuse")

    assert len(cargo.ledger()) == 1


@pytest.mark.parametrize("choice", ["stop", "reuse"])
async def test_a_function_tells_apart_numbers_that_a_format_rounds_alike(ask, choice):
    def precisely(row):
        return f"{row['N']:.2f}"

    await ask((1.2, "0"), prompt=precisely)
    result = await ask((1.2, "0"), (1.1, "0"), prompt=precisely, on_prompt_change=choice)

    assert answers(result) == ["1.20", "1.10"]


async def test_a_skipped_row_neither_hides_a_change_of_format_nor_prevents_reuse(ask):
    only_first = {"where": lambda row: row["N"] > 1}
    await ask(1.4, 0.6, **only_first)
    with pytest.raises(PromptChangedError):
        await ask((1.4, "0"), (0.6, "0"), **only_first)

    assert (await ask((1.4, "0"), (0.6, "0"), on_prompt_change="reuse", **only_first)).sent == 0


async def test_a_row_beyond_the_limit_still_owns_its_answer(ask):
    await ask((5, DOLLARS))
    with pytest.raises(PromptChangedError, match="without `limit`"):
        await ask((5, EUROS), (5, DOLLARS), limit=1, on_prompt_change="reuse")

    assert answers(await ask((5, EUROS), (5, DOLLARS), on_prompt_change="reuse")) == ["x €5", "x $5"]


async def test_a_correction_of_a_bare_number_is_not_one_of_dollars(ask, tmp_path):
    cells = (5, "0.00"), (5, DOLLARS)
    await ask(*cells, to=(output := tmp_path / "out.xlsx"))
    fixes = edit_in_a_spreadsheet(output, tmp_path / "fixes.xlsx", {0: {"cargo_answer": "Mine"}})

    assert answers(await ask(*cells, corrections=fixes)) == ["Mine", "x $5"]


async def test_new_linked_rows_are_no_edit_of_a_function(run, cargo, tmp_path):
    cargo.configure(responder=lambda question: question.prompt)
    for name, words in (("Ash", "See"), ("Elm", "See"), ("Oak", "Visit")):
        book = openpyxl.Workbook()
        book.active.append(["Site"])
        book.active.cell(2, 1, name).hyperlink = link = f"https://{name.lower()}.example/home"
        book.save(tmp_path / "in.xlsx")
        prompt = {
            "See": lambda row: f"See {row.get('Site link') or row['Site']}",
            "Visit": lambda row: f"Visit {row.get('Site link') or row['Site']}",
        }[words]
        result = await run(tmp_path / "in.xlsx", prompt=prompt, on_prompt_change="reuse")
        assert answers(result) == [f"{words} {link}"]


@pytest.mark.parametrize(
    "history",
    [[(TEMPLATE, EUROS), ("{C}", DOLLARS), ("{C}", "#,##0")], [("{C}", "General"), (EDITED, DOLLARS)]],
    ids=["after it has left", "as it comes back"],
)
async def test_a_format_on_a_column_that_left_the_prompt_is_not_paid_for(ask, history):
    await ask(1200)
    for prompt, code in history:
        assert (await ask((1200, code), prompt=prompt, on_prompt_change="reuse")).sent == 0
