"""Saying why a database failed, without its password and without the values of a row."""

import re

import sqlalchemy as sa

# The classes of SQLSTATE whose first line names only objects: connection, constraints, rights and such.
_SAFE_STATES = ("08", "0A", "23", "25", "28", "3D", "3F", "40", "42", "53", "54", "55", "57")
_SAFE_IN_DUCKDB = re.compile(
    r"(Binder|Catalog|Connection|IO|Parser|Permission) Error"
    r"|Constraint Error: (NOT NULL|CHECK)|.*read-only mode"
)
_START_OF_A_VALUE = re.compile(r"""["'`(]|(?<![\w-])-?\d""")


def describe_failure(error: Exception, url: sa.URL) -> str:
    """The cause of an error from SQLAlchemy or a driver, in one line."""
    # SQLAlchemy's own message has the statement's parameters, and a driver's later lines have the row.
    cause = getattr(error, "orig", None) or error
    line = (str(cause).strip().splitlines() or [type(cause).__name__])[0]
    line = re.sub(r"^<class '[\w.]+'>: | \(Background on this error.*", "", line)
    for password in _passwords(url):
        line = line.replace(password, "***")
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    if str(state).startswith("P0") or getattr(cause, "sqlite_errorname", "") == "SQLITE_CONSTRAINT_TRIGGER":
        return "a trigger or function of the database raised an error"
    if _may_quote_values(error, line, state, url) and (value := _START_OF_A_VALUE.search(line)):
        line = f"{line[: value.start()]}…"
    return line[:300].rstrip(".")


def _may_quote_values(error: Exception, line: str, state: str | None, url: sa.URL) -> bool:
    if state:
        return not str(state).startswith(_SAFE_STATES)
    if url.get_backend_name() == "duckdb":
        return not _SAFE_IN_DUCKDB.match(line)
    if isinstance(error, OSError | sa.exc.ProgrammingError) or "bind parameter" in line:
        return False
    is_operational = isinstance(error, sa.exc.OperationalError)
    if url.get_backend_name() == "sqlite":
        return not is_operational or "decode" in line or "JSON" in line
    return not (is_operational and getattr(error, "statement", None) is None)


def _passwords(url: sa.URL) -> list[str]:
    found = [str(url.password or "")]
    for name, values in url.normalized_query.items():
        if re.search("pass|pwd|secret|token|key|odbc_connect", name, re.IGNORECASE):
            found += values
    return sorted(filter(None, found), key=len, reverse=True)
