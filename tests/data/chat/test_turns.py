import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.chat import templates
from tests.data.chat.helpers import assistant, chat, encode, marked, report, user
from trainer.data import PaddedPreference
from trainer.data.chat import turns
from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import DataError

FORGETS = templates.DROPS_OLD_REASONING.replace("loop.last", "loop.last and not add_generation_prompt")
RESULT = {"role": "tool", "content": "T"}


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss_mask": 0}, {"train": False}, {"loss_weight": 0.0}])
@pytest.mark.parametrize("template", [templates.PLAIN, templates.TAGGED])
def test_a_turn_that_is_marked_not_to_be_trained_is_context(sft, template, mark):
    messages = chat("P", "A", "Q", "B", "R", "C", "S", "D")
    messages[3] |= mark
    messages[7] |= mark
    (shown,) = marked(sft(chat_template=template), messages=messages)
    assert shown.replace(".", "") == (
        "<s>[user]P</s>[assistant]«A</s>»[user]Q</s>[assistant]B</s>[user]R</s>[assistant]«C</s>»"
    )
    assert "context only" in report(sft(chat_template=template), messages=messages)


def test_other_weights(sft, preference):
    for weight in (0.5, 2, "no"):
        with pytest.raises(DataError, match=r"message 2 .* weight of 0 or 1"):
            encode(sft(), messages=[user("Q"), assistant("A") | {"weight": weight}])
    unwanted = [assistant("A") | {"weight": 0}]
    for examples, lines in (
        encode(sft(), prompt="Q", completion=unwanted),
        encode(preference(), prompt="Q", chosen=unwanted, rejected=[assistant("B")]),
    ):
        assert not examples and "1 dropped" in lines


@pytest.mark.parametrize("template", [templates.PLAIN, templates.DROPS_OLD_REASONING])
def test_other_turns_in_a_completion_are_left_out(sft, template):
    row = {"prompt": "Q", "completion": [assistant("(done)A"), RESULT, assistant("B")]}
    shown = [marked(sft(chat_template=template, assistant_turns_only=only), **row)[0] for only in (False, True)]
    assert [text.replace("(done)", "") for text in shown] == [
        "<s>[user]Q</s>[assistant]«A</s>[tool]T</s>[assistant]B</s>»",
        "<s>[user]Q</s>[assistant]«A</s>»[tool]T</s>[assistant]«B</s>»",
    ]
    assert marked(sft(chat_template=template), **row) == shown[1:]


def test_context_turns_in_both_layouts_of_a_pair(preference, tiny_tokenizer):
    row = {"chosen": chat("Q", "A", "R", "B"), "rejected": chat("Q", "C", "S", "D")}
    row["rejected"][1] |= {"weight": 0}
    assert marked(preference(), **row) == [
        "<s>[user]Q</s>[assistant]«A</s>»[user]R</s>[assistant]«B</s>»C</s>[user]S</s>[assistant]«D</s>»"
    ]
    padded = PaddedPreference(batch_size=1, tokenizer=tiny_tokenizer)
    (example,), _ = encode(padded, **row)
    labels = [example.tokens[f"{side}_labels"] for side in row]
    assert [padded.decode(ids[ids >= 0]) for ids in labels] == ["A</s>B</s>", "D</s>"]


def test_a_pair_whose_trained_turn_is_cut_off_is_dropped(preference):
    chosen = [assistant("A" * 20) | {"weight": 0}, user("R"), assistant("B")]
    examples, lines = encode(preference(max_length=30), prompt="Q", chosen=chosen, rejected=[assistant("C")])
    assert not examples and "1 dropped: a completion has no token to score" in lines


def test_eos_ends_a_chat_whose_template_has_no_end_token(sft):
    template = templates.PLAIN.replace("</s>", "\n")
    assert marked(sft(chat_template=template), messages=chat("Q", "A", "R", "B")) == [
        "<s>[user]Q\n[assistant]«A\n»[user]R\n[assistant]«B\n</s>»"
    ]


def test_a_header_that_the_template_always_adds_is_not_trained(sft):
    template = templates.PLAIN.replace("if add_generation_prompt", "if true")
    assert marked(sft(chat_template=template), messages=chat("Q", "A", "R", "B")) == [
        "<s>[user]Q</s>[assistant]«A</s>»[user]R</s>[assistant]«B</s>»"
    ]


messages = st.one_of(
    st.builds(user, st.text("ax", max_size=2)),
    st.builds(assistant, st.sampled_from(["", "y", "y", "a ", "a(done)b"])),
    st.sampled_from([RESULT, assistant("no") | {"weight": 0}]),
)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.lists(messages, min_size=12, max_size=20),
    st.sampled_from([templates.DEFAULT_SYSTEM, templates.OPENS_A_THOUGHT, FORGETS]),
)
def test_excerpts_find_the_turns_that_the_whole_chat_does(sft, messages, template):
    found = marked(sft(chat_template=template), messages=messages)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(turns, "_SHORT_CHAT", math.inf)
        assert found == marked(sft(chat_template=template), messages=messages)


@pytest.mark.parametrize("follow_up", [user("Q"), RESULT])
def test_the_text_that_is_tokenized_grows_with_the_chat_and_no_faster(sft, monkeypatch, follow_up):
    sizes, encode_rendered = [], Tokenizer.encode_rendered
    monkeypatch.setattr(
        Tokenizer, "encode_rendered", lambda *args: sizes.append(len(args[1])) or encode_rendered(*args)
    )

    def characters(answers):
        sizes.clear()
        encode(sft(max_length=10**6), messages=[user("Q"), *[assistant("A"), follow_up] * answers])
        return sum(sizes)

    assert characters(200) < 12 * characters(20)
