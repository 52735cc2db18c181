import sqlite3
from contextlib import closing

from flows.enrichment import EXAMPLE_DATABASE, enrichment


def test_every_lead_gets_an_intent_and_only_buyers_get_a_brief_and_an_opener():
    enrichment()

    with closing(sqlite3.connect(EXAMPLE_DATABASE)) as database:
        leads = database.execute("SELECT intent, brief, opener FROM leads").fetchall()
    assert any(intent == "buy" for intent, _, _ in leads)
    for intent, brief, opener in leads:
        assert intent
        assert bool(brief) == bool(opener) == (intent == "buy")


def test_the_next_night_pays_for_nothing(cargo_emulator):
    enrichment()
    paid = cargo_emulator.ledger()

    enrichment()

    assert cargo_emulator.ledger() == paid
