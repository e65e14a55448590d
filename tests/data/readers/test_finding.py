import pytest

from trainer.data.readers import find_files
from trainer.errors import DataError


@pytest.fixture
def create(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def touch(names):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()

    return touch


def found(path):
    return " ".join(map(str, find_files(path)))


def test_a_folder_gives_its_data_files_in_order(create):
    create("d/b.jsonl d/a.jsonl.gz d/more/c.json d/README.md d/LICENSE d/.x.jsonl d/.git/y.json d/images/1.JPG")
    assert found("d") == "d/a.jsonl.gz d/b.jsonl d/more/c.json"


def test_globs_and_lists(create):
    create("d/train-1.csv d/train-0.csv d/test.csv d/e/f/train-2.csv d/x[1].csv")
    assert found("d/train*") == "d/train-0.csv d/train-1.csv"
    assert found("**/train-?.csv") == "d/e/f/train-2.csv d/train-0.csv d/train-1.csv"
    assert found(["d/x[1].csv", "*/test.csv"]) == "d/x[1].csv d/test.csv"


@pytest.mark.parametrize(
    "names",
    [
        "test.csv train.csv",
        "testset.json trainset.json",
        "dev/a.txt train/a.txt",
        "data.jsonl test.jsonl",
        "categories.json data.csv",
        "corpus.txt labels.txt",
        "a.jsonl a.jsonl.gz",
    ],
)
def test_a_folder_of_different_things_is_refused_with_a_list(create, names):
    create(" ".join(f"d/{name}" for name in names.split()))
    with pytest.raises(DataError, match=names.replace(" ", ", ")):
        find_files("d")


@pytest.mark.parametrize(
    ("path", "message"),
    {
        "data/trian.jsonl": "Did you mean 'train.jsonl'",
        "dta/train.jsonl": "Did you mean 'data'",
        "data/*.csv": "Choose from 'train.jsonl'",
        "pictures": "no data files",
        "": "empty",
    }.items(),
)
def test_nothing_found(create, path, message):
    create("data/train.jsonl pictures/a.png")
    with pytest.raises(DataError, match=message):
        find_files(path)


def test_a_saved_data_set_gives_the_shards_that_it_lists(create, tmp_path):
    create("d/train/data-1.arrow d/train/data-0.arrow d/train/cache-f3.arrow d/train/dataset_info.json")
    (tmp_path / "d/train/state.json").write_text('{"_data_files": [{"filename": "data-1.arrow"}]}')
    (tmp_path / "d/dataset_dict.json").write_text('{"splits": ["train"]}')
    assert found("d") == found("d/train") == "d/train/data-1.arrow"
    (tmp_path / "d/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(DataError, match="such as d/train"):
        find_files("d")
