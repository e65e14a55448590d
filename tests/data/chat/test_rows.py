import json

import pytest

from tests.data.chat import templates
from tests.data.chat.helpers import assistant, chat, marked, pair, report, system, user
from trainer.errors import ConfigError, DataError

ANSWERS = {"chosen": [assistant("yes")], "rejected": [assistant("no")]}
WHOLE_CHATS = {"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")}
STRINGS = {"chosen": "yes", "rejected": "no"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Q")], **ANSWERS},
        {"prompt": [user("Q")], **STRINGS},
        {"prompt": "Q", **ANSWERS},
        WHOLE_CHATS,
        {"prompt": "Q", "messages": chat("Q", "yes"), **WHOLE_CHATS},
        {"prompt": [user("Q")], **WHOLE_CHATS},
        {"messages": json.dumps([user("Q")]), **STRINGS},
        {"prompt": [{**user("Q"), "tool_calls": None}], "system": None, "tools": [], **ANSWERS},
        {"prompt": "Q", "system": "", **STRINGS},
        {"instruction": "Q", "input": "", "output": "unused", **STRINGS},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ],
)
def test_every_chat_layout_of_a_pair(preference, row):
    assert pair(preference(), **row) == ("<s>[user]Q</s>[assistant]", "yes</s>", "no</s>")
    assert "1 " not in report(preference(), **row)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Q\n\nC")], "completion": [assistant("A")]},
        {"instruction": "Q", "input": "C", "output": "A"},
        {"instruction": "Q", "context": "C", "response": "A", "category": "qa"},
        {"messages": chat("Q\n\nC", "A")},
        {"prompt": "Q", "messages": chat("Q\n\nC", "A")},
        {"conversations": [{"from": "human", "value": "Q\n\nC"}, {"from": "gpt", "value": "A"}]},
    ],
)
def test_every_chat_layout_of_a_demonstration(sft, row):
    assert marked(sft(), **row) == ["<s>[user]Q\n\nC</s>[assistant]«A</s>»"]


def test_mapped_columns(sft):
    pipeline = sft(source=[{"question": "Q", "answer": 42}], columns={"prompt": "question", "completion": "answer"})
    assert pipeline.loaded_tokenizer.decode(pipeline.dataset.examples[0].tokens["input_ids"]) == "<s>Q42</s>"


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("It is blue", "It is black", "It is"),
        ("It is blue", "It is red", "It is"),
        ("It is blue", "It is blue today", "It is blue"),
        ("It is blue", "It is bluer", "It is"),
        ("Q:\nblue", "Q:\nblack", "Q:\n"),
        ("blue", "black", ""),
        ("天是什么颜色？是蓝的", "天是什么颜色？是黑的", "天是什么颜色？"),
        ("\n\nHuman: Q\n\nAssistant: It is blue", "\n\nHuman: Q\n\nAssistant: It is red", "\n\nHuman: Q\n\nAssistant:"),
        ("Q\n\nAssistant: a\n\nAssistant: b", "Q\n\nAssistant: c\n\nAssistant: b", "Q\n\nAssistant:"),
    ],
)
def test_the_prompt_that_two_texts_share(preference, chosen, rejected, prompt):
    expected = ("<s>" + prompt, chosen[len(prompt) :] + "</s>", rejected[len(prompt) :] + "</s>")
    assert pair(preference(), chosen=chosen, rejected=rejected) == expected


def test_a_chat_that_starts_the_other_keeps_its_answer(preference):
    prompt, chosen, rejected = pair(preference(), chosen=chat("Q", "A"), rejected=chat("Q", "A", "R", "B"))
    assert (prompt, chosen, rejected) == ("<s>[user]Q</s>[assistant]", "A</s>", "A</s>[user]R</s>[assistant]B</s>")


def test_a_prompt_that_the_chats_contradict_is_counted(preference):
    assert "doesn't repeat" in report(preference(), prompt="Other", **WHOLE_CHATS)


def test_plain_strings_go_through_the_template_only_on_request(preference):
    assert pair(preference(), prompt="Q", **STRINGS) == ("<s>Q", "yes</s>", "no</s>")
    assert "use_chat_template" in report(preference(), prompt="Q", **STRINGS)
    assert not report(preference(tokenizer=None), prompt="Q", **STRINGS)
    templated = preference(use_chat_template=True)
    assert pair(templated, prompt="Q", **STRINGS) == ("<s>[user]Q</s>[assistant]", "yes</s>", "no</s>")
    assert not report(templated, prompt="Q", **STRINGS)


def test_a_transcript_goes_through_the_template_turn_by_turn(preference):
    start = "Human: Q\n\nAssistant: A\n\nHuman: R"
    whole = {side: f"\n\n{start}\n\nAssistant: {text}" for side, text in STRINGS.items()}
    expected = ("<s>[user]Q</s>[assistant]A</s>[user]R</s>[assistant]", "yes</s>", "no</s>")
    assert pair(preference(use_chat_template=True), prompt=start, **STRINGS) == expected
    assert pair(preference(use_chat_template=True), **whole) == expected


def test_system_tools_and_template_arguments(sft):
    row = {
        "system": "S",
        "tools": '[{"name": "f"}]',
        "chat_template_kwargs": {"mood": "calm"},
        "conversations": [
            {"from": "human", "value": "Q"},
            {"from": "function_call", "value": '{"name": "f", "arguments": {"n": 1}}'},
            {"from": "observation", "value": "2"},
            {"from": "gpt", "value": "A"},
        ],
    }
    assert marked(sft(chat_template=templates.TOOLS), **row) == [
        '<s>[tools][{"name": "f"}][mood]calm[system]S</s>[user]Q</s>'
        '[assistant]«f{"n": 1}</s>»[tool]2</s>[assistant]«A</s>»'
    ]
    assert not report(sft(chat_template=templates.TOOLS), **row)
    assert "'mood', which the chat" in report(sft(), messages=chat("Q", "A"), chat_template_kwargs={"mood": "calm"})


def test_template_arguments_as_a_field(sft):
    pipeline = sft(chat_template=templates.TOOLS, chat_template_kwargs={"mood": "calm"})
    assert marked(pipeline, messages=chat("Q", "A"))[0].startswith("<s>[mood]calm[user]")
    assert "[mood]shy[user]" in marked(pipeline, messages=chat("Q", "A"), chat_template_kwargs={"mood": "shy"})[0]
    with pytest.raises(ConfigError, match="can't set 'tokenize'"):
        sft(chat_template_kwargs={"tokenize": False})


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q", "yes"), "rejected_response": "no"},
        {"messages": chat("Q", "yes"), "rejected_response": [assistant("no")]},
        {"messages": chat("Q", "yes"), "rejected_messages": chat("Q", "no")},
        {"instruction": "Q", "response": "yes", "rejected_response": "no"},
        {"messages": chat("Q", "yes"), "chosen": "yes", "rejected": "no"},
    ],
)
def test_a_demonstration_with_a_rejected_answer_is_a_pair(preference, row):
    assert pair(preference(), **row) == ("<s>[user]Q</s>[assistant]", "yes</s>", "no</s>")
    assert "not used" not in report(preference(), **row)


def test_a_prompt_that_starts_the_answer_is_continued(sft, preference):
    prompt = chat("Q", "It is")
    assert marked(sft(), prompt=prompt, completion=" so") == ["<s>[user]Q</s>[assistant]It is« so</s>»"]
    sides = {"chosen": [assistant(" so")], "rejected": [assistant("n't")]}
    assert pair(preference(), prompt=prompt, **sides) == ("<s>[user]Q</s>[assistant]It is", " so</s>", "n't</s>")
    cut = marked(sft(max_length=30), prompt=chat("a long question", "It is"), completion=" so")
    assert cut == ["<s>[user]on</s>[assistant]It is« so</s>»"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "choosen": "a", "rejected": "b"}, "no column 'chosen'. Did you mean 'choosen'"),
        ({"prompt": "Q", "chosen": None, "rejected": "b"}, "'chosen' is null"),
        ({"prompt": "Q", "chosen": "a", "rejected": [assistant("b")]}, "both be text or both be messages"),
        ({"prompt": ["Q"], **ANSWERS}, "message 1 of column 'prompt' should have a 'role'"),
        ({"prompt": [{"content": "Q"}], **ANSWERS}, "no 'role'"),
        ({"prompt": [{"role": "usr", "content": "Q"}], **ANSWERS}, "Did you mean 'user'"),
        ({"prompt": [{"role": "user", "text": "Q"}], **ANSWERS}, "no 'content'"),
        ({"prompt": [user(["Q"])], **ANSWERS}, "text or a list of parts"),
        ({"chosen": chat("Q", "a"), "rejected": chat("R", "b")}, "first differ at message 1"),
        ({"prompt": [system("S"), user("Q")], "system": "T", **ANSWERS}, "system message differ"),
        ({"prompt": "Q", "tools": "[{", **ANSWERS}, "column 'tools'"),
        ({"prompt": "Q", "tools": {"name": "f"}, **ANSWERS}, "should be a list"),
        ({"prompt": "Q", "chat_template_kwargs": {"tokenize": True}, **ANSWERS}, "can't set 'tokenize'"),
    ],
)
def test_bad_pairs(preference, row, message):
    with pytest.raises(DataError, match=message):
        report(preference(), **row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "answer": "A"}, "Choose from 'question', 'answer'.*columns="),
        ({"prompt": "Q", "complete": "A"}, "Did you mean 'complete'"),
        ({"instruction": "Q", "output": None}, "'output' is null"),
        ({"messages": 3}, "list of messages"),
    ],
)
def test_bad_demonstrations(sft, row, message):
    with pytest.raises(DataError, match=message):
        report(sft(), **row)
