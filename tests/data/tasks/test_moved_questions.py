import json

from tests.tiny_bert import tiny_bert
from tests.toy import write_rows
from trainer.data import HeldOut, Questions, TokenPipeline
from trainer.runs.record import describe, differences, with_todays_hashes
from trainer.train.datasets import Datasets

ROWS = [{"context": f"a b {n}", "question": "q", "answer": "b"} for n in range(3)]


def test_questions_are_known_after_a_move_and_by_the_hash_that_named_their_file(tmp_path, monkeypatch):
    bert = tiny_bert(tmp_path)

    def record(name, rows=ROWS):
        train = Questions(path=write_rows(tmp_path / name, rows), tokenizer=bert, batch_size=2).dataset
        train, held = HeldOut().take_from(train)
        return json.loads(
            json.dumps(
                describe(None, None, Datasets(train.pipeline.feed(train), {"train": train, "eval": held}).record, 1)
            )
        )

    def hashes(record):
        return record["data"], record["evaluation_data"]

    today, edited = record("a.jsonl"), record("a.jsonl", [row | {"answer": "a"} for row in ROWS])
    assert hashes(record("moved.jsonl")) == hashes(today) != hashes(edited)
    monkeypatch.setattr(Questions, "load", TokenPipeline.load)
    released = record("a.jsonl")
    assert hashes(released) != hashes(with_todays_hashes(released, today["former_hashes"])) == hashes(today)
    assert differences(with_todays_hashes(released, edited["former_hashes"]), edited)
