import pytest

from tests.data.chat.helpers import encode, marked, pair, report
from trainer.data import Text
from trainer.errors import DataError

A, B, C, D = (byte + 3 for byte in b"abcd")
IDS = [A, B, C, D]


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"input_ids": IDS}, "a«bcd»"),
        ({"input_ids": str(IDS), "labels": [-100, -100, C, D]}, "ab«cd»"),
        ({"input_ids": IDS, "completion_mask": [0, 1, 1, 1], "assistant_masks": [0, 1, 0, 1]}, "a«b»c«d»"),
        ({"input_ids": [0, *IDS, 0], "attention_mask": [0, 1, 1, 1, 1, 0], "labels": [0, *IDS, 0]}, "a«bcd»"),
    ],
)
def test_ids_are_taken_as_they_are(sft, row, shown):
    assert marked(sft(tokenizer=None), **row) == marked(Text(batch_size=1), **row) == [shown]


def test_text_comes_before_ids(sft):
    assert marked(sft(tokenizer=None), prompt="Q", completion="A", input_ids=IDS) == ["Q«A</s>»"]
    assert marked(Text(batch_size=1), text="QA", input_ids=IDS) == ["Q«A</s>»"]


def test_too_many_ids(sft):
    row = {"input_ids": IDS, "labels": [-100, -100, -100, D]}
    assert marked(sft(tokenizer=None, max_length=3), **row) == ["bc«d»"]
    assert "lost the start of the prompt" in report(sft(tokenizer=None, max_length=3), **row)
    assert marked(sft(tokenizer=None, max_length=3), input_ids=IDS) == ["a«bc»"]
    assert marked(Text(batch_size=1, max_length=3), input_ids=IDS) == ["a«bc»", "c«d»"]
    assert "1 dropped" in report(sft(tokenizer=None), input_ids=IDS, labels=[-100] * 4)


def test_pairs(preference):
    pipeline = preference(tokenizer=None)
    assert pair(pipeline, prompt_ids=[A], chosen_ids=[B, C], rejected_ids=[D]) == ("a", "bc", "d")
    whole = {"prompt_input_ids": [A], "chosen_input_ids": [A, B, C], "rejected_input_ids": [A, D]}
    assert pair(pipeline, **whole) == ("a", "bc", "d")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [A, 259]}, "the id 259, but the byte tokenizer has 259 tokens"),
        ({"input_ids": [A, 1.5]}, "list of 32-bit integers"),
        ({"input_ids": IDS, "labels": [B, C, D, -100]}, "not shifted"),
        ({"input_ids": IDS, "attention_mask": [1]}, "1 entries for 4 ids"),
    ],
)
def test_bad_ids(sft, row, message):
    with pytest.raises(DataError, match=message):
        encode(sft(tokenizer=None), **row)
