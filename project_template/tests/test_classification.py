"""These tests classify the sample leads. If you change the prompt's columns, give that file the same ones."""

import csv
from pathlib import Path

from flows.classification import classification

LEADS = Path("flows/examples/leads.csv")


def test_every_lead_is_classified():
    result = classification(str(LEADS))

    with open("output/classification/classified.csv", encoding="utf-8-sig", newline="") as file:
        statuses = [row["cargo_status"] for row in csv.DictReader(file)]
    assert set(statuses) == {"success"}
    assert len(statuses) == result.total


def test_the_next_night_pays_only_for_a_new_lead(cargo_emulator):
    classification(str(LEADS))
    paid = len(cargo_emulator.ledger())
    with LEADS.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.reader(file) if row]
    with LEADS.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([*rows, [f"{cell} (new today)" for cell in rows[1]]])

    classification(str(LEADS))

    [charge] = cargo_emulator.ledger()[paid:]
    assert "(new today)" in charge.prompt
