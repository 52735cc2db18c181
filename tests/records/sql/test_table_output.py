"""Checking a table, and writing results to it."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import Source, Table, TableOutput
from cargo_prefect.records.sink import Column

TEXT, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
FIELDS = {
    "tier": {"enum": ["A", "B", "unsure"]},
    "score": INTEGER,
    "odds": {"anyOf": [NUMBER, {"type": "null"}]},
    "fits": {"type": "boolean"},
    "tags": {"type": "array", "items": TEXT},
}
COLUMNS = [
    Column("id"),
    Column("company"),
    Column("status", TEXT),
    Column("answer", {"type": "object", "properties": FIELDS}),
    *(Column(f"answer.{name}", schema) for name, schema in FIELDS.items()),
]
KEYS = [{"id": 1}, {"id": 2}]
LEADS = (
    "CREATE TABLE leads (id integer PRIMARY KEY, company text, tier text)",
    "INSERT INTO leads VALUES (1, 'Acme', 'old'), (2, 'Bolt', 'old'), (3, 'Core', 'old')",
)


def answered(key, **fields):
    answer = {"tier": "A", "score": 7, "odds": 0.1, "fits": True, "tags": ["a", "é"]} | fields
    return {"id": key, "status": "success", "answer": answer} | {f"answer.{k}": v for k, v in answer.items()}


def output(db, name="leads", key="id", source=(), **columns):
    return TableOutput(Table(db.url, name, key=key, columns=columns or None), source=source)


def deliver(to, rows, columns=COLUMNS):
    inputs = [column.name for column in columns if column.schema is None]
    to.check(columns, [{name: row.get(name) for name in inputs} for row in rows])
    return to.write(columns, rows)


def test_a_missing_table_is_created_and_then_only_changes_are_written(db):
    to, rows = output(db, "results"), [answered(1), answered(2, odds=None), {"id": 3, "status": "error"}]
    to.check(COLUMNS, KEYS)
    assert db.tables() == []

    assert to.write(COLUMNS, rows) == (3, [], 0)
    assert deliver(to, rows).changed == 0
    assert (
        to.write(COLUMNS, [answered(1, tags=["b"]), {"id": 2, "status": "error"}, answered(4)]).changed == 3
    )
    found = [row for _, row in Source(Table(db.url, "results", key="id"))]
    assert list(found[0]) == ["id", "status", *(f"answer.{name}" for name in FIELDS)]
    assert [list(row.values())[:6] for row in found] == [
        [1, "success", "A", 7, 0.1, True],
        [2, "error", "A", 7, None, True],
        [3, "error", None, None, None, None],
        [4, "success", "A", 7, 0.1, True],
    ]
    tags = [row["answer.tags"] for row in found[:3]]
    assert [json.loads(each) if db.kind == "sqlite" and each else each for each in tags] == [
        ["b"],
        ["a", "é"],
        None,
    ]


def test_absent_leaves_a_value_none_blanks_it_and_a_deleted_row_stays_away(db):
    db.run(*LEADS)
    to = output(db, tier="answer.tier")
    rows = [answered("1"), {"id": "2"}, answered("3", tier=None), answered("4")]
    db.run("INSERT INTO leads VALUES (4, 'Dune', 'old')")
    to.check(COLUMNS, rows)
    db.run("DELETE FROM leads WHERE id = 4")

    assert to.write(COLUMNS, rows) == (2, [], 1)
    assert db.run("SELECT * FROM leads ORDER BY id") == [
        (1, "Acme", "A"),
        (2, "Bolt", "old"),
        (3, "Core", None),
    ]


def test_a_table_that_is_also_the_source_is_only_updated(db):
    db.run("CREATE TABLE leads (id integer, Status text)", "INSERT INTO leads VALUES (1, NULL)")
    schema = getattr(db, "schema", "main")
    to = output(db, source=Table(db.engine, f"{schema}.leads"))

    assert to.is_source
    assert to.written_columns(COLUMNS[2:3]).keys() == {"status" if db.kind == "postgresql" else "Status"}
    assert deliver(to, [answered(1), answered(2)], COLUMNS[:3]) == (1, [], 1)
    assert db.run("SELECT * FROM leads") == [(1, "success")]


def test_a_table_of_the_same_name_elsewhere_is_not_the_source(sqlite, postgresql):
    sqlite.run(*LEADS)
    postgresql.run(*LEADS)

    assert not output(postgresql, source=Table(sqlite.url, "leads")).is_source
    assert not output(postgresql, source=Table(postgresql.url, "public.leads")).is_source


def test_values_that_the_database_respells_are_not_written_again(db):
    lists = "text" if db.kind == "sqlite" else "text[]"
    db.run(
        f"CREATE TABLE leads (id integer, r real, n numeric(4, 2), j json, l {lists}, t text, c char(9))",
        "INSERT INTO leads (id) VALUES (1), (2)",
    )
    to = output(
        db, r="answer.odds", n="answer.odds", j="answer", l="answer.tags", t="answer", c="answer.tier"
    )
    tags = ['a "b", {c}', "NULL", "it's \\", ""]
    rows = [answered(1, odds=0.123456789, tags=tags), answered(2, odds=None, tags=None)]

    assert [deliver(to, rows).changed, to.write(COLUMNS, rows).changed] == [2, 0]
    [(stored, text), (nothing, _)] = db.run("SELECT l, t FROM leads ORDER BY id")
    assert (json.loads(stored) if db.kind == "sqlite" else stored, nothing) == (tags, None)
    assert json.loads(text) == rows[0]["answer"]


def test_text_in_a_json_column_is_a_json_string(db):
    db.run("CREATE TABLE leads (id integer, j json)", "INSERT INTO leads (id) VALUES (1)")
    deliver(output(db, j="status"), [{"id": 1, "status": "7"}])

    assert db.run("SELECT CAST(j AS text) FROM leads") == [('"7"',)]


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_a_change_of_case_is_a_change(request, kind):
    db = request.getfixturevalue(kind)
    db.run("CREATE TABLE leads (id integer, tier text COLLATE NOCASE)", "INSERT INTO leads VALUES (1, 'a')")

    assert deliver(output(db, tier="answer.tier"), [answered(1)]).changed == 1


def test_unchanged_rows_are_not_touched(postgresql):
    postgresql.run(*LEADS)
    versions = "SELECT CAST(xmin AS text) FROM leads WHERE id > 1 ORDER BY id"
    before = postgresql.run(versions)
    deliver(output(postgresql, tier="answer.tier"), [answered(1), answered(2, tier="old"), {"id": 3}])

    assert postgresql.run(versions) == before


def test_a_value_that_does_not_fit_is_left_and_reported_and_the_rest_are_written(db):
    db.run(
        "CREATE TABLE leads (id integer, note varchar(6), score bigint NOT NULL, n numeric(4, 2), j json)",
        "INSERT INTO leads (id, note, score) "
        "VALUES (1, 'old', 0), (2, 'old', 0), (3, 'old', 0), (4, 'old', 0)",
    )
    rows = [
        answered(1, tier="x" * 7, score=2**63, odds=99.994),
        answered(2, tier="a\0b", score=None, odds=99.995),
        answered(3, tier="\ud83d"),
        answered(4, tier="\\u0000"),
    ]
    to = output(db, note="answer.tier", score="answer.score", n="answer.odds", j="answer")
    written = deliver(to, rows)

    # DuckDB does not keep a VARCHAR's length.
    notes = ["x" * 7 if db.kind == "duckdb" else "old", "old" if db.kind == "postgresql" else "a\0b"]
    assert db.run("SELECT note, score FROM leads ORDER BY id") == [
        (notes[0], 0),
        (notes[1], 0),
        ("old", 7),
        ("\\u0000", 7),
    ]
    assert len(written.problems) == {"sqlite": 5, "duckdb": 5, "postgresql": 8}[db.kind]
    assert (
        f"1 value could not be written to the column 'score' of the {to.label}: out of range."
        in written.problems
    )


def test_a_failed_write_changes_nothing_and_quotes_no_record(db):
    db.run(
        "CREATE TABLE leads (id integer PRIMARY KEY, status text UNIQUE)",
        "INSERT INTO leads VALUES (1, 'old')",
    )
    rows = [{"id": 1, "status": "new"}, {"id": 2, "status": "private"}, {"id": 3, "status": "private"}]

    with pytest.raises(InputError, match=r"(?i)Cannot write the table leads.*(unique|constraint)") as caught:
        deliver(output(db), rows, COLUMNS[:3])
    assert "private" not in str(caught.value)
    assert caught.value.__context__ is None
    assert db.run("SELECT * FROM leads") == [(1, "old")]


def test_a_write_that_is_interrupted_leaves_no_table(db):
    class Interrupted:
        def __iter__(self):
            yield answered("a")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        output(db).write(COLUMNS, Interrupted())
    assert db.tables() == []


def test_awkward_names_are_quoted(db):
    names = ['a "b"; DROP TABLE x --', "100% :of ?", "returning", "Größe $1", "k0", "page", "it's"]
    columns = [Column("Order"), Column("n"), *(Column(name, TEXT) for name in names)]
    table = Table(db.url, 'My "odd" 5% :t.x', key=["Order", "n"], schema="")
    row = {"Order": "'; --", "n": 1} | {name: name for name in names}

    assert deliver(TableOutput(table, source=()), [row], columns).changed == 1
    row["returning"] = "%s :x ?"
    again = TableOutput(table, source=table)
    assert (again.is_source, deliver(again, [row], columns).changed) == (True, 1)
    assert [found for _, found in Source(table)] == [row]


def test_the_number_of_statements_does_not_grow_with_the_rows(postgresql):
    statements = []
    sa.event.listen(postgresql.engine, "before_cursor_execute", lambda *event: statements.append(event[2]))
    counts = []
    for size in (2, 4000):
        statements.clear()
        to = TableOutput(Table(postgresql.engine, f"results{size}", key="id"), source=())
        assert (
            to.write(COLUMNS[:3], [{"id": key, "status": "success"} for key in range(size)]).changed == size
        )
        counts.append(len(statements))

    assert counts[0] == counts[1]


@pytest.mark.parametrize("kind", ["postgresql", "duckdb"])
def test_a_new_table_takes_the_type_of_the_sources_key_and_text_matches_it(request, kind):
    db, key = request.getfixturevalue(kind), uuid.uuid4()
    db.run("CREATE TABLE leads (id uuid)", f"INSERT INTO leads VALUES ('{key}')")
    to = output(db, "results", source=Table(db.url, "leads"))

    assert [deliver(to, [answered(text)]).changed for text in (str(key), key.hex.upper())] == [1, 0]
    assert db.run("SELECT id FROM results JOIN leads USING (id)") == [(key,)]


def test_keys_of_other_types_come_back_to_their_rows(db):
    blob = {"sqlite": "x'00ff'", "postgresql": r"'\x00ff'", "duckdb": r"'\x00\xFF'"}[db.kind]
    db.run(
        "CREATE TABLE leads (d date, t timestamp, n numeric(20, 2), b bytea, status text)",
        "INSERT INTO leads "
        f"VALUES ('2027-01-02', '2027-01-02 03:04:05.000006', 123456789012345678.25, {blob}, '')",
    )
    table = Table(db.url, "leads", key=["d", "t", "n", "b"], columns={"status": "status"})
    rows = [row | {"status": "success"} for _, row in Source(table)]
    columns = [*map(Column, table.key), Column("status", TEXT)]

    assert deliver(TableOutput(table, source=table), rows, columns) == (1, [], 0)


def test_bad_keys_are_refused(db):
    db.run(*LEADS, "INSERT INTO leads VALUES (4, 'Acme', NULL)")
    for key, rows, message in [
        ("id", [{"id": 1}, {"id": None}], "key 'id' of row 2 is empty"),
        ("id", [{"id": "private"}], "key 'id' of row 1 is not a whole number"),
        ("id", [{"id": "1"}, {"id": 2}, {"id": "01"}], "rows 1 and 3 of the input have the same key"),
        ("id", [{"id": 9}], "none of the input's keys"),
        ("company", [{"company": "Acme"}], "matches several of its rows"),
        ("idd", KEYS, "the table has no column 'idd'. Did you mean 'id'"),
    ]:
        with pytest.raises(InputError, match=message):
            output(db, key=key, tier="answer.tier").check(COLUMNS, rows)


def test_some_keys_that_the_table_lacks_are_a_warning(sqlite, caplog):
    sqlite.run(*LEADS)
    output(sqlite, tier="answer.tier").check(COLUMNS, [{"id": 1}, {"id": 9}])

    assert "lacks the key of 1 input row" in caplog.text


@pytest.mark.parametrize(
    ("definition", "columns", "message"),
    [
        ("v text", {"w": "status"}, "the table has no column 'w'"),
        (
            "v text",
            {"v": "answer.teir"},
            "the result has no column 'answer.teir'. Did you mean 'answer.tier'",
        ),
        ("v text", {"id": "answer.score"}, "'id' is named twice"),
        (
            "v varchar(5)",
            {"v": "answer.tier"},
            r"\(VARCHAR\(5\)\) cannot hold 'unsure', which is longer than 5",
        ),
        ("v integer", {"v": "status"}, "cannot hold values of the type string"),
        ("v integer", {"v": "answer.odds"}, "cannot hold values of the type number"),
        ("v integer", {"v": "company"}, r"cannot hold 1 value of the input \(not a whole number\)"),
        ("v real NOT NULL", {"v": "answer.odds"}, "is NOT NULL, and answer.odds can be null"),
        ("v text GENERATED ALWAYS AS ('a') STORED", {"v": "status"}, "generated column"),
        ("status text", {}, "no column 'answer.tier', .* never altered"),
    ],
)
def test_columns_that_cannot_hold_the_results_are_refused(sqlite, definition, columns, message):
    sqlite.run(f"CREATE TABLE leads (id integer, {definition})")

    with pytest.raises(InputError, match=message):
        output(sqlite, **columns).check(COLUMNS, [{"id": 1, "company": "Acme"}])


def test_postgresqls_own_types_are_checked(postgresql):
    postgresql.run(
        "CREATE TYPE grade AS ENUM ('A', 'B')",
        "CREATE DOMAIN brief AS varchar(3)",
        "CREATE TABLE leads (id integer, g grade, i inet, l integer[], d brief, t timestamp)",
        "INSERT INTO leads (id) VALUES (1), (2)",
    )
    for columns, message in [
        ({"g": "answer.tier"}, "'unsure', which is not one of the enum's labels"),
        ({"i": "status"}, "cannot hold values of the type string"),
        ({"l": "answer.tags"}, "cannot hold values of the type string"),
        ({"d": "answer.tier"}, "longer than 3"),
    ]:
        with pytest.raises(InputError, match=message):
            output(postgresql, **columns).check(COLUMNS, KEYS)
    rows = [{"id": 1, "status": "A"}, {"id": 2, "status": "2027-01-02T03:00+02:00"}]

    assert len(deliver(output(postgresql, g="status", t="status"), rows).problems) == 2
    assert postgresql.run("SELECT g, CAST(t AS text) FROM leads ORDER BY id") == [
        ("A", None),
        (None, "2027-01-02 01:00:00"),
    ]


def test_a_table_that_new_rows_could_not_enter_is_refused(db):
    db.run("CREATE TABLE leads (id integer, status text, owner integer NOT NULL)")

    with pytest.raises(InputError, match="no value for its column 'owner'"):
        output(db).check(COLUMNS[:3], KEYS)


def test_a_new_row_with_no_value_for_a_required_column_is_reported(sqlite):
    sqlite.run("CREATE TABLE leads (id integer, status text NOT NULL)")
    written = deliver(output(sqlite), [answered(1), {"id": 2}], COLUMNS[:3])

    assert (written.changed, written.problems[0][:24]) == (1, "1 row could not be added")


def test_an_answer_with_no_named_fields_is_written_whole(sqlite):
    columns = [Column("id"), Column("answer", {"type": "object"})]
    to = output(sqlite)
    to.check(columns, KEYS)
    to.write([*columns, Column("answer.a", {})], [{"id": 1, "answer": {"a": 1}, "answer.a": 1}])

    assert sqlite.run("SELECT * FROM leads") == [(1, '{"a":1}')]


def test_a_field_that_only_the_answers_revealed_is_reported_if_it_has_no_column(sqlite):
    to = output(sqlite)
    deliver(to, [answered(1)])
    written = to.write([*COLUMNS, Column("answer.extra", {})], [answered(2, extra=1)])

    assert written == (1, [f"1 value could not be written: the {to.label} has no column 'answer.extra'."], 0)


def test_a_name_that_postgresql_would_cut_is_refused(postgresql):
    with pytest.raises(InputError, match="would cut the name"):
        output(postgresql).check([Column("id"), Column("x" * 64, TEXT)], KEYS)


def test_rights_are_checked_and_row_security_is_noticed(postgresql):
    role = postgresql.schema
    postgresql.run(*LEADS, f"CREATE ROLE {role}", f"GRANT USAGE ON SCHEMA {role} TO {role}")
    url = f"{postgresql.url}%20-crole%3D{role}"
    to = TableOutput(Table(url, "leads", key="id", columns={"tier": "answer.tier"}), source=())
    try:
        postgresql.run(f"GRANT SELECT ON leads TO {role}")
        with pytest.raises(InputError, match="permission denied for table leads"):
            to.check(COLUMNS, KEYS)
        with pytest.raises(InputError, match="permission denied for schema"):
            TableOutput(Table(url, "results", key="id"), source=()).check(COLUMNS, KEYS)
        postgresql.run(
            f"GRANT UPDATE (tier) ON leads TO {role}",
            "ALTER TABLE leads ENABLE ROW LEVEL SECURITY",
            "CREATE POLICY sees ON leads FOR SELECT USING (true)",
            "CREATE POLICY edits ON leads FOR UPDATE USING (id = 1)",
        )
        written = deliver(to, [answered(1), answered(2)])
        assert (written.changed, "ignored the update of 1 row" in written.problems[0]) == (1, True)
    finally:
        postgresql.run(f"DROP OWNED BY {role}", f"DROP ROLE {role}")


def test_a_read_only_file_is_refused(sqlite):
    sqlite.run(*LEADS)
    url = f"{sqlite.url.replace('///', '///file:')}?mode=ro&uri=true"

    with pytest.raises(InputError, match="readonly"):
        TableOutput(Table(url, "leads", key="id", columns={"tier": "status"}), source=()).check(COLUMNS, KEYS)


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_only_writing_creates_a_file(kind, tmp_path):
    def to(path, **options):
        return TableOutput(Table(f"{kind}:///{tmp_path}/{path}", "results", key="id", **options), source=())

    to("new.db").check(COLUMNS, KEYS)
    with pytest.raises(InputError, match="no such file"):
        to("new.db", columns={"tier": "status"}).check(COLUMNS, KEYS)
    with pytest.raises(InputError, match="folder is missing"):
        to("absent/new.db").check(COLUMNS, KEYS)
    assert list(tmp_path.iterdir()) == []
    assert to("new.db").write(COLUMNS, [answered(1)]).changed == 1


def test_a_table_needs_a_key_and_must_exist_to_be_updated(sqlite):
    sqlite.run(*LEADS)
    with pytest.raises(InputError, match="it has no `key`"):
        output(sqlite, key=None)
    with pytest.raises(InputError, match=r"no such table.*Did you mean 'leads'"):
        output(sqlite, "lead", tier="status").check(COLUMNS, KEYS)


def test_workers_that_finish_together_write_each_row_once(postgresql):
    rows = [answered(key) for key in range(50)]
    with ThreadPoolExecutor(3) as pool:
        changed = pool.map(lambda _: output(postgresql).write(COLUMNS, rows).changed, range(3))

    assert sorted(changed) == [0, 0, 50]
