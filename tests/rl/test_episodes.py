"""What a reward sees of a sampled completion."""

from unittest import mock

import pytest

import trainer
from tests.tiny import tiny_tokenizer
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.tasks.chat_encoder import ChatEncoder
from trainer.rl.agent import Agent

HEADER = "<|im_start|>user\nIs <think> a tag?<|im_end|>\n<|im_start|>assistant\n"
CHAT = [{"role": "user", "content": "Is <think> a tag?"}]
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {"open": "<call>", "close": "</call>", "content": "json", "repeats": True},
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def turn(prompt_text, sampled, prompt=CHAT, response_template=None, **settings):
    """The thought's tags are special tokens, and `<end>` ends a turn without being one."""
    hf = tiny_tokenizer()
    hf.add_tokens(["<think>", "</think>"], special_tokens=True)
    hf.add_tokens(["<end>"])
    hf.response_template = response_template
    if "<|im_start|>" not in prompt_text:
        hf.chat_template = "Another template: "
    tokenizer, ends = Tokenizer(hf=hf, name="tiny"), hf.convert_tokens_to_ids(["<|im_end|>", "<end>"])
    sampler = trainer.models.Sampler(model=trainer.models.Decoder(), tokenizer=tokenizer, end_ids=ends, **settings)
    row = trainer.data.Prompt(ids=hf.encode(prompt_text), prompt=prompt, reference=None, columns={}, place="line 1")
    ids = hf.encode(sampled)
    ended = ids[-1] in ends or "stop" in settings
    with mock.patch.object(type(sampler), "run_jobs", return_value=[trainer.models.Completion(ids, "", ended)]):
        return Agent(ChatEncoder(tokenizer=tokenizer)).play(sampler, None, [row], 1, seed=0)[0]


@pytest.mark.parametrize(
    ("opened", "sampled", "seen"),
    [
        ("", "<think>Hm.</think>Yes<|im_end|>", "<think>Hm.</think>Yes"),
        ("<think>\n", "Hm.</think>Yes<end>", "<think>\nHm.</think>Yes"),
        ("<think>\n\n</think>\n\n", "Yes<|im_end|>", "Yes"),
        ("", "Yes<|im_start|>user", "Yes<|im_start|>user"),
    ],
)
def test_it_is_the_whole_turn_without_its_end(opened, sampled, seen):
    assert turn(HEADER + opened, sampled).completion == [{"role": "assistant", "content": seen}]
    assert turn(HEADER + opened, sampled, prompt=HEADER + opened).completion == seen


@pytest.mark.parametrize("response_template", [None, RESPONSE_TEMPLATE])
def test_a_thought_that_the_prompt_opens_has_the_format(response_template):
    turns = [turn(HEADER + "<think>\n", text, CHAT, response_template) for text in ("Hm.</think>Yes<end>", "Hm<end>")]
    assert trainer.rl.think_format([each.completion for each in turns]) == [1, 0]


def test_it_says_whether_it_was_cut():
    assert [turn(HEADER, sampled).is_cut for sampled in ("Yes", "Yes<end>")] == [True, False]


def test_an_answer_that_the_prompt_starts_is_part_of_the_turn():
    started = [*CHAT, {"role": "assistant", "content": "Well,"}]
    assert turn(HEADER + "<think>\nWell,", " yes\n", started, stop="\n").text == "<think>\nWell, yes"


@pytest.mark.parametrize(
    ("prompt_text", "sampled", "fields"),
    [
        (HEADER + "<think>\n", "Hm.</think>Yes<end>", {"reasoning_content": "Hm.", "content": "Yes"}),
        (HEADER + "<think>\n", "Hm", {"reasoning_content": "Hm", "content": ""}),
        (HEADER, "<call>{</call><|im_end|>", {"content": "<call>{</call>"}),
        ("Another template: ", "Yes<|im_end|>", {"content": "Yes"}),
    ],
)
def test_a_response_template_parses_the_turn(prompt_text, sampled, fields):
    (message,) = turn(prompt_text, sampled, response_template=RESPONSE_TEMPLATE).completion
    assert message == {"role": "assistant", **fields}
