"""Tables, queries and Arrow streams as records, and the kinds of connection."""

import asyncio
import pickle
import subprocess
import sys
import traceback
from itertools import islice

import pyarrow
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import Query, Source, Table, TableOutput
from cargo_prefect.records.sink import Column

LEADS = (
    "CREATE TABLE leads (id integer, company text, tier text)",
    "INSERT INTO leads VALUES (2, 'Bolt', NULL), (1, 'Acme', NULL)",
)
ROWS = [{"id": 1, "company": "Acme", "tier": None}, {"id": 2, "company": "Bolt", "tier": None}]


def read(records, **options):
    return [row for _, row in Source(records, **options)]


def round_trip(connection):
    table = Table(connection, "leads", key="id", columns={"tier": "answer"})
    assert read(table) == ROWS
    to, columns = TableOutput(table, source=table), [Column("id"), Column("answer", {"type": "string"})]
    to.check(columns, ROWS)
    assert to.write(columns, [{"id": 1, "answer": "A"}]).changed == 1
    assert read(Query(connection, "SELECT tier FROM leads WHERE id = :id", parameters={"id": 1})) == [
        {"tier": "A"}
    ]


def test_a_table_is_read_in_the_order_of_its_key_and_may_be_empty(db):
    db.run(*LEADS)
    assert read(Table(db.url, "leads", key="id")) == ROWS

    db.run("DELETE FROM leads")
    source = Source(Table(db.url, "leads"))
    assert (list(source), source.columns) == ([], ["id", "company", "tier"])
    source.refuse_if_blank()


def test_a_querys_parameters_are_bound(db):
    db.run(*LEADS)
    sql = "SELECT id FROM leads WHERE id IN :ids AND company <> :name AND company LIKE 'A%'"

    assert read(Query(db.url, sql, parameters={"ids": [1, 2], "name": "' OR '"})) == [{"id": 1}]


def test_what_cannot_be_read_is_explained(db):
    db.run(*LEADS)
    for records, message in [
        (Table(db.url, "lead"), "no such table.*Did you mean 'leads'"),
        (Table(db.url, "leads", key="idd"), "no column 'idd'"),
        (Table(db.url, "leads"), r"\{name\} matches no column of the table leads"),
        (Query(db.url, "SELECT nope FROM leads"), "Cannot read the query.*nope"),
        (Query(db.url, "SELECT :a"), ":a, which `parameters` lacks"),
    ]:
        with pytest.raises(InputError, match=message):
            read(records, fields=["name"])


@pytest.mark.parametrize("kind", ["postgresql", "duckdb"])
def test_an_error_does_not_quote_a_record(request, kind):
    db = request.getfixturevalue(kind)
    db.run(*LEADS)

    with pytest.raises(InputError) as caught:
        read(Query(db.url, "SELECT CAST(company AS integer) FROM leads"))
    assert "Bolt" not in str(caught.value)


def test_a_query_is_streamed_and_an_abandoned_one_is_closed(postgresql):
    # The 5,000th row would fail, if it were ever fetched.
    query = Query(postgresql.engine, "SELECT 1 / (5000 - n) AS n FROM generate_series(1, 5000) n")

    assert len(list(islice(Source(query), 3))) == 3
    assert postgresql.engine.pool.checkedout() == 0


def test_a_time_is_the_same_in_any_session_zone(postgresql):
    url = f"{postgresql.url}%20-ctimezone%3DAsia/Tokyo".replace("postgresql:", "postgres:")
    [row] = read(Query(url, "SELECT timestamptz '2027-01-02 03:00Z' AS at"))

    assert row["at"].isoformat() == "2027-01-02T03:00:00+00:00"


@pytest.mark.parametrize("scheme", ["sqlite:///{}", "duckdb:///{}", "sqlite:///file:{}?uri=true"])
def test_reading_does_not_create_a_file(scheme, tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read(Table(scheme.format(tmp_path / "absent.db"), "leads"))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("connection", "message"),
    [
        ("postgresql://me:hunter2@127.0.0.1:9/crm", "127.0.0.1/crm: connection"),
        ("postgresql+asyncpg://me:hunter2@127.0.0.1:9/crm", "127.0.0.1/crm: .*Connect"),
        ("postgresql://me@127.0.0.1:9/crm?password=hunter2", "127.0.0.1/crm: connection"),
        ("postgresql://me:x@hunter2@127.0.0.1:9/crm", "%40"),
        ("postgresql://me:hunter2/crm", "is not a URL"),
        ("host=127.0.0.1 password=hunter2", "is not a URL"),
        ("nodb://me:hunter2@127.0.0.1:9/crm", "Install its SQLAlchemy dialect"),
        ({"password": "hunter2"}, "not dict"),
        ("sqlite://", "in memory"),
    ],
)
def test_a_bad_connection_is_explained_without_its_password(connection, message):
    table = Table(connection, "leads", key="id")
    with pytest.raises(InputError, match=message) as caught:
        read(table)

    assert caught.value.__context__ is None
    assert "hunter2" not in f"{table!r} {Query(connection, 'x')!r} {traceback.format_exception(caught.value)}"


def test_a_users_engine_may_be_in_autocommit_or_have_a_dead_connection(postgresql):
    postgresql.run(*LEADS)
    engine = sa.create_engine(postgresql.engine.url, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        pid = connection.scalar(sa.text("SELECT pg_backend_pid()"))
    postgresql.run(f"SELECT pg_terminate_backend({pid}, 1000)")

    round_trip(engine)
    engine.dispose()


def test_a_secret_block_and_the_connector_blocks_work(sqlite):
    from prefect.blocks.system import Secret
    from prefect_sqlalchemy import AsyncSqlAlchemyConnector, SqlAlchemyConnector

    async_url = sqlite.url.replace("sqlite:", "sqlite+aiosqlite:")
    with SqlAlchemyConnector(connection_info=sqlite.url) as connector:
        for block in (
            Secret(value=sqlite.url),
            connector,
            AsyncSqlAlchemyConnector(connection_info=async_url),
        ):
            sqlite.run("DROP TABLE IF EXISTS leads", *LEADS)
            round_trip(block)


@pytest.mark.anyio
async def test_async_drivers_work_and_leave_the_users_pool_alone(postgresql):
    from prefect_sqlalchemy import AsyncSqlAlchemyConnector

    url = postgresql.engine.url
    block = AsyncSqlAlchemyConnector(
        connection_info=url.set(drivername="postgresql+asyncpg", query={}).render_as_string(False),
        connect_args={"server_settings": {"search_path": postgresql.schema}},
    )
    engine = create_async_engine(url)
    for connection, pooled in ((block, block.get_engine()), (engine, engine)):
        postgresql.run("DROP TABLE IF EXISTS leads", *LEADS)
        for _ in range(2):
            async with pooled.connect() as own:
                await own.execute(sa.text("UPDATE leads SET tier = NULL"))
                await own.commit()
            await asyncio.to_thread(round_trip, connection)
        await pooled.dispose()


def test_prefect_does_not_look_inside():
    from prefect import flow
    from prefect.utilities.collections import visit_collection

    url = "postgresql://me:hunter2@127.0.0.1:9/crm"
    for records in (Table(url, "leads", key="id"), Query(url, "SELECT 1")):
        seen = []
        visit_collection(records, seen.append)
        assert seen == [records]
        assert "hunter2" not in str(flow(lambda records: None).serialize_parameters({"records": records}))
        assert pickle.loads(pickle.dumps(records)).connection == url


def test_naming_a_table_imports_no_sqlalchemy():
    code = "import sys, cargo_prefect.records as r; r.Table('u', 't'); sys.exit('sqlalchemy' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_arrow_streams_are_records():
    import duckdb

    table = pyarrow.Table.from_pylist(ROWS)
    with duckdb.connect() as connection:
        relation = connection.from_arrow(table)
        assert [read(table), read(table), read(relation), read(relation)] == [ROWS] * 4
    reader = table.to_reader()
    assert read(reader) == ROWS
    with pytest.raises(InputError, match="only once"):
        read(reader)
    with pytest.raises(InputError, match="as an Arrow stream of rows"):
        read(table["id"])
    empty = Source(table.slice(0, 0))
    assert (list(empty), empty.columns) == ([], list(ROWS[0]))
