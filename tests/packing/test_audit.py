"""The audit: what it sends, what it lets through, and how long its verdict holds."""

import asyncio
from collections import Counter
from functools import partial
from statistics import fmean

import pytest

from cargo_prefect import InputError, Packing
from cargo_prefect.batch.estimate import estimate_batch
from cargo_prefect.batch.jobs import cancel_job, forget_job
from cargo_prefect.batch.options import Hooks
from cargo_prefect.emulator import Answer, Fault, PackFaults
from tests.packing.helpers import (
    AUDITED,
    asks,
    assert_right_and_accounted_for,
    erring_above,
    label_it,
    right_answer,
    sizes,
)
from tests.support import SPEND, companies, prompts, until

pytestmark = pytest.mark.anyio


async def test_a_faithful_model_passes_at_the_default_target(run, cargo, via):
    result = await run(companies(1300), via=via, pack=20)

    assert Counter(sizes(cargo)) == {20: 65, 1: 138}
    assert_right_and_accounted_for(result, cargo, 1300)
    audit, single = result.audit, fmean(c.credits for c in cargo.ledger() if len(c.prompts) == 1)
    assert (audit.passed, audit.size, audit.sample, audit.agreement) == (True, 20, 138, 1)
    assert 0.9 < audit.bound < 0.95
    assert audit.credits == pytest.approx(138 * single)
    assert result.saved == pytest.approx(1300 * single - cargo.spent())
    assert (result.sent, result.reused, result.asked_again) == (1438, 0, 138)
    assert "passed packs of 20: 100.0% of 138 rows agreed" in result.summary()


@pytest.mark.parametrize("good_size", [5, 1])
async def test_the_size_is_halved_until_it_passes_and_no_refused_answer_is_used(run, cargo, via, good_size):
    cargo.configure(responder=erring_above(good_size))
    result = await run(companies(300), via=via, pack=AUDITED)

    assert_right_and_accounted_for(result, cargo, 300)
    assert (result.pack_size, result.audit.passed) == (good_size, good_size > 1)
    assert sizes(cargo).count(10) == 7
    assert (result.reused, result.credits) == (0, pytest.approx(cargo.spent()))
    if good_size == 1:
        assert result.saved < 0
        example = result.audit.disagreements[0]
        assert example.prompt in example.packed
        assert example.packed != example.single
        assert "Company" not in result.summary()


async def test_too_few_rows_go_alone_and_more_get_smaller_packs(run, cargo):
    few = await run(companies(40), pack=AUDITED)
    assert (few.pack_size, few.audit, set(sizes(cargo))) == (1, None, {1})
    assert "too few to repay an audit" in few.summary()

    more = await run(companies(110), pack=AUDITED)
    assert (more.pack_size, more.audit.passed) == (7, True)


async def test_a_verdict_holds_on_later_nights_and_other_disks(run, cargo, via, tmp_path):
    await run(companies(100), via=via, pack=AUDITED)
    before = len(cargo.ledger())
    result = await run(companies(115), via=via, pack=AUDITED, journal=tmp_path / "empty.db")

    assert sorted(sizes(cargo)[before:]) == [5, 10]
    assert result.audit.passed
    assert_right_and_accounted_for(result, cargo, 115)


async def test_a_refusal_holds_too(run, cargo):
    cargo.configure(responder=erring_above(5))
    await run(companies(200), pack=AUDITED)
    before = len(cargo.ledger())
    await run(companies(400), pack=AUDITED)
    assert set(sizes(cargo)[before:]) == {5}


@pytest.mark.parametrize("change", ["prompt", "agent", "target", "comparison"])
async def test_a_verdict_does_not_outlast_what_it_was_about(run, cargo, change):
    await run(companies(100), pack=AUDITED)
    cargo.add_agent("Other", temperature=1)
    options = {
        "prompt": {"prompt": "Rate {Company}", "on_prompt_change": "reuse"},
        "agent": {"agent": "Other", "on_agent_change": "reuse"},
        "target": {"pack": 10},
        "comparison": {"pack": Packing(10, min_agreement=0.5, agrees=lambda packed, single: False)},
    }[change]
    before = len(cargo.ledger())
    result = await run(companies(110), **{"pack": AUDITED} | options)

    assert (result.pack_size, sizes(cargo)[before:]) == (1, [1] * 10)


async def test_agrees_decides_and_a_fault_in_it_costs_nothing(run, cargo):
    cargo.configure(responder=erring_above(1))
    with pytest.raises(InputError, match="`agrees` function raised KeyError at line"):
        await run(companies(100), pack=Packing(10, min_agreement=0.5, agrees=lambda a, b: a["abuot"]))
    mended = Packing(10, min_agreement=0.5, agrees=lambda a, b: a["about"] == b["about"])
    result = await run(companies(100), pack=mended)

    assert result.audit.passed
    assert Counter(sizes(cargo)) == {10: 10, 1: 21}


async def test_a_doubtful_wave_is_followed_by_another(run, cargo):
    cargo.configure(pack_faults=PackFaults(drop=0.4))
    result = await run(companies(300), pack=AUDITED)

    assert result.audit.passed
    assert result.audit.sample > 21
    assert_right_and_accounted_for(result, cargo, 300)


async def test_a_sampled_row_that_fails_alone_keeps_its_packed_answer(run, cargo, via):
    fails = lambda question: question.pack_size == 1 and question.prompt[-1] == "1"  # noqa: E731
    cargo.configure(
        responder=lambda question: Answer(error="Busy") if fails(question) else label_it(question)
    )
    result = await run(companies(100), via=via, pack=AUDITED)

    assert result.audit.agreement < 1
    assert_right_and_accounted_for(result, cargo, 100)


async def test_an_outage_stops_the_audit_and_is_not_held_against_the_model(run, stopped, cargo, via):
    cargo.configure(responder=lambda question: Answer(error="The provider is down"))
    assert (await stopped(companies(300), via=via, pack=AUDITED)).stopped == "failures"
    assert len(cargo.ledger()) <= 7 + 21

    cargo.configure(responder=label_it)
    result = await run(companies(300), via=via, pack=AUDITED, retry_failed=True)
    assert (result.counts["success"], result.pack_size) == (300, 10)


async def test_a_capped_audit_shows_no_unproven_answer_and_goes_on_where_it_was(
    run, stopped, cargo, via, tmp_path
):
    cargo.configure(credits_per_answer=1)
    for night in range(2):
        before, journal = cargo.spent(), tmp_path / f"{night}.db"
        result = await stopped(companies(100), "cap", via=via, pack=AUDITED, max_credits=5.5, journal=journal)
        assert result.credits == pytest.approx(cargo.spent() - before)
        assert 4 < result.credits <= 5.5
        assert result.counts["success"] == sizes(cargo).count(1)
    result = await run(companies(100), via=via, pack=AUDITED)

    assert Counter(sizes(cargo)) == {10: 10, 1: 21}
    assert_right_and_accounted_for(result, cargo, 100)


async def test_workers_that_share_a_journal_make_one_audit(run, cargo, via):
    cargo.configure(latency=0.02, pack_faults=PackFaults(drop=0.05))
    results = await asyncio.gather(
        *(run(companies(300), via=via, pack=AUDITED, concurrency=3) for _ in range(3))
    )

    for result in results:
        assert_right_and_accounted_for(result, cargo, 300)
    assert results[0].audit.sample == 21
    assert sum(result.credits for result in results) == pytest.approx(cargo.spent())


async def test_with_no_checkpoints_a_fresh_worker_reads_the_packs_and_the_audit_back(
    run, cargo, via, tmp_path
):
    cargo.inject(Fault("status", "PUT content/objects/{path}", status=403, times=None))
    cargo.configure(responder=erring_above(5), pack_faults=PackFaults(drop=0.05))
    await run(companies(200), via=via, pack=AUDITED)
    paid = asks(cargo)
    cargo.advance(5)
    result = await run(companies(200), via=via, pack=AUDITED, journal=tmp_path / "empty.db")

    assert asks(cargo) == paid
    assert (result.sent, result.pack_size) == (0, 5)
    assert_right_and_accounted_for(result, cargo, 200)


@pytest.mark.parametrize("sends", [3, 12, 30], ids=["in the wave", "in the sample", "in the bulk"])
async def test_an_interrupted_run_is_picked_up_on_another_disk(run, cargo, via, tmp_path, sends):
    def hold_back(question):
        return Answer(data=label_it(question), latency=300 * (len(cargo.requests(SPEND[via])) > quick))

    quick = sends if via == "chat" else {3: 0, 12: 1, 30: 3}[sends]
    cargo.configure(responder=hold_back)
    running = asyncio.create_task(run(companies(150), via=via, pack=AUDITED))
    while len(cargo.requests(SPEND[via])) <= quick:
        await asyncio.sleep(0.01)
    running.cancel()
    await asyncio.wait([running])
    cargo.configure(responder=label_it)
    cargo.advance(400)
    result = await run(companies(150), via=via, pack=AUDITED, journal=tmp_path / "empty.db")

    assert Counter(sizes(cargo)) == {10: 15, 1: 21}
    assert_right_and_accounted_for(result, cargo, 150)


async def test_progress_never_counts_the_audits_packs_as_done(run):
    seen = []
    await run(companies(100), Hooks(progress=seen.append), pack=AUDITED)

    assert {each.total for each in seen} == {100}
    assert [each.done for each in seen] == sorted(each.done for each in seen)
    assert seen[-1].done == 100


async def test_a_dry_run_foretells_the_messages(run, cargo):
    dry = await run(companies(250), pack=AUDITED, dry_run=True)
    assert not cargo.ledger()
    assert "250 new prompts in about 46 messages, with packs of 10" in dry.summary()

    await run(companies(250), pack=AUDITED)
    assert len(cargo.ledger()) == 46


async def test_an_estimate_foretells_the_credits_and_starts_no_audit(client, request_for, run, cargo, via):
    cargo.add_agent("Wordy", systemPrompt="Label it. " * 150)
    options = {"agent": "Wordy", "via": via, "pack": AUDITED}
    estimate = await estimate_batch(client, request_for(companies(400), **options), 5)
    assert sizes(cargo) == [1] * 5

    result = await run(companies(400), **options)
    assert estimate.credits == pytest.approx(result.credits, rel=0.1)
    assert 395 * estimate.spent / 5 < estimate.credits_at_worst < 450 * estimate.spent / 5

    later = await estimate_batch(client, request_for(companies(500), **options), 5)
    assert (later.sampled, later.new, sizes(cargo)[-1]) == (10, 90, 10)
    assert (
        later.credits_at_worst
        == later.credits
        == pytest.approx((await run(companies(500), **options)).credits)
    )


async def test_an_unpacked_estimate_says_what_packing_would_save(client, request_for, run, cargo):
    cargo.add_agent("Wordy", systemPrompt="Label it. " * 150)
    estimate = await estimate_batch(client, request_for(companies(900), "Wordy", pack=None), 5)
    assert f"With pack={estimate.pack_size} it would be about" in estimate.summary()
    result = await run(companies(900), agent="Wordy", pack=estimate.pack_size)
    assert estimate.packed_credits == pytest.approx(result.credits, rel=0.1)

    few = await estimate_batch(client, request_for(companies(100), pack=None, job="few"), 5)
    cargo.configure(responder=lambda question: Answer(data=right_answer(question.prompt), credits=0.5))
    searching = await estimate_batch(client, request_for(companies(900), pack=None, job="searching"), 5)
    assert "pack" not in few.summary() + searching.summary()


async def test_a_pack_whose_rows_cannot_be_told_stops_a_worker_that_lacks_them(
    run, stopped, client, cargo, tmp_path
):
    cargo.inject(Fault("status", "PUT content/objects/{path}", status=403, times=None))
    await run(companies(20))
    chat = await client.get_chat(cargo.ledger()[0].chat_uuid)
    await client.rename_chat(chat.uuid, chat.name[:-4] + "0000")  # Its text now gives other keys.
    cargo.advance(5)
    await stopped(companies(20), "could pay for those twice", journal=tmp_path / "empty.db")

    assert sizes(cargo) == [10, 10]


@pytest.mark.parametrize(
    "pack", [None, Packing(4, min_agreement=0.5), Packing(10, min_agreement=0)], ids=repr
)
async def test_with_no_checkpoints_a_passed_wave_counts_under_any_pack(run, cargo, via, tmp_path, pack):
    cargo.inject(Fault("status", "PUT content/objects/{path}", status=403, times=None))
    await run(companies(100), via=via, pack=AUDITED)
    cargo.advance(5)
    result = await run(companies(100), via=via, pack=pack, journal=tmp_path / "empty.db")

    assert result.sent == 0
    assert asks(cargo).total() == 100 + result.asked_again


async def test_a_forgotten_jobs_pass_does_not_count_for_its_next_wave(run, stopped, client, cargo):
    await run(companies(100), pack=AUDITED)
    await forget_job(client, "labels")
    cargo.advance(5)
    cargo.configure(responder=erring_above(1), credits_per_answer=1)
    await stopped(companies(100), "cap", pack=AUDITED, max_credits=7)
    result = await run(companies(100), pack=None)

    assert [row["cargo_answer"] for row in result.rows()] == list(map(right_answer, prompts(100)))


@pytest.mark.parametrize(
    ("pack", "again"),
    [(Packing(9, min_agreement=0.5), 21), (Packing(10, min_agreement=0), 0), (None, 70)],
    ids=repr,
)
async def test_a_wave_that_was_cut_short_is_used_or_else_counted(run, stopped, cargo, pack, again):
    cargo.configure(credits_per_answer=1)
    await stopped(companies(100), "cap", pack=AUDITED, max_credits=7)
    assert (await run(companies(100), pack=AUDITED, dry_run=True)).new_messages == 21 + 3
    result = await run(companies(100), pack=pack)

    assert result.asked_again == again
    assert_right_and_accounted_for(result, cargo, 100)


async def test_a_trial_of_a_few_rows_concludes_nothing(run, stopped, cargo):
    cargo.configure(credits_per_answer=1)
    await stopped(companies(100), "cap", pack=AUDITED, max_credits=7)
    assert (await run(companies(100), pack=AUDITED, limit=5)).audit is None
    result = await run(companies(100), pack=AUDITED)

    assert (result.pack_size, sizes(cargo).count(10)) == (10, 9)
    assert_right_and_accounted_for(result, cargo, 100)


async def test_an_edited_prompt_function_is_audited_again(run, cargo):
    def one(row):
        return f"Score {row['Company']}"

    def two(row):
        return f"Score {row['Company']} again"

    await run(companies(100), pack=AUDITED, prompt=one)
    assert (await run(companies(10, 100), pack=AUDITED, prompt=two)).pack_size == 1


async def test_each_run_judges_the_audit_by_its_own_agrees(run, cargo):
    def same(field, packed, single):
        return packed[field] == single[field]

    cargo.configure(responder=erring_above(1))
    for field, rows, size in [("about", 100, 10), ("label", 110, 1)]:
        pack = Packing(10, min_agreement=0.5, agrees=partial(same, field))
        assert (await run(companies(rows), pack=pack)).pack_size == size


@pytest.mark.parametrize("alone", ["I cannot tell.", Answer(error="Refused")], ids=repr)
async def test_rows_that_fail_alone_count_against_packing(stopped, cargo, alone):
    is_hard = lambda question: question.prompt[-1] in "0123456"  # noqa: E731
    cargo.configure(responder=lambda q: alone if is_hard(q) and q.pack_size == 1 else label_it(q))
    result = await stopped(companies(100), "failed", pack=AUDITED)

    assert (result.audit.passed, result.failed) == (False, 70)


async def test_a_few_failed_packs_are_made_up_for(run, cargo):
    failures = iter([Answer(error="Busy")] * 40)
    cargo.configure(responder=lambda question: next(failures, None) or label_it(question))
    result = await run(companies(200), pack=AUDITED)

    assert result.pack_size == 10
    assert_right_and_accounted_for(result, cargo, 200)


async def test_only_the_size_that_was_really_sent_passes(run, cargo):
    await run(companies(60), pack=Packing(10, min_agreement=0))
    long_rows = [{"Company": f"{number} {'x' * 40_000}"} for number in range(100)]
    many_short = [{"Company": "Company 0"}] * 1000
    result = await run(many_short + long_rows, pack=AUDITED)

    assert (result.audit.passed, result.audit.size, result.pack_size) == (True, 4, 4)


async def test_packs_that_were_billed_and_cancelled_are_counted(run, stopped, client, cargo):
    cargo.configure(latency=300)
    running = asyncio.create_task(stopped(companies(100), "cancelled", pack=AUDITED))
    await until(lambda: len(cargo.ledger()) == 7)
    await cancel_job(client, "labels")
    await running
    cargo.configure(latency=0)
    cargo.advance(2)

    assert_right_and_accounted_for(await run(companies(100), pack=AUDITED), cargo, 100)
