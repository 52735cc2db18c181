"""Checking a contender's result, and the lines of a report."""

from typing import Any

from benchmarks.harness import Bench, Contender, Measure


def run(on: Bench, count: int, contender: Contender, *arguments: Any, **options: Any) -> Measure:
    measure = on.measure(contender, *arguments, **options)
    if measure.value != count:
        raise RuntimeError(f"{contender.__name__} answered {measure.value} of {count} records.")
    return measure


def line(name: str, count: int, measure: Measure) -> str:
    return (
        f"{name:<22}{measure.seconds:8.1f} s{count / measure.seconds:8,.0f} records/s"
        f"{1000 * measure.cpu / count:8.3f} ms CPU a record{measure.requests:9,} requests"
        f"{measure.peak_mb:6.0f} MB, emulator {measure.emulator_busy:.0%} busy"
    )


def verdict(what: str, value: float, limit: float, *, at_least: bool = False) -> str:
    met = value >= limit if at_least else value <= limit
    return (
        f"{'met   ' if met else 'MISSED'} {what}: {value:.4g} (target {'≥' if at_least else '≤'} {limit:g})"
    )
