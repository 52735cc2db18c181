import csv
import io
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import MAX_RECORD_SIZE, Output, Prompt, Source

FIELDS = ("Company", "Zip")
CLEAN = [{"Company": "Acme, Inc", "Zip": "00501", "N": "NA"}, {"Company": "Zoë", "Zip": "1e5", "N": "TRUE"}]
TABLE = 'Company,Zip,N\n"Acme, Inc",00501,NA\nZoë,1e5,TRUE\n'
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("input")

    def make(content, name="in.csv", **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Source(folder / name, **options)

    return make


def rows(source):
    return [row for _, row in source]


def test_csv_spectrum(shared_data):
    files = sorted((shared_data / "csv-spectrum").glob("*.csv"))
    assert files
    for file in files:
        assert rows(Source(file)) == json.loads(file.with_suffix(".json").read_bytes()), file.name


@pytest.mark.parametrize("fields", [FIELDS, ()])
@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("Company", '"Company"'),
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("\n", "\r\r\n"),
        TABLE.replace("\n", ",\n"),
        TABLE.replace("\n", "\n,,\n  \n"),
        TABLE.replace("NA\n", "NA,\n").replace("TRUE", "TRUE,"),
        "Accounts\n\n" + TABLE,
        "Company\n\n" + TABLE,
        "Accounts,,\n" + TABLE,
        "Report,Q3\nExported,today\n\n" + TABLE,
        "Company;Zip;N\nAcme, Inc;00501;NA\nZoë;1e5;TRUE",
        "Accounts, by size\n\nCompany;Zip;N\nAcme, Inc;00501;NA\nZoë;1e5;TRUE",
        "Company\tZip\tN\nAcme, Inc\t00501\tNA\nZoë\t1e5\tTRUE",
        "Company|Zip|N\nAcme, Inc|00501|NA\nZoë|1e5|TRUE",
        "\ufeffsep=^\r\nCompany^Zip^N\nAcme, Inc^00501^NA\nZoë^1e5^TRUE",
        'Company, Zip, N\n"Acme, Inc", "00501", NA\nZoë, 1e5, TRUE\n',
        TABLE.replace("Company,", " Company ,"),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(source, content, fields):
    records = source(content, fields=fields)
    assert rows(records) == CLEAN
    assert records.columns == ["Company", "Zip", "N"]


def test_fields_find_the_header_right_under_a_title(source):
    assert rows(source("Accounts\nExported,today\n" + TABLE, fields=["company"])) == CLEAN


def test_a_record_that_holds_a_field_name_is_not_taken_for_the_header(source):
    with pytest.raises(InputError, match=r"\{Company\} matches no column of in.csv"):
        rows(source("Name,Type\nAnn,Person\nAcme,Company\nBo,Person\n", fields=["Company"]))


def test_a_wide_record_after_a_blank_row_is_not_taken_for_the_header(source):
    found = rows(source("A,B,\n1,2,\n,,\n3,4,note\n5,6,\n"))
    assert [row["A"] for row in found] == ["1", "3", "5"]


def test_one_column_keeps_other_separators_as_text(source):
    assert rows(source("Note\na;b\nc;d\n")) == [{"Note": "a;b"}, {"Note": "c;d"}]


def test_values_under_no_name_are_kept(source):
    records = source(",A,,\n0,x,,\n1,y,,late\n")
    assert rows(records) == [{"column_1": "0", "A": "x"}, {"column_1": "1", "A": "y", "column_4": "late"}]
    assert records.columns == ["column_1", "A", "column_4"]


def test_records_are_located_by_their_first_line(source):
    records = source('Title\n\nA,B\n"x\ny",1\n\nz\n')
    assert list(records) == [(4, {"A": "x\ny", "B": "1"}), (7, {"A": "z", "B": ""})]
    assert records.describe(7) == "line 7 of in.csv"


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [("in.csv", "", []), ("in.csv", "A,B\n", ["A", "B"]), ("in.json", " [ ] ", []), ("in.jsonl", "\n", [])],
)
def test_an_empty_input_yields_nothing(source, name, content, columns):
    records = source(content, name, fields=["A"])
    assert (rows(records), records.columns) == ([], columns)


BIG = "x" * (MAX_RECORD_SIZE + 1)
BAD = {
    "line 1 of in.csv: duplicate column name 'A'": "A,B,A \n1,2,3\n",
    "line 3 of in.csv: too many cells": "A,B\n1,2\nprivate,4,5\n",
    "line 2 of in.csv: too many cells": "A,B\nprivate, Inc,\n1,2\n",
    "line 2 of in.tsv: too many cells": "A\tB\n1\t2\tprivate\n1\t2\t3\n",
    "line 2 of in.txt: too many cells": "A\nprivate, Inc\n",
    "line 3 of in.csv: a quote is opened and never closed": 'A,B\n1,2\n3,"private\n5,6\n',
    "line 2 of in.csv: a quote is not closed": 'A,B\n1,"private\n3,"x"\n',
    "line 3 of in.csv: .*`encoding`": "A\nx\nprivate é\n".encode("cp1252"),
    "line 1 of in.tsv: .*`encoding`": "A\nprivate\n".encode("utf-16-le"),
    "line 2 of in.csv: .*limit": f"A\n{BIG * 3}\n",
    "line 2 of in.csv: .*limit.*never closed": 'A\n"' + "private,1234567890123456789\n" * 50_000,
    "line 2 of in.jsonl: invalid JSON": '{"A": 1}\n{"A": private}\n',
    "line 2 of in.jsonl: .*expected a record": '{"A": 1}\n"private"\n',
    "line 1 of in.jsonl: .*code fence": '```json\n{"A": 1}\n```\n',
    "line 1 of in.jsonl: .*no comments": '// private\n{"A": 1}\n',
    "line 1 of in.jsonl: .*trailing comma": '{"A": "private",}\n',
    "line 2 of in.jsonl: .*duplicate key": '{"A": 1}\n{"A": 1, "A": 2}\n',
    "line 2 of in.jsonl: .*`encoding`": '{"A": 1}\n{"A": "é"}'.encode("cp1252"),
    "line 2 of in.jsonl: .*limit": f'{{}}\n{{"A": "{BIG}"}}',
    "line 1 of in.jsonl: .*limit": f'{{"A": "{BIG * 4}"}}',
    "line 1 of in.jsonl: .*nested": '{"A": ' + "[" * 200 + "]" * 200 + "}",
    "line 1 of in.json: .*nested": '[{"A": ' + "[" * 50_000 + "]" * 50_000 + "}]",
    "line 2 of in.json: .*ends before": '[{"A": 1},\n{"A": 2}',
    "line 1 of in.json: .*comma follows": '[{"A": 1},]',
    "line 2 of in.json: .*more after": '[{"A": 1}]\n[{"A": 2}]',
    "line 1 of in.json: .*top-level array": '{"A": {"0": "private", "1": "y"}}',
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_its_line_and_no_cell(source, message):
    name = message.split()[3].rstrip(":")
    with pytest.raises(InputError, match=message) as caught:
        rows(source(BAD[message], name, fields=["A"]))
    assert "private" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32", "utf-8-sig"])
def test_a_named_encoding_is_used(source, encoding):
    assert rows(source(TABLE.encode(encoding), encoding=encoding)) == CLEAN


@pytest.mark.parametrize("named", [None, "cp1252", "utf-16"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_decides_the_encoding(source, encoding, named):
    for name, content in (("in.txt", TABLE), ("in.json", json.dumps(CLEAN, ensure_ascii=False))):
        assert rows(source(f"\ufeff{content}".encode(encoding), name, encoding=named)) == CLEAN


def test_stray_quotes_do_not_swallow_rows_of_a_tsv_file(source):
    content = 'Name\tNote\nAnn\t"Ring later\nBo\tfine\nCy\ta 32"\nDi\tfine\n'
    with pytest.raises(InputError, match=r"line 2 of in.tsv: a quote joins .* up to 4.*`quoted`"):
        rows(source(content, "in.tsv"))
    notes = [row["Note"] for row in rows(source(content, "in.tsv", quoted=False))]
    assert notes == ['"Ring later', "fine", 'a 32"', "fine"]
    assert len(rows(source(content, "in.tsv", quoted=True))) == 2
    assert rows(source('Name\tNote\nAnn\t"two\nlines"\n', "in.tsv")) == [
        {"Name": "Ann", "Note": "two\nlines"}
    ]


def test_a_wrong_or_unknown_encoding_is_named(source):
    with pytest.raises(InputError, match="`encoding`"):
        rows(source(TABLE, encoding="utf-16"))
    with pytest.raises(InputError, match="Unknown `encoding`"):
        source(TABLE, encoding="klingon")


def test_a_record_at_the_limit_is_read(source):
    cell = "x" * MAX_RECORD_SIZE
    assert rows(source(f"A\r\n{cell}\r\ny\r\n")) == [{"A": cell}, {"A": "y"}]


def test_a_missing_file_gets_near_matches(tmp_path):
    (tmp_path / "accounts.csv").touch()
    with pytest.raises(InputError, match=r"does not exist.*'accounts.csv'"):
        rows(Source(tmp_path / "acounts.csv"))
    with pytest.raises(InputError, match="extension"):
        rows(Source(tmp_path / "accounts.pdf"))


def test_json_numbers_keep_their_text_in_the_prompt_and_the_output(source, tmp_path):
    line = '{"a": 1e5, "b": 1.10, "c": 12345678901234567890, "d": [-0, 0.10000000000000000001], "e": 2.5}\n'
    records = source(line, "in.jsonl")
    [row] = pickle.loads(pickle.dumps(rows(records)))
    assert (
        Prompt("{a} {b} {c} {d}").render(row) == "1e5 1.10 12345678901234567890 [-0, 0.10000000000000000001]"
    )
    assert Prompt(lambda row: f"{row['b']} {row['a'] * 2}").render(row) == "1.10 200000.0"
    for name in ("out.jsonl", "out.csv", "out.parquet", "out.xlsx"):
        Output(tmp_path / name, source=[]).write(records.columns, [row])
        [back] = rows(Source(tmp_path / name))
        assert Prompt("{a} {b} {c} {e}").render(back) == "1e5 1.10 12345678901234567890 2.5"
    assert (tmp_path / "out.jsonl").read_text() == line


def test_json_columns_are_the_union_of_keys(source):
    records = source('\ufeff[\n{"b": NaN},\n\n{"a": 1,\n"b": 2}]', "in.json")
    assert list(records) == [(2, {"b": None}), (4, {"a": 1, "b": 2})]
    assert records.columns == ["b", "a"]


@pytest.mark.parametrize("name", ["in.json", "in.jsonl"])
def test_json_larger_than_the_window_is_read_whole(source, name):
    records = [{"n": n, "text": "é" * (n * 7919 % 300_000)} for n in range(40)]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    content = "[" + ",\n".join(lines) + "]" if name == "in.json" else "\n".join(lines)
    assert list(source(content, name)) == list(enumerate(records, 1))


cells = st.text(st.sampled_from(list(',;\t|"\r\n \\aé0\0'))) | st.text()


@seeded
@given(
    table=st.lists(st.lists(cells, min_size=3, max_size=3), max_size=6),
    separator=st.sampled_from(",;\t|"),
    fields=st.sampled_from([(), ("Second",)]),
)
def test_any_csv_is_read_as_written(source, table, separator, fields):
    header, text = ["First", "Second", "Third"], io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *table])
    expected = [dict(zip(header, row, strict=True)) for row in table if "".join(row).strip()]
    assert rows(source(text.getvalue(), fields=fields, quoted=True)) == expected


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@seeded
@given(st.lists(st.dictionaries(st.text(), values, max_size=3), max_size=3), st.sampled_from([None, 1]))
def test_any_json_array_is_read_as_written(source, records, indent):
    assert rows(source(json.dumps(records, indent=indent), "in.json")) == records


@seeded
@given(st.binary() | st.text('{}[]",:;\n\r\t 1a\\').map(str.encode), st.sampled_from(["in.csv", "in.json"]))
def test_any_bytes_give_records_or_an_input_error(source, content, name):
    records = source(content, name)
    try:
        found = rows(records)
    except InputError as error:
        found = str(error)
    assert name in found if isinstance(found, str) else all(set(row) <= set(records.columns) for row in found)
