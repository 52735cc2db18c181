"""Scoring each candidate's answers, and comparing the candidates."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean, median
from typing import Any, NamedTuple

from cargo_prefect.batch.labels import Field
from cargo_prefect.evaluation.labelled import Labelled, steps_of
from cargo_prefect.evaluation.options import Candidate
from cargo_prefect.evaluation.results import CandidateResult, Confusion, Difference, Mistake, Recall
from cargo_prefect.evaluation.statistics import RISK, holm_adjusted, interval, paired_p_value
from cargo_prefect.records.cells import Row, as_json

_CONFUSIONS, _MISTAKES = 20, 5


class Marked(NamedTuple):
    """One candidate's outcome for one row."""

    answers: dict[str, Any]
    """For each field that has a label. Empty if the row failed."""
    wrong: list[str]
    """The fields that it did not get right."""
    status: str
    error: str | None
    credits: float | None
    seconds: float | None
    message_rows: int


def mark(labelled: Labelled, number: int, answered: Iterable[Row]) -> list[Marked]:
    """Compare with its labels each row of the bulk run of the candidate at `number`."""
    fields, marked = labelled.fields[number], []
    for row, got in zip(labelled.rows, answered, strict=True):
        assert got["prompt"] == row.prompts[number]
        labels, status = row.labels[number], got["cargo_status"]
        answers = {path: _at(got["cargo_answer"], path) for path in labels} if status == "success" else {}
        wrong = [
            path
            for path, label in labels.items()
            if not answers or fields[path].comparable(answers[path]) != fields[path].comparable(label)
        ]
        marked.append(
            Marked(
                answers,
                wrong,
                status,
                got["cargo_error"],
                got["cargo_credits"],
                got["cargo_seconds"],
                got["cargo_rows"] or 1,
            )
        )
    return marked


def score(labelled: Labelled, number: int, candidate: Candidate, marked: Sequence[Marked]) -> CandidateResult:
    """Sum up the marked rows of the candidate at `number`."""
    right = sum(not each.wrong for each in marked)
    low, high = interval(right, len(marked))
    costs = [each.credits for each in marked if each.credits is not None]
    times = [each.seconds for each in marked if each.seconds is not None]
    spelling = _Spellings(labelled.fields[number])
    rows, recalled, confused = Counter[str](), Counter[str](), Counter[tuple[str, str]]()
    mistakes: list[Mistake] = []
    for row, its in zip(labelled.rows, marked, strict=True):
        if its.wrong and len(mistakes) < _MISTAKES:
            answered = spelling.of_fields(its.wrong, its.answers) if its.answers else None
            mistakes.append(Mistake(row.place, spelling.of_fields(its.wrong, row.labels[number]), answered))
        for path, value in row.labels[number].items():
            rows[label := spelling.of(path, value)] += 1
            recalled[label] += path not in its.wrong
            if its.answers and path in its.wrong:
                confused[label, spelling.of(path, its.answers[path])] += 1
    recall = {label: Recall(recalled[label], count) for label, count in rows.items()}
    return CandidateResult(
        name=candidate.name,
        model=candidate.model,
        pack=candidate.pack,
        rows_per_message=len(marked) / sum(1 / each.message_rows for each in marked),
        rows=len(marked),
        right=right,
        failed=sum(each.status != "success" for each in marked),
        accuracy=right / len(marked),
        low=low,
        high=high,
        # On the customer's own key Cargo reports 0, which must not pass for the cheapest.
        credits_per_row=round(fmean(costs), 12) if any(costs) else None,
        seconds=median(times) if times else None,
        recall=dict(sorted(recall.items(), key=lambda pair: (pair[1].share, -pair[1].rows, pair[0]))),
        confusions=[Confusion(*pair, count) for pair, count in confused.most_common(_CONFUSIONS)],
        mistakes=mistakes,
    )


def compare(are_right: Mapping[str, Sequence[bool]]) -> list[Difference]:
    """Test each pair of candidates, given whether each got each row right."""
    pairs = []
    for first, second in combinations(sorted(are_right, key=lambda name: -sum(are_right[name])), 2):
        outcomes = Counter(zip(are_right[first], are_right[second], strict=True))
        pairs.append((first, second, outcomes[True, False], outcomes[False, True]))
    p_values = holm_adjusted([paired_p_value(*pair[2:]) for pair in pairs])
    return [Difference(*pair, p, p <= RISK) for pair, p in zip(pairs, p_values, strict=True)]


def choose_best(results: Mapping[str, CandidateResult], differences: Sequence[Difference]) -> str:
    """The cheapest candidate that no test tells from the most accurate. One of unknown cost comes last."""
    most = max(result.right for result in results.values())
    beaten = {each.worse for each in differences if each.is_real and results[each.better].right == most}
    running = [result for name, result in results.items() if name not in beaten]
    return min(running, key=lambda each: (each.credits_per_row or float("inf"), -each.right)).name


def wrong_rows(labelled: Labelled, number: int, name: str, marked: Sequence[Marked]) -> Iterator[Row]:
    """The rows that the candidate at `number` got wrong, each with the columns of `wrong_columns`."""
    for row, its in zip(labelled.rows, marked, strict=True):
        if its.wrong:
            added = [name, its.status, *map(its.answers.get, labelled.label_columns), its.error]
            yield row.cells | dict(zip(_added_columns(labelled), added, strict=True))


def wrong_columns(labelled: Labelled) -> list[str]:
    return list(dict.fromkeys([*labelled.columns, *_added_columns(labelled)]))


def _added_columns(labelled: Labelled) -> list[str]:
    answers = (f"candidate_answer.{path}".rstrip(".") for path in labelled.label_columns)
    return ["candidate", "candidate_status", *answers, "candidate_error"]


class _Spellings:
    """Gives values that count as equal one spelling, the first that it meets."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = fields
        self._known: dict[tuple[str, Hashable], str] = {}

    def of(self, path: str, value: Any) -> str:
        if (key := (path, self._fields[path].comparable(value))) not in self._known:
            text = value if isinstance(value, str) else as_json(value)
            self._known[key] = f"{path}: {text}" if len(self._fields) > 1 else text
        return self._known[key]

    def of_fields(self, paths: Iterable[str], values: Mapping[str, Any]) -> str:
        return "; ".join(self.of(path, values[path]) for path in paths)


def _at(answer: Any, path: str) -> Any:
    for step in steps_of(path, answer if isinstance(answer, dict) else {}):
        answer = answer.get(step) if isinstance(answer, dict) else None
    return answer
