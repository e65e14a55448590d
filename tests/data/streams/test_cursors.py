"""A source that is opened at a saved place goes on exactly there."""

import gzip
import itertools
import json

import grain
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.data.readers import FileFormat, find_files, json_rows, plain_text
from trainer.data.sources import Files
from trainer.data.streams.blocks import Blocks
from trainer.data.streams.cursors import opener
from trainer.data.streams.windows import Place, shuffled_rows
from trainer.errors import ConfigError, DataError

ROWS = [{"text": f"röw {n}"} for n in range(700)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in ROWS)
TABLE = pyarrow.Table.from_pylist(ROWS)
WRITERS = {
    "a.jsonl": lambda path: path.write_bytes(LINES.encode("utf-8-sig")),
    "wide.jsonl": lambda path: path.write_bytes(LINES.encode("utf-16")),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "a.json": lambda path: path.write_text(json.dumps(ROWS)),
    "a.csv": lambda path: path.write_bytes("\n".join(["text", *(row["text"] for row in ROWS)]).encode()),
    "quoted.csv": lambda path: path.write_text("Title\ntext,n\n" + "".join(f'"a\nb,{n}",{n}\n' for n in range(700))),
    "a.conll": lambda path: path.write_text("".join(f"row\tO\n{n}\tB-n\n\n" for n in range(700))),
    "a.txt": lambda path: path.write_bytes(LINES.encode()),
    "a.parquet": lambda path: pyarrow.parquet.write_table(TABLE, path, row_group_size=200),
    "a.feather": lambda path: pyarrow.feather.write_feather(TABLE, path, chunksize=300),
}


def saved(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize("name", WRITERS)
def test_files_go_on_from_any_place_with_the_same_rows_and_origins(name, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_text, "PIECE_SIZE", 20)
    for copy in "12":
        WRITERS[name](tmp_path / f"{copy}{name}")
    open_at = opener(Files(find_files(str(tmp_path))))
    whole = list(open_at(None, None))
    assert len(whole) >= 700
    for count in (0, 1, 128, 200, 256, 257, 401, 700, 701, len(whole)):
        cursor = open_at(None, None)
        list(itertools.islice(cursor, count))
        assert list(open_at(saved(cursor.place()), None)) == whole[count:]


@pytest.mark.parametrize("name", WRITERS)
def test_shuffled_blocks_give_every_row_once_and_go_on_from_any_place(name, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_text, "PIECE_SIZE", 200)
    for copy in "12":
        WRITERS[name](tmp_path / f"{copy}{name}")
    paths = find_files(str(tmp_path))
    in_order, blocks = list(opener(Files(paths))(None, None)), Blocks(paths, FileFormat())
    whole = list(blocks.open_at(None, [3, 0]))
    assert sorted(map(repr, whole)) == sorted(map(repr, in_order)) and whole != in_order
    assert (len(blocks.spread(100)) == 2) == (name in ("a.jsonl.gz", "a.json", "a.feather"))
    assert {f"1{name}", f"2{name}"} == {row.origin.split(",")[0].rpartition("/")[2] for row in whole[:100]}
    place, done = None, 0
    for count in (1, 2, 70, 600):  # A cursor is also asked for its place before it has moved in every block.
        cursor = blocks.open_at(place, [3, 0])
        assert list(itertools.islice(cursor, count)) == whole[done : done + count]
        place, done = saved(cursor.place()), done + count
    assert list(blocks.open_at(place, [3, 0])) == whole[done:]


def test_json_lines_and_parquet_are_not_read_from_their_start_again(tmp_path, monkeypatch):
    places = {}
    for name in ("a.jsonl", "a.parquet"):
        WRITERS[name](tmp_path / name)
        cursor = opener(Files(find_files(str(tmp_path / name))))(None, None)
        list(itertools.islice(cursor, 650))
        places[name] = cursor.place()
    monkeypatch.setattr(json_rows, "_rows_in", lambda *args, rows=json_rows._rows_in: seen.append(args) or rows(*args))
    seen = []
    assert len(list(opener(Files(find_files(str(tmp_path / "a.jsonl"))))(places["a.jsonl"], None))) == 50
    assert len(seen) == 700 - 512
    data = bytearray((tmp_path / "a.parquet").read_bytes())
    data[4:200] = bytes(196)  # The first row group can no longer be read.
    (tmp_path / "a.parquet").write_bytes(data)
    open_at = opener(Files(find_files(str(tmp_path / "a.parquet"))))
    assert len(list(open_at(places["a.parquet"], None))) == 50
    with pytest.raises(DataError):
        next(open_at(None, None))


SOURCES = {
    "list": lambda count: list(range(count)),
    "function": lambda count: lambda: iter(range(count)),
    "grain": lambda count: grain.MapDataset.range(count).to_iter_dataset(grain.ReadOptions(0, 0)),
}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(SOURCES)), st.integers(1, 12), st.integers(1, 15), st.integers(0, 30))
def test_each_epoch_has_every_row_once_and_resumes_anywhere(kind, count, window, stop):
    open_at = opener(SOURCES[kind](count))
    rows = list(itertools.islice(shuffled_rows(open_at, Place(), window, [7]), 50))
    for start in range(0, 50 - count, count):
        assert sorted(row.item for row in rows[start : start + count]) == list(range(count))
    again = shuffled_rows(open_at, Place(*saved(rows[stop].place)), window, [7])
    assert list(itertools.islice(again, 50 - stop)) == rows[stop:]


@pytest.mark.parametrize("source", ["rows.jsonl", {"x": [1]}, 3])
def test_what_is_no_stream_is_refused(source):
    with pytest.raises(ConfigError, match="must be an iterable"):
        opener(source)
