import functools

import jax
import numpy as np
import pytest

from tests.tiny_bert import tiny_bert
from trainer.core.microbatches import each_microbatch
from trainer.data import Example, Tagging
from trainer.metrics import AnswerMatch, EntityF1, MicroF1, Pearson
from trainer.metrics.spans import answer_scores, entities


def merged(metric, pieces, examples=()):
    states = (jax.device_get(metric.get_state(*piece)) for piece in pieces)
    return metric.compute(functools.reduce(lambda a, b: a.merge(b), states), examples)


def test_micro_f1_pools_the_counts_and_leaves_out_empty_slots():
    logits, labels = np.array([[1.0, 1, -1], [-1, 1, -1], [1, 1, 1]]), np.array([[1, 0, 1], [0, 1, 1], [0, 0, 0]])
    pieces = [(logits[:1], labels[:1], np.array([1])), (logits[1:], labels[1:], np.array([1, 0]))]
    assert merged(MicroF1(), pieces) == pytest.approx(2 * 2 / (3 + 4))


def test_pearson_matches_numpy_over_uneven_pieces_with_a_large_mean():
    x, noise = np.random.RandomState(0).randn(2, 30, 1).astype(np.float32)
    x, y, mask = x + 2000, x + noise - 500, np.arange(30) >= 4
    pieces = [(x[part], y[part], mask[part]) for part in np.split(np.arange(30), [3, 5, 20])]
    assert merged(Pearson(), pieces) == pytest.approx(np.corrcoef(x[4:, 0], y[4:, 0])[0, 1], rel=1e-3)


def test_entities_are_found_as_conll_finds_them():
    tags = ["I-A", "I-A", "B-A", "I-B", "O", "I-B", "S-B", "B-C", "E-C", "E-C"]
    assert entities(tags) == {("A", 0, 1), ("A", 2, 2), ("B", 3, 3), ("B", 5, 5), ("B", 6, 6), ("C", 7, 8), ("C", 9, 9)}


def test_entity_f1_needs_the_whole_entity_and_keeps_sentences_apart():
    batch = {
        "labels": np.array([[-100, 1, -100, 2, -100, 2, 0, -100]]),
        "positions": np.array([[0, 1, 2, 3, 0, 1, 2, 0]]),
    }
    batch["segment_ids"] = np.array([[1, 1, 1, 1, 2, 2, 2, 0]])
    batch["example_ids"] = np.array([[0, 1]])
    logits = np.eye(3)[[[2, 1, 0, 2, 2, 2, 2, 1]]]
    found = merged(EntityF1(label_names=["O", "B-X", "I-X"]), [(logits, batch)], [Example(tokens={})] * 2)
    assert found == dict.fromkeys(["f1", "precision", "recall"], 0.5)


def test_an_entity_that_crosses_two_windows_counts_once(tmp_path):
    rows = [{"tokens": ["a"] * 9, "tags": ["B-X", "O", "O", "O", "B-X", "I-X", "I-X", "I-X", "O"]}]
    pipeline = Tagging(
        source=rows, tokenizer=tiny_bert(tmp_path), labels=["O", "B-X", "I-X"], max_length=8, batch_size=1
    )
    dataset, pieces = pipeline.dataset, []
    assert len(dataset) == 2
    for number in (1, 0):  # The second window is all predicted as O, so only the short entity is right.
        (batch,) = each_microbatch(dataset.collator(1)([number]).arrays)
        pieces.append((np.eye(3)[np.maximum(batch["labels"], 0) * (number == 0)], batch))
    found = merged(EntityF1(label_names=pipeline.labels), pieces, dataset.examples)
    assert found == dict.fromkeys(["f1", "precision", "recall"], 0.5)


def test_answers_are_compared_as_squad_compares_them():
    assert answer_scores("The  Eiffel Tower!", "eiffel tower") == (1, 1)
    assert answer_scores("tower in Paris", "a tower") == (0, 0.5)
    assert [answer_scores("", ""), answer_scores("", "x")] == [(1, 1), (0, 0)]


def test_the_best_span_is_sought_in_the_context_of_every_window():
    def window(text):
        offsets = np.array([[0, 1], [2, 3], [4, 5]])
        return Example(tokens={}, info={"question": "q", "answers": ["x", "d e"], "text": text, "offsets": offsets})

    starts = np.array([[[9.0, 9, 0, 0, 4, 9], [0, 0, 3, 0, 0, 0]]])
    ends = np.array([[[9.0, 9, 4, 0, 0, 9], [0, 0, 0, 2, 0, 0]]])
    batch = {
        "context_span": np.array([[[2, 5]] * 2]),
        "example_mask": np.ones((1, 2)),
        "example_ids": np.array([[0, 1]]),
    }
    assert merged(AnswerMatch(), [(starts, ends, batch)], [window("b c d"), window("d e f")]) == {
        "exact_match": 1,
        "f1": 1,
    }
