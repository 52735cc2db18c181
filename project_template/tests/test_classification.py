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
    with LEADS.open("a") as file:
        file.write("Fernhill Ceramics,Head of Data,Please send a quote.\n")

    classification(str(LEADS))

    [charge] = cargo_emulator.ledger()[paid:]
    assert "Fernhill Ceramics" in charge.prompt
