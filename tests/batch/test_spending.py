import asyncio
import contextlib
import random

import pytest

from cargo_prefect.api.errors import BatchError
from cargo_prefect.batch.estimate import estimate_batch
from cargo_prefect.batch.options import BatchRequest, Hooks
from cargo_prefect.emulator import Answer, Fault, Quirks
from tests.support import SCHEMA, billed, companies, once_each, prompts, until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("cap", [0.004, 0.5, 3])
async def test_a_cap_is_nearly_used_and_not_overshot(stopped, cargo, via, cap):
    cargo.configure(credits_per_answer=0.01, latency=0.02)
    price = 0.02 if via == "server" else 0.01
    result = await stopped(companies(1000), "spending cap", via=via, max_credits=cap, concurrency=256)

    assert cap - price - 1e-9 <= cargo.spent() <= max(cap, price) + 1e-9
    assert result.credits == pytest.approx(cargo.spent())
    assert (result.stopped, result.counts["not_sent"]) == ("cap", 1000 - len(cargo.ledger()))


async def test_a_cap_of_zero_sends_nothing(stopped, cargo):
    await stopped(companies(5), "spending cap", max_credits=0)

    assert cargo.ledger() == []


async def test_a_cap_that_just_covers_the_work_does_not_stop_it(run, cargo):
    cargo.configure(credits_per_answer=0.1)

    assert (await run(companies(30), max_credits=3)).stopped is None


async def test_a_run_cap_covers_its_retries_and_a_job_cap_every_run(stopped, cargo):
    cargo.configure(credits_per_answer=1)
    caps = {"max_credits": 10, "max_job_credits": 25}
    spent = []
    for scope in ("monday", "monday", "tuesday", "wednesday", "thursday"):
        await stopped(companies(100), hooks=Hooks(scope), **caps)
        spent.append(cargo.spent())

    assert spent == [10, 10, 20, 25, 25]


async def test_workers_share_the_job_cap(run, cargo, via, journal):
    cargo.configure(credits_per_answer=0.99 if via == "server" else 1, latency=0.05)
    runs = [run(companies(300), via=via, max_job_credits=100, journal=journal) for _ in range(3)]
    errors = await asyncio.gather(*runs, return_exceptions=True)

    assert [type(error) for error in errors] == [BatchError] * 3
    assert 90 <= cargo.spent() <= 100 + 1e-6
    assert set(billed(cargo).values()) == {1}


@pytest.mark.parametrize(
    "quirk", [{"null_usage": True}, {"usage_includes_tools": False, "null_usage": False}]
)
async def test_cost_that_only_the_chat_shows_is_counted(stopped, cargo, quirk):
    action = {"kind": "tool", "slug": "crm", "name": None, "description": None, "isBulkAllowed": False}
    ids = {"config": {}, "toolUuid": None, "templateSlug": None, "waitUntilFinished": True}
    cargo.add_agent("Tooled", actions=[action | ids])
    cargo.configure(credits_per_answer=0.4, quirks=Quirks.from_env(**quirk))
    result = await stopped(companies(50), agent="Tooled", max_credits=5)

    assert result.credits == pytest.approx(cargo.spent())
    assert 4 < cargo.spent() <= 5


async def test_a_cost_that_nothing_shows_is_not_counted_as_zero(run, stopped, cargo):
    cargo.configure(credits_per_answer=0, quirks=Quirks.from_env(null_usage=True))
    await stopped(companies(50), "cap cannot be kept", max_credits=5)
    assert len(cargo.ledger()) == 3
    result = await run(companies(50))

    assert (result.unpriced, {row["cargo_credits"] for row in result.rows()}) == (47, {None})


async def test_free_failures_do_not_make_the_rest_look_cheap(stopped, cargo):
    def answer(question):
        return Answer(error="Bad", credits=0) if int(question.prompt.split()[-1]) < 15 else Answer(credits=1)

    cargo.configure(responder=answer, latency=0.02)
    await stopped(companies(200), "spending cap", max_credits=10, max_failure_rate=1)

    assert cargo.spent() == 10


async def test_a_run_in_which_nearly_everything_fails_stops_early(stopped, cargo, via):
    cargo.configure(responder=lambda question: Answer(error="The connector is broken"))
    result = await stopped(companies(2000), "no more were sent", via=via)

    assert result.stopped == "failures"
    assert len(cargo.ledger()) <= 200


async def test_failures_that_merely_come_back_first_do_not_stop_it(run, cargo):
    def answer(question):
        return Answer(error="Bad", latency=0) if question.prompt.endswith("0") else Answer(latency=1)

    cargo.configure(responder=answer)
    result = await run(companies(500), concurrency=300, max_failure_rate=0.2)

    assert (result.counts["success"], result.counts["error"]) == (450, 50)


async def test_rows_that_fail_on_every_retry_do_not_keep_new_ones_from_being_sent(run, cargo, via):
    cargo.configure(
        responder=lambda question: Answer(error="Bad") if int(question.prompt.split()[-1]) < 200 else None
    )
    for _pilot in range(20):
        with contextlib.suppress(BatchError):
            await run(companies(200), via=via, max_failure_rate=1)
        if len(billed(cargo)) == 200:
            break
    result = await run(companies(500), via=via, retry_failed=True, max_failure_rate=0.5)

    assert (result.counts["success"], result.counts["error"]) == (300, 200)
    assert result.sent < 500


async def test_a_capped_run_whose_flights_cannot_be_read_stops_and_does_not_hang(stopped, client, cargo):
    client.patience = 5
    cargo.inject(Fault("status", "GET ai/messages/{uuid}", status=400, skip=1, times=None))
    result = await asyncio.wait_for(stopped(companies(20), "400", max_credits=100), 30)

    assert (result.counts["success"], result.reused) == (1, 0)


async def test_the_fee_of_a_batch_that_was_taken_over_counts_against_the_cap(run, stopped, cargo):
    cargo.configure(
        credits_per_answer=0.001, latency=0.3, quirks=Quirks.from_env(batch_total_includes_fee=False)
    )
    running = asyncio.create_task(run(companies(1000), via="server", max_job_credits=3))
    await until(lambda: len(cargo.ledger()) >= 150)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    await stopped(companies(1000), "spending cap", via="server", max_job_credits=3)

    assert 2.9 < cargo.spent() <= 3


async def test_an_estimate_projects_the_rest_and_its_answers_are_kept(run, client, cargo, via):
    cargo.configure(credits_per_answer=0.5, latency=0.2)
    request = BatchRequest("Scorer", companies(100), prompt="Score {Company}", job="scores", via=via)
    estimate = await estimate_batch(client, request, 10)
    assert (estimate.sampled, estimate.new, len(cargo.ledger())) == (10, 90, 10)
    assert set(billed(cargo)) != set(prompts(10))
    result = await run(companies(100), via=via)

    assert billed(cargo) == once_each(prompts(100))
    assert estimate.credits == pytest.approx(result.credits)
    assert estimate.seconds >= 0.2


def cheap_first(number):
    return 0.01 if number < 300 else 1.0


PRICES = {
    "cheap rows first": cheap_first,
    "dear rows last": lambda number: 1.0 if number >= 2900 else 0.01,
    "one in ten is dear": lambda number: 1.0 if number % 10 == 9 else 0.01,
    "log-normal": lambda number: 0.05 * random.Random(number).lognormvariate(0, 1),
}


@pytest.mark.parametrize(("prices", "workers"), [("cheap rows first", 1), *((name, 3) for name in PRICES)])
async def test_uneven_prices_do_not_carry_a_run_past_its_cap(run, cargo, via, prices, workers):
    cargo.configure(
        responder=lambda question: Answer(credits=PRICES[prices](int(question.prompt.split()[-1]))),
        latency=0.01,
    )
    options = {"via": via, "max_credits": 20, "concurrency": 256 if via == "chat" else None}
    runs = [run(companies(3000), Hooks("tonight"), **options) for _ in range(workers)]
    errors = await asyncio.gather(*runs, return_exceptions=True)
    print(f"\n{via}, {workers} workers, {prices}: {cargo.spent():.2f} of 20")

    assert [error.result.stopped for error in errors] == ["cap"] * workers
    assert 17 <= cargo.spent() <= 20 * 1.15
    assert sum(error.result.credits for error in errors) == pytest.approx(cargo.spent())


async def test_one_dear_answer_of_an_earlier_night_does_not_block_the_next(run, cargo):
    cargo.configure(responder=lambda question: Answer(credits=5 if question.prompt.endswith(" 0") else 0.01))
    await run(companies(100))

    assert (await run(companies(150), max_credits=1)).sent == 50


@pytest.mark.parametrize("price", [0.01, 0.1])
async def test_the_fee_is_counted_when_nothing_shows_whether_a_total_has_it(stopped, cargo, price):
    quirks = Quirks.from_env(runs_hide_costs=True, batch_total_includes_fee=False)
    cargo.configure(credits_per_answer=price, quirks=quirks)
    result = await stopped(companies(1000), "spending cap", via="server", max_credits=10)

    assert 9.5 < cargo.spent() <= 10 + 1e-9
    assert result.credits == pytest.approx(cargo.spent())


async def test_a_cap_on_a_connector_with_its_own_key_stops_and_says_why(run, stopped, client, cargo, via):
    cargo.add_agent("Own", connectorUuid=cargo.add_connector("openAi", use_credits=False)["uuid"])
    await stopped(companies(50), "own key.*max_credits", agent="Own", via=via, max_credits=5)
    assert cargo.ledger() == []
    request = BatchRequest("Own", companies(50), prompt="Score {Company}", job="scores", via=via)
    estimate = await estimate_batch(client, request, 5)
    assert (estimate.own_key, estimate.credits) == (True, None)
    result = await run(companies(50), agent="Own", via=via)

    assert result.counts["success"] == 50
    assert estimate.spent + result.credits == pytest.approx(cargo.spent())


async def test_answers_that_cost_nothing_cannot_be_capped(stopped, cargo):
    cargo.configure(credits_per_answer=0, quirks=Quirks.from_env(null_usage=False))
    await stopped(companies(50), "cap cannot be kept", max_credits=5)

    assert len(cargo.ledger()) <= 3


async def test_dear_answers_that_are_also_slow_do_not_carry_a_run_past_its_cap(stopped, cargo):
    def answer(question):
        return (
            Answer(credits=1, latency=0.5) if question.prompt.endswith(("3", "7")) else Answer(credits=0.01)
        )

    cargo.configure(responder=answer)
    await stopped(companies(1000), "spending cap", max_credits=6, concurrency=128)

    assert 5 <= cargo.spent() <= 6 * 1.15


@pytest.mark.parametrize("failure_costs", [0, 1])
async def test_failures_in_a_sample_neither_lower_nor_raise_the_estimate(client, cargo, failure_costs):
    answers = iter([Answer(error="Overloaded.", credits=failure_costs)] * 8)
    cargo.configure(responder=lambda question: next(answers, Answer(credits=1)))
    request = BatchRequest("Scorer", companies(30), prompt="Score {Company}", job="scores")

    assert (await estimate_batch(client, request, 10)).credits == 20


async def test_a_stopped_estimate_counts_the_messages_that_it_leaves(client, cargo):
    async def is_cancelled(_):
        return len(cargo.ledger()) == 3

    cargo.configure(latency=600)
    request = BatchRequest("Scorer", companies(3), prompt="Score {Company}", job="scores")
    with pytest.raises(BatchError, match="3 messages of unknown cost"):
        await estimate_batch(client, request, 3, Hooks(is_cancelled=is_cancelled))


async def test_invalid_answers_that_stay_invalid_are_not_all_paid_for_again(run, cargo):
    cargo.configure(responder=lambda question: "Junk")
    job = {"output_schema": SCHEMA, "max_failure_rate": 1, "concurrency": 2}
    while len(cargo.ledger()) < 60:
        with contextlib.suppress(BatchError):
            await run(companies(60), **job)
    with contextlib.suppress(BatchError):
        await run(companies(60), retry_failed=True, **job | {"max_failure_rate": 0.5})

    assert 60 < len(cargo.ledger()) < 100
