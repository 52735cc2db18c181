"""Lets the journals that one test process opens share their compiled SQL.

SQLAlchemy compiles each statement once for each engine, which is a quarter of the work of a short run.
"""

import sqlalchemy as sa


class CompiledStatements:
    """A `compiled_cache` that tells engines apart only by their kind of database."""

    def __init__(self):
        self._compiled = {}

    def get(self, key):
        dialect, *statement = key
        return self._compiled.get((type(dialect), *statement))

    def __setitem__(self, key, compiled):
        dialect, *statement = key
        self._compiled[type(dialect), *statement] = compiled


def share_compiled_statements():
    cache = CompiledStatements()

    @sa.event.listens_for(sa.Engine, "engine_connect")
    def use_cache(connection):
        connection.execution_options(compiled_cache=cache)
