import collections
import json

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.metrics.test_roc import mean_area
from tests.metrics.test_task_metrics import merged
from tests.tiny_bert import tiny_bert
from tests.toy import logged, train_config, write_rows
from trainer.__main__ import main
from trainer.errors import ConfigError
from trainer.summaries import ConfusionMatrix


def test_rows_are_true_labels_and_masked_examples_are_left_out():
    logits, labels = np.eye(3)[[0, 1, 1, 1, 2, 2]], np.array([0, 0, 0, 1, -100, 1])
    pieces = [(logits[:2], labels[:2], np.array([1, 1])), (logits[2:], labels[2:], np.array([1, 1, 1, 0]))]
    value = merged(ConfusionMatrix(label_names=["cat", "big\ndog", "eel"]), pieces)
    assert value.counts == [[1, 2, 0], [0, 1, 0], [0, 0, 0]]
    assert value.texts[0].splitlines()[1:3] == ["         cat  big dog  eel", "cat      1    2        0"]
    with pytest.raises(ConfigError, match="2 names for 3 logits"):
        ConfusionMatrix(label_names=["a", "b"]).get_state(logits, labels)


def test_of_many_labels_those_with_the_most_errors_are_shown():
    names = [letter * 50 for letter in "abcd"]
    true, predicted = np.array([0, 1, 1, 1, 3, 3]), [0, 3, 3, 2, 1, 3]
    value = merged(ConfusionMatrix(label_names=names, max_labels=2), [(np.eye(4)[predicted], true)])
    assert (value.rows, value.counts) == ([names[1], names[3]], [[0, 2, 1], [1, 1, 0]])
    caption, header, first, _ = value.texts[0].splitlines()
    assert "2 of the 4 labels" in caption and header.split() == ["#1", "#2", "(another)"] and names[1] in first


def test_several_labels_are_counted_one_by_one():
    logits, labels = np.array([[1.0, 1], [-1, 1], [-1, 1], [-1, -1]]), np.array([[1, 0], [1, 0], [1, 1], [0, 0]])
    value = merged(ConfusionMatrix(), [(logits, labels)])
    assert value.columns == ("found", "missed", "wrongly given", "rightly withheld")
    assert (value.rows, value.counts) == (["0", "1"], [[1, 2, 0, 1], [1, 0, 2, 1]])


@pytest.mark.end_to_end
def test_classify_evaluates_what_it_predicts_and_shows_the_names(tmp_path, capsys):
    names = ["<b>bad</b>", "fair", "good"]
    rows = [{"text": f"it is {n}" + " so" * (n % 5), "label": names[n % 3]} for n in range(23)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    fields = [f"model.pretrained={tiny_bert(tmp_path / 'bert')}", f"train_ds.path={path}", f"eval_ds.path={path}"]
    sizes = ["train_ds.batch_size=4", "train_ds.microbatch_tokens=32", "num_train_steps=12"]
    run, _ = train_config("classify", tmp_path / "run", *fields, *sizes, "schedules.learning_rate=3e-3")

    predictions, true = run.predict(path), np.array([row["label"] for row in rows])
    scores = np.array([[each["scores"][name] for name in names] for each in predictions])
    assert logged(tmp_path / "run", "eval")[-1]["metrics/roc_auc"] == pytest.approx(
        mean_area(scores, true[:, None] == names)
    )
    pairs = collections.Counter(zip(true, (each["label"] for each in predictions), strict=True))
    logged_matrix = json.loads((tmp_path / "run/texts.jsonl").read_text())
    assert logged_matrix["table"]["counts"] == [[pairs[row, column] for column in names] for row in names]

    events = EventAccumulator(str(tmp_path / "run/tensorboard/eval")).Reload()
    (shown,) = events.Tensors("summaries/confusion/text_summary")[-1].tensor_proto.string_val
    assert b"&lt;b&gt;bad&lt;/b&gt;  fair  good" in shown and "<b>bad</b>  fair  good" in capsys.readouterr().out
    assert main(["eval", str(tmp_path / "run")]) == 0 and "<b>bad</b>  fair  good" in capsys.readouterr().out
