"""SQL tables and Arrow streams, against the same job on CSV files."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from benchmarks import ours
from benchmarks.data import records, write_input
from benchmarks.harness import Bench, bench

# Read on import, since `bench()` clears the CARGO_ variables.
POSTGRES = os.environ.get("CARGO_PREFECT_TEST_POSTGRES")
SIZES = (7, 100_000)
TARGET_ROWS, TARGET_MB, TARGET_RATIO = 1_000_000, 300, 2

_ANSWERS = {"segment": "cargo_answer.segment", "score": "cargo_answer.score"}
_INPUTS = ("Company", "Website", "Industry", "Employees")


@contextlib.contextmanager
def rerun(way: str, url: str = "") -> Iterator[Callable[[], int]]:
    """The finished job once more, with its rows from and to other places."""
    from cargo_prefect.records import Query, Table

    source: Any = Table(url, "leads", key="id", columns=_ANSWERS)
    to: Any = source
    if way == "query to a results table":
        source, to = Query(url, "SELECT * FROM leads"), Table(url, "results", key="id")
    elif way == "Arrow stream to CSV":
        from pyarrow import csv

        source, to = csv.open_csv("in.csv"), "out.csv"
    with ours.batch(source, to=to, via="server") as work:
        yield work


def tables(sizes: tuple[int, ...] = (*SIZES, TARGET_ROWS)) -> Iterator[str]:
    """Rerun of a finished job from and to each database. Target: within 300 MB and twice the time on CSV"""
    if not POSTGRES:
        yield "CARGO_PREFECT_TEST_POSTGRES is not set, so PostgreSQL and the target are left out."
    for count in sizes:
        if POSTGRES or count != TARGET_ROWS:
            with bench() as on, contextlib.ExitStack() as stack:
                urls = {"PostgreSQL": stack.enter_context(_postgres(POSTGRES))} if POSTGRES else {}
                if count != TARGET_ROWS:
                    urls["SQLite"] = f"sqlite:///{on.folder}/leads.db"
                    urls["DuckDB"] = f"duckdb:///{on.folder}/leads.duckdb"
                yield from _compare(on, count, urls)


def _compare(on: Bench, count: int, urls: dict[str, str]) -> Iterator[str]:
    write_input(on.folder / "in.csv", count)
    on.measure(ours.batch, via="server")
    files = on.measure(ours.batch, via="server")

    def line(label: str, measure: Any, has_target: bool = False) -> str:
        if measure.writes or measure.value != count:
            raise RuntimeError(f"{label}: the rows are not those read from CSV.")
        ratio = measure.seconds / files.seconds
        verdict = "  met" if ratio <= TARGET_RATIO and measure.peak_mb <= TARGET_MB else "  MISSED"
        return (
            f"{count:>9,} rows, {label:<52}{measure.seconds:7.2f} s{measure.cpu:7.2f} s of CPU"
            f"{measure.peak_mb:5.0f} MB{ratio:5.1f}×{verdict if has_target else ''}"
        )

    yield line("CSV to CSV", files)
    yield line("Arrow stream to CSV", on.measure(rerun, "Arrow stream to CSV"))
    for name, url in urls.items():
        _fill(url, count)
        for way in ("table to itself", "query to a results table"):
            for state in ("all new", "unchanged"):
                yield line(f"{name}, {way}, {state}", on.measure(rerun, way, url), count == TARGET_ROWS)


def _fill(url: str, count: int) -> None:
    import sqlalchemy as sa

    leads = sa.Table(
        "leads",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.Text) for name in (*_INPUTS, "segment")),
        sa.Column("score", sa.Integer),
    )
    rows = ({"id": number} | record for number, record in enumerate(records(count)))
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        leads.create(connection)
        while page := list(islice(rows, 20_000)):
            connection.execute(
                leads.insert().returning(leads.c.id) if "psycopg" in url else leads.insert(), page
            )
        connection.exec_driver_sql("ANALYZE leads")


@contextlib.contextmanager
def _postgres(server: str) -> Iterator[str]:
    """The URL of a new database on that server."""
    import psycopg

    name = f"bench_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield f"postgresql+psycopg://{server.partition('://')[2].rsplit('/', 1)[0]}/{name}"
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
