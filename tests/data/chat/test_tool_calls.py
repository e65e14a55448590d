import json

import pyarrow
import pytest

from tests.data.chat import templates
from tests.data.chat.helpers import assistant, encode, marked, pair, report, user
from trainer.errors import DataError

FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"properties": {"n": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
RESULT = {"role": "tool", "content": "2"}
EXPECTED = [f'<s>[tools]{json.dumps(TOOLS)}[user]Q</s>[assistant]«add{{"n": 1}}</s>»[tool]2</s>[assistant]«A</s>»']

JOINS_ARGUMENTS = templates.TOOLS.replace("call.function.arguments | tojson", "'' + call.function.arguments")
PRINTS_ARGUMENTS = templates.TOOLS.replace("call.function.arguments | tojson", "call.function.arguments")
READS_BOTH = templates.TOOLS.replace(
    "call.function.arguments | tojson",
    "call.function.arguments if call.function.arguments is string else call.function.arguments | tojson",
)
NEEDS_CONTENT = templates.TOOLS.replace("{{ m.content }}", "{{ '' + m.content }}")
NEEDS_IDS = templates.TOOLS.replace(
    "{{ call.function.name }}", "{{ call.function.name if call.id | length == 9 else raise_exception('bad id') }}"
)


def call(arguments, name="add", **fields):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "7", "type": "function", "function": function}], **fields}


def around(message, result=RESULT):
    return [user("Q"), message, result, assistant("A")]


@pytest.mark.parametrize("template", [templates.TOOLS, JOINS_ARGUMENTS, PRINTS_ARGUMENTS, NEEDS_CONTENT, NEEDS_IDS])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": around(call('{"n": 1}', content="")), "tools": TOOLS},
        {"messages": around(call({"n": 1}, content=None), {**RESULT, "content": 2}), "tools": json.dumps(TOOLS)},
        {"messages": around({"role": "assistant", "tool_calls": '[{"name": "add", "arguments": {"n": 1}}]'})}
        | {"tools": [json.dumps(TOOLS[0])]},
        {
            "messages": around(
                {**assistant(None), "function_call": {"name": "add", "arguments": '{"n": 1}'}},
                {"role": "function", "name": "add", "content": [{"type": "text", "text": "2"}]},
            ),
            "functions": [FUNCTION],
        },
    ],
)
def test_every_dialect_of_a_call_in_every_kind_of_template(sft, template, row):
    assert marked(sft(chat_template=template), **row) == EXPECTED
    assert not report(sft(chat_template=template), **row)


def test_arguments_stay_as_written_where_the_template_reads_text(sft):
    for arguments in ('{"n":1}', "{broken"):
        assert f"«add{arguments}</s>»" in marked(sft(chat_template=READS_BOTH), messages=around(call(arguments)))[0]
    with pytest.raises(DataError, match="call to 'add' as a JSON object"):
        encode(sft(chat_template=templates.TOOLS), messages=around(call("{broken")))


def test_a_table_gives_the_tokens_of_its_rows(sft):
    other = {"type": "function", "function": {"name": "say", "parameters": {"properties": {"s": {"type": "string"}}}}}
    rows = [
        {"messages": around(call({"n": 1})), "tools": TOOLS},
        {"messages": around(call({"s": "x"}, "say")), "tools": [other]},
    ]
    pipeline = sft(chat_template=templates.TOOLS)
    for row, stored in zip(rows, pyarrow.Table.from_pylist(rows).to_pylist(), strict=True):
        assert stored != row and marked(pipeline, **stored) == marked(pipeline, **row)
        assert "null arguments" in report(pipeline, **stored)


def test_a_null_that_the_tool_asks_for_stays(sft):
    tool = {"name": "add", "parameters": {"properties": {"n": {"type": ["integer", "null"]}}}}
    (shown,) = marked(sft(chat_template=templates.TOOLS), messages=around(call({"n": None})), tools=[tool])
    assert '«add{"n": null}</s>»' in shown


@pytest.mark.parametrize(
    ("template", "what"),
    [
        (templates.PLAIN, "'tools'"),
        (templates.TOOLS.replace("in m.tool_calls", "in []"), "'tool_calls'"),
        (templates.TOOLS.replace("in messages", "in messages if m.role != 'tool'"), "a tool's result"),
    ],
)
def test_tool_use_that_the_template_cannot_show_is_a_bad_row(sft, template, what):
    with pytest.raises(DataError, match=f"has {what}, which .* Choose another template"):
        encode(sft(chat_template=template), messages=around(call({"n": 1})), tools=TOOLS)


def test_an_answer_that_the_template_empties_is_never_trained(sft, preference):
    template = templates.PLAIN.replace("m.content", "m.content if m.role == 'user'")
    examples, lines = encode(sft(chat_template=template), messages=[user("Q"), assistant("A")])
    assert not examples and "1 dropped: the chat template shows nothing" in lines
    examples, lines = encode(preference(chat_template=template), instruction="Q", chosen="A", rejected="B")
    assert not examples and "1 dropped" in lines


def test_calls_as_roles_and_as_parts(sft):
    first, second = (json.dumps({"name": "add", "arguments": {"n": n}}) for n in (1, 2))
    as_roles = [assistant("So"), *({"role": "tool_call", "content": text} for text in (first, second))]
    parts = [("reasoning", "hm "), ("text", "So"), ("tool_call", first), ("tool_call", second)]
    as_parts = [assistant([{"type": kind, "value": value} for kind, value in parts])]
    pipeline = sft(chat_template=templates.TOOLS.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}"))
    for turn, thought in ((as_roles, ""), (as_parts, "hm ")):
        messages = [user("Q"), *turn, {"role": "tool_response", "content": "3"}, assistant("A")]
        assert marked(pipeline, messages=messages) == [
            f'<s>[user]Q</s>[assistant]«{thought}Soadd{{"n": 1}}add{{"n": 2}}</s>»[tool]3</s>[assistant]«A</s>»'
        ]


def test_the_next_turns_marker_is_trained_where_it_ends_an_answer(sft):
    pipeline = sft(chat_template=templates.ENDS_WITH_NEXT_MARKER)
    messages = [user("Q"), call({"n": 1}), {"role": "tool", "content": "1"}, assistant("A"), user("R"), assistant("B")]
    assert marked(pipeline, messages=messages) == [
        '<image>Q[assistant]«add{"n": 1}<s>»1[assistant]«A<image>»R[assistant]«B<image>»'
    ]
    assert pipeline.loaded_tokenizer.turn_end_ids == [2, 0]


def test_openais_preference_layout(preference):
    row = {"preferred_output": [assistant("A")], "non_preferred_output": [call('{"n": 1}')]}
    pipeline = preference(chat_template=templates.TOOLS)
    assert pair(pipeline, input={"messages": [user("Q")], "tools": TOOLS, "parallel_tool_calls": True}, **row) == (
        f"<s>[tools]{json.dumps(TOOLS)}[user]Q</s>[assistant]",
        "A</s>",
        'add{"n": 1}</s>',
    )
    with pytest.raises(DataError, match="an object with 'messages'"):
        encode(pipeline, input={}, **row)
