"""What a run's user is told of the audit."""

from collections.abc import Mapping

from pydantic import BaseModel, Field

from cargo_prefect.batch.packing.sizes import Sizes


class Disagreement(BaseModel):
    """A row whose packed answer differs from its single one."""

    prompt: str
    packed: str
    single: str


class Audit(BaseModel):
    """How well packed answers matched single ones, at the size that passed or else the last one tried."""

    size: int
    """Rows in each of the packs that were compared."""
    passed: bool
    sample: int
    """Rows that were compared."""
    agreement: float
    """The share of them whose two answers agree."""
    bound: float
    """At 95% confidence, at least this share of all rows would agree."""
    credits: float
    """What the job's audit cost over all sizes: its single answers, and the packs that were dropped."""
    disagreements: list[Disagreement] = Field(default=[], repr=False)
    """A few examples."""

    def summary(self) -> str:
        if not self.sample:
            return f"The audit refused packs of {self.size}, which gave no answers to compare."
        return (
            f"The audit {'passed' if self.passed else 'refused'} packs of {self.size}: "
            f"{self.agreement:.1%} of {self.sample:,} rows agreed with their single answers "
            f"(at least {self.bound:.1%}, at 95% confidence)."
        )


def describe(sizes: Sizes, prompts: Mapping[bytes, str]) -> Audit | None:
    """The audit that a run goes by. `prompts` are those of its disagreements that the input has."""
    if (verdict := sizes.shown) is None:
        return None
    return Audit(
        size=verdict.size,
        passed=verdict is sizes.best,
        sample=verdict.sample,
        agreement=verdict.agreed / verdict.sample if verdict.sample else 0.0,
        bound=verdict.bound,
        credits=round(sum({each.size: each.credits for each in sizes.verdicts}.values()), 9),
        disagreements=[
            Disagreement(prompt=_printable(prompt), packed=_printable(packed), single=_printable(single))
            for key, packed, single in verdict.disagreements
            if (prompt := prompts.get(bytes.fromhex(key))) is not None
        ],
    )


def _printable(text: str) -> str:
    """Without lone surrogates, which a stored result could not hold."""
    return text.encode(errors="replace").decode()
