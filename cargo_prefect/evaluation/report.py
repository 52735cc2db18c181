"""What an evaluation returns."""

from pydantic import BaseModel, Field

from cargo_prefect import markup
from cargo_prefect.evaluation import display
from cargo_prefect.evaluation.results import CandidateResult, Difference

_SAMPLE = 5


class EvaluationReport(BaseModel):
    """How some candidates did on the same labelled rows. `print` it for the tables and the chart.

    Attributes:
        job: The evaluation's name.
        agent_name: The agent that the candidates are variants of.
        labels: The columns that the answers were compared with.
        rows: How many rows each candidate was asked.
        unlabelled: Rows that were left out for having no label.
        repeated: Rows that were left out for repeating another's prompt and label.
        not_sampled: Labelled rows that `sample` left out.
        candidates: By name, those that have an outcome for every row.
        unfinished: By name, why each of the others has not.
        differences: The test of each pair of `candidates`.
        best: The name of the cheapest candidate that the tests cannot tell from the most accurate. None if
            any is unfinished.
        sent: Prompts that this call paid for.
        credits: What this call paid.
        earlier_credits: What the flow run had paid on the job before, as in an earlier try of this call.
        unpriced: Messages that `credits` leaves out, because Cargo did not say what they cost.
        seconds: How long the call took.
        output: The file of wrong rows, if one was written.
        notes: What else a reader of the figures must know.
    """

    job: str
    agent_name: str
    labels: list[str]
    rows: int
    unlabelled: int = 0
    repeated: int = 0
    not_sampled: int = 0
    candidates: dict[str, CandidateResult] = {}
    unfinished: dict[str, str] = {}
    differences: list[Difference] = Field(default=[], repr=False)
    best: str | None = None
    sent: int = 0
    credits: float = 0.0
    earlier_credits: float = 0.0
    unpriced: int = 0
    seconds: float = 0.0
    output: str | None = None
    notes: list[str] = Field(default=[], repr=False)

    def summary(self) -> str:
        """The verdict, the rows that it rests on, and what this call paid."""
        return " ".join(filter(None, (self.verdict(), self.basis())))

    def verdict(self) -> str:
        """Which candidate to choose, and what that may give up. Empty if any is unfinished."""
        if self.best is None:
            return ""
        best = self.candidates[self.best]
        if len(self.candidates) == 1:
            return f"{best.name} is {best.summary()}."
        top = max(self.candidates.values(), key=lambda each: each.right)
        doubt = (
            f" {top.name} got {markup.count(top.right - best.right, 'more row')} right, which could be "
            "chance; more rows would tell."
        )
        return f"Best: {best.name}, {best.summary()}.{doubt if top.right > best.right else ''}"

    def basis(self) -> str:
        """The rows that were asked and left out, and what this call paid."""
        reasons = {
            "with no label": self.unlabelled,
            "repeated": self.repeated,
            "not sampled": self.not_sampled,
        }
        left_out = ", ".join(f"{count:,} {why}" for why, count in reasons.items() if count)
        earlier = f", after {markup.cost(self.earlier_credits)} earlier in this flow run" * bool(
            self.earlier_credits
        )
        return (
            f"{markup.count(self.rows, 'row')}, labelled in {', '.join(map(repr, self.labels))}"
            f"{f' (left out: {left_out})' if left_out else ''}. "
            f"Sent {self.sent:,}, {markup.cost(self.credits, self.unpriced)}{earlier}."
        )

    def cheapest_first(self) -> list[CandidateResult]:
        """The candidates in the order of their cost, with those of unknown cost last."""
        return sorted(self.candidates.values(), key=lambda each: each.credits_per_row or float("inf"))

    def page(self, *, sample: int = _SAMPLE) -> str:
        """The whole report as HTML, for an artifact or a notebook.

        Args:
            sample: The most wrong rows to show. 0 leaves out every table that shows labels and answers.
        """
        return markup.page(*map(display.as_html, self._blocks(sample)))

    def text(self, *, sample: int = _SAMPLE) -> str:
        """The whole report, for a terminal or a log.

        Args:
            sample: As for `page`.
        """
        return "\n\n".join(filter(None, map(display.as_text, self._blocks(sample))))

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return self.page()

    def _blocks(self, sample: int) -> list[display.Block]:
        results = self.cheapest_first()
        return [
            self.verdict(),
            *(f"{name} is unfinished. {why}" for name, why in self.unfinished.items()),
            display.overview(results),
            display.chart(results),
            display.differences(self.differences),
            *((display.recall(results), display.confusions(results)) if sample else ()),
            display.mistakes(results[0], sample) if len(results) == 1 else "",
            self.basis() + self._about_output(),
            *self.notes,
        ]

    def _about_output(self) -> str:
        if not self.output:
            return ""
        if all(each.right == each.rows for each in self.candidates.values()):
            return f" No row was wrong, so {self.output} has none."
        return f" The wrong rows are in {self.output}."
