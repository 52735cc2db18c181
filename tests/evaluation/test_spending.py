"""An evaluation pays only for what is new, and leaves nothing behind."""

import asyncio
import contextlib
from collections import Counter

import pytest

from cargo_prefect.agents import AgentSpec, apply_agent
from cargo_prefect.api import lock
from cargo_prefect.api.errors import EvaluationError, InputError
from cargo_prefect.batch.jobs import cancel_job, forget_job, show_job
from cargo_prefect.batch.options import Budget, Hooks
from cargo_prefect.emulator import Answer, Fault
from tests.evaluation.helpers import SCHEMA, SOL, labelled
from tests.records.workbooks import save
from tests.support import SEND, start, until, write_csv

pytestmark = pytest.mark.anyio

THREE = {"luna": {}, "sol": SOL, "packed": {"pack": 4}}


def most_asks(model):
    """How often any candidate was asked one prompt."""
    asks = Counter((q.model, q.system_prompt, q.pack_size > 1, q.prompt) for q in model.asked)
    return max(asks.values())


@pytest.mark.parametrize("is_fresh", [False, True], ids=["one journal", "a fresh worker each time"])
async def test_a_repeat_is_free_and_another_candidate_pays_only_for_itself(
    evaluate, cargo, model, tmp_path, left_on_cargo, is_fresh
):
    cargo.configure(latency=0.01)
    first = await evaluate(8, THREE, journal=tmp_path / "0.db")
    assert await left_on_cargo() == []

    again = await evaluate(8, dict(reversed(THREE.items())), journal=tmp_path / f"{1 * is_fresh}.db")
    assert (again.sent, again.credits, again.candidates) == (0, 0, first.candidates)
    assert all(each.seconds > 0 for each in again.candidates.values())

    more = THREE | {"renamed": SOL, "reworded": {"prompt": "Sort {text}"}}
    report = await evaluate(8, more, journal=tmp_path / f"{2 * is_fresh}.db")
    assert (report.sent, most_asks(model), await left_on_cargo()) == (8, 1, [])
    assert first.credits + report.credits == pytest.approx(cargo.spent())


async def test_a_sample_is_the_same_for_all_and_grows_without_paying_again(evaluate, model):
    report = await evaluate(60, {"luna": {}, "sol": SOL | {"prompt": "Sort {text}"}}, sample=5)
    asked = [question.prompt.removeprefix("Sort ") for question in model.asked]
    assert (sorted(asked[:5]), report.not_sampled) == (sorted(asked[5:]), 55)
    assert set(asked) != {row["text"] for row in labelled(5)}

    shuffled = [row | {"other": "x"} for row in reversed(labelled(60))]
    assert (await evaluate(shuffled, {"luna": {}}, sample=8)).sent == 3


@pytest.mark.parametrize("cap", [{"max_credits": 15}, {"budget": Budget("trials", credits=15)}], ids=str)
async def test_one_cap_holds_over_all_candidates_and_a_rerun_goes_on(
    evaluate, cargo, model, left_on_cargo, cap
):
    cargo.configure(credits_per_answer=1)
    with pytest.raises(EvaluationError, match="'sol' is unfinished") as caught:
        await evaluate(10, {"luna": {}, "sol": SOL}, **cap)
    report = caught.value.report
    assert (list(report.candidates), report.best, report.credits, cargo.spent()) == (["luna"], None, 15, 15)
    assert await left_on_cargo() == []

    assert ((await evaluate(10, {"luna": {}, "sol": SOL})).credits, most_asks(model)) == (5, 1)


async def test_a_candidates_knowledge_is_stored_only_while_it_answers(evaluate, client, model, left_on_cargo):
    spec = AgentSpec(name="Sorter", output_schema=SCHEMA, knowledge={"name": "a.md", "text": "Old"})
    candidates = {"old": {}, "new": {"knowledge": {"name": "a.md", "text": "New"}}}
    await evaluate(1, candidates, agent=spec)
    assert [list(question.knowledge.values()) for question in model.asked] == [[b"Old"], [b"New"]]
    assert await left_on_cargo() == []

    await apply_agent(client, spec)
    assert (await evaluate(1, candidates)).sent == 0


async def test_lost_replies_are_not_paid_for_again(evaluate, cargo, model, left_on_cargo):
    cargo.inject(Fault("drop", SEND, when="after", times=5))
    cargo.inject(Fault("drop", "POST ai/agents", when="after"))
    await evaluate(8, THREE)

    assert (len(model.asked), most_asks(model), await left_on_cargo()) == (24, 1, [])


async def test_two_evaluations_of_one_job_take_turns(evaluate, cargo, model, tmp_path, left_on_cargo):
    cargo.configure(latency=0.05)
    reports = await asyncio.gather(*(evaluate(8, THREE, journal=tmp_path / f"{n}.db") for n in range(2)))

    assert (sorted(each.sent for each in reports), most_asks(model), await left_on_cargo()) == (
        [0, 24],
        1,
        [],
    )


@pytest.fixture
async def killed(cargo, model, quick, monkeypatch, tmp_path):
    """An evaluation of luna and sol on 8 rows, killed on the journal a.db while sol's answers were open."""
    monkeypatch.setattr(lock, "LEASE", 1.0)
    cargo.configure(responder=lambda q: Answer(data=model(q), latency=30 * (q.model == "gpt-6-sol")))
    work = ["--agent", "Sorter", "--prompt", "{text}", "--job", "eval", "--expected", "colour=truth"]
    work += ["--candidate", "luna", "--candidate", "sol:model=gpt-6-sol", "--journal", tmp_path / "a.db"]
    source = write_csv(tmp_path / "in.csv", labelled(8))
    with start("eval", source, *work, "--settle", 0.5, short_lease=True) as process:
        try:
            await until(lambda: len(model.asked) == 16 or process.poll() is not None)
        finally:
            process.kill()
    assert len(model.asked) == 16
    cargo.advance(60)
    cargo.configure(responder=model)


@pytest.mark.parametrize("journals", ["aa", "ba"], ids=["the same worker", "a fresh worker, then the first"])
async def test_after_a_kill_the_next_run_keeps_every_answer_even_of_a_dropped_candidate(
    evaluate, model, killed, tmp_path, left_on_cargo, journals
):
    await evaluate(8, {"luna": {}}, journal=tmp_path / f"{journals[0]}.db")
    assert await left_on_cargo() == []

    for journal in (journals[1], "c"):
        report = await evaluate(8, {"luna": {}, "sol": SOL}, journal=tmp_path / f"{journal}.db")
        assert (report.candidates["sol"].accuracy, len(model.asked)) == (1, 16)


async def test_any_evaluation_removes_what_a_killed_one_left_an_hour_ago(
    evaluate, cargo, model, killed, left_on_cargo
):
    await evaluate(1, job="other")
    assert any(name.startswith("cargo-prefect evaluation") for name in await left_on_cargo())

    cargo.advance(3600)
    await evaluate(1, job="other")
    assert await left_on_cargo() == []
    assert (await evaluate(8, {"luna": {}, "sol": SOL})).sent == 0


async def test_a_cancel_stops_the_open_messages_and_removes_the_rest(evaluate, cargo, model, left_on_cargo):
    cargo.configure(latency=60)

    async def is_cancelled(interrupted):
        return len(model.asked) >= 4

    with pytest.raises(EvaluationError, match="cancelled"):
        await evaluate(4, THREE, hooks=Hooks(is_cancelled=is_cancelled))
    assert (len(model.asked), await left_on_cargo()) == (4, [])


@pytest.mark.parametrize("is_cancel", [True, False], ids=["a cancel's signal", "a signal alone"])
async def test_only_a_cancels_signal_removes_the_temporary_agent(
    evaluate, cargo, model, left_on_cargo, is_cancel
):
    cargo.configure(latency=60)
    notices = []

    async def is_cancelled(interrupted):
        return interrupted and is_cancel

    run = asyncio.ensure_future(evaluate(4, hooks=Hooks(is_cancelled=is_cancelled, notice=notices.append)))
    await until(lambda: len(model.asked) == 4)
    run.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await run

    assert bool(await left_on_cargo()) == any("stays on Cargo" in text for text in notices) != is_cancel


async def test_without_checkpoints_the_chats_stay_so_that_nothing_is_paid_twice(
    evaluate, client, cargo, model, tmp_path
):
    cargo.inject(Fault("status", "PUT content/objects/{path}", status=403, times=None))
    notices = []
    await evaluate(8, THREE, hooks=Hooks(notice=notices.append), journal=tmp_path / "a.db")
    report = await evaluate(8, THREE, journal=tmp_path / "b.db")

    assert (report.sent, report.candidates["sol"].accuracy, most_asks(model)) == (0, 1, 1)
    assert "stays on Cargo" in notices[-1]
    await forget_job(client, "eval", journal=tmp_path / "b.db")
    assert [agent.name for agent in await client.list_agents()] == ["Sorter"]


async def test_any_machine_can_show_and_forget_the_job(evaluate, client, cargo, tmp_path):
    await evaluate(4, {"luna": {}, "sol": SOL})
    assert (await show_job(client, "eval", journal=tmp_path / "b.db")).credits == pytest.approx(cargo.spent())

    await forget_job(client, "eval", journal=tmp_path / "c.db")
    assert (await evaluate(4)).sent == 4


async def test_a_job_between_two_candidates_can_be_cancelled_but_not_forgotten(
    evaluate, client, cargo, model
):
    cargo.configure(indexing_delay=60)
    run = asyncio.ensure_future(
        evaluate(2, {"luna": {}, "new": {"knowledge": {"name": "a.md", "text": "New"}}})
    )
    await until(lambda: any("a." in each.path for each in cargo.requests("PUT content/objects/{path}")))
    with pytest.raises(InputError, match="being evaluated"):
        await forget_job(client, "eval")
    cargo.advance(2)
    await cancel_job(client, "eval")
    while not run.done():
        cargo.advance(60)
        await asyncio.wait([run], timeout=1)

    with pytest.raises(EvaluationError, match="cancelled"):
        await run
    assert len(model.asked) == 2


async def test_what_is_collected_after_a_stop_is_in_the_total(evaluate, cargo):
    cargo.configure(latency=600, credits_per_answer=1)
    hooks = Hooks()
    run = asyncio.ensure_future(evaluate(4, hooks=hooks))
    await until(lambda: len(cargo.ledger()) == 4)
    cargo.inject(Fault("status", "GET ai/messages/{uuid}", status=401))
    cargo.advance(600)
    with pytest.raises(EvaluationError) as caught:
        await run
    assert caught.value.report.credits == cargo.spent() == 4

    assert "Sent 0, 0 credits, after 4 credits earlier" in (await evaluate(4, hooks=hooks)).summary()


async def test_equal_candidates_retry_a_failure_once(evaluate, cargo, model):
    cargo.configure(responder=lambda q: Answer(error="Down.") if q.prompt == "Thing 0" else model(q))
    await evaluate(3, {"a": {}, "b": {}}, retry_failed=True)

    assert len(cargo.ledger()) == 3


async def test_packs_that_were_far_from_full_are_pointed_out(evaluate):
    for sample in (4, 8):
        report = await evaluate(8, {"packed": {"pack": 8}}, sample=sample)

    assert "packed had 4 rows in a message on average" in report.notes[0]


async def test_a_format_that_only_respells_a_number_is_not_evaluated_again(evaluate, tmp_path):
    for code in ("General", "#,##0"):
        rows = ([row["text"], (1200, code), row["truth"]] for row in labelled(4))
        report = await evaluate(
            save(tmp_path / "in.xlsx", [["text", "N", "truth"], *rows]), prompt="{text} {N}"
        )

    assert report.sent == 0
