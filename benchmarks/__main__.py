"""`python -m benchmarks [CASE...]`. All the cases take about 80 minutes."""

import argparse
import io
import os
import platform
import subprocess
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import evaluation, interfaces, packing, tables, targets
from benchmarks.harness import PASS, Measure

CASES = {
    case.__name__: case
    for case in (
        targets.cpu,
        targets.latency,
        targets.slow,
        targets.limited,
        targets.server,
        targets.fresh,
        targets.killed,
        packing.credits,
        packing.packed,
        packing.packed_server,
        packing.spoilt,
        targets.ask,
        targets.apply,
        interfaces.ways,
        interfaces.formats,
        tables.tables,
        evaluation.accuracy,
        evaluation.evaluating,
        evaluation.correcting,
    )
}

_NEW_CASES = ("fresh", "killed", "credits", "packed", "packed_server", "spoilt", "tables")
_NEW_CASES += ("accuracy", "evaluating", "correcting")
"""The first release cannot do these, or only by chat and in many minutes."""
_FIGURES = {"seconds": "s", "cpu": "s of CPU", "requests": "requests", "peak_mb": "MB"}


def measures(case: str, code: Path) -> list[tuple[str, Measure]]:
    PASS.code, PASS.ours = code, []
    for line in CASES[case]():
        if PASS.with_baselines:
            print(f"  {line}", flush=True)
    return PASS.ours


def compare(case: str, now: list[tuple[str, Measure]], old_code: Path) -> None:
    """Measure the case again with an earlier version, and print each figure beside today's."""
    with_baselines, PASS.with_baselines = PASS.with_baselines, False
    for (name, new), (_, old) in zip(now, measures(case, old_code), strict=True):
        pairs = ((getattr(old, figure), getattr(new, figure), unit) for figure, unit in _FIGURES.items())
        shown = [f"{a:.4g} → {b:.4g} {unit}{' WORSE' * (b > 1.1 * a)}" for a, b, unit in pairs]
        print(f"  {name}: {', '.join(shown)}", flush=True)
    PASS.with_baselines = with_baselines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--against", metavar="COMMIT", help="Measure that commit's code too, case by case.")
    parser.add_argument("--no-baselines", action="store_true", help="With --against, compare only the two.")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"No such case: {', '.join(unknown)}.")
    software = f"Python {platform.python_version()}, Prefect {version('prefect')}"
    print(f"{os.cpu_count()} cores, {platform.machine()}, {software}")
    here, PASS.with_baselines = PASS.code, not options.no_baselines
    with tempfile.TemporaryDirectory() as folder:
        if options.against:
            archive = subprocess.check_output(["git", "archive", options.against, "cargo_prefect"], cwd=here)
            tarfile.open(fileobj=io.BytesIO(archive)).extractall(folder, filter="data")  # noqa: SIM115
        for case in options.cases or CASES:
            print(f"\n{case}: {CASES[case].__doc__}", flush=True)
            now = measures(case, here)
            if options.against and case not in _NEW_CASES:
                compare(case, now, Path(folder))


if __name__ == "__main__":
    main()
