"""What rows would cost in packs, projected from what a sample of them cost alone."""

import math
from typing import NamedTuple

from cargo_prefect.chat.pack import ANSWER_CHARACTERS, INSTRUCTION, ITEM_CHARACTERS

_CHARACTERS_PER_TOKEN = 4
_PACKAGE_TOKENS = 1000


class SingleRow(NamedTuple):
    """The average row of a sample that was asked alone. Lengths are in characters."""

    credits: float
    fee: float
    """The part of `credits` that is charged for each message, whatever its length."""
    system_prompt: int
    prompt: float
    answer: float


def packed_price(row: SingleRow, size: int, model_price: float) -> float:
    """A row's share of a pack's credits. `model_price` is for 1,000 tokens.

    What the sample cost beyond its text, such as its searches, is taken to be spent again on each row.
    """
    alone = (row.system_prompt + row.prompt + row.answer) / _CHARACTERS_PER_TOKEN / _PACKAGE_TOKENS
    each = row.prompt + ITEM_CHARACTERS + row.answer + ANSWER_CHARACTERS
    packed = (row.system_prompt + len(INSTRUCTION) + size * each) / _CHARACTERS_PER_TOKEN / _PACKAGE_TOKENS
    billed = row.credits - row.fee
    if billed >= 0.99 * model_price:  # Less than one package shows that tokens are billed exactly.
        alone, packed = math.ceil(alone), math.ceil(packed)
    beyond_text = max(0.0, billed - alone * model_price)
    return beyond_text + (packed * model_price + row.fee) / size
