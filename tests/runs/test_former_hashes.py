from tests.tiny_bert import tiny_bert
from tests.toy import write_rows
from trainer.data import HeldOut, Questions, TokenPipeline
from trainer.runs.record import with_todays_hashes
from trainer.train.datasets import Datasets

ROWS = [{"context": f"a b {n}", "question": "q", "answer": "b"} for n in range(3)]


def test_questions_are_known_after_a_move_and_by_the_hash_that_named_their_file(tmp_path, monkeypatch):
    bert = tiny_bert(tmp_path)

    def load(name, rows=ROWS):
        pipeline, held_out = Questions(path=write_rows(tmp_path / name, rows), tokenizer=bert, batch_size=2), HeldOut()
        return Datasets.load(pipeline, held_out).with_evaluators({"eval": held_out})

    def hashes(record):
        return record["data"], record["evaluation_data"]

    with monkeypatch.context() as patch:
        patch.setattr(Questions, "load", TokenPipeline.load)
        released = load("a.jsonl").record
    today = load("a.jsonl")
    assert hashes(released) != hashes(with_todays_hashes(released, today.former_hashes())) == hashes(today.record)
    edited = load("a.jsonl", [row | {"answer": "a"} for row in ROWS])
    assert hashes(load("moved.jsonl").record) == hashes(today.record) != hashes(edited.record)
    assert with_todays_hashes(released, edited.former_hashes())["data"] != edited.fingerprint
