from collections import Counter

import pytest

from cargo_prefect import Packing
from cargo_prefect.emulator import default_answer
from tests.support import prompts

LABELS = {
    "type": "object",
    "properties": {"label": {"enum": list("abcdefgh")}, "about": {"type": "string", "maxLength": 100}},
    "required": ["label", "about"],
}
AUDITED = Packing(10, min_agreement=0.5)
"""Its first wave is 7 packs, and 100 rows are enough for it."""


def right_answer(prompt):
    """It quotes its prompt, so that an answer on the wrong row shows."""
    return {"label": default_answer(prompt, LABELS)["label"], "about": prompt[:100]}


def label_it(question):
    return right_answer(question.prompt)


def erring_above(size):
    """A model that is right alone and in packs of up to `size`, and always wrong in larger ones."""

    def responder(question):
        answer = right_answer(question.prompt)
        wrong = "b" if answer["label"] == "a" else "a"
        return answer | {"label": wrong} if question.pack_size > size else answer

    return responder


def asks(cargo):
    """How often each row was paid for."""
    return Counter(prompt for charge in cargo.ledger() for prompt in charge.prompts)


def sizes(cargo):
    return [len(charge.prompts) for charge in cargo.ledger()]


def assert_right_and_accounted_for(result, cargo, count):
    """Each row has its own answer, each second ask is reported, and the rows' credits are the bill."""
    rows = list(result.rows())
    assert [row["cargo_answer"] for row in rows] == [right_answer(prompt) for prompt in prompts(count)]
    assert asks(cargo).total() == count + result.asked_again
    assert sum(row["cargo_credits"] for row in rows) == pytest.approx(cargo.spent())
