"""A run is green only if its work succeeded, and nothing worse replaces a paid answer."""

import asyncio
import contextlib
import csv
import io

import openpyxl
import pytest
from pydantic import BaseModel, Field, computed_field, create_model, field_validator

from cargo_prefect.api.errors import BatchError, InputError
from cargo_prefect.batch.estimate import estimate_batch
from cargo_prefect.batch.options import BatchRequest, Hooks
from cargo_prefect.emulator import Answer, Fault, Quirks
from tests.support import SCHEMA, SPEND, companies, read_csv, until

pytestmark = pytest.mark.anyio


def fail_from(first):
    return lambda question: Answer(error="Bad") if int(question.prompt.split()[-1]) >= first else None


async def test_the_failure_rate_is_over_the_rows_that_this_flow_run_asked(run, stopped, cargo, via):
    cargo.configure(responder=fail_from(200))
    await run(companies(200), via=via)

    await stopped(companies(208), "8 of the 8 rows", via=via, max_failure_rate=0.05)


async def test_the_estimates_sample_counts_towards_the_failure_rate(run, stopped, client, cargo):
    cargo.configure(responder=fail_from(200))
    await run(companies(200))
    request = BatchRequest("Scorer", companies(208), prompt="Score {Company}", job="scores")
    await estimate_batch(client, request, 20, Hooks("tonight"))

    await stopped(companies(208), "8 of the 8 rows", hooks=Hooks("tonight"), max_failure_rate=0.05)


FAILURES = {
    "free": {"fault": 503},
    "refused": {"fault": 400},
    "error": {"responder": lambda question: Answer(error="Bad")},
    "invalid": {"responder": lambda question: "Not JSON"},
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(("via", "lost"), [("chat", False), ("chat", True), ("server", True)])
async def test_a_failed_refresh_keeps_the_answers_and_is_not_green(
    run, stopped, cargo, tmp_path, via, lost, failure
):
    job = {"via": via, "output_schema": SCHEMA, "to": tmp_path / "out.csv", "settle": 0.05}
    first = [row["cargo_answer"] for row in (await run(companies(4), **job)).rows()]
    if status := FAILURES[failure].get("fault"):
        cargo.inject(Fault("status", SPEND[via], status=status, times=None))
    cargo.configure(responder=FAILURES[failure].get("responder"))
    for _twice in range(2):
        result = await stopped(companies(4), max_age=0, **job)
    assert (result.stale, [row["cargo_answer"] for row in result.rows()]) == (4, first)
    assert all(row["cargo_answer.score"] and "refresh" in row["cargo_error"] for row in read_csv(job["to"]))
    cargo.clear_faults()
    cargo.configure(responder=lambda question: {"score": 1, "note": "new"})
    paid = len(cargo.ledger())
    job["journal"] = tmp_path / "fresh.db" if lost else None
    plain = await run(companies(4), retry_failed=True, **job)

    assert [(row["cargo_answer"], row["cargo_error"]) for row in plain.rows()] == [(a, None) for a in first]
    assert len(cargo.ledger()) == paid
    assert {row["cargo_answer"]["note"] for row in (await run(companies(4), max_age=0, **job)).rows()} == {
        "new"
    }


async def test_a_refresh_that_reaches_its_cap_keeps_the_older_answers_in_the_output(run, stopped, cargo):
    cargo.configure(credits_per_answer=1)
    await run(companies(10))
    result = await stopped(companies(10), "spending cap", max_age=0, max_credits=3)

    assert (result.counts["success"], result.stale, result.sent, result.reused) == (10, 7, 3, 7)


def reader():
    return csv.DictReader(io.StringIO("Company\nA\nB\nC\n"))


@pytest.mark.parametrize("limit", [None, 1])
async def test_an_iterator_that_was_read_before_is_refused_and_the_output_stays(run, tmp_path, limit):
    await run(rows := reader(), to=tmp_path / "out.csv", limit=limit)
    before = (tmp_path / "out.csv").read_bytes()
    with pytest.raises(InputError, match=r"only once.*list"):
        await run(rows, to=tmp_path / "out.csv")

    assert (tmp_path / "out.csv").read_bytes() == before


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n"])
@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.json"])
async def test_an_empty_file_is_refused(run, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(InputError, match=name):
        await run(tmp_path / name, to=tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


async def test_a_generator_over_a_spent_reader_is_refused_but_an_empty_list_is_not(run):
    list(rows := reader())
    with pytest.raises(InputError, match="no records"):
        await run(dict(row) for row in rows)

    assert (await run([])).total == 0


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
async def test_a_run_that_is_refused_at_its_start_leaves_the_old_output(
    run, stopped, cargo, tmp_path, suffix
):
    output = tmp_path / f"out{suffix}"
    await run(companies(20), to=output)
    await run(companies(2), job="other")
    before = output.read_bytes()
    cargo.inject(Fault("status", "POST ai/chats", status=403))
    result = await stopped(companies(20), "left as it was", job="other", to=output)

    assert (output.read_bytes(), result.output, result.counts["success"]) == (before, None, 2)


async def test_an_unfinished_run_replaces_the_output_only_if_no_row_loses_its_answer(
    run, stopped, cargo, tmp_path
):
    cargo.configure(credits_per_answer=1)
    job = {"to": tmp_path / "out.csv", "max_credits": 3}
    await run(companies(3), **job)
    await stopped(companies(10), "spending cap", **job)
    before = read_csv(job["to"])
    assert [row["cargo_status"] for row in before].count("success") == 6
    await stopped(
        companies(10), "left as it was", prompt="Rate {Company}", on_prompt_change="ask_again", **job
    )
    assert read_csv(job["to"]) == before

    await stopped(companies(5, start=100), "left as it was", prompt="Rate {Company}", **job)
    assert read_csv(job["to"]) == before


async def test_a_run_that_fails_or_tries_the_first_rows_leaves_an_output_with_more_answers(
    run, stopped, cargo, tmp_path
):
    await run(companies(4), to=tmp_path / "out.csv")
    before = read_csv(tmp_path / "out.csv")
    with pytest.raises(InputError, match="limit=2 would cut"):
        await run(companies(4), to=tmp_path / "out.csv", limit=2)
    cargo.configure(responder=fail_from(2))
    again = {"prompt": "Rate {Company}", "on_prompt_change": "ask_again"}
    await stopped(companies(4), "left as it was", to=tmp_path / "out.csv", **again)

    assert read_csv(tmp_path / "out.csv") == before


async def test_rows_that_cargo_refuses_night_after_night_do_not_turn_green(stopped, cargo):
    cargo.inject(Fault("status", SPEND["chat"], status=400, reason="languageModelNotFound", times=None))
    for _night in range(2):
        await stopped(companies(3), "3 of the 3 rows")


async def test_max_age_spares_the_answers_of_the_same_flow_runs_estimate_and_earlier_attempts(
    run, client, cargo
):
    request = BatchRequest("Scorer", companies(5), prompt="Score {Company}", job="scores", max_age=0)
    await estimate_batch(client, request, 2, Hooks("tonight"))
    for _attempt in range(2):
        await run(companies(5), Hooks("tonight"), max_age=0)
    assert len(cargo.ledger()) == 5

    assert (await run(companies(5), Hooks("tonight", refreshes_own=True), max_age=0)).sent == 5


async def test_another_workers_refresh_does_not_blank_the_answers_that_a_plain_run_shows(run, cargo, via):
    first = await run(companies(3), via=via)
    cargo.configure(latency=600)
    refreshing = asyncio.create_task(run(companies(3), via=via, max_age=0))
    await until(lambda: len(cargo.ledger()) == 6)
    plain = await run(companies(3), via=via)
    refreshing.cancel()
    await asyncio.wait([refreshing])

    assert list(plain.rows()) == list(first.rows())


class Ratio(BaseModel):
    parts: int = Field(serialization_alias="Parts")

    @computed_field
    @property
    def share(self) -> float:
        return 1 / self.parts


async def test_an_alias_is_one_column_and_a_computed_field_spoils_only_its_row(run, cargo, via, tmp_path):
    cargo.configure(responder=lambda question: {"parts": int(question.prompt.split()[-1])})
    await run(companies(3), via=via, output_schema=Ratio, to=tmp_path / "out.csv", max_failure_rate=0.5)

    rows = read_csv(tmp_path / "out.csv")
    assert [row["cargo_status"] for row in rows] == ["invalid", "success", "success"]
    assert [name for name in rows[0] if "." in name] == ["cargo_answer.Parts", "cargo_answer.share"]


@pytest.mark.parametrize("whose", ["the job's", "the agent's"])
async def test_a_plain_model_works_under_a_strict_provider(run, cargo, via, whose):
    fit = create_model("Fit", segment=(str, ...), note=(str, "none"))
    cargo.add_agent("Typed", output={"type": "jsonSchema", "jsonSchema": fit.model_json_schema()})
    cargo.configure(
        quirks=Quirks.from_env(strict_schemas=True), responder=lambda q: {"segment": "a", "note": None}
    )
    options = {"output_schema": fit} if "job" in whose else {"agent": "Typed"}
    [row] = (await run(companies(1), via=via, **options)).rows()

    assert row["cargo_answer"] == ({"segment": "a", "note": "none"} if "job" in whose else {"segment": "a"})


async def test_a_field_that_cannot_be_closed_fails_at_the_first_record_and_is_named(run, cargo, via):
    loose = create_model("Loose", counts=(dict[str, int], ...))
    cargo.configure(quirks=Quirks.from_env(strict_schemas=True), latency=0.05)
    with pytest.raises(BatchError, match="'counts'"):
        await run(companies(100), via=via, output_schema=loose)
    assert len(cargo.ledger()) == 1

    cargo.configure(quirks=Quirks.from_env(strict_schemas=False))
    assert (await run(companies(100), via=via, output_schema=loose)).counts["success"] == 99


async def test_a_cancelled_run_counts_the_messages_whose_cost_it_never_read(stopped, cargo):
    cargo.configure(latency=60)

    async def is_cancelled(interrupted):
        return len(cargo.ledger()) == 3

    result = await stopped(companies(3), hooks=Hooks(is_cancelled=is_cancelled))
    assert (result.credits, result.unpriced) == (0, 3)


@pytest.mark.parametrize("is_copied", [False, True])
async def test_a_workbook_whose_sheet_was_renamed_keeps_its_answers_too(run, stopped, tmp_path, is_copied):
    await run(companies(3), to=(output := tmp_path / "out.xlsx"))
    book = openpyxl.load_workbook(output)
    book.active.title = "Monday"
    if is_copied:
        book.copy_worksheet(book.active)
    book.save(output)

    await stopped(companies(3), "was left as it was", to=output, job="new", max_credits=0)


async def test_failed_retries_keep_an_answer_that_a_looser_model_accepts(run, cargo, via):
    class Loose(BaseModel):
        reason: str

    class Picky(Loose):
        @field_validator("reason")
        @classmethod
        def refuse(cls, reason):
            raise ValueError("too short")

    options = {"via": via, "max_failure_rate": 1}
    cargo.configure(responder=lambda question: {"reason": "Paid for"})
    await run(companies(3), output_schema=Loose, **options)
    cargo.configure(responder=lambda question: Answer(error="Overloaded"))
    for _ in range(2):
        with contextlib.suppress(BatchError):
            await run(companies(3), output_schema=Picky, retry_failed=True, **options)
    result = await run(companies(3), output_schema=Loose, **options)

    assert len(cargo.ledger()) == 9
    assert [row["cargo_answer"] for row in result.rows()] == [{"reason": "Paid for"}] * 3
