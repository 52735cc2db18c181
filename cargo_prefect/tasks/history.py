"""A job that asks afresh on every flow run, and what changed between its runs."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC
from itertools import zip_longest
from typing import Any

from prefect import get_run_logger
from prefect.client.schemas.objects import FlowRun

from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.markup import first_rows, paragraph, readable, sample_size
from cargo_prefect.records import Prompt, Source
from cargo_prefect.reporting.artifacts import Artifact
from cargo_prefect.reporting.events import emit
from cargo_prefect.tasks.folders import ResultsFolder
from cargo_prefect.tasks.runs import local_attempts, read_parents

_COLUMNS = ("key", "change", "field", "before", "after")
_KINDS = ("changed", "new", "removed", "unanswered")
_ANSWERS, _CHANGES = ".jsonl", ".changes.csv"


class RunHistory:
    """A folder with two files for each flow run: its answers, and what changed.

    Both are named for the root run's scheduled time and id. A retry keeps those, so it resumes the same job,
    replaces its own files and never takes them for the last run's.

    ```python
    history = RunHistory("briefs", "research")
    run_batch(cargo, agent, path, prompt="Research {Domain}", job=history.job, to=history.output)
    history.report_changes(key="{Domain}", fields=["stage"])
    ```

    Args:
        folder: A path or URL that outlasts the run.
        name: Starts the names of the jobs and files. Runs with one name are compared.
    """

    def __init__(self, folder: str | os.PathLike[str], name: str) -> None:
        flows = [attempt.run for attempt in local_attempts() if isinstance(attempt.run, FlowRun)]
        if not flows:
            raise InputError("A RunHistory belongs to a flow run. Make it inside a flow.")
        run = [flows[-1], *(parent.run for parent in read_parents(flows[-1]))][-1]
        assert run.expected_start_time
        self._folder, self._name = ResultsFolder(folder), name
        self.job = f"{name}.{run.expected_start_time.astimezone(UTC):%Y-%m-%dT%H%M%S.%f}.{run.id.hex[:8]}"
        self.output = self._folder / f"{self.job}{_ANSWERS}"

    def report_changes(
        self, *, key: str, fields: Sequence[str], column_prefix: str = "cargo_"
    ) -> list[dict[str, Any]]:
        """Compare each answer with the last one for the same key, and write and show what changed.

        Args:
            key: A template like a prompt, such as `"{Domain}"`, that tells the rows apart.
            fields: The answer's fields to compare. Leave prose out, since it differs every time. The order
                of a list does not count.
            column_prefix: As it was given to `run_batch`.

        Returns:
            One dict for each change, with `key`, `change`, `field`, `before` and `after`.
        """

        def read(job: str) -> dict[str, Any]:
            return _answers(self._folder / f"{job}{_ANSWERS}", Prompt(key), column_prefix)

        now, earlier = read(self.job), self._earlier_jobs()
        known = {field for answer in now.values() for field in answer or ()}
        for field in fields if known else ():
            if field not in known:
                raise InputError(f"No answer has the field {field!r}.{near_matches(field, known)}")
        before = read(earlier[0]) if earlier else {}
        for job in earlier[1:]:  # A row that failed last time is compared with its last good answer.
            if not (failed := [name for name, answer in before.items() if answer is None and now.get(name)]):
                break
            older = read(job)
            before |= {name: older.get(name) for name in failed}
        changes = list(_compare(before, now, fields))
        file = self._folder.write(f"{self.job}{_CHANGES}", _COLUMNS, [*changes])
        self._show(changes, earlier[0] if earlier else None, file)
        return changes

    def _earlier_jobs(self) -> list[str]:
        """The jobs of earlier flow runs, newest first.

        A run that never reported is passed over, or what it found would go unreported.
        """
        names = set(self._folder.names())
        jobs = (name.removesuffix(_CHANGES) for name in names if name.endswith(_CHANGES))
        ours = (job for job in jobs if job.rsplit(".", 3)[0] == self._name and f"{job}{_ANSWERS}" in names)
        return sorted((job for job in ours if job < self.job), reverse=True)

    def _show(self, changes: list[dict[str, Any]], since: str | None, file: str) -> None:
        rows = Counter(change for _, change in {(row["key"], row["change"]) for row in changes})
        counts = {change: rows[change] for change in _KINDS}
        when = f"Since {since.rsplit('.', 3)[1][:10]}" if since else "First run"
        headline = (
            f"{when}: {', '.join(f'{n:,} {change}' for change, n in counts.items() if n) or 'no changes'}."
        )
        get_run_logger().info("%s Wrote %s.", headline, file)
        emit("changes.reported", "history", self._name, job=self.job, since=since, **counts)

        def render() -> tuple[str, str]:
            most = 5 * sample_size()
            cells = [list(map(readable, row.values())) for row in _every_kind_first(changes, most)]
            shown = first_rows([name.capitalize() for name in _COLUMNS], cells, most, file)
            return headline, shown or paragraph(headline)

        Artifact(self._name, "changes").show(render)


def _every_kind_first(changes: list[dict[str, Any]], most: int) -> list[dict[str, Any]]:
    """The changes, led by `most` that are taken from each kind in turn, so that no kind is crowded out."""
    by_kind = ([row for row in changes if row["change"] == kind] for kind in _KINDS)
    in_turn = [row for turn in zip_longest(*by_kind) for row in turn if row]
    return sorted(in_turn[:most], key=lambda row: _KINDS.index(row["change"])) + in_turn[most:]


def _answers(path: str, key: Prompt, prefix: str) -> dict[str, Any]:
    """Each key's first good answer, or None if it has none."""
    answers: dict[str, Any] = {}
    for _, row in Source(path):
        if answers.get(name := key.render(row)) is None:
            answer = row[f"{prefix}answer"]
            answer = answer if isinstance(answer, dict) else {"answer": answer}
            answers[name] = answer if row[f"{prefix}status"] == "success" else None
    return answers


def _compare(
    before: Mapping[str, Any], now: Mapping[str, Any], fields: Sequence[str]
) -> Iterator[dict[str, Any]]:
    def row(*cells: Any) -> dict[str, Any]:
        return dict.fromkeys(_COLUMNS) | dict(zip(_COLUMNS, cells, strict=False))

    for key, answer in now.items():
        if answer is None:
            yield row(key, "unanswered")
        elif (old := before.get(key)) is None:
            yield row(key, "new")
        else:
            for field in fields:
                if not _same(old.get(field), answer.get(field)):
                    yield row(key, "changed", field, old.get(field), answer.get(field))
    yield from (row(key, "removed") for key in before if key not in now)


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return all(item in new for item in old) and all(item in old for item in new)
    return bool(old == new)
