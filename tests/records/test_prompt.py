import datetime
import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import MAX_RECORD_SIZE, Prompt


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("{ company  NAME }", {"Company\xa0name ": "Acme"}, "Acme"),
        ("{name} {Name}", {"Name": "a", "name": "b"}, "b a"),
        ("{Caf\xe9}", {"Cafe\u0301": "x"}, "x"),
        ("{a.b} {c:d} {e[0]} {f!r} {0}", {"a.b": 1, "c:d": 2, "e[0]": 3, "f!r": 4, "0": 5}, "1 2 3 4 5"),
        ('Reply {"a": {"b": {N}}, "c": {}} for {N}', {"N": 7}, 'Reply {"a": {"b": 7}, "c": {}} for 7'),
        ('{\n  "name": "{N}"\n}', {"N": "x"}, '{\n  "name": "x"\n}'),
        (r"\{N\} \{\{N\}\} \{{N}\}", {"N": "x"}, "{N} {{N}} {x}"),
        (r"C:\{A}\{B}\n", {"A": "x", "B": "y"}, r"C:\x\y\n"),
        ("100% %s {A}", {"A": "{A} {{B}} %s \\{"}, "100% %s {A} {{B}} %s \\{"),
        ("[{A}][{B}][{C}]", {"A": None, "B": float("nan")}, "[][][]"),
        ("{A} {B}", {"A": True, "B": {"k": ["é", None]}}, 'true {"k": ["é", null]}'),
        ("{A} {B}", {"A": datetime.date(2024, 1, 2), "B": Decimal("1.50")}, "2024-01-02 1.50"),
        ("{A}", {"A": {"c", "a", "b"}}, '["a", "b", "c"]'),
    ],
)
def test_renders(template, row, expected):
    assert Prompt(template).render(row) == expected


def test_fields_are_listed_once_in_order():
    assert Prompt('{B} { A } {B} {"json": 1}').fields == ("B", "A")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("Score this", "no {Column name} field"),
        ('Reply {"a": 1}', "no {Column name} field"),
        ("Score {{Company}}", "holds '{{'"),
        ('{A} {{"a": 1}}', "holds '{{'"),
        ("Score {Company ({Website})", "character 7"),
        ("Score Company} ({Website})", "character 14"),
        ('{A} {"a": 1', "character 5"),
        (None, "text or a function"),
    ],
)
def test_a_template_that_could_be_misread_is_refused(template, cause):
    with pytest.raises(InputError, match=cause):
        Prompt(template)


def test_a_misspelt_field_gets_near_matches():
    with pytest.raises(InputError, match=r"\{Compny\}.*Did you mean 'Company'"):
        Prompt("{Compny}").check(["Company", "Website"])


def test_braces_taken_for_a_field_say_how_to_escape_them():
    with pytest.raises(InputError, match="only text"):
        Prompt("{A} as {score: 1-5}").check(["A"])


def test_a_field_that_could_mean_two_columns_is_refused():
    with pytest.raises(InputError, match="'Name' or 'name'"):
        Prompt("{NAME}").render({"Name": "a", "name": "b"})


def test_a_sparse_record_is_not_filled_from_a_column_of_another_case():
    prompt = Prompt("Hi {ID}")
    prompt.render({"ID": 1, "id": 2})
    prompt.check(["ID", "id"])
    prompt.render({"id": 3})
    with pytest.raises(InputError, match="could mean"):
        prompt.check(["ID", "id"])


@pytest.mark.parametrize(
    ("template", "cell", "cause"),
    [
        ("{A}", " \n", "blank"),
        ("{Aa}", "x", "Did you mean 'A'"),
        ("{A}{A}", "x" * (MAX_RECORD_SIZE // 2 + 1), "limit"),
        ("{A}", "\ud83d", "surrogate"),
        (lambda row: None, "x", "returned NoneType"),
        (lambda row: row["Aa"], "x", "KeyError.*'A'"),
    ],
    ids=range(6),
)
def test_an_unusable_prompt_is_refused(template, cell, cause):
    with pytest.raises(InputError, match=cause):
        Prompt(template).render({"A": cell})


def test_a_failing_function_does_not_leak_the_cell():
    with pytest.raises(InputError, match="ValueError at line") as caught:
        Prompt(lambda row: str(int(row["A"]))).render({"A": "private"})
    assert "private" not in str(caught.value)
    assert caught.value.__suppress_context__


def test_a_function_cannot_change_the_record():
    row = {"A": "x"}
    assert Prompt(lambda record: record.pop("A")).render(row) == "x"
    assert row == {"A": "x"}


words = st.text(st.characters(codec="utf-8", exclude_characters='{}"\\\n', min_codepoint=32), max_size=5)
examples = st.recursive(
    words | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=8
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(example=examples, cell=st.text(), indent=st.sampled_from([None, 2]))
def test_json_in_a_template_and_any_cell_stay_text(example, cell, indent):
    text = json.dumps(example, indent=indent, ensure_ascii=False)
    assert Prompt(text + " {A}").render({"A": cell}) == f"{text} {cell}"
