"""The real huggingface_hub client against a stand-in for the hub on loopback."""

import pytest

from trainer.data.readers import find_files, read
from trainer.errors import DataError

FILES = {
    "README.md": "# Toy",
    "data/train-0.jsonl": '{"n": 0}',
    "data/train-1.jsonl": '{"n": 1}',
    "data/test-0.jsonl": '{"n": 2}',
    "photos/rows.jsonl": '{"n": 3, "image": "cat.png"}',
    "photos/cat.png": "pixels",
}
TOY = "hf://datasets/me/toy"


@pytest.fixture(autouse=True)
def hub(stand_in_hub):
    stand_in_hub.add("datasets/me/toy", {"data/train-0.jsonl": '{"n": 9}'}, tag="v1")
    stand_in_hub.add("datasets/me/toy", FILES)
    return stand_in_hub


def records(path):
    return [record for file in find_files(path) for record in read(file)]


def test_a_glob_fetches_only_its_files_and_rows_keep_the_address(hub):
    found = records(f"{TOY}/**/train-*")
    assert [record.values["n"] for record in found] == [0, 1]
    assert found[1].origin == f"{TOY}/data/train-1.jsonl, line 1"
    assert hub.fetched == {"data/train-0.jsonl", "data/train-1.jsonl"}


def test_a_revision():
    assert [record.values for record in records(f"{TOY}@v1/data/train-0.jsonl")] == [{"n": 9}]


def test_a_folder_brings_its_images():
    (record,) = records(f"{TOY}/photos")
    assert (record.folder / record.text("image")).read_bytes() == b"pixels"


@pytest.mark.parametrize(
    ("path", "message"),
    {
        TOY: "different splits",
        f"{TOY}/data/trian-1.jsonl": "Did you mean 'data/train-1.jsonl'",
        f"{TOY}@v9/data": "no revision 'v9'",
        "hf://datasets/me/other/a.csv": "no data set me/other",
        "hf://me/toy": "should look like",
    }.items(),
)
def test_mistakes_are_told_before_any_download(hub, path, message):
    with pytest.raises(DataError, match=message):
        find_files(path)
    assert hub.fetched <= {"README.md"}


def with_configs(hub, card):
    files = {"all/train.jsonl": b'{"n": 0}\n{"n": 1}', "easy/train.jsonl": b'{"n": 0}', "README.md": card.encode()}
    hub.add("datasets/me/toy", files)


CARD = """---
configs:
- config_name: all
  data_dir: all
- config_name: easy
  data_files:
  - split: train
    path: easy/train*
{}---
"""


def test_of_several_configs_only_the_default_is_read(hub):
    with_configs(hub, CARD.format("  default: true\n"))
    assert [record.values for record in records(TOY)] == [{"n": 0}] and "all/train.jsonl" not in hub.fetched


@pytest.mark.parametrize("card", [CARD.format(""), "# No configs are listed"])
def test_without_a_default_the_configs_are_listed(hub, card):
    with_configs(hub, card)
    with pytest.raises(DataError, match=r"configs.*all.*easy"):
        find_files(TOY)


def test_offline_the_cache_serves_all_of_a_glob_or_none(hub):
    online = find_files(f"{TOY}/data/train-*")
    hub.go_offline()
    assert find_files(f"{TOY}/data/train-*") == online
    with pytest.raises(DataError, match="can't be downloaded"):
        find_files(f"{TOY}/data/*")
    with pytest.raises(DataError, match="isn't cached"):
        find_files("hf://datasets/me/other/a.csv")
