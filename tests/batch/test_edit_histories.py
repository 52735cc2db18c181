"""Several edits in a row: each row keeps the right answer, and no text is paid for twice."""

import asyncio
import itertools
import json
import random

import pytest

from cargo_prefect.agents import AgentSpec, apply_agent
from cargo_prefect.api.errors import BatchError, PromptChangedError
from cargo_prefect.batch.definition import Definition, PromptVersion
from cargo_prefect.batch.edits.revision import Asking
from cargo_prefect.emulator import Answer, Fault
from tests.batch.helpers import UPLOAD, answers
from tests.support import billed, companies

pytestmark = pytest.mark.anyio

RATE, JUDGE = "Rate {Company}", "Judge {Company}"
REUSE, ASK_AGAIN = {"on_prompt_change": "reuse"}, {"on_prompt_change": "ask_again"}


@pytest.fixture(autouse=True)
def echo(cargo):
    """Each answer is its prompt."""
    cargo.configure(responder=lambda question: question.prompt)


def assert_nothing_twice(cargo):
    assert set(billed(cargo).values()) == {1}


def marking(word):
    return lambda row: row["Company"] + word * row["Company"].endswith(" 0")


def branching(word):
    return lambda row: f"{word} {row['Company']}" + (row["Note"] if row["Tier"] == "A" else "")


def tier(name, rows):
    return [row | {"Tier": name, "Note": "!"} for row in rows]


def renamed(rows):
    return [{"Name": row["Company"]} for row in rows]


async def test_going_back_gives_no_row_the_answer_of_one_that_shared_its_prompt(night):
    rows = [{"Company": "Child", "Parent": "Mother"}, {"Company": "Mother", "Parent": "Mother"}]
    await night(rows[:1])
    await night(rows[:1], prompt="Score {Parent}", **REUSE)

    assert answers(await night(rows)) == ["Score Child", "Score Mother"]


async def test_a_later_row_does_not_get_an_answer_that_was_written_for_another(night):
    await night(
        [{"Name": name, "Company": "A"} for name in ("Ann", "Bo")], prompt="Write to {Name} at {Company}"
    )
    await night([{"Name": "Ann", "Company": "A"}], prompt="Write to {Company}", **REUSE)

    assert answers(await night([{"Name": "Bo", "Company": "A"}], prompt="Write to {Company}")) == [
        "Write to A"
    ]


async def test_reused_answers_outlast_their_column_and_the_next_edits(night):
    rows = [row | {"Site": "a"} for row in companies(3)]
    first = await night(rows, prompt="Score {Company} at {Site}")
    await night(rows, **REUSE)
    await night(companies(3), prompt=RATE, **REUSE)
    result = await night(renamed(companies(3)), prompt="Rate {Name}")

    assert (result.sent, answers(result)) == (0, answers(first))


async def test_a_column_that_has_left_the_prompt_may_change_freely(night):
    def seen(day):
        return [row | {"Seen": day} for row in companies(3)]

    first = await night(seen("Monday"), prompt="Score {Company}, seen {Seen}")
    await night(seen("Monday"), **REUSE)
    for result in (await night(seen("Tuesday")), await night(seen("Friday"), prompt=RATE, **REUSE)):
        assert (result.sent, answers(result)) == (0, answers(first))


@pytest.mark.parametrize("flag", [{}, REUSE])
async def test_a_lost_column_is_noticed_although_the_functions_code_is_the_same(night, flag):
    await night([row | {"Site": "a"} for row in companies(3)], prompt=json.dumps)

    with pytest.raises(PromptChangedError, match="'Site'"):
        await night(companies(3), prompt=json.dumps, **flag)


async def test_optional_keys_that_come_and_go_leave_a_reuse_in_force(night):
    rows = [*companies(3), {"Company": "P", "Phone": "1"}]
    await night(rows, prompt=json.dumps)
    await night(rows, prompt=str, **REUSE)

    assert (await night([*companies(3), {"Company": "E", "Email": "e"}], prompt=str)).sent == 1


async def test_a_reworded_function_goes_on_without_an_optional_key(night):
    await night([*companies(1), {"Company": "P", "Phone": "1"}], prompt=lambda row: json.dumps(row))

    assert (await night(companies(2, 5), prompt=lambda record: json.dumps(record))).sent == 2


@pytest.mark.parametrize(("flag", "sent"), [(REUSE, 0), (ASK_AGAIN, 3)])
async def test_a_choice_holds_although_its_night_had_only_new_rows(night, flag, sent):
    def edited(row):
        return f"Rate {row['Company']}"

    await night(companies(3), prompt=marking(""))
    await night(companies(2, 10), prompt=edited, **flag)

    assert (await night(companies(3), prompt=edited)).sent == sent


@pytest.mark.parametrize("choice", ["reuse", "ask_again"])
@pytest.mark.parametrize("prompt", [RATE, JUDGE], ids=["as it was", "edited"])
async def test_an_agent_that_is_rolled_back_has_all_the_answers_that_it_had(
    night, client, cargo, choice, prompt
):
    cargo.configure(responder=lambda question: f"{question.system_prompt}: {question.prompt}")
    await apply_agent(client, AgentSpec(name="Scorer", system_prompt="Good"))
    await night(companies(2))
    before = await night(companies(4), prompt=RATE, **REUSE)
    await apply_agent(client, AgentSpec(name="Scorer", system_prompt="Trial"))
    await night(companies(4)[1:3], prompt=RATE, on_agent_change="ask_again")
    await apply_agent(client, AgentSpec(name="Scorer", system_prompt="Good"))
    back = await night(companies(4), prompt=prompt, on_agent_change=choice, **REUSE)

    expected = answers(before)
    if (choice, prompt) == ("reuse", JUDGE):  # Of two reused answers, the edit takes the later.
        expected[1] = "Trial: Rate Company 1"
    assert (back.sent, answers(back)) == (0, expected)


async def test_what_was_asked_after_a_reuse_is_never_asked_again(night, cargo):
    await night(companies(4), prompt=marking(""))
    await night(companies(12), prompt=marking(" (big)"), **REUSE)

    assert (await night(companies(12), prompt=marking(" (large)"), **ASK_AGAIN)).sent == 1
    assert_nothing_twice(cargo)


@pytest.mark.parametrize("flag", [{}, ASK_AGAIN])
@pytest.mark.parametrize("kind", ["renamed column", "new branch"])
async def test_what_is_no_edit_leaves_an_earlier_reuse_in_force(night, kind, flag):
    is_rename = kind == "renamed column"
    first = await night(
        tier("B", companies(8)), prompt="Score {Company}" if is_rename else branching("Score")
    )
    await night(tier("B", companies(4)), prompt=RATE if is_rename else branching("Rate"), **REUSE)
    if is_rename:
        await night(renamed(companies(4)), prompt="Rate {Name}", **flag)
        result = await night(renamed(companies(8)), prompt="Rate {Name}", **flag)
    else:
        await night(tier("A", companies(1, 50)), prompt=branching("Rate"), **flag)
        result = await night(tier("B", companies(8)), prompt=branching("Rate"), **flag)

    assert (result.sent, answers(result)) == (0, answers(first))


async def test_going_back_after_a_trial_finds_the_answers_that_were_reused(night):
    await night(companies(4))
    before = await night(companies(6), prompt=RATE, **REUSE)
    await night(companies(6), prompt=JUDGE, limit=2, **ASK_AGAIN)
    back = await night(companies(6), prompt=RATE)

    assert (back.sent, answers(back)) == (0, answers(before))


async def test_a_reuse_whose_checkpoint_was_lost_pays_nothing_twice(night, cargo, via):
    await night(companies(2))
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    await night(companies(4, 10), prompt=RATE, via=via, **REUSE)
    cargo.clear_faults()

    assert (await night(companies(5, 10), prompt=RATE, via=via)).sent == 1


async def test_a_worker_that_cannot_know_what_was_reused_stops(run, cargo, tmp_path):
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    await run(companies(4))
    await run(companies(6), prompt=RATE, **REUSE)
    with pytest.raises(PromptChangedError, match="no checkpoint"):
        await run(companies(6), prompt=RATE, journal=tmp_path / "fresh.db")

    assert (await run(companies(6), prompt=RATE, journal=tmp_path / "fresh.db", **ASK_AGAIN)).sent == 4


async def test_refreshed_answers_survive_the_next_edit(night, cargo):
    count = itertools.count()
    cargo.configure(responder=lambda question: f"Answer {next(count)}")
    await night(companies(3), prompt=marking(""))
    await night(companies(3), prompt=marking(" (big)"), **REUSE)
    await asyncio.sleep(0.2)
    refreshed = await night(companies(3), prompt=marking(" (big)"), max_age=0.1)
    result = await night(companies(3), prompt=marking(" (large)"), **REUSE)

    assert (refreshed.sent, result.sent, answers(result)) == (3, 0, answers(refreshed))


async def test_reuse_does_not_bring_back_answers_that_were_given_up(night):
    await night(companies(6), prompt="Bad {Company}")
    kept = await night(companies(3), **ASK_AGAIN)
    await night(companies(3), prompt=JUDGE, limit=2, **ASK_AGAIN)
    await night(companies(3))
    result = await night(companies(4), prompt=RATE, **REUSE)

    assert answers(result) == [*answers(kept), "Rate Company 3"]


async def test_a_trial_of_a_few_rows_is_no_consent_to_pay_for_the_rest_after_the_next_edit(night):
    await night(companies(6))
    await night(companies(6), prompt=RATE, limit=2, **ASK_AGAIN)
    with pytest.raises(PromptChangedError, match="6 answers"):
        await night(companies(6), prompt=JUDGE)

    assert (await night(companies(6), prompt=JUDGE, **REUSE)).sent == 0


async def test_reuse_after_a_trial_of_another_agent_keeps_the_answers_from_before_it(night, client):
    await night(companies(6))
    await apply_agent(client, AgentSpec(name="Scorer", system_prompt="Trial"))
    await night(companies(6), limit=2, on_agent_change="ask_again")
    await apply_agent(client, AgentSpec(name="Scorer", system_prompt="Final"))

    assert (await night(companies(6), on_agent_change="reuse")).sent == 0


async def test_an_output_that_a_failed_run_spared_is_not_emptied_by_the_next(night, cargo, tmp_path):
    await night(companies(4), to=(output := tmp_path / "out.csv"))
    written = output.read_text()
    cargo.configure(responder=lambda question: Answer(error="Down"))
    for flag in (ASK_AGAIN, {}):
        with pytest.raises(BatchError, match="was left as it was"):
            await night(companies(4), prompt=RATE, to=output, **flag)

    assert output.read_text() == written


def test_prompts_that_take_turns_do_not_make_the_definition_grow():
    def asking(template):
        version = PromptVersion(
            id=template, template=template, columns=(), shape=None, generation="", salt=""
        )
        return Asking("", version, False, (), "ask_again", False)

    definition = Definition(settings="", uses_agents_schema=False, current=asking("A").version)
    for template in "BA" * 50:
        definition = asking(template).revise(definition)
        matched = [version.model_copy(update={"was_matched": True}) for version in definition.earlier]
        definition = definition.model_copy(update={"earlier": matched})

    assert len(definition.earlier) <= 3


@pytest.mark.parametrize("seed", range(9, 13))
async def test_any_history_of_edits_pays_once_for_each_text_and_only_with_consent(night, cargo, seed):
    chance = random.Random(seed)
    templates = ["Score {Company}", "Score {Parent}", RATE, "Score {Company} of {Parent}", "Rate {Parent}"]
    every_row = [
        {"Company": company, "Parent": parent} for company, parent in zip("abcdefg", "bcdefag", strict=True)
    ]
    used, may_reuse, runs = set(), False, 0
    for _ in range(8):
        template, rows = chance.choice(templates), chance.sample(every_row, 4)
        prompt = chance.choice([template, lambda row: template.format_map(row)])  # noqa: B023
        flag = chance.choice([{}, REUSE, ASK_AGAIN])
        spent = len(cargo.ledger())
        try:
            result = await night(rows, prompt=prompt, **flag)
        except PromptChangedError:
            assert (flag, len(cargo.ledger())) == ({}, spent)
            continue
        used.add(template)
        may_reuse |= flag == REUSE
        for row, answer in zip(rows, answers(result), strict=True):
            assert answer in {each.format_map(row) for each in (used if may_reuse else [template])}
        again = await night(rows, prompt=prompt)
        assert (again.sent, answers(again)) == (0, answers(result))
        runs += 1

    assert runs > 3
    assert_nothing_twice(cargo)


def scoring(row):
    return f"Score {row['Company']}"


def judging(row):
    return f"Judge {row['Company']}"


@pytest.mark.parametrize("prompts", [("Score {Company}", RATE, JUDGE), (scoring, scoring, judging)])
async def test_an_edit_after_a_night_with_no_checkpoint_stops_until_that_night_is_recorded(
    run, cargo, tmp_path, prompts
):
    first, second, third = prompts
    await run(companies(3), prompt=first, journal=tmp_path / "1.db")
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    await run(companies(8), prompt=second, journal=tmp_path / "2.db", **REUSE)
    cargo.clear_faults()
    cargo.advance(1000)
    await run(companies(8), prompt=third, journal=tmp_path / "trial.db", limit=1, **ASK_AGAIN)
    with pytest.raises(PromptChangedError, match="no checkpoint of that run"):
        await run(companies(8), prompt=third, journal=tmp_path / "3.db", **REUSE)
    await run(companies(8), prompt=second, journal=tmp_path / "4.db", **REUSE)
    result = await run(companies(9), prompt=third, journal=tmp_path / "3.db", **REUSE)

    assert (result.sent, len(cargo.ledger())) == (1, 10)
