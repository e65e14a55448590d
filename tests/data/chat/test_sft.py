import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.chat import templates
from tests.data.chat.helpers import assistant, chat, encode, marked, report, user
from trainer.errors import DataError

CHAT = chat("Q", "A", "R", "B")


def test_the_loss_is_on_the_completion(sft):
    assert marked(sft(), prompt="Q", completion=" A") == ["<s>Q« A</s>»"]
    assert marked(sft(), prompt=CHAT[:3], completion="B") == [
        "<s>[user]Q</s>[assistant]A</s>[user]R</s>[assistant]«B</s>»"
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (templates.PLAIN, "<s>[user]Q</s>[assistant]«A</s>»[user]R</s>[assistant]«B</s>»"),
        (templates.OPENS_A_THOUGHT, "<s>[user]Q</s>[assistant]«A</s>»[user]R</s>[assistant]«B</s>»"),
        (templates.TAGGED, "<s>[user]Q</s>.[assistant]«A</s>».[user]R</s>.[assistant]«B</s>»."),
    ],
    ids=["plain", "opens a thought", "tagged"],
)
def test_every_assistant_turn_or_the_last(sft, template, expected):
    assert marked(sft(chat_template=template), messages=CHAT) == [expected]
    assert marked(sft(chat_template=template, last_turn_only=True), messages=CHAT) == [
        expected.replace("«A</s>»", "A</s>")
    ]


def test_a_turn_that_the_template_rewrites_is_trained_as_it_was_written(sft):
    pipeline, messages = sft(chat_template=templates.DROPS_OLD_REASONING), chat("P", "C", "Q", "hm(done)A", "R", "B")
    assert marked(pipeline, messages=messages) == [
        "<s>[user]P</s>[assistant]C</s>[user]Q</s>[assistant]A</s>[user]R</s>[assistant]«B</s>»",
        "<s>[user]P</s>[assistant]«C</s>»[user]Q</s>[assistant]«hm(done)A</s>»",
    ]
    examples, lines = encode(pipeline, messages=messages)
    assert "1 extra sequences" in lines
    assert examples[0].group == examples[1].group == encode(pipeline, messages=chat("P", "other"))[0][0].group


def test_a_turn_that_cannot_be_found_is_an_error(sft):
    with pytest.raises(DataError, match="generation"):
        encode(sft(chat_template=templates.NUMBERS_FROM_THE_END), messages=CHAT)


def test_chats_that_open_or_end_unusually(sft):
    messages = [assistant("Hi"), user("Q"), assistant("A"), user("Bye")]
    assert marked(sft(), messages=messages) == ["<s>[assistant]«Hi</s>»[user]Q</s>[assistant]«A</s>»"]
    assert "after the last assistant turn" in report(sft(), messages=messages)
    for messages in ([user("Q")], []):
        examples, lines = encode(sft(), messages=messages)
        assert not examples and "dropped: no assistant turn" in lines


@pytest.mark.parametrize(
    ("mode", "max_length", "expected"),
    [
        ("keep_end", 63, ["<s>[user]R</s>[assistant]«B</s>»[user]S</s>[assistant]«C</s>»"]),
        ("keep_end", 42, ["<s>[user]S</s>[assistant]«C</s>»"]),
        ("keep_start", 42, ["<s>[user]Q</s>[assistant]«A</s>»[user]R</s>[assistant]«B»"]),
        ("keep_start", 29, ["<s>[user]Q</s>[assistant]«A</s>»[user]R"]),
        ("keep_start", 20, []),
        ("drop", 63, []),
    ],
)
def test_a_chat_that_is_too_long(sft, mode, max_length, expected):
    pipeline, messages = sft(truncation_mode=mode, max_length=max_length), [*CHAT, *chat("S", "C")]
    assert marked(pipeline, messages=messages) == expected
    (line,) = report(pipeline, messages=messages).splitlines()
    assert f"max_length={max_length}" in line


turns = st.lists(
    st.tuples(st.text("ab ]", max_size=4), st.sampled_from(["", "ab", "a(done)b"])), min_size=1, max_size=4
)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(turns, st.sampled_from([templates.DEFAULT_SYSTEM, templates.TAGGED, templates.DROPS_OLD_REASONING]))
def test_the_targets_are_exactly_the_answers(sft, turns, template):
    examples = marked(sft(chat_template=template), messages=chat(*(text for turn in turns for text in turn)))
    assert re.findall("«(.*?)»", "".join(reversed(examples))) == [answer + "</s>" for _, answer in turns]
