"""What this format has stored on Cargo is read by every later release. Never regenerate these samples."""

from pathlib import Path

import pytest

from cargo_prefect import Budget, Packing
from cargo_prefect.batch.budget_files import BudgetFiles
from cargo_prefect.batch.names import BatchName, LeaseName, Names, PackName, Term
from cargo_prefect.doctor.chats import LONGEST_NAME
from tests.support import SCHEMA, billed, companies, once_each

FILES = Path(__file__).parent / "fixtures" / "files-v2"


@pytest.mark.anyio
async def test_a_jobs_checkpoints_and_its_budget_are_read_whole(run, client, cargo):
    """The job asked two rows by chat and one by server, and a fourth after an edit with `reuse`."""
    cargo.add_agent("Fixture", systemPrompt="Score it.", temperature=0, maxSteps=3, withReasoning=False)
    for file in FILES.glob("*/*/*"):
        path = f"cargo-prefect/{file.relative_to(FILES).as_posix()}"
        await client.upload_file(
            path, file.read_bytes(), content_type="application/octet-stream", index=False
        )
    options = {"prompt": "Rate {Company}", "output_schema": SCHEMA, "budget": Budget("month", credits=50)}
    result = await run(companies(5), agent="Fixture", **options)

    assert [row["cargo_answer"] for row in result.rows()][:4] == [{"score": n, "note": "é"} for n in range(4)]
    assert billed(cargo) == once_each([f"Rate {companies(5)[4]['Company']}"])
    assert result.job_credits == pytest.approx(0.022 + cargo.spent())
    entries = await BudgetFiles(client, "month").read()
    assert sum(entry.spent for entry in entries.values()) == pytest.approx(result.job_credits)


@pytest.mark.parametrize(
    ("words", "meaning"),
    [
        ("ab" * 16, b"\xab" * 16),
        (f"pack {'ab' * 16}{'cd' * 8} salt", PackName(b"\xab" * 16, b"\xcd" * 8, "salt")),
        (
            "chat scope settings generation ended",
            LeaseName("chat", "scope", "settings", "generation", "ended"),
        ),
        (
            "chat scope settings generation t10+60 way",
            LeaseName("chat", "scope", "settings", "generation", "t10+60", "way"),
        ),
        ("run-0 uuid 1", BatchName("run-0", "uuid", "1")),
    ],
)
def test_a_chats_name_keeps_its_meaning(words, meaning):
    assert Names("scores").parse(f"cargo-prefect 06517f12bb5f162f run {words}") == ("run", meaning)


@pytest.mark.parametrize(
    ("state", "term"), [("t10+60", Term(16, 60)), ("E10+1", Term(16, 1, is_reported=True, is_hidden=True))]
)
def test_a_leases_term_keeps_its_meaning(state, term):
    assert LeaseName("chat", "", "", "", state).term == term


@pytest.mark.anyio
async def test_no_name_is_longer_than_the_doctor_checks(run, client, via):
    await run(companies(4), via=via, output_schema=SCHEMA, pack=Packing(2, min_agreement=0), settle=9999)

    assert max(len(chat.name) for chat in await client.list_chats()) <= LONGEST_NAME
