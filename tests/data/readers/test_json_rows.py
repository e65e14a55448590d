import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.data.readers import limits, read
from trainer.errors import DataError

ROWS = [{"a": "x\u2028y", "b": [1, {"c": None}]}, {"a": "007", "b": []}]
LAYOUTS = {
    "lines": lambda rows: "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "array": json.dumps,
    "indented array": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "indented objects": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=4
)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.data"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_content_decides_the_layout(rows, layout, name):
    assert rows(name, LAYOUTS[layout](ROWS)) == ROWS


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.fixed_dictionaries({"a": VALUES, "b": VALUES}), max_size=3))
def test_any_values_survive_in_every_layout(rows, written):
    for layout in LAYOUTS.values():
        assert rows("a.json", layout(written)) == written


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_nan_is_read_and_half_an_emoji_spoils_only_its_row(rows, layout):
    skipped = []
    text = LAYOUTS[layout]([{"a": "HALF"}, {"a": math.nan}]).replace("HALF", r"\ud83d")
    (row,) = rows("a.json", text, skipped.append)
    assert math.isnan(row["a"]) and "half of a character" in str(skipped[0])


def test_only_json_lines_may_be_of_any_size(rows, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WHOLE_JSON_SIZE", 10)
    assert rows("a.json", LAYOUTS["lines"](ROWS)) == ROWS
    with pytest.raises(DataError, match="Save it as JSON Lines"):
        rows("a.json", LAYOUTS["array"](ROWS))


def test_every_truncation_of_an_array_is_an_error(rows):
    text = json.dumps(ROWS, indent=1)
    for end in range(1, len(text)):
        with pytest.raises(DataError, match=r"a\.json, line \d+"):
            rows("a.json", text[:end], on_bad_row=print)


def test_origins_and_folder(save):
    file = save("a.json", '\n[\n {"a": 1},\n\n {\n"a": 2}]')
    assert [record.origin for record in read(file)] == [f"{file}, line 3 (row 1)", f"{file}, line 5 (row 2)"]
    objects = save("b.json", '\n{\n"a": 1\n}\n\n{\n"a": 2\n}')
    assert [record.origin for record in read(objects)] == [f"{objects}, line 2", f"{objects}, line 6"]
    assert str(next(read(file)).folder) == str(file.parent)


@pytest.mark.parametrize("line", [1, 2, 3])
@pytest.mark.parametrize(
    ("bad", "cause"),
    {
        '{"a": "cut': "not valid JSON",
        '{"a": 1,': "not valid JSON",
        "{'a': 1}": "double quotes",
        '"text"': "must be an object",
        '{"a": 1, "a": 2}': "'a' appears twice",
        r'{"a": "\ud83d"}': "half of a character",
    }.items(),
)
def test_a_bad_line_is_named_and_can_be_skipped(rows, bad, cause, line):
    lines = ['{"a": 1}', '{"a": 2}']
    lines.insert(line - 1, bad)
    with pytest.raises(DataError, match=f"a.jsonl, line {line}: .*{cause}"):
        rows("a.jsonl", "\n".join(lines))
    skipped = []
    assert rows("a.jsonl", "\n".join(lines), skipped.append) == [{"a": 1}, {"a": 2}]
    assert len(skipped) == 1


@pytest.mark.parametrize("text", ['[{"a": 1},\n{"a": x}]', '[{"a": 1}\n{"a": 2}]', '[{"a": 1}]\n[{"a": 2}]'])
def test_a_broken_array_cannot_be_skipped(rows, text):
    with pytest.raises(DataError, match="line 2"):
        rows("a.json", text, on_bad_row=print)


def squad(*questions):
    return json.dumps({"data": [{"title": "T", "paragraphs": [{"context": "It is blue.", "qas": questions}]}]})


def test_squad_gives_a_record_for_each_question(rows):
    blue = [{"text": "blue", "answer_start": 6}]
    text = squad(
        {"id": "q1", "question": "Colour?", "answers": blue},
        {"id": "q2", "question": "Size?", "answers": [], "plausible_answers": blue, "is_impossible": True},
    )
    shared = {"title": "T", "context": "It is blue."}
    assert rows("a.json", text) == [
        {"id": "q1", "question": "Colour?", "answers": {"text": ["blue"], "answer_start": [6]}, **shared},
        {"id": "q2", "question": "Size?", "answers": {"text": [], "answer_start": []}, **shared},
    ]


def test_a_bad_squad_question_is_named(rows):
    with pytest.raises(DataError, match="article 1, paragraph 1, question 1: 'answer_start' is missing"):
        rows("a.json", squad({"question": "Colour?", "answers": [{"text": "blue"}]}))


@pytest.mark.parametrize("indent", [None, 2])
def test_the_columns_that_pandas_writes_are_read_as_rows(rows, indent):
    frame = {"a": {"7": "x", "2": "y"}, "b": {"7": [1], "2": None}}
    text = json.dumps(frame, indent=indent)
    assert rows("a.json", text) == [{"a": "x", "b": [1]}, {"a": "y", "b": None}]
    assert rows("a.json", f"{text}\n{text}") == [frame, frame]


def test_a_key_that_keeps_columns_from_being_a_table_is_named(tmp_path):
    frame = {"a": {"0": "x", "1": "y"}, "version": 2}
    (tmp_path / "a.json").write_text(json.dumps(frame))
    (record,) = read(tmp_path / "a.json")
    assert record.values == frame and "'version' is no column" in record.origin
