import os
import uuid

import pytest
import sqlalchemy as sa


class Database:
    """A test's database, as its owner sees it."""

    def __init__(self, kind, url):
        self.kind, self.url = kind, url
        self.engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))

    def run(self, *statements):
        """Commit the statements, and return the last one's rows."""
        with self.engine.begin() as connection:
            for statement in statements:
                result = connection.execute(sa.text(statement))
            return [tuple(row) for row in result] if result.returns_rows else None

    def tables(self):
        return sa.inspect(self.engine).get_table_names()


@pytest.fixture
def sqlite(tmp_path):
    database = Database("sqlite", f"sqlite:///{tmp_path}/crm.db")
    database.run("PRAGMA user_version = 1")
    yield database
    database.engine.dispose()


@pytest.fixture
def duckdb(tmp_path):
    database = Database("duckdb", f"duckdb:///{tmp_path}/crm.duckdb")
    database.run("SET threads = 1")
    yield database
    database.engine.dispose()


@pytest.fixture
def postgresql():
    """A schema of its own, which is much quicker to make than a database."""
    if not (server := os.environ.get("CARGO_PREFECT_TEST_POSTGRES")):
        pytest.skip("CARGO_PREFECT_TEST_POSTGRES is not set")
    schema = f"test_{uuid.uuid4().hex}"
    database = Database("postgresql", f"{server}?options=-csearch_path%3D{schema}")
    database.schema = schema
    database.run(f"CREATE SCHEMA {schema}")
    yield database
    database.run(f"DROP SCHEMA {schema} CASCADE")
    database.engine.dispose()


@pytest.fixture(params=["sqlite", "postgresql", "duckdb"])
def db(request):
    return request.getfixturevalue(request.param)
