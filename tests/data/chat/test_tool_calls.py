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


def test_an_answer_that_the_template_empties_is_never_trained(sft, preference):
    examples, lines = encode(sft(), messages=around(call({"n": 1})))
    assert not examples and "1 dropped: the chat template shows nothing" in lines and "'tool_calls'" in lines
    examples, lines = encode(preference(), prompt="Q", chosen=[assistant("A")], rejected=[call({})])
    assert not examples and "1 dropped" in lines
    examples, lines = encode(sft(last_turn_only=True), messages=around(call({"n": 1})))
    assert examples and "1 have 'tool_calls', which the chat template ignores" in lines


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
