"""What a run's user is told of the audit."""

from collections.abc import Callable, Mapping

from pydantic import BaseModel, Field

from cargo_prefect.batch.packing.sizes import Sizes

_EXAMPLES, _EXAMPLE_CHARACTERS = 5, 500


class Disagreement(BaseModel):
    """A row whose packed answer differs from its single one."""

    prompt: str
    packed: str
    single: str


class Audit(BaseModel):
    """How well packed answers matched single ones, at the size that passed or else the last one tried.

    Attributes:
        size: Rows in each of the packs that were compared.
        passed: Whether packs of that size may be used.
        sample: Rows that were compared.
        agreement: The share of them whose two answers agree.
        bound: At 95% confidence, at least this share of all rows would agree.
        credits: What the job's audit cost over all sizes: its single answers, and the packs that were
            dropped.
        disagreements: A few rows whose answers differ, each with its `prompt`, `packed` and `single`.
    """

    size: int
    passed: bool
    sample: int
    agreement: float
    bound: float
    credits: float
    disagreements: list[Disagreement] = Field(default=[], repr=False)

    def summary(self) -> str:
        if not self.sample:
            return f"Packs of {self.size} gave the audit no answers to compare."
        return (
            f"The audit {'passed' if self.passed else 'did not pass'} packs of {self.size}: "
            f"{self.agreement:.1%} of {self.sample:,} rows agreed with their single answers "
            f"(at least {self.bound:.1%}, at 95% confidence)."
        )


def describe(sizes: Sizes, prompts_of: Callable[[set[bytes]], Mapping[bytes, str]]) -> Audit | None:
    """The audit that a run goes by. `prompts_of` gives those of some keys' prompts that the input has."""
    if (verdict := sizes.shown) is None:
        return None
    prompts = prompts_of({bytes.fromhex(pair.key) for pair in verdict.disagreements})
    examples = [
        Disagreement(
            prompt=_printable(prompt), packed=_printable(packed), single=_printable(single or "No answer")
        )
        for key, packed, single in verdict.disagreements
        if (prompt := prompts.get(bytes.fromhex(key))) is not None
    ]
    costs = (
        v.findings.sample_credits + v.findings.wave_credits * (not v.passed) for v in sizes.verdicts.values()
    )
    return Audit(
        size=verdict.size_shown,
        passed=verdict.passed,
        sample=verdict.sample,
        agreement=1 - len(verdict.disagreements) / verdict.sample if verdict.sample else 0.0,
        bound=verdict.bound,
        credits=round(sum(costs), 9),
        disagreements=examples[:_EXAMPLES],
    )


def _printable(text: str) -> str:
    """Short, and without lone surrogates, which a stored result could not hold."""
    return text[:_EXAMPLE_CHARACTERS].encode(errors="replace").decode()
