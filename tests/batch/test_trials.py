"""An `ask_again` in a trial pays for the trial's rows, and leaves the choice about the others open."""

import pytest

from cargo_prefect.agents import AgentSpec, apply_agent
from cargo_prefect.api.errors import AgentChangedError, PromptChangedError
from cargo_prefect.batch.estimate import estimate_batch
from cargo_prefect.batch.options import BatchRequest
from tests.records.workbooks import save
from tests.support import companies

pytestmark = pytest.mark.anyio

ROWS = companies(6)
NOTED = [row | {"Note": row["Company"].upper()} for row in ROWS]
NEW_AGENT = {"on_agent_change": "ask_again"}
NEW_PROMPT = {"on_prompt_change": "ask_again"}


@pytest.fixture
def deploy(client):
    return lambda text: apply_agent(client, AgentSpec(name="Scorer", system_prompt=text))


@pytest.mark.parametrize(("choice", "sent"), [("reuse", 0), ("ask_again", 4)])
async def test_after_trials_of_other_agents_a_run_stops_for_the_rest(night, deploy, choice, sent):
    await night(ROWS)
    for text in ("One trial", "Another"):
        await deploy(text)
        await night(ROWS, limit=2, **NEW_AGENT)
    assert (await night(ROWS, limit=2)).sent == 0
    assert (await night(companies(1, start=20))).sent == 1
    for options in ({}, {"limit": 4}):
        with pytest.raises(AgentChangedError):
            await night(ROWS, **options)

    assert (await night(ROWS, on_agent_change=choice)).sent == sent
    assert (await night(companies(7))).sent == 1


async def test_an_estimate_is_a_trial(run, client, deploy):
    await run(ROWS)
    await deploy("Trial")
    request = BatchRequest("Scorer", ROWS, prompt="Score {Company}", job="scores", **NEW_AGENT)
    await estimate_batch(client, request, 2)

    with pytest.raises(AgentChangedError):
        await run(ROWS)


async def test_a_trial_that_gave_up_no_answers_leaves_nothing_to_decide(night, deploy):
    await night([])
    await deploy("Trial")
    await night(ROWS, limit=2)

    assert (await night(ROWS)).sent == 4


async def test_a_job_whose_limit_takes_all_its_rows_chooses_once(run, deploy):
    await run(NOTED, prompt="Score {Company} {Note}", limit=50)
    await deploy("Better")

    assert (await run(ROWS, limit=50, **NEW_AGENT, **NEW_PROMPT)).sent == 6
    assert (await run(companies(8), limit=50)).sent == 2


async def test_a_limit_on_an_earlier_step_makes_a_trial(run):
    async def chain(prompt, limit=None, **options):
        first = await run(ROWS, limit=limit, column_prefix="fit_")
        return await run(first, job="opener", prompt=prompt, **options)

    await chain("Write to {Company}")
    await chain("Mail {Company}", limit=2, **NEW_PROMPT)
    with pytest.raises(PromptChangedError, match="4 answers"):
        await chain("Mail {Company}")


@pytest.mark.parametrize("error", [PromptChangedError, AgentChangedError])
async def test_the_rest_is_kept_although_a_column_left_with_the_trial(run, deploy, error):
    await run(NOTED, prompt="Score {Company} {Note}")
    if error is AgentChangedError:
        await deploy("Trial")
    await run(ROWS, limit=4, **NEW_AGENT, **NEW_PROMPT)
    await run(ROWS, limit=4)
    await run(ROWS[:4])

    with pytest.raises(error):
        await run(ROWS)


async def test_the_rest_is_kept_although_a_number_format_changed_with_the_trial(run, deploy, tmp_path):
    def sheet(code):
        return save(tmp_path / "in.xlsx", [["Company"], *([(n / 100, code)] for n in range(1, 7))])

    await run(sheet("General"))
    await deploy("Trial")
    await run(sheet("0%"), limit=2, **NEW_AGENT)
    with pytest.raises(AgentChangedError):
        await run(sheet("0%"))


async def test_a_trial_after_a_night_of_only_new_rows_is_no_consent_for_the_rest(run):
    edited = {"prompt": "Rate {Company}"}
    await run(ROWS)
    await run(companies(2, start=50), **edited)
    await run(ROWS, limit=2, **edited, **NEW_PROMPT)

    with pytest.raises(PromptChangedError, match="4 answers"):
        await run(ROWS, **edited)
