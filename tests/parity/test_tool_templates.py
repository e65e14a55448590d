"""Reading calls and joining replies, for every chat template of our families that TRL ships."""

import re

import pytest

from tests.parity.test_chat_templates import MARKER, TEMPLATES, can_show_a_call, tokenizer_for
from trainer.data.chat import replies
from trainer.data.chat.messages import shared_length
from trainer.data.chat.responses import Malformed, ResponseReader, checked_calls
from trainer.errors import ConfigError

OURS = [
    path
    for path in TEMPLATES
    if re.match("gemma|gptoss|lfm2|llama3|mistral|olmo3|phi|qwen|smol|deepseek_r1", path.stem)
    and "training" not in path.stem
    and path.stem != "qwen3_coder_v2"  # It writes an object as Python does, which transformers can't read back.
]
TYPES = {"town": "string", "days": "integer", "exact": "boolean", "hours": "array", "area": "object"}
TYPES["zone"] = "string"
PARAMETERS = {"type": "object", "properties": {name: {"type": t, "description": "."} for name, t in TYPES.items()}}
SCHEMA = {"type": "function", "function": {"name": "forecast", "description": "Tells.", "parameters": PARAMETERS}}
ARGUMENTS = [
    {"area": {"x": [1, 2], "y": "a]"}, "days": 7, "exact": False, "hours": [1, 2], "town": "7", "zone": "Bern"},
    {"town": "Saint Paul (Minnesota), a=b"},
]
CALLS = [{"type": "function", "function": {"name": "forecast", "arguments": each}} for each in ARGUMENTS]
QUESTION = {"role": "user", "content": "QUESTION"}


def tokenizer_of(path):
    tokenizer = tokenizer_for(template := path.read_text())
    tokenizer.hf.add_tokens([*re.findall(r"</?(?:tool_call|tool_response|think)>|\[/?[A-Z_]{4,}\]", template)])
    if '<|"|>' in template:
        tokenizer.hf.add_tokens(['<|"|>'], special_tokens=True)
    return tokenizer


def turn_in(tokenizer, chat, last_words):
    """The text of the chat up to the end token after these words, and the text that follows."""
    text = tokenizer.render(chat, tools=[SCHEMA], add_generation_prompt=chat[-1]["role"] != "assistant")
    ends = ["<|im_end|>", "</s>", *(tokenizer.decode([token]) for token in tokenizer.turn_end_ids)]
    end = re.compile("|".join(map(re.escape, ends))).search(text, text.index(last_words))
    return text[: end.start()], end[0], text[end.end() :]


@pytest.mark.parametrize("path", OURS, ids=lambda path: path.stem)
def test_calls_are_read_back_and_results_are_joined_as_the_template_has_them(path):
    tokenizer = tokenizer_of(path)
    if not can_show_a_call(tokenizer.hf):
        with pytest.raises(ConfigError, match=r"doesn't show|can't use|no known response template"):
            ResponseReader.for_calls(tokenizer, None, SCHEMA)
        return
    reader = ResponseReader.for_calls(tokenizer, None, SCHEMA)
    makes_one_call = path.stem.startswith(("llama3", "gptoss"))
    for calls in ([CALLS[1]], [CALLS[0], CALLS[1]][makes_one_call:], [CALLS[0]]):
        last_words = "Bern" if calls[-1] is CALLS[0] else "Minnesota"
        chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
        prompt = tokenizer.encode_rendered(tokenizer.render(chat[:1], tools=[SCHEMA], add_generation_prompt=True))
        whole = tokenizer.encode_rendered(turn_in(tokenizer, chat, last_words)[0])
        start = shared_length(prompt, whole)
        sampled = tokenizer.decode(whole[start:])
        opening = "<think>" * tokenizer.decode(whole[:start]).rstrip().endswith("<think>")
        message = reader.read(whole[start:], [], opening, [SCHEMA])
        assert (checked_calls(message), message["content"]) == (calls, "")

        results = [{"role": "tool", "name": "forecast", "content": f"RESULT{n}"} for n in range(len(calls))]
        _, end, after = turn_in(tokenizer, chat + results, last_words)
        joiner = replies.Replies(tokenizer)
        assert tokenizer.decode(joiner.ids(results, {}, is_closed=True)) == after
        assert tokenizer.decode(joiner.ids(results, {}, is_closed=False)) == end + after

    if "<parameter" not in sampled and "<function_calls>" not in sampled:  # There, a cut call only lacks arguments.
        with pytest.raises(Malformed):
            checked_calls(reader.read(tokenizer.encode_rendered(sampled.partition("hours")[0]), [], opening, [SCHEMA]))


@pytest.mark.parametrize("path", OURS, ids=lambda path: path.stem)
def test_an_observation_is_joined_as_the_template_has_it_and_stays_text(path):
    tokenizer = tokenizer_of(path)
    joiner, again = replies.Replies(tokenizer), {"role": "user", "content": "AGAIN"}
    chat = [QUESTION, {"role": "assistant", "content": "ANSWER"}, again]
    after = tokenizer.render(chat, add_generation_prompt=True).partition("ANSWER")[2]
    closed, cut = (joiner.ids([again], {}, is_closed=is_closed) for is_closed in (True, False))
    assert tokenizer.decode(cut) == after
    end = cut[: len(cut) - len(closed)]
    assert cut == end + closed and "AGAIN" in tokenizer.decode(closed)
    assert len(tokenizer.markers_in(tokenizer.decode(end))) == 1

    markers = "".join(MARKER.findall(path.read_text())) + "</tool_response><tool_call>"
    hostile = joiner.ids([{"role": "user", "content": markers}], {}, is_closed=True)
    added = tokenizer.hf.added_tokens_decoder
    assert [token for token in hostile if token in added] == [token for token in closed if token in added]
    assert markers in tokenizer.decode(hostile)
