"""The cache of tokens."""

import dataclasses

import pytest

from tests.toy import write_rows
from trainer.data import Text
from trainer.errors import DataError

ENCODED = []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Watched(Text):
    def encode(self, record, tally):
        ENCODED.append(record)
        return super().encode(record, tally)


def rows_tokenized(path, **fields):
    ENCODED.clear()
    Watched(path=path, **{"batch_size": 1} | fields).load()
    return len(ENCODED)


def test_tokens_are_made_again_only_if_contents_tokenizer_or_settings_differ(tmp_path, tiny_model):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "one"}, {"text": "two"}])
    assert [rows_tokenized(path), rows_tokenized(path, batch_size=2, seed=4)] == [2, 0]
    assert [rows_tokenized(path, max_length=3), rows_tokenized(path, tokenizer=tiny_model)] == [2, 2]
    assert rows_tokenized(write_rows(tmp_path / "a.jsonl", [{"text": "one"}, {"text": "owt"}])) == 2


def test_a_damaged_cache_is_set_aside_and_rebuilt(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path))
    pipeline = Text(path=write_rows(tmp_path / "a.jsonl", [{"text": "one"}]), batch_size=1)
    before = pipeline.load().fingerprint
    (file,) = tmp_path.glob("examples/*/examples.msgpack")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert pipeline.load().fingerprint == before
    assert "damaged" in capsys.readouterr().out and list(tmp_path.glob("examples/*.damaged-1"))


def test_a_broken_line_in_mid_file_stops_the_reading_unless_it_is_to_be_skipped(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "one"}\n{"text": \n{"text": "three"}\n')
    with pytest.raises(DataError, match=r"a\.jsonl, line 2"):
        Text(path=str(path), batch_size=1).load()
    dataset = Text(path=str(path), batch_size=1, skip_bad_rows=True).load()
    assert len(dataset) == 2 and "1 skipped as bad" in dataset.notes[1]


def test_titles_and_repeated_headers_are_counted(tmp_path):
    (path := tmp_path / "a.csv").write_text("My data\ntext,id\none,a\ntext,id\ntwo,b\n")
    assert Text(path=str(path), batch_size=1).load().notes[:3] == (
        "rows read: 2",
        f"1 passed over as a title above the header (first: {path}, line 1)",
        f"1 passed over as the same as the header (first: {path}, line 4)",
    )
