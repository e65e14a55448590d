"""Conversations of every dialect, through every chat template that TRL ships.

Each part of a conversation is a word that occurs nowhere else, so the verdict needs only the decoded tokens and the
lines that the user is shown. Run with `-s` to see the tally that the manual gives.
"""

import collections
import contextlib
import json
import pathlib
import re

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from trainer.data import SFT, Preference, Record, Tally
from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import DataError

trl = pytest.importorskip("trl")
transformers = pytest.importorskip("transformers")

TEMPLATES = sorted((pathlib.Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
MARKER = re.compile(r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_[a-z]+>|</?assistant>|\[/?INST\]")

SCHEMA = {"type": "object", "properties": {"town": {"type": "string", "description": "Where."}}, "required": ["town"]}
FUNCTION = {"name": "forecast", "description": "MANUAL", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"town": "ARGUMENT"}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(arguments, content="", **link):
    call = {**link, "type": "function", "function": {"name": "forecast", "arguments": arguments}}
    return say("assistant", content, tool_calls=[call])


def with_call(call, result="FINDING", **link):
    return {"messages": [QUESTION, call, say("tool", result, **link), ANSWER], "tools": TOOLS}


def parts(message, key="text"):
    return {**message, "content": [{"type": "text", key: message["content"]}]}


QUESTION, ANSWER = say("user", "QUESTION"), say("assistant", "ANSWER")
AGAIN, REPLY = say("user", "AGAIN"), say("assistant", "REPLY")
LEGACY_CALL = say("assistant", None, function_call={"name": "forecast", "arguments": json.dumps(ARGUMENTS)})
SHAREGPT_CALL = [
    {"from": "human", "value": "QUESTION"},
    {"from": "function_call", "value": json.dumps({"name": "forecast", "arguments": ARGUMENTS})},
    {"from": "observation", "value": "FINDING"},
    {"from": "gpt", "value": "ANSWER"},
]
CALLS = {
    "arguments as text": with_call(called(json.dumps(ARGUMENTS), id="call_1"), tool_call_id="call_1"),
    "null content": with_call(called(ARGUMENTS, None, id="call_1"), tool_call_id="call_1"),
    "result as an object": with_call(called(ARGUMENTS), {"sky": "FINDING"}),
    "legacy call": {
        "messages": [QUESTION, LEGACY_CALL, say("function", "FINDING", name="forecast"), ANSWER],
        "functions": [FUNCTION],
    },
    "ShareGPT call": {"conversations": SHAREGPT_CALL, "tools": json.dumps([FUNCTION])},
}
CONVERSATIONS = CALLS | {
    "two turns": {"messages": [QUESTION, ANSWER, AGAIN, REPLY]},
    "system": {"messages": [say("system", "RULES"), QUESTION, ANSWER]},
    "developer": {"messages": [say("developer", "RULES"), QUESTION, ANSWER]},
    "parts": {"messages": [parts(say("system", "RULES")), parts(QUESTION, "value"), parts(ANSWER)]},
    "history": {"instruction": "AGAIN", "output": "REPLY", "history": [["QUESTION", "ANSWER"]]},
    "weight 0": {"messages": [QUESTION, say("assistant", "MISTAKE", weight=0), AGAIN, REPLY]},
    "reasoning": {"messages": [QUESTION, {**ANSWER, "reasoning_content": "THOUGHT"}, AGAIN, REPLY]},
    "inline reasoning": {"messages": [QUESTION, say("assistant", "<think>\nTHOUGHT\n</think>\n\nANSWER")]},
    "pair": {"chosen": [QUESTION, ANSWER, AGAIN, REPLY], "rejected": [QUESTION, say("assistant", "WORSE")]},
}
# Each word: whether it should be a target, and what a line that owns up to its loss would say.
WORDS = {
    "QUESTION": (False, "user message"),
    "AGAIN": (False, "user message"),
    "RULES": (False, "(system|developer) message"),
    "MANUAL": (False, "'tools'"),
    "FINDING": (False, "result"),
    "MISTAKE": (False, "answer's text"),
    "ARGUMENT": (True, "'tool_calls'"),
    "THOUGHT": (True, "reasoning"),
    **dict.fromkeys(("ANSWER", "REPLY", "WORSE"), (True, "answer's text")),
}
GARBLED = re.compile(r"""\\"ARGUMENT|'town': 'ARGUMENT'|'type': 'text'|'sky': 'FINDING'|\bNone(?=<|\n|$)""")


def tokenizer_for(template):
    """One token for each byte, and one for each of the template's markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(MARKER.findall(template))))
    hf = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    hf.chat_template = template
    return Tokenizer(hf=hf, name="the tokenizer")


def verdict(tokenizer, row):
    cls = Preference if "chosen" in row else SFT
    pipeline, tally = cls(batch_size=1, max_length=100_000), Tally()
    vars(pipeline)["loaded_tokenizer"] = tokenizer  # Saving and loading 200 tokenizers would take longer than the test.
    try:
        examples = [example.tokens for example in pipeline.encode(Record(row), tally)]
    except DataError:
        return "refused"
    lines = "\n".join(tally.lines())
    if not examples:
        return "counted" if "dropped" in lines else "silent: no example"
    text = "".join(tokenizer.hf.decode(tokens["input_ids"]) for tokens in examples)
    targets = "".join(tokenizer.hf.decode(tokens["labels"][tokens["labels"] >= 0]) for tokens in examples)
    if garbled := GARBLED.search(text):
        return f"silent: {garbled[0]}"
    if re.search(r"assistant<\|end_header_id\|>\s*$|<\|im_start\|>assistant\s*$", targets):
        return "silent: a further header is trained"
    result = "right"
    for word, (is_target, admission) in WORDS.items():
        if word not in json.dumps(row):
            continue
        if word not in (targets if is_target else text) and re.search(f"{admission}.*(ignores|not trained)", lines):
            result = "counted"
        elif word not in text or targets.count(word) != is_target:
            return f"silent: {word} is there {text.count(word)} times, {targets.count(word)} as a target"
    return result if result == "counted" or "ignores" not in lines else "false alarm"


def can_show_a_call(hf):
    """Whether transformers gets a call and its result through the template in any of the usual forms."""
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
        for content in ("", None):
            row = with_call(called(arguments, content, id="abcdefghi"), tool_call_id="abcdefghi", name="forecast")
            with contextlib.suppress(Exception):
                text = hf.apply_chat_template(row["messages"], tools=TOOLS, tokenize=False)
                if all(word in text for word in ("MANUAL", "ARGUMENT", "FINDING", "ANSWER")):
                    return True
    return False


def test_no_part_of_a_conversation_vanishes_in_silence():
    assert len(TEMPLATES) > 100
    tally, faults = collections.defaultdict(collections.Counter), []
    for path in TEMPLATES:
        tokenizer = tokenizer_for(path.read_text())
        must_be_right = {"two turns", "history", *(CALLS if can_show_a_call(tokenizer.hf) else ())}
        for name, row in CONVERSATIONS.items():
            found = verdict(tokenizer, row)
            tally[name][found] += 1
            if found not in (("right",) if name in must_be_right else ("right", "counted", "refused")):
                faults.append(f"{path.stem}, {name}: {found}")
    for name, counts in [*tally.items(), ("all", sum(tally.values(), collections.Counter()))]:
        print(f"| {name} | {counts['right']} | {counts['counted']} | {counts['refused']} |")
    assert not faults, "\n".join(faults)
