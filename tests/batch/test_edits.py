"""No edit pays for answered rows again until the user says so."""

import asyncio
import csv
import io
import json
import random
from collections import Counter

import pandas as pd
import pytest
from pydantic import BaseModel, create_model, field_validator

from cargo_prefect.agents import AgentSpec, apply_agent
from cargo_prefect.api.errors import AgentChangedError, BatchError, PromptChangedError
from cargo_prefect.batch.jobs import forget_job
from cargo_prefect.emulator import Answer, Fault, default_answer
from tests.batch.helpers import answers
from tests.support import billed, companies, once_each, prompts, until

pytestmark = pytest.mark.anyio

MENDED = "Please score {Company}"
FIT = create_model("Fit", score=(int, ...))
WIDER = create_model("Fit", score=(int, ...), note=(str, "none"))


def plainly(row):
    return f"Score {row['Company']}"


def politely(row):
    return f"Please score {row['Company']}"


EDITS = {
    "template": ({}, {"prompt": MENDED}, "its template"),
    "function": ({"prompt": plainly}, {"prompt": politely}, "its prompt function"),
    "template to function": ({}, {"prompt": politely}, "its prompt function"),
    "function to template": ({"prompt": plainly}, {"prompt": MENDED}, "its template"),
    "schema": ({"output_schema": FIT}, {"output_schema": WIDER}, "its output_schema"),
    "both": ({"output_schema": FIT}, {"output_schema": WIDER, "prompt": MENDED}, "template and its output"),
}


@pytest.mark.parametrize("edit", EDITS)
async def test_an_edit_stops_before_spending_and_reuse_holds_from_then_on(night, cargo, edit):
    before, after, named = EDITS[edit]
    first = answers(await night(companies(6), **before))
    for options in ({}, {"dry_run": True}):
        with pytest.raises(PromptChangedError, match=f"{named}.* 6 answers.*on_prompt_change"):
            await night(companies(8), **after, **options)
    assert len(cargo.ledger()) == 6

    # Rows that the deciding run does not see keep their answers too.
    assert (await night(companies(8), limit=2, on_prompt_change="reuse", **after)).sent == 0
    result = await night(companies(8), **after)
    cargo.clear_requests()
    again = await night(companies(8), **after)

    kept = [answer | {"note": "none"} for answer in first] if "output_schema" in after else first
    assert (result.sent, result.reused, answers(result)[:6]) == (2, 6, kept)
    assert (answers(again), cargo.writes()) == (answers(result), [])


@pytest.mark.parametrize("edit", EDITS)
async def test_ask_again_pays_once_and_holds_once_a_whole_input_has_chosen_it(night, cargo, edit):
    before, after, _ = EDITS[edit]
    await night(companies(6), **before)
    assert (await night(companies(6), limit=2, on_prompt_change="ask_again", **after)).sent == 2
    with pytest.raises(PromptChangedError, match="4 answers"):
        await night(companies(6), **after)
    assert (await night(companies(3), on_prompt_change="ask_again", **after)).sent == 1
    assert (await night(companies(6), **after)).sent == 3
    assert (await night(companies(6), **before)).sent == 0, "going back finds the first answers"


async def test_an_edit_by_server_stops_and_reuses_too(night):
    await night(companies(20), via="server")
    with pytest.raises(PromptChangedError):
        await night(companies(20), via="server", prompt=MENDED)
    result = await night(companies(25), via="server", prompt=MENDED, on_prompt_change="reuse")

    assert result.sent == 5
    assert answers(result)[:20] == [default_answer(text) for text in prompts(20)]
    assert answers(result)[20:] == [default_answer(politely(row)) for row in companies(5, 20)]


async def test_a_dry_run_counts_what_reuse_would_keep_and_decides_nothing(night):
    await night(companies(6))

    assert (await night(companies(8), prompt=MENDED, on_prompt_change="reuse", dry_run=True)).new == 2
    assert (await night(companies(8), prompt=MENDED, on_prompt_change="ask_again", dry_run=True)).new == 8
    with pytest.raises(PromptChangedError):
        await night(companies(8), prompt=MENDED)


async def test_a_renamed_class_column_or_field_spelling_is_no_change(night, cargo):
    await night(companies(4), output_schema=FIT)
    renamed = create_model("Match", score=(int, ...))
    await night(companies(5), output_schema=renamed, prompt="Score { company }")
    rows = [{"Name": row["Company"]} for row in companies(6)]
    await night(rows, output_schema=renamed, prompt="Score {Name}")
    await night(companies(7), output_schema=FIT, prompt=plainly)

    assert billed(cargo) == once_each(prompts(7))


@pytest.mark.parametrize("prompts_", [("Score {Company}", "Rate {Name}"), (plainly, lambda row: row["Name"])])
async def test_an_edit_is_noticed_although_its_column_was_renamed_with_it(night, prompts_):
    await night(companies(4), prompt=prompts_[0])
    rows = [{"Name": row["Company"]} for row in companies(4)]
    with pytest.raises(PromptChangedError, match="4 answers"):
        await night(rows, prompt=prompts_[1])

    assert (await night(rows, prompt=prompts_[1], on_prompt_change="reuse")).sent == 0


async def test_an_edit_that_drops_a_column_cannot_be_matched_and_says_so(night):
    await night([row | {"Site": "a"} for row in companies(4)], prompt="Score {Company} at {Site}")
    for choice in ("stop", "reuse"):
        with pytest.raises(PromptChangedError, match=r"'Site'.*'ask_again'"):
            await night(companies(4), on_prompt_change=choice)

    assert (await night(companies(4), on_prompt_change="ask_again")).sent == 4


async def test_a_function_edit_is_noticed_although_a_column_that_it_ignores_changed(night):
    await night([row | {"Exported": "Monday"} for row in companies(4)], prompt=plainly)
    rows = [row | {"Exported": "Tuesday", "New": 1} for row in companies(5)]
    assert (await night(rows, prompt=plainly)).sent == 1

    with pytest.raises(PromptChangedError, match="5 answers"):
        await night([row | {"Exported": "Friday"} for row in rows], prompt=politely)


@pytest.mark.parametrize(
    "whole", [json.dumps, str, lambda row: "{Company}".format(**row), lambda r: str([*r.values()])]
)
async def test_a_changed_row_is_no_edit_of_a_function_that_takes_the_whole_row(night, whole):
    await night(companies(3), prompt=whole)

    assert (await night(companies(3, start=1), prompt=whole)).sent == 1


async def test_a_row_that_takes_a_new_branch_of_the_function_is_no_edit(night):
    def prompt(row):
        return row["Company"] + (row["Note"] if row["Company"].endswith("3") else "")

    rows = [row | {"Note": "!"} for row in companies(5)]
    await night(rows[:3], prompt=prompt)
    assert (await night(rows, prompt=prompt)).sent == 2
    rows[3]["Note"] = "?"

    assert (await night(rows, prompt=prompt)).sent == 1


async def test_an_edit_is_noticed_when_old_rows_come_back_after_a_night_of_only_new_ones(night):
    await night(companies(3))
    assert (await night(companies(3, start=3), prompt=MENDED)).sent == 3

    with pytest.raises(PromptChangedError, match="3 answers"):
        await night(companies(6), prompt=MENDED)


async def test_a_later_row_does_not_get_an_answer_that_never_saw_its_new_field(night):
    wide = "Score {Company}: {Message}"
    await night([{"Company": "A"}])
    rows = [{"Company": "A", "Message": "Buy"}]
    assert (await night(rows, prompt=wide, on_prompt_change="reuse")).sent == 0
    rows.append({"Company": "A", "Message": "Unsubscribe"})
    expected = [default_answer("Score A"), default_answer("Score A: Unsubscribe")]

    assert answers(await night(rows, prompt=wide, on_prompt_change="reuse")) == expected
    rows.append({"Company": "A", "Message": "Later"})
    mended = await night(rows, prompt=f"{wide}.", on_prompt_change="reuse")
    assert answers(mended) == [*expected, default_answer("Score A: Later.")]


async def test_reused_answers_are_judged_by_the_new_schema_and_retry_failed_is_no_consent(night, cargo):
    class Stricter(BaseModel):
        score: int
        reason: str

    await night(companies(3), output_schema=FIT)
    with pytest.raises(PromptChangedError):
        await night(companies(3), output_schema=Stricter, retry_failed=True)
    for choice in ({"on_prompt_change": "reuse"}, {}):
        with pytest.raises(BatchError, match="3 rows have an answer that no longer fits") as caught:
            await night(companies(3), output_schema=Stricter, **choice)
        assert (caught.value.result.sent, caught.value.result.counts["invalid"]) == (0, 3)

    assert (await night(companies(3), output_schema=Stricter, retry_failed=True)).sent == 3
    assert (await night(companies(3), output_schema=Stricter)).counts["success"] == 3
    assert len(cargo.ledger()) == 6


async def test_a_run_is_not_green_when_the_agents_new_schema_voids_its_reused_answers(night, client):
    for fields in (["score"], ["score", "reason"]):
        schema = {"properties": {name: {"type": "string"} for name in fields}, "required": fields}
        await apply_agent(client, AgentSpec(name="Scorer", output_schema=schema))
        if fields == ["score"]:
            await night(companies(3))

    with pytest.raises(BatchError, match="no longer fits"):
        await night(companies(3), on_agent_change="reuse")
    assert (await night(companies(40), max_failure_rate=0.1)).counts["invalid"] == 3


async def test_a_new_validator_is_noticed_and_an_old_failure_is_not_blamed_on_it(night, cargo):
    class Lenient(BaseModel):
        score: int

    class Wary(Lenient):
        @field_validator("score")
        @classmethod
        def is_small(cls, score):
            assert score < 5
            return score

    cargo.configure(responder=lambda question: "Junk" if "0" in question.prompt else {"score": 7})
    await night(companies(3), output_schema=Lenient, max_failure_rate=1)
    with pytest.raises(BatchError, match="2 rows have an answer that no longer fits"):
        await night(companies(3), output_schema=Wary)
    wider = create_model("Wider", __base__=Lenient, note=(str | None, None))
    assert (await night(companies(3), output_schema=wider, on_prompt_change="reuse")).failed == 1


async def test_failures_are_not_at_stake_so_a_mended_prompt_asks_them(night, cargo):
    cargo.configure(responder=lambda question: None if "Please" in question.prompt else Answer(error="Rude"))
    await night(companies(3), max_failure_rate=1)

    assert (await night(companies(3), prompt=MENDED)).counts["success"] == 3


async def test_reuse_of_an_agent_whose_own_schema_grew_sends_nothing(night, client):
    await apply_agent(client, AgentSpec(name="Scorer", output_schema=FIT))
    first = await night(companies(5))
    await apply_agent(client, AgentSpec(name="Scorer", output_schema=WIDER))
    with pytest.raises(AgentChangedError):
        await night(companies(5))
    reused = await night(companies(5), on_agent_change="reuse")

    assert (reused.sent, answers(reused)) == (0, answers(first))
    assert (await night(companies(6))).sent == 1


async def test_reusing_a_changed_agent_is_no_consent_to_a_changed_template(night, client):
    await night(companies(3))
    await apply_agent(client, AgentSpec(name="Scorer", system_prompt="Be strict."))
    with pytest.raises(PromptChangedError):
        await night(companies(3), prompt=MENDED, on_agent_change="reuse")

    assert (await night(companies(3), prompt=MENDED, on_agent_change="ask_again")).sent == 3


async def test_records_that_were_in_flight_under_the_old_prompt_are_collected_not_asked_again(
    run, cargo, via
):
    cargo.configure(latency=600)
    running = asyncio.create_task(run(companies(5), via=via))
    await until(lambda: len(cargo.ledger()) == 5)
    running.cancel()
    await asyncio.wait([running])
    cargo.advance(601)
    with pytest.raises(PromptChangedError, match="5 answers"):
        await run(companies(5), via=via, prompt=MENDED)
    result = await run(companies(5), via=via, prompt=MENDED, on_prompt_change="reuse")

    assert answers(result) == [default_answer(text) for text in prompts(5)]
    assert (billed(cargo), result.credits) == (once_each(prompts(5)), pytest.approx(cargo.spent()))


@pytest.mark.parametrize("other", ["a.db", "b.db"])
async def test_an_edit_waits_for_a_run_that_is_still_asking_the_old_way(run, cargo, tmp_path, other):
    cargo.configure(latency=0.1)
    old = asyncio.create_task(run(companies(20), concurrency=2, journal=tmp_path / "a.db"))
    await until(cargo.ledger)
    await run(companies(20), prompt=MENDED, on_prompt_change="reuse", journal=tmp_path / other)
    await old

    assert billed(cargo) == once_each(prompts(20))


async def test_workers_that_bring_the_same_edit_together_reuse_together(run, cargo, journal):
    await run(companies(10), prompt=plainly, journal=journal)
    edited = {"prompt": politely, "on_prompt_change": "reuse", "journal": journal}
    results = await asyncio.gather(*(run(companies(30), **edited) for _ in "abc"))

    assert (sum(result.sent for result in results), len(cargo.ledger())) == (20, 30)


@pytest.mark.parametrize("prompt", ["Score {Size}", lambda row: f"Score {row['Size']}"])
async def test_one_fraction_in_a_column_of_integers_pays_only_for_its_row(night, cargo, prompt):
    first = await night(pd.DataFrame({"Size": [1, 2, 3]}), prompt=prompt)
    grown = pd.DataFrame({"Size": [1, 2, 3, 2.5]})
    for records in (grown, list(csv.DictReader(io.StringIO(grown.to_csv(index=False))))):
        assert answers(await night(records, prompt=prompt))[:3] == answers(first)

    assert billed(cargo) == once_each(["Score 1", "Score 2", "Score 2.5", "Score 3"])


@pytest.mark.parametrize("seed", range(3))
async def test_any_respelling_of_any_cells_is_free_and_what_was_sent_is_as_typed(night, cargo, seed):
    chance = random.Random(seed)

    def rows():
        return [
            {
                "Company": chance.choice(["\n", "\r\n", "\r"]).join([f"Company {number}", "Ltd"]),
                "Size": chance.choice([number, float(number), f"{number}", f"{number}.0"]),
                "Offices": [chance.choice([1, 1.0])],
            }
            for number in range(8)
        ]

    prompt = "{Company} {Size} {Offices}"
    first = await night(typed := rows(), prompt=prompt)
    for _again in range(3):
        assert answers(await night(rows(), prompt=prompt)) == answers(first)

    assert billed(cargo) == Counter(prompt.format(**row) for row in typed)


@pytest.mark.parametrize("cells", [("Web 2.0", "Web 2"), ("1.000", "1"), ("1.10", "1.1"), ("02.0", "2")])
async def test_text_that_only_looks_like_a_respelt_number_is_another_question(run, cells):
    assert [(await run([{"Company": cell}])).sent for cell in cells] == [1, 1]


async def test_a_function_that_tells_two_spellings_apart_gets_two_answers(run):
    def prompt(row):
        return "New" if row["Version"] == "2.0" else "Old"

    await run([{"Version": "1"}], prompt=prompt)

    assert answers(await run([{"Version": "2.0"}], prompt=prompt)) == [default_answer("New")]


async def test_a_forgotten_job_has_no_prompt_to_keep_to(run, client):
    await run(companies(2), prompt=plainly)
    await forget_job(client, "scores")

    assert (await run(companies(2), prompt=politely)).sent == 2


async def test_a_token_that_may_not_store_files_still_pays_nothing_twice(night, cargo):
    cargo.inject(Fault("status", "PUT content/objects/{path}", status=403, times=None))
    await night(companies(3), output_schema=FIT)
    assert (await night(companies(4), output_schema=FIT)).sent == 1

    with pytest.raises(PromptChangedError):
        await night(companies(4), output_schema=FIT, prompt=MENDED)


async def test_rows_that_were_asked_apart_do_not_share_one_of_their_answers(night):
    rows = [{"Name": "Ann", "Company": "A"}, {"Name": "Bo", "Company": "A"}, {"Name": "Cy", "Company": "C"}]
    await night(rows, prompt="Write to {Name} at {Company}")
    result = await night(rows, prompt="Write to {Company}", on_prompt_change="reuse")

    assert answers(result) == [*[default_answer("Write to A")] * 2, default_answer("Write to Cy at C")]


async def test_a_reused_answer_never_passes_for_an_answer_to_the_same_text(night):
    await night([{"Company": "Child", "Parent": "Mother"}])
    await night([{"Company": "Child", "Parent": "Mother"}], prompt="Score {Parent}", on_prompt_change="reuse")
    result = await night([{"Company": "Child", "Parent": "Mother"}, {"Company": "Mother", "Parent": "Top"}])

    assert answers(result) == [default_answer("Score Child"), default_answer("Score Mother")]


async def test_two_renamed_columns_are_not_paired_by_guessing(night):
    await night([{"A": "Paris", "B": "Rome"}, {"A": "Rome", "B": "Paris"}], prompt="From {A} to {B}")
    rows = [{"From": "Paris", "To": "Rome"}, {"From": "Rome", "To": "Paris"}]

    with pytest.raises(PromptChangedError, match="cannot be matched"):
        await night(rows, prompt="To {To} from {From}", on_prompt_change="reuse")


@pytest.mark.parametrize("edit", ["template", "schema", "function"])
async def test_going_back_after_a_trial_keeps_every_answer(night, edit):
    before, after, _ = EDITS[edit]
    first = await night(companies(6), **before)
    await night(companies(2, start=10), on_prompt_change="ask_again", **after)
    await night(companies(6), limit=2, on_prompt_change="ask_again", **after)
    if "output_schema" in before:
        before = {"output_schema": create_model("Renamed", __base__=FIT)}
    back = await night(companies(6), on_prompt_change="reuse", **before)
    assert (back.sent, answers(back)) == (0, answers(first))

    with pytest.raises(PromptChangedError, match="6 answers"):
        await night(companies(6), **before | {"prompt": "Scroe {Company}"})


async def test_rolling_an_agent_back_keeps_its_own_answers_and_can_drop_those_of_another(
    night, client, cargo
):
    cargo.configure(responder=lambda question: question.system_prompt)

    async def under(prompt, count, choice, **options):
        await apply_agent(client, AgentSpec(name="Scorer", system_prompt=prompt))
        return await night(companies(count), on_agent_change=choice, **options)

    await under("Good", 5, "stop")
    await under("Trial", 5, "ask_again", limit=2)
    assert (await under("Good", 5, "reuse")).sent == 0
    await under("Bad", 8, "reuse")

    assert set(answers(await under("Good", 8, "ask_again"))) == {"Good"}


async def test_a_column_that_leaves_before_all_rows_have_reused_their_answers_stops_the_run(night):
    rows = [row | {"Site": "a"} for row in companies(6)]
    await night(rows, prompt="Score {Company} at {Site}")
    await night(rows, limit=2, on_prompt_change="reuse")

    with pytest.raises(PromptChangedError, match="'Site'"):
        await night(companies(6))


async def test_one_chance_match_does_not_make_another_column_a_renamed_one(night):
    await night([{"Notes": text} for text in "abcd"], prompt="Read {Notes}")
    rows = [{"Sector": text} for text in "axyz"]
    with pytest.raises(PromptChangedError, match="only renamed"):
        await night(rows, prompt="Read {Sector}")

    assert (await night(rows, prompt="Read {Sector}", on_prompt_change="reuse")).sent == 3


async def test_a_night_without_an_optional_key_is_no_edit(night):
    def prompt(row):
        return json.dumps(row)

    await night([{"Company": "A", "Phone": "1"}, {"Company": "B"}], prompt=prompt)

    assert (await night([{"Company": "C"}], prompt=prompt)).sent == 1


async def test_a_function_that_keeps_state_gives_the_prompts_that_it_would_alone(run, cargo):
    count = iter(range(1000))
    await run(
        [row | {"Other": 1} for row in companies(3)], prompt=lambda row: f"{row['Company']} {next(count)}"
    )

    assert billed(cargo) == once_each(f"Company {number} {number}" for number in range(3))


async def test_an_answer_that_was_mended_under_another_spelling_is_not_paid_for_again(night, cargo):
    job = {"prompt": "Score {Size}", "output_schema": FIT, "max_failure_rate": 1, "retry_failed": True}
    cargo.configure(responder=lambda question: "Not JSON")
    await night([{"Size": 1}], **job)
    cargo.configure(responder=None)
    await night([{"Size": 1.0}], **job)
    result = await night([{"Size": 1}], **job)

    assert (result.sent, result.counts["success"]) == (0, 1)
