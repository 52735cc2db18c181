"""The pipeline from a table and back. `make chaos` runs it with 5,000 rows."""

import os
import shutil
import subprocess
import uuid

import sqlalchemy as sa
from prefect.blocks.system import Secret

from cargo_prefect.emulator import default_answer
from flows.enrichment import enrichment
from tests.harness.processes import Process, python
from tests.pipelines.helpers import BLOCK, ROOT, after_the_gate
from tests.support import billed, wait_until

ROWS, EDITED = (5000, 50) if os.environ.get("CARGO_PREFECT_CHAOS") == "long" else (90, 6)
STEPS = ("Title: Lead", "Write a brief", "From: Lead")
PRICE = 0.01


def read(engine, columns="*"):
    with engine.connect() as connection:
        return connection.execute(sa.text(f"SELECT {columns} FROM leads ORDER BY id")).all()


def test_it_runs_on_its_example_database(cargo, cargo_emulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "blocks", "blocks")
    first, second = enrichment(credentials=BLOCK), enrichment(credentials=BLOCK)

    rows = read(sa.create_engine("sqlite:///output/enrichment.db", poolclass=sa.NullPool))
    assert len(rows) == 8
    assert all(row.intent and bool(row.brief) == bool(row.opener) == (row.intent == "buy") for row in rows)
    assert first.written == first.counts["success"] > 0
    assert (second.sent, second.written) == (0, 0)


def answer(question):
    """A lead wants to buy if its message says so. Each brief and opener quotes its prompt."""
    if question.prompt.startswith("Title: Lead"):
        return {
            "intent": "buy" if "quote" in question.prompt else "learn",
            "urgency": "low",
            "reason": "Said so.",
        }
    if question.prompt.startswith("Write a brief"):
        return default_answer("", question.schema) | {"brief": question.prompt}
    return question.prompt if question.prompt.startswith("From:") else None


def assert_right(engine):
    for row in read(engine):
        brief = f"Write a brief on {row.company}."
        opener = f"From: {row.title} at {row.company}\nMessage: {row.message}\nBrief: {brief}"
        expected = ("buy", brief, opener) if "quote" in row.message else ("learn", None, None)
        assert (row.intent, row.brief, row.opener) == expected


def test_killed_in_each_step_and_rerun_on_an_empty_disk(cargo, cargo_emulator, postgres, tmp_path):
    cargo_emulator.configure(responder=after_the_gate(answer), latency=0.05, credits_per_answer=PRICE)
    engine = sa.create_engine(postgres.replace("://", "+psycopg://"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE leads AS SELECT n AS id, 'Lead ' || n AS title, 'Firm ' || n AS company, "
            "(ARRAY['A quote?', 'Hello'])[1 + mod(n, 2)] AS message, NULL::text AS intent, "
            f"NULL::text AS brief, NULL::text AS opener FROM generate_series(1, {ROWS}) AS n"
        )
    Secret(value=postgres).save(block := f"leads-{uuid.uuid4().hex}")

    def paid(*steps):
        return [charge for charge in cargo_emulator.ledger() if charge.prompt.startswith(steps or STEPS)]

    def start(credits):
        cargo_emulator.advance(200)  # Past the lease of a run that was killed.
        call = f"enrichment({block!r}, credentials={BLOCK!r}, monthly_credits={credits})"
        env = os.environ | {
            "PREFECT_API_URL": os.environ["CARGO_PREFECT_TEST_PREFECT_URL"],
            "PYTHONPATH": str(ROOT),
        }
        env["CARGO_PREFECT_JOURNAL"] = str(tmp_path / f"{uuid.uuid4().hex}.db")
        command = [python("flow"), "-c", f"from flows.enrichment import enrichment; {call}"]
        return Process(command, env=env, stderr=subprocess.DEVNULL)

    too_little = round(1.9 * ROWS * PRICE, 2)
    for step in STEPS:
        with start(too_little) as process:
            wait_until(
                lambda step=step, run=process: len(paid(step)) >= ROWS // 15 or run.poll(),
                600,
                0.02 + ROWS / 20_000,
            )
            process.kill()
        assert 0 < len(paid(step)) < ROWS // (1 if step == STEPS[0] else 2), "it was not killed in this step"
    assert start(too_little).wait() != 0
    assert len(paid()) == round(too_little / PRICE)

    assert start(1000).wait() == 0
    assert len(paid()) == 2 * ROWS
    assert_right(engine)

    with engine.begin() as connection:
        connection.exec_driver_sql(f"UPDATE leads SET message = 'A quote, please' WHERE id <= {EDITED}")
    versions = read(engine, "xmin::text")
    assert start(1000).wait() == 0
    # Each is classified and written to again, and the half that had not wanted to buy is researched.
    assert len(paid()) == 2 * ROWS + EDITED * 5 // 2
    assert [old != new for old, new in zip(versions, read(engine, "xmin::text"), strict=True)] == [
        number < EDITED for number in range(ROWS)
    ]
    assert_right(engine)
    assert {count for prompt, count in billed(cargo_emulator).items() if prompt.startswith(STEPS)} == {1}
