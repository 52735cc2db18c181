"""How each candidate did, and how two of them differ."""

from typing import NamedTuple

from pydantic import BaseModel, Field

from cargo_prefect import markup


class Recall(NamedTuple):
    """How a candidate did on the rows of one label.

    Attributes:
        right: Those for which it gave that label.
        rows: All of them.
    """

    right: int
    rows: int

    @property
    def share(self) -> float:
        return self.right / self.rows


class Confusion(NamedTuple):
    """One kind of wrong answer.

    Attributes:
        expected: The label.
        answered: What the candidate said.
        rows: How often.
    """

    expected: str
    answered: str
    rows: int


class Mistake(NamedTuple):
    """One row that a candidate got wrong.

    Attributes:
        place: Where the row is, such as `line 3 of labelled.csv`.
        expected: The labels that it missed.
        answered: What it said instead. None if it gave no valid answer.
    """

    place: str
    expected: str
    answered: str | None


class Difference(NamedTuple):
    """The paired test of two candidates.

    Attributes:
        better: The one that got more rows right, or as many.
        worse: The other.
        only_better: The rows that only the first got right.
        only_worse: The rows that only the other got right.
        p_value: Of McNemar's exact test, raised by Holm's method to allow for the other pairs.
        is_real: Whether that is 0.05 or less.
    """

    better: str
    worse: str
    only_better: int
    only_worse: int
    p_value: float
    is_real: bool


class CandidateResult(BaseModel):
    """How one candidate did.

    Attributes:
        name: Its key in `candidates`.
        model: Its language model.
        pack: The most rows in one of its messages. None if they went alone.
        rows_per_message: How many they held on average.
        rows: How many it was asked.
        right: Those on which it matched every label.
        failed: Those for which it gave no valid answer. They count as wrong.
        accuracy: The share that were right.
        low: The lower end of the exact 95% interval of that.
        high: Its upper end.
        credits_per_row: What its answers cost on average, in whichever run they were paid for. None if
            Cargo does not say, as for a connector with your own key.
        seconds: The median time that Cargo took to answer one of its messages.
        recall: By label, the lowest first. With several fields, a label reads like `tier: A`.
        confusions: Its 20 commonest kinds of wrong answer.
        mistakes: The first 5 rows that it got wrong.
    """

    name: str
    model: str | None
    pack: int | None
    rows_per_message: float
    rows: int
    right: int
    failed: int
    accuracy: float
    low: float
    high: float
    credits_per_row: float | None
    seconds: float | None
    recall: dict[str, Recall] = Field(repr=False)
    confusions: list[Confusion] = Field(repr=False)
    mistakes: list[Mistake] = Field(default=[], repr=False)

    def summary(self) -> str:
        """Its accuracy and its price, as a phrase."""
        per_row = self.credits_per_row
        cost = (
            "at an unknown cost"
            if per_row is None
            else f"at {markup.credits(1000 * per_row)} credits for 1,000 rows"
        )
        return f"{self.accuracy:.1%} right ({self.low:.1%} to {self.high:.1%}), {cost}"
