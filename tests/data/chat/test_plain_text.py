from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.chat.helpers import chat, encode, marked, report
from trainer.data.tasks.plain_text import Text


def test_windows(tiny_tokenizer):
    pipeline = Text(batch_size=1, tokenizer=tiny_tokenizer, max_length=4)
    assert marked(pipeline, text="abcdef") == ["<s>«abc»", "c«def»", "f«</s>»"]
    assert marked(pipeline, text="ab</s>") == ["<s>«ab</s>»"]
    assert len({example.group for example in encode(pipeline, text="abcdef")[0]}) == 3


def test_a_blank_document_is_counted():
    examples, lines = encode(Text(batch_size=1), text=" \n")
    assert not examples and "1 dropped: no text" in lines


def test_a_chat_in_place_of_a_document_is_counted():
    assert "SFT reads them" in report(Text(batch_size=1), text=repr(chat("Q", "A")))
    assert not report(Text(batch_size=1), text='[{"name": "Q"}]')


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(["a", " ", "é", "</s>"]), max_size=20), st.integers(2, 12))
def test_every_byte_but_the_first_is_a_target_once(pieces, max_length):
    text = "a" + "".join(pieces)
    examples, _ = encode(Text(batch_size=1, max_length=max_length), text=text)
    targets = [label for example in examples for label in example.tokens["labels"] if label >= 0]
    assert targets == [*(byte + 3 for byte in text.encode()[1:]), 1]
    assert all(example.size <= max_length for example in examples)
