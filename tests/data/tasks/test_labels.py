import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.tiny_bert import tiny_bert
from trainer.data import Classification, HeldOut, Tagging
from trainer.errors import DataError

NLI = ("entailment", "neutral", "contradiction")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def load(bert):
    def load(*labels, column="label", **fields):
        source = rows(*labels, column=column) if labels else None
        return Classification(source=source, tokenizer=bert, batch_size=2, **fields).dataset

    return load


def rows(*labels, column="label"):
    return [{"text": f"text {n}", column: label} for n, label in enumerate(labels)]


def targets(dataset):
    return [example.values["labels"].tolist() for example in dataset.examples]


def parquet(path, values, column, feature):
    described = json.dumps({"info": {"features": {column: feature}}})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(values, metadata={"huggingface": described}), path)
    return str(path)


def class_label(names):
    return {"_type": "ClassLabel", "names": names}


def with_head(folder, names):
    tiny_bert(folder)
    head = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(names))}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | head))
    return str(folder)


@pytest.mark.parametrize(
    ("labels", "note"),
    [
        (("b", "a\x1b", "b"), r"single-label classification with 2 labels: 'a\x1b' 1, 'b' 2"),
        ((["a", "b"], ["b"], []), "multi-label classification with 2 labels: 'a' 1, 'b' 2"),
        ((0.5, 2, 5), "regression on 'score' from 0.5 to 5 (mean 2.5)"),
    ],
)
def test_every_load_says_the_problem_and_the_counts(load, labels, note):
    assert load(*labels).notes[-1] == load(*labels).notes[-1] == note


def test_whole_numbers_are_one_label_however_written_and_keep_their_released_order(load):
    train = load("1.0", "2.0", "10.0", "2.0")
    assert train.pipeline.label_names == ("1.0", "10.0", "2.0")
    assert targets(HeldOut(source=rows("1", 2, "+10.00")).take_from(train)[1]) == [0, 2, 1]
    with pytest.raises(DataError, match="'0' is not one of"):
        HeldOut(source=rows("0")).take_from(train)


def test_spellings_are_merged_and_counted_unless_they_are_listed(load):
    labels = ("\N{FULLWIDTH LATIN CAPITAL LETTER V}ery  good.", "very good", "bad", "very good")
    dataset = load(*labels)
    assert dataset.pipeline.label_names == ("bad", "very good") and targets(dataset) == [1, 1, 0, 1]
    assert "1 have a label that is merged" in dataset.notes[1] and "source[0]" in dataset.notes[1]
    assert targets(load("A", "a", labels=["A", "a"])) == [0, 1]


@pytest.mark.parametrize(
    ("head", "names", "expected"),
    [
        (("CONTRADICTION", "NEUTRAL", "ENTAILMENT"), ("CONTRADICTION", "NEUTRAL", "ENTAILMENT"), [2, 0, 1]),
        (("LABEL_0", "LABEL_1", "LABEL_2"), ("LABEL_0", "LABEL_1", "LABEL_2"), [0, 2, 1]),
        (("x", "y", "z"), NLI, [0, 2, 1]),
    ],
)
def test_a_files_own_names_decide(load, tmp_path, head, names, expected):
    path = parquet(tmp_path / "a.parquet", rows(0, 2, -1, 1), "label", class_label(NLI))
    dataset = load(path=path, checkpoint=with_head(tmp_path, head), skip_bad_rows=True)
    assert dataset.pipeline.label_names == names and targets(dataset) == expected


def test_each_file_is_read_by_its_own_names(load, tmp_path):
    train = load(path=parquet(tmp_path / "a.parquet", rows(0, 1, 2), "label", class_label(NLI)))
    other = parquet(tmp_path / "b.parquet", rows(0, 1, 2), "label", class_label(NLI[::-1]))
    assert targets(HeldOut(path=other).take_from(train)[1]) == [2, 1, 0]


def test_tags_have_their_files_names_and_are_counted(bert, tmp_path):
    feature = {"_type": "List", "feature": class_label(["O", "B-X"])}
    path = parquet(tmp_path / "a.parquet", [{"tokens": ["in", "oslo", "is"], "tags": [0, 1, 0]}], "tags", feature)
    assert Tagging(path=path, tokenizer=bert, batch_size=1).dataset.notes[-1].endswith("labels: 'O' 2, 'B-X' 1")


@pytest.mark.parametrize(
    "cells",
    [
        ("('a', 'b c')", "('a',)", "()"),
        ("['a', 'b c']", "['a']", "[]"),
        ("['a'\n 'b c']", "['a']", "[]"),
        ("{'a', \"b c\"}", "{'a'}", "set()"),
        (("a", "b c"), {"a"}, ()),
    ],
)
def test_lists_are_read_as_python_prints_them(load, cells):
    dataset = load(*cells)
    assert dataset.pipeline.label_names == ("a", "b c") and targets(dataset) == [[1, 1], [1, 0], [0, 0]]


def test_parentheses_alone_make_no_list_and_a_broken_list_is_refused(load):
    assert load("(1)", "(b)").pipeline.label_names == ("(1)", "(b)")
    with pytest.raises(DataError, match=r"source\[1\]: .* is no list"):
        load("('a',)", "('a', 'b", column="labels")


@pytest.mark.parametrize(
    "labels",
    [("a", "b", "N/A"), ("a", "b", "nan"), ("a", "b", "?"), (1, 2, -1), (0, 1, "None"), (0.0, 1.0, float("nan"))],
)
def test_a_mark_for_no_label_is_a_bad_row(load, labels):
    with pytest.raises(DataError, match=r"source\[2\]"):
        load(*labels)
    dataset = load(*labels, skip_bad_rows=True)
    assert targets(dataset) == [0, 1] and len(dataset.pipeline.label_names) == 2


@pytest.mark.parametrize("labels", [(-1, 1), (-1, 0, 1), (-2, -1, 0, 1, 2), ("+", "-"), ("none", "mild", "severe")])
def test_the_same_marks_are_classes_where_they_belong(load, labels):
    assert len(load(*labels).pipeline.label_names) == len(labels)


def test_a_class_for_each_row_is_refused_unless_it_is_asked_for(load):
    for column, count in (("id", 6), ("label", 60)):
        with pytest.raises(DataError, match=f"'{column}' has {count} different values in {count} rows"):
            load(*range(count), column=column)
    assert len(load(*range(6), column="id", problem_type="single_label_classification")) == 6
