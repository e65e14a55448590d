"""The cache of tokens, and the rows that suit a device."""

import dataclasses
import errno
import gc
import hashlib
import os
import pathlib
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from flax import serialization
from PIL import Image

from tests.toy import write_rows
from trainer.data import Example, PaddedPreference, Tally, Text, TokenPipeline
from trainer.data.readers import Record
from trainer.errors import ConfigError, DataError, StorageError
from trainer.system import devices, files


def rows_tokenized(path, **fields):
    with mock.patch.object(Text, "encode", autospec=True, side_effect=Text.encode) as encode:
        Text(path=path, **{"batch_size": 1} | fields).load()
    return encode.call_count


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


def test_rows_suit_the_device_unless_their_size_is_given():
    source, sizes = [{"text": "a" * 100}], np.random.RandomState(0).randint(20, 900, 1000)
    pipeline = Text(source=source, batch_size=64)
    assert pipeline.microbatch_tokens == PaddedPreference(batch_size=1).microbatch_tokens == 1024
    target = dataclasses.replace(devices.current(), row_tokens=4096, row_multiple=512, most_row_widths=1)
    with devices.planning_for(target):
        (width,) = pipeline.packer(sizes, 1).widths
        assert pipeline.microbatch_tokens == 4096 and width > 1024 and width % 512 == 0
        assert Text(source=source, batch_size=64, microbatch_tokens=128).packer(sizes // 10, 1).widths == (128,)
    with pytest.raises(ConfigError, match="microbatch_tokens must be at least 1"):
        Text(batch_size=1, microbatch_tokens=0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path))
    monkeypatch.setattr(files, "SECONDS_BEFORE_RETRIES", (0, 0))
    return tmp_path / "examples"


def load(text):
    return Text(source=[{"text": text}], batch_size=1).load()


def entries(cache):
    return {file.parent for file in cache.glob("*/examples.msgpack")}


def test_a_source_with_images_is_reused_until_a_pixel_or_colour_differs():
    def rows_with(pixel, colour):
        image = Image.new("P", (4, 4), pixel)
        image.putpalette([colour, 0, 0] * 2)
        return rows_tokenized(None, source=[{"text": "a", "image": image, "file": pathlib.Path("a.png")}])

    assert [rows_with(0, 9), rows_with(0, 9), rows_with(1, 9), rows_with(0, 8)] == [1, 0, 1, 1]


def test_a_subclass_that_reads_a_setting_never_gets_stale_tokens_and_leaves_none_behind(cache, monkeypatch):
    class Prefixed(Text):
        def encode(self, record, tally):
            return super().encode(Record({"text": os.environ["PREFIX"] + record.text("text")}), tally)

    for prefix in ("a", "bbb"):
        monkeypatch.setenv("PREFIX", prefix)
        assert Prefixed(source=[{"text": "x"}], batch_size=1).load().tokens == len(prefix) + 2
    gc.collect()
    assert not entries(cache)


def test_rows_that_hold_an_unknown_object_are_tokenized_every_time():
    assert [rows_tokenized(None, source=[{"text": "a", "hook": print}]) for _ in range(2)] == [1, 1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneOfMany(TokenPipeline):
    def encode(self, record, tally):
        labels = (np.arange(10_000) == record.get("label")).astype(np.float32)
        yield Example(tokens={"input_ids": np.ones(2, np.int32)}, values={"labels": labels})


def test_mostly_empty_values_take_little_room_and_keep_their_fingerprint(cache):
    pipeline = OneOfMany(source=[{"label": 7}, {"label": -1}], batch_size=1)
    dataset, written = pipeline.load(), [next(pipeline.encode(record, None)) for record in pipeline.records()]
    assert (entries(cache).pop() / "examples.msgpack").stat().st_size < 500
    for read, example in zip(dataset.examples, written, strict=True):
        np.testing.assert_array_equal(read.values["labels"], example.values["labels"], strict=True)
    dense = b"".join(serialization.msgpack_serialize(dataclasses.asdict(example)) for example in written)
    assert dataset.fingerprint == files.digest([hashlib.sha256(dense).hexdigest()])


def test_pruning_takes_what_was_used_longest_ago(cache, monkeypatch):
    load("a" * 900)
    (first,) = entries(cache)
    load("b" * 900)
    (second,) = entries(cache) - {first}
    load("a" * 900)
    monkeypatch.setenv("TRAINER_CACHE_GB", str(2.5 * sum(file.stat().st_size for file in first.iterdir()) / 1e9))
    load("c" * 900)
    assert len(entries(cache)) == 2 and first.exists() and not second.exists()


def test_pruning_spares_what_is_in_use_and_what_is_not_ours(cache, monkeypatch):
    load("annotated")
    (annotated,) = entries(cache)
    (annotated / "notes.txt").write_text("mine")
    (cache / "mine").mkdir()
    (cache / "mine" / "examples.msgpack").write_text("mine")
    monkeypatch.setenv("TRAINER_CACHE_GB", "0")
    live = load("live")
    load("passing")
    load("last")
    assert len(entries(cache)) == 4 and len(list(annotated.iterdir())) == 5 and live.examples[0].size
    del live
    load("one more")
    assert len(entries(cache)) == 3


def test_another_process_keeps_its_tokens_until_it_is_killed(cache, monkeypatch):
    load("theirs")
    (theirs,) = entries(cache)
    hold = "import filelock, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); print(flush=True); input()"
    command = [sys.executable, "-c", hold, cache / ".claims" / f"{theirs.name}-{'0' * 32}.lock"]
    monkeypatch.setenv("TRAINER_CACHE_GB", "0")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        load("ours")
        assert theirs.exists()
        other.kill()
    load("more of ours")
    assert not theirs.exists()


def failing(function, code, times):
    failures = iter(range(times))

    def call(*args):
        if next(failures, None) is not None:
            raise OSError(code, "It failed")
        return function(*args)

    return call


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_a_failed_read_is_retried_then_reported_and_is_no_damage(cache, monkeypatch, code):
    before, names = load("a").fingerprint, sorted(cache.iterdir())
    monkeypatch.setattr(files, "file_digest", failing(files.file_digest, code, 5))
    with pytest.raises(StorageError, match=r"read the token cache .*It failed"):
        load("a")
    assert load("a").fingerprint == before and sorted(cache.iterdir()) == names


def test_a_failed_write_is_retried_then_reported_and_leaves_nothing(cache, monkeypatch):
    monkeypatch.setattr("trainer.data.cache._BYTES_WRITTEN_AT_ONCE", 1)
    monkeypatch.setattr(np, "save", failing(np.save, errno.ENOSPC, 5))
    with pytest.raises(StorageError, match=r"TRAINER_CACHE.*the disk is full"):
        load("a")
    assert not entries(cache)
    dataset = Text(source=[{"text": "one"}, {"text": "two"}], batch_size=1).load()
    assert [dataset.pipeline.show(example)[:5] for example in dataset.examples] == ["o⟦ne<", "t⟦wo<"]


def test_the_parts_work_without_a_dataset_or_the_cache(cache):
    pipeline = Text(source=[{"text": "ab"}, {"text": " "}, {"text": "c" * 60}], max_length=64, batch_size=2)
    (source,), tally = pipeline.sources(), Tally()
    encoder = pipeline.encoder(source.records())
    short, long = (example for record in source.records(tally) for example in encoder(record, tally))
    assert tally.rows == 3 and tally.lines() == ["1 dropped: no text (first: source[1])"]
    batcher = pipeline.batcher(short, np.array([short.size]), shards=1)  # It has seen no example as long as the other.
    assert batcher([short, long]).tokens == 3 + 61 and not cache.exists()


def test_workers_encode_the_same_examples_and_name_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.data.encoding._ROWS_BEFORE_WORKERS", 5)
    rows = [{"text": "word " * (number % 7)} for number in range(300)]
    rows[40] = rows[290] = {"txet": "a"}
    path = write_rows(tmp_path / "a.jsonl", rows)

    def load(workers, **fields):
        monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / str(workers)))
        return Text(path=path, batch_size=1, max_length=16, num_workers=workers, **fields).load()

    alone, shared = (load(workers, skip_bad_rows=True) for workers in (0, 1))
    assert (shared.fingerprint, shared.notes) == (alone.fingerprint, alone.notes)
    assert "2 skipped as bad" in str(shared.notes)
    np.testing.assert_array_equal(*(data.examples.locate(0)[0].row_numbers for data in (shared, alone)))
    with pytest.raises(DataError, match=r"a\.jsonl, line 41"):
        load(1)
