import json

import numpy as np
import pytest

from tests.tiny_bert import tiny_bert
from trainer.data import Classification, HeldOut, Questions, Tagging
from trainer.errors import DataError
from trainer.models import SequenceClassifier


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    bert = tiny_bert(tmp_path_factory.mktemp("bert"))
    return lambda cls, rows, **fields: cls(source=rows, tokenizer=bert, batch_size=2, **fields).dataset


def texts(name, *values):
    return [{"text": f"text {n}", name: value} for n, value in enumerate(values)]


@pytest.mark.parametrize(
    ("rows", "names", "targets"),
    [
        (texts("category", "b", " a", "None"), ("None", "a", "b"), [2, 1, 0]),
        (texts("label", 10, "2", 2.0), ("2", "10"), [1, 0, 0]),
        (texts("labels", "1,0", "1", ""), ("0", "1"), [[1, 1], [0, 1], [0, 0]]),
        (texts("label", ["x"], ["y", "x"]), ("x", "y"), [[1, 0], [1, 1]]),
        (texts("labels", [0, 1.0, 0], "[1, 1, 0]"), ("0", "1", "2"), [[0, 1, 0], [1, 1, 0]]),
        (texts("labels", "x; y", "y"), ("x", "y"), [[1, 1], [0, 1]]),
        (texts("score", "1,5", 2), ("score",), [[1.5], [2]]),
        (texts("label", 1, "0.25"), ("score",), [[1], [0.25]]),
    ],
)
def test_the_problem_and_its_labels_come_from_the_data(load, rows, names, targets):
    dataset = load(Classification, rows)
    assert dataset.pipeline.label_names == names
    assert [example.values["labels"].tolist() for example in dataset.examples] == targets


def test_an_unknown_or_ambiguous_label_is_reported_with_its_row(load):
    train = load(Classification, texts("label", "praise", "blame"))
    with pytest.raises(DataError, match=r"source\[1\]: the label 'prase' .* 'praise'"):
        HeldOut(source=texts("label", "blame", "prase")).take_from(train)
    with pytest.raises(DataError, match=r"source\[1\]: '8,2' may be a number or two labels"):
        load(Classification, texts("label", "3", "8,2"))


def test_names_may_come_from_a_file_and_labels_be_their_numbers(load, tmp_path):
    (tmp_path / "names.txt").write_text("joy\r\nfear\r\n\r\n", encoding="utf-8-sig")
    dataset = load(Classification, texts("label", 1, "JOY"), labels=str(tmp_path / "names.txt"))
    assert [example.values["labels"] for example in dataset.examples] == [1, 0]


@pytest.mark.parametrize(("labels", "kept"), [(("yes", "no"), True), ((1, 0), True), (("yes", "maybe"), False)])
def test_a_checkpoints_head_is_kept_if_it_covers_the_labels(load, tmp_path, labels, kept):
    config = tmp_path / "config.json"
    head = {"architectures": ["BertForSequenceClassification"], "id2label": {"1": "NO", "0": "YES"}}
    tiny_bert(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | head))
    names = load(Classification, texts("label", *labels), checkpoint=str(tmp_path)).pipeline.label_names
    assert (names == ("YES", "NO")) == SequenceClassifier(pretrained=str(tmp_path), labels=names).keeps_head == kept


def test_a_long_pair_loses_the_end_of_its_longer_text(load):
    dataset = load(Classification, [{"text": "a b", "text_pair": "c d e f g h", "score": 1}], max_length=8)
    assert dataset.pipeline.show(dataset.examples[0]) == "[CLS] a b [SEP] c d e [SEP] ⟦1⟧"
    assert "1 truncated" in dataset.notes[1]


def test_a_words_first_piece_has_its_tag_and_no_word_is_lost(load):
    row = {"tokens": ["in", "oslo", "\u200b", "is", "ab"], "tags": ["O", "B-LOC", "O", "O", "B-X"]}
    dataset = load(Tagging, [row], max_length=8)
    assert [dataset.pipeline.show(example) for example in dataset.examples] == [
        "[CLS] in⟦O⟧ o⟦B-LOC⟧ ##s ##l ##o [UNK]⟦O⟧ [SEP]",
        "[CLS] is⟦O⟧ a⟦B-X⟧ ##b [SEP]",
    ]
    with pytest.raises(DataError, match=r"source\[0\]: .* one length"):
        load(Tagging, [row | {"tags": ["O"]}])


@pytest.mark.parametrize("seed", range(5))
def test_windows_cover_the_context_and_point_at_the_answer_where_they_hold_it(load, seed):
    random = np.random.RandomState(seed)
    words = [str(word) for word in random.choice(list("abcdefg"), random.randint(5, 60))]
    words.insert(random.randint(len(words)), "x y z")
    dataset = load(Questions, [{"context": " ".join(words), "question": "q ?", "answer": "x y z"}], max_length=16)
    shown = [dataset.pipeline.show(example) for example in dataset.examples]
    assert all(("⟦x y z⟧" if "x y z" in text else "⟦[CLS]⟧") in text for text in shown)
    assert any("⟦x y z⟧" in text for text in shown) and dataset.sizes.max() <= 16
    assert " ".join(words).endswith(dataset.examples[len(shown) - 1].info["text"])


@pytest.mark.parametrize(
    ("answers", "message"),
    [({"text": ["b"], "answer_start": [0]}, "at 0, but at 2"), (["z"], "anywhere"), (7, "should be")],
)
def test_an_answer_that_is_not_in_its_context_is_reported_with_its_row(load, answers, message):
    with pytest.raises(DataError, match=rf"source\[0\]: .*{message}"):
        load(Questions, [{"context": "a b", "question": "q", "answers": answers}])


def test_one_answer_may_be_given_bare_and_null_means_none(load):
    rows = [
        {"context": "a b c", "question": "q", **given} for given in ({"answers": {"text": "b c"}}, {"answer": None})
    ]
    assert [example.info["answers"] for example in load(Questions, rows).examples] == [["b c"], []]
