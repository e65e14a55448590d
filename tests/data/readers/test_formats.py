import bz2
import gzip
import io
import json
import lzma
import zipfile

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from trainer.data.readers import FileFormat, limits, plain_text, read
from trainer.errors import ConfigError, DataError

FILES = {
    "a.jsonl": ('{"a": "x"}\n{"a": "café"}\n', [{"a": "x"}, {"a": "café"}]),
    "a.json": ('[{"a": "x"},\n{"a": "café"}]\n', [{"a": "x"}, {"a": "café"}]),
    "a.CSV": ('a,b\n"café\nnoir",x\n', [{"a": "café\nnoir", "b": "x"}]),
    "a.conll": ("x\tO\ncafé\tO\n", [{"tokens": ["x", "café"], "tags": ["O", "O"]}]),
    "a.txt": ("x\ncafé\n", [{"text": "x\ncafé\n"}]),
}


@pytest.mark.parametrize("name", FILES)
def test_encodings_line_ends_and_gzip_change_nothing(rows, name):
    text, expected = FILES[name]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for end in ("\n", "\r\n", "\r"):
            content = text.replace("\n", end).encode(encoding)
            assert rows(name, content) == rows(f"{name}.gz", gzip.compress(content)) == expected
    assert rows(name, gzip.compress(text.encode())) == expected
    with pytest.raises(DataError, match=r"\.gz can't be read"):
        rows(f"{name}.gz", text)


@pytest.mark.parametrize("text", ["中文, and then a line of Latin text\n", "a\0 stray zero\n"])
def test_utf_16_without_a_mark_must_be_named(rows, text):
    assert rows("a.txt", text) == rows("a.txt", text.encode("utf-16-le"), encoding="utf-16-le") == [{"text": text}]
    with pytest.raises(DataError, match="utf-16-le"):
        rows("a.txt", text.encode("utf-16-le"))


@pytest.mark.parametrize("name", FILES)
def test_another_encoding_must_be_named(rows, name):
    text, expected = FILES[name]
    with pytest.raises(DataError, match=r"line 2.*0xe9 after '.*caf'.*format\.encoding"):
        rows(name, text.encode("cp1252"))
    assert rows(name, text.encode("cp1252"), encoding="cp1252") == expected


@pytest.mark.parametrize("name", FILES)
def test_damaged_gzip_is_never_an_early_end(rows, name):
    content = gzip.compress(FILES[name][0].encode())
    wrong_checksum = content[:-8] + bytes([content[-8] ^ 1]) + content[-7:]
    for damaged in [wrong_checksum, *(content[:end] for end in range(2, len(content), 3))]:
        with pytest.raises(DataError, match=f"{name}.gz can't be read"):
            rows(f"{name}.gz", damaged, on_bad_row=print)


def zipped(files):
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return contents.getvalue()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("suffix", ["bz2", "xz", "zst", "zip"])
def test_other_compressions_are_read_and_a_cut_is_never_an_early_end(rows, name, suffix):
    text, expected = FILES[name]
    content = {
        "bz2": bz2.compress,
        "xz": lzma.compress,
        "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
        "zip": lambda data: zipped({f"folder/{name}": data, f"__MACOSX/._{name}": ""}),
    }[suffix](text.encode())
    name = "download.zip" if suffix == "zip" else f"{name}.{suffix}"
    assert rows(name, content) == expected
    for end in range(6, len(content), 7):
        with pytest.raises(DataError, match="can't be read"):
            rows(name, content[:end], on_bad_row=print)


def test_a_zip_of_several_files_is_refused_with_their_names(rows):
    with pytest.raises(DataError, match=r"one file.*train\.csv.*test\.csv"):
        rows("a.zip", zipped({"train.csv": "a\nb", "test.csv": "a\nc"}))


@pytest.mark.parametrize("layout", [pyarrow.ipc.new_file, pyarrow.ipc.new_stream])
def test_arrow_is_read_in_both_layouts_with_the_names_of_its_classes(save, layout):
    features = {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}, "n": {"_type": "Value"}}
    written = [{"label": n % 2, "n": n} for n in range(300)]
    table = pyarrow.Table.from_pylist(written, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    with layout(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 200)
    records = list(read(save("a.arrow", sink.getvalue())))
    assert [record.values for record in records] == written
    assert records[0].renamed({"target": "Label"}).class_names == {"target": ("no", "yes")}
    with pytest.raises(DataError, match="can't be read as Arrow"):
        list(read(save("a.feather", sink.getvalue()[:-500])))


def workbook(**sheets):
    """An OpenDocument spreadsheet with these rows in each sheet."""

    def cell(value):
        kind = "string" if isinstance(value, str) else f'float" office:value="{value}'
        return f'<table:table-cell office:value-type="{kind}"><text:p>{value}</text:p></table:table-cell>'

    def row(values):
        return f"<table:table-row>{''.join(map(cell, values)) or '<table:table-cell/>'}</table:table-row>"

    tables = (f'<table:table table:name="{n}">{"".join(map(row, rows))}</table:table>' for n, rows in sheets.items())
    content = f"<office:document-content>{''.join(tables)}</office:document-content>"
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    return zipped({"mimetype": kind, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def test_a_sheet_reads_as_its_csv_would(rows, save):
    sheet = [[], ["My data"], ["text", "label"], ["007", 1.0], [], ["b", 0.25]]
    expected, passed = [{"text": "007", "label": "1"}, {"text": "b", "label": "0.25"}], []
    records = list(read(save("a.ods", workbook(empty=[], data=sheet)), on_passed_over=passed.append))
    assert [record.values for record in records] == expected
    assert [row.origin[-5:] for row in (*passed, *records)] == ["row 2", "row 4", "row 6"]
    both = workbook(notes=[["Hello"]], data=sheet)
    assert rows("a.ods", both, sheet="data") == expected
    with pytest.raises(DataError, match=r"'notes', 'data'.*format\.sheet"):
        rows("a.ods", both)
    with pytest.raises(DataError, match="can't be read as a spreadsheet"):
        rows("a.xlsx", both[:-30])


def test_a_spreadsheets_error_makes_a_row_bad_where_its_column_is_used(save):
    def text(place, value):
        return f'<c r="{place}" t="inlineStr"><is><t>{value}</t></is></c>'

    cells = f'<row r="2">{text("B2", "text")}{text("C2", "label")}</row>'
    cells += f'<row r="3">{text("B3", "good")}<c r="C3" t="e"><f>NA()</f><v>#N/A</v></c></row>'
    main = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationships><Relationship Id="r1" Type="{}" Target="{}"/></Relationships>'
    sheets = '<sheets><sheet name="a" r:id="r1"/></sheets>'
    parts = {
        "_rels/.rels": link.format(f"{links}/officeDocument", "xl/workbook.xml"),
        "xl/workbook.xml": f'<workbook {main} xmlns:r="{links}">{sheets}</workbook>',
        "xl/_rels/workbook.xml.rels": link.format(f"{links}/worksheet", "worksheets/sheet1.xml"),
        "xl/worksheets/sheet1.xml": f"<worksheet {main}><sheetData>{cells}</sheetData></worksheet>",
    }
    for file in (save("a.xlsx", zipped(parts)), save("a.csv", "text,label\ngood,#N/A\n")):
        (record,) = read(file)
        assert record.text("text") == "good"
        with pytest.raises(DataError, match="'label' holds the spreadsheet error #N/A"):
            record.get("label")


@pytest.mark.parametrize(
    ("cell", "others", "number"),
    [
        ("1.250", ["0.500"], 1.25),
        ("1.250", [*["900"] * 300, "12,5"], 1250),
        ("1.250", ["2.000.000"], 1250),
        ("1,250", ["3.5"], 1250),
        ("1,250", ["0,5"], 1.25),
        ("1.250", ["900", "3.800"], None),
        ("1.250", ["0.5", "0,5"], None),
    ],
)
def test_a_column_decides_between_a_fraction_and_thousands(save, cell, others, number):
    record = next(read(save("a.tsv", "text\tprice\n" + "".join(f"a\t{each}\n" for each in [cell, *others]))))
    if number is None:
        with pytest.raises(DataError, match=r"may be 1\.25 or 1250"):
            record.number("price")
    else:
        assert record.renamed({"score": "price"}).number("score") == number and record.text("price") == cell


def test_rows_stream_up_to_a_failure_that_names_its_line(save):
    content = gzip.compress("".join(f'{{"a": {i}}}\n' for i in range(30_000)).encode())
    records = read(save("a.jsonl.gz", content[: len(content) // 2]))
    assert next(records).values == {"a": 0}
    with pytest.raises(DataError, match=r"after line \d{5}: it was cut short"):
        list(records)


@pytest.mark.parametrize("name", FILES)
def test_the_size_limit(rows, name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_SIZE", 100)
    assert rows(name, FILES[name][0]) == FILES[name][1]
    with pytest.raises(DataError, match=r"line 2.*over the limit"):
        rows(name, FILES[name][0].replace("café", "x" * 101))


@pytest.mark.parametrize("around", ["{}", "[{}]"])
def test_the_nesting_limit(rows, around):
    def nested(depth):
        return around.format('{"a":' * depth + "1" + "}" * depth)

    assert len(rows("a.json", nested(64))) == 1
    for depth in (65, 100_000):
        with pytest.raises(DataError, match=r"line 1.*more than 64 levels"):
            rows("a.json", nested(depth))


def test_long_text_comes_in_pieces_cut_at_line_ends(save, monkeypatch):
    monkeypatch.setattr(plain_text, "PIECE_SIZE", 6)
    records = list(read(save("a.txt", "one\ntwo\nthree\n\nfour")))
    assert [record.values["text"] for record in records] == ["one\ntwo\n", "three\n", "\nfour"]
    assert [record.origin[-6:] for record in records] == ["line 1", "line 3", "line 4"]


def test_parquet_gives_plain_python(rows):
    written = [{"image": {"bytes": b"\xff\0", "path": None}, "tags": ["a"], "n": i} for i in range(300)]
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(written), sink, row_group_size=70)
    content = sink.getvalue().to_pybytes()
    assert rows("a.parquet", content) == rows("part-0", content) == written
    with pytest.raises(DataError, match="can't be read as Parquet"):
        rows("a.parquet", content[:-20])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"PK\x03\x04\0\0", "Excel workbook"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.txt", b"\x89PNG" + bytes(50), "doesn't look like UTF-8 text"),
        ("a.dat", "some words\n", "format.kind"),
    ],
)
def test_other_files_are_named_for_what_they_are(rows, name, content, cause):
    with pytest.raises(DataError, match=cause):
        rows(name, content)


def test_kind_overrides_the_extension(rows):
    assert rows("a.json", json.dumps({"a": 1}), kind="text") == [{"text": '{"a": 1}'}]


@pytest.mark.parametrize(
    "setting", [{"kind": "cvs"}, {"names": "text"}, {"names": ["a", "a"]}, {"delimiter": "tab"}, {"encoding": "ansi8"}]
)
def test_wrong_settings(rows, setting):
    with pytest.raises(ConfigError, match=f"format.{next(iter(setting))}"):
        rows("a.csv", "a,b\n", **setting)


NAMES = {
    "stsb-captions": ["genre", "file", "year", "id", "score", "sentence1", "sentence2"],
    "goemotions": ["text", "labels", "id"],
}
COUNTS = {
    "hh-rlhf-helpful": {"train.jsonl.gz": 1249, "test-explicit.jsonl.gz": 200},
    "ultrafeedback": {"train.jsonl": 1000},
    "llms-from-scratch-preference": {"train.json": 935},
    "llama-factory-dpo-demo": {"train.json": 250},
    "dolly": {"train.jsonl": 3000},
    "tiny-shakespeare": {"train.txt": 1},
    "banking77": {"train.csv": 10003, "test.csv": 3080},
    "stsb-captions": {"sts-train.csv": 1000, "sts-dev.csv": 375, "sts-test.csv": 375},
    "emobank": {"train.csv": 8062, "dev.csv": 1000, "test.csv": 1000},
    "goemotions": {"train.tsv": 43410, "test.tsv": 5427},
    "wnut17": {"wnut17train.conll": 3394, "emerging.dev.conll": 1009, "emerging.test.annotated": 1287},
    "xquad-en": {"train.json": 970, "test.json": 220},
    "vqa-rad": {"train.json": 1146},
}


@pytest.mark.parametrize("name", COUNTS)
def test_real_data_has_its_published_row_counts(shared_data, name):
    format = FileFormat(names=NAMES.get(name))
    assert {file: sum(1 for _ in read(shared_data / name / file, format)) for file in COUNTS[name]} == COUNTS[name]
