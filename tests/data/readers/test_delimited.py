import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.errors import DataError

ROWS = [{"text": "a, b", "label": "007"}, {"text": "None", "label": "NA"}]
SAVED = {
    "clean": 'text,label\n"a, b",007\nNone,NA\n',
    "semicolons": "text;label\na, b;007\nNone;NA",
    "tabs": "text\tlabel\na, b\t007\nNone\tNA\n",
    "Excel's hint": "sep=|\ntext|label\na, b|007\nNone|NA\n",
    "title": 'My data\ntext,label\n"a, b",007\nNone,NA\n',
    "padded title": "My data, final;\n;\ntext;label\na, b;007\nNone;NA\n",
    "blank rows": '\ntext,label\n\n"a, b",007\n,\nNone,NA\n\n',
    "empty columns": 'text,label,,\n"a, b",007,,\nNone,NA,,\n',
    "spaces in the header": ' text , label \n"a, b",007\nNone,NA\n',
    "spaces after commas": 'text, label\n"a, b", "007"\nNone, NA\n',
    "two files joined": 'text,label\n"a, b",007\n\ufefftext,label\nNone,NA\n',
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(rows, way):
    assert rows("a.csv", SAVED[way]) == ROWS


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.text('a1 ,;|\t"\n#é', max_size=6), min_size=2, max_size=2)), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(rows, cells, delimiter):
    cells = [row for row in cells if "".join(row).strip()]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["x", "y"], *cells])
    assert rows("a.csv", text.getvalue(), quoting=True) == [{"x": x, "y": y} for x, y in cells]


def test_one_column_keeps_its_punctuation(rows):
    assert rows("a.csv", 'text\na; b\n"c, d"\ne | f\n') == [{"text": "a; b"}, {"text": "c, d"}, {"text": "e | f"}]


def test_one_column_may_hold_its_own_name(rows):
    assert rows("a.csv", "text\nText\n") == [{"text": "Text"}]


def test_a_leading_space_in_a_completion_is_kept(rows):
    assert rows("a.csv", "prompt,completion\nIt is, blue\n") == [{"prompt": "It is", "completion": " blue"}]


def test_a_long_cell_is_read(rows):
    assert rows("a.csv", "a,b\n1," + "x" * 200_000) == [{"a": "1", "b": "x" * 200_000}]


def test_names_stand_in_for_a_header(rows):
    body = "good\t1\nbad\t0\nfine\t1\n"
    expected = [{"text": "good", "label": "1"}, {"text": "bad", "label": "0"}, {"text": "fine", "label": "1"}]
    for header in ("", "Text\tLabel\n"):
        assert rows("a.tsv", header + body, names=["text", "label"]) == expected
    with pytest.raises(DataError, match=r"line 1: this looks like data.*format\.names"):
        rows("a.tsv", body)
    with pytest.raises(DataError, match="line 1: this looks like a header"):
        rows("a.tsv", "review\tstars\n" + body, names=["text", "label"])


@pytest.mark.parametrize(
    ("bad", "cause"),
    {"x,y,z,w": "found 4", "x": "found 1", '"x" y,z,w': "isn't closed", "Total,,7": "spreadsheet's total"}.items(),
)
def test_a_bad_row_is_named_by_its_line_and_can_be_skipped(rows, bad, cause):
    text = f'a,b,c\n"two\nlines",p,q\n{bad}\nr,s,t\n'
    with pytest.raises(DataError, match=f"a.csv, line 4: .*{cause}"):
        rows("a.csv", text)
    assert [row["a"] for row in rows("a.csv", text, on_bad_row=print)] == ["two\nlines", "r"]


@pytest.mark.parametrize("second", ["plain", 'five feet 2"'])
def test_stray_quotes_never_swallow_rows(rows, second):
    text = f'text\tlabel\n"Oh\tx\n{second}\ty\n'
    with pytest.raises(DataError, match=r"line 2: .*format\.quoting=False"):
        rows("a.tsv", text, on_bad_row=print)
    assert [row["text"] for row in rows("a.tsv", text, quoting=False)] == ['"Oh', second]


def test_ambiguous_headers_are_refused(rows):
    with pytest.raises(DataError, match="line 1: the header seems to go on in line 2"):
        rows("a.csv", "Details,,Values\ntext,label,score\na,x,1\nb,y,2\n")
    with pytest.raises(DataError, match="'a' twice"):
        rows("a.csv", "a,a\nx,y\n")
    with pytest.raises(DataError, match=r"format\.delimiter"):
        rows("a.csv", "a,b;c\nx,y;z\n")
    assert rows("a.csv", "a,b;c\nx,y;z\n", delimiter=";") == [{"a,b": "x,y", "c": "z"}]


def test_a_total_with_no_gaps_is_known_by_its_sum(rows):
    text = 'text,score\na,"1,5"\nb,2.25\nTotal,{}\n'
    assert len(rows("a.csv", text.format(4))) == 3
    with pytest.raises(DataError, match=r"line 4: .*total"):
        rows("a.csv", text.format(3.75))


def test_an_average_is_known_by_its_mean(rows):
    text = "text,score\na,1\nb,2\nc,{}\nAverage,{}\n"
    assert len(rows("a.csv", text.format(3, 2))) == len(rows("a.csv", text.format(4, 2.5))) == 4
    with pytest.raises(DataError, match=r"line 5: .*total"):
        rows("a.csv", text.format(4, 2.33))
