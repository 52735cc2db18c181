"""The tables and the chart of an evaluation's report, for a terminal and as HTML."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

lazy import rich.box
lazy import rich.console
lazy import rich.table

from cargo_prefect import markup
from cargo_prefect.evaluation.results import CandidateResult, Difference

_LABELS, _CONFUSIONS_EACH = 10, 5
_CHART_WIDTH, _NAME_WIDTH, _TERMINAL_WIDTH = 48, 20, 120


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


class Chart(NamedTuple):
    title: str
    lines: list[str]


Block = str | Table | Chart


def overview(results: Sequence[CandidateResult]) -> Table:
    columns = [
        "Candidate",
        "Model",
        "Accuracy",
        "95% interval",
        "Failed",
        "Credits for 1,000 rows",
        "Latency",
    ]
    rows = [
        [
            each.name,
            (each.model or "") + (f", packs of {each.pack}" if each.pack else ""),
            f"{each.accuracy:.1%}",
            f"{each.low:.1%} to {each.high:.1%}",
            f"{each.failed:,}",
            _cost(each),
            "unknown" if each.seconds is None else markup.duration(each.seconds),
        ]
        for each in results
    ]
    return Table("Candidates", columns, rows)


def chart(results: Sequence[CandidateResult]) -> Chart:
    """Each candidate's accuracy and interval on a line of its own, in the order given."""
    title = "Accuracy against credits for 1,000 rows"
    if len(results) < 2:
        return Chart(title, [])
    start = math.floor(20 * min(each.low for each in results)) / 20
    end = math.ceil(20 * max(each.high for each in results)) / 20

    def column(share: float) -> int:
        return round((share - start) / (end - start) * _CHART_WIDTH)

    margin, lines = max(len(_cost(each)) for each in results), []
    for each in results:
        low, high = column(each.low), column(each.high)
        bar = [" "] * low + ["-"] * (high - low + 1)
        bar[low], bar[high], bar[column(each.accuracy)] = "[", "]", "o"
        lines.append(f"{_cost(each):>{margin}} |{''.join(bar)} {markup.plain(each.name, _NAME_WIDTH)}")
    half = _CHART_WIDTH // 2
    ticks = "".join(f"{100 * share:.3g}%".ljust(half) for share in (start, (start + end) / 2, end))
    axis = ("+" + "-" * (half - 1)) * 2 + "+"
    return Chart(title, [*lines, f"{'':{margin}}  {axis}", f"{'':{margin}}  {ticks.rstrip()}"])


def differences(tests: Sequence[Difference]) -> Table:
    rows = [
        [
            f"{each.better} / {each.worse}",
            f"{each.only_better:,} / {each.only_worse:,}",
            "under 0.001" if each.p_value < 0.001 else f"{each.p_value:.3f}",
            f"{each.better} is better" if each.is_real else "Could be chance",
        ]
        for each in tests
    ]
    return Table("Differences", ["Pair", "Rows that only it got right", "p", "Verdict"], rows)


def recall(results: Sequence[CandidateResult]) -> Table:
    """The labels on which the candidates did worst."""
    every = list(dict.fromkeys(label for each in results for label in each.recall))
    found = {label: [each.recall.get(label) for each in results] for label in every}
    every.sort(key=lambda label: min(its.share for its in found[label] if its))
    rows = [
        [label, f"{max(its.rows for its in found[label] if its):,}"]
        + [f"{its.share:.0%}" if its else "" for its in found[label]]
        for label in every[:_LABELS]
    ]
    which = f", the lowest {_LABELS} of {len(every):,}" if len(every) > _LABELS else ""
    return Table(f"Recall by label{which}", ["Label", "Rows", *(each.name for each in results)], rows)


def confusions(results: Sequence[CandidateResult]) -> Table:
    rows = [
        [each.name, confusion.expected, confusion.answered, f"{confusion.rows:,}"]
        for each in results
        for confusion in each.confusions[:_CONFUSIONS_EACH]
    ]
    return Table("Commonest confusions", ["Candidate", "Label", "Answer", "Rows"], rows)


def mistakes(result: CandidateResult, most: int) -> Table:
    rows = [
        [each.place, each.expected, "No valid answer" if each.answered is None else each.answered]
        for each in result.mistakes[:most]
    ]
    wrong = result.rows - result.right
    which = f", the first {len(rows)} of {wrong:,}" if wrong > len(rows) else ""
    return Table(f"Wrong rows{which}", ["Place", "Label", "Answer"], rows)


def as_html(block: Block) -> str:
    if isinstance(block, Table):
        return markup.section(block.title, markup.table(block.columns, block.rows))
    if isinstance(block, Chart):
        return markup.section(block.title, markup.listing("\n".join(block.lines))) if block.lines else ""
    return block and markup.paragraph(block)


def as_text(block: Block) -> str:
    if isinstance(block, Table):
        return f"{block.title}\n{_table_text(block)}" if block.rows else ""
    if isinstance(block, Chart):
        return "\n".join([block.title, *block.lines]) if block.lines else ""
    return markup.plain(block, 1000)


def _table_text(table: Table) -> str:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        drawn.add_column(markup.plain(column), overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(markup.plain, row))
    text = io.StringIO()
    # Labels and answers are other people's text, which must not be read as styles or emoji.
    rich.console.Console(
        file=text, width=_TERMINAL_WIDTH, color_system=None, force_jupyter=False, markup=False, emoji=False
    ).print(drawn)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def _cost(result: CandidateResult) -> str:
    return markup.credits(result.credits_per_row and 1000 * result.credits_per_row)
