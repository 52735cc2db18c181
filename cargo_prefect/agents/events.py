"""What an apply reports as it goes. Each event reads well as text, and none holds a secret."""

import inspect
from collections.abc import Callable
from functools import partial
from textwrap import indent

from pydantic import BaseModel

from cargo_prefect.agents.diff import Change
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.lock import OnWait
from cargo_prefect.evaluation.report import EvaluationReport
from cargo_prefect.markup import count, sample_size


class Plan(BaseModel):
    """What applying a spec would change. Print it to read it.

    Attributes:
        agent_name: The agent's name.
        agent_uuid: Its uuid, or None if it would be created.
        changes: Each difference from the deployed agent.
        deploys: Whether a new release would be made. A new name or icon needs none.
        conflicts: Unfinished edits in the draft, which stop the deploy unless it is forced.
        model: The model that would answer.
        price: That model's credits for 1,000 tokens.
        gate_cases: How many paid test cases would run first.
        gate_rows: How many paid rows of a labelled table would be asked first.
        notes: Warnings, such as for a deprecated model.
    """

    agent_name: str
    agent_uuid: str | None = None
    changes: list[Change] = []
    deploys: bool = False
    conflicts: list[Change] = []
    model: str | None = None
    price: float | None = None
    gate_cases: int = 0
    gate_rows: int = 0
    notes: list[str] = []

    @property
    def has_changes(self) -> bool:
        return self.deploys or bool(self.changes)

    def __str__(self) -> str:
        if not self.has_changes:
            verdict = "no changes"
        elif self.agent_uuid is None:
            verdict = "create and deploy"
        else:
            verdict = "deploy a new release" if self.deploys else "update, with no new release"
        lines = [
            f"Agent {self.agent_name!r}: {verdict}.",
            *(indent(str(each), "  ") for each in self.changes),
        ]
        if self.model:
            price = (
                "has no listed price"
                if self.price is None
                else f"costs {self.price:g} credits per 1,000 tokens"
            )
            lines.append(f"{self.model} {price}.")
        if self.gate_cases:
            lines.append(f"The gate runs {self.gate_cases} paid case{'s' * (self.gate_cases > 1)} first.")
        if self.gate_rows:
            lines.append(
                f"The gate asks {count(self.gate_rows, 'labelled row')} first, paying for any new ones."
            )
        if self.conflicts:
            lines.append("The draft has unfinished edits, which stop the deploy unless it is forced:")
            lines += (indent(str(each), "  ") for each in self.conflicts)
        return "\n".join(lines + self.notes)


class CaseResult(BaseModel):
    """How a candidate release did on one case of its gate.

    Attributes:
        name: The case's name.
        failure: Why it failed, or None if it passed.
        answer: What the agent wrote.
        credits: What it cost, or None if Cargo does not say.
    """

    name: str
    failure: str | None = None
    answer: str = ""
    credits: float | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None

    def __str__(self) -> str:
        cost = "cost unknown" if self.credits is None else f"{self.credits:.4g} credits"
        return f"pass  {self.name} ({cost})" if self.passed else f"FAIL  {self.name} ({cost}): {self.failure}"


class GateReport(BaseModel):
    """How a candidate release did on its gate.

    Attributes:
        agent_name: The agent's name.
        cases: Each case's outcome.
        pass_rate: The share of them that had to pass.
        evaluation: How it did on the labelled table. None if there is none, or if the cases failed first.
        min_accuracy: The share of that table's rows that had to be right.
    """

    agent_name: str
    cases: list[CaseResult]
    pass_rate: float
    evaluation: EvaluationReport | None = None
    min_accuracy: float = 1.0

    @property
    def accuracy(self) -> float | None:
        """On the labelled table, if that was asked."""
        return next(iter(self.evaluation.candidates.values())).accuracy if self.evaluation else None

    @property
    def passed(self) -> bool:
        passed = sum(case.passed for case in self.cases) / len(self.cases) if self.cases else 1.0
        return passed >= self.pass_rate and (self.accuracy is None or self.accuracy >= self.min_accuracy)

    @property
    def credits(self) -> float:
        """What the cases cost, and what this apply paid for the table."""
        return sum(case.credits or 0 for case in self.cases) + (
            self.evaluation.credits if self.evaluation else 0
        )

    def scores(self) -> str:
        """How many cases and rows were right, and how many had to be."""
        passed = sum(case.passed for case in self.cases)
        parts = [f"{passed} of {len(self.cases)} cases passed ({self.pass_rate:.0%} needed)"] * bool(
            self.cases
        )
        parts += (
            f"{each.right:,} of {each.rows:,} labelled rows were right ({100 * self.min_accuracy:g}% needed)"
            for each in (self.evaluation.candidates.values() if self.evaluation else ())
        )
        return " and ".join(parts)

    def __str__(self) -> str:
        verdict = "passed" if self.passed else "failed"
        head = (
            f"Agent {self.agent_name!r} {verdict} its gate: {self.scores()}, for {self.credits:.4g} credits."
        )
        table = ""
        if self.evaluation and not self.passed:
            table = f"\n\n{self.evaluation.text(sample=sample_size())}"  # A task logs this to Prefect.
        notes = self.evaluation.notes if self.evaluation and self.passed else []
        return "\n  ".join([head, *map(str, self.cases), *notes]) + table


class Deployed(BaseModel):
    """A new release is live.

    Attributes:
        agent: The agent, with that release.
        changes: How it differs from the one before.
        rolled_back_to: The version that it restores, if it is a rollback.
    """

    agent: Agent
    changes: list[Change]
    rolled_back_to: str | None = None

    def __str__(self) -> str:
        release = self.agent.live_release()
        source = f", restoring {self.rolled_back_to}" if self.rolled_back_to else ""
        return f"Deployed release {release.version or release.uuid} of agent {self.agent.name!r}{source}."


class Notice(BaseModel):
    """Something that the user should know, and that stops nothing.

    Attributes:
        text: What to tell them.
    """

    text: str

    def __str__(self) -> str:
        return self.text


Event = Plan | GateReport | Deployed | Notice
OnEvent = Callable[[Event], object]
"""May be a coroutine function."""


async def emit(on_event: OnEvent | None, event: Event) -> None:
    if on_event and inspect.isawaitable(result := on_event(event)):
        await result


def waiting_notice(on_event: OnEvent | None, agent_name: str) -> OnWait:
    """What to report when another run has the agent's lock."""
    text = f"Another run is changing agent {agent_name!r}. Waiting until it ends, or has gone silent."
    return partial(emit, on_event, Notice(text=text))
