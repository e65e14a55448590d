import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.chat import templates
from tests.data.chat.helpers import chat, encode, marked, pair, report, system, user
from trainer.data.chat.rows import Placeholder
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.tasks.preference import Preference
from trainer.data.tasks.sft import SFT
from trainer.errors import DataError

ROW = {"prompt": "0123456789", "chosen": "abcde", "rejected": "f"}
ANSWERS = {"chosen": "yes", "rejected": "no"}


@pytest.mark.parametrize(
    ("mode", "max_length", "expected", "counted"),
    [
        ("keep_end", 17, ("<s>0123456789", "abcde</s>", "f</s>"), None),
        ("keep_end", 10, ("<s>789", "abcde</s>", "f</s>"), "lost the start of the prompt to fit max_length=10"),
        ("keep_end", 8, ("<s>9", "abcde</s>", "f</s>"), "lost the start"),
        ("keep_end", 7, ("<s>789", "abc", "f</s>"), "lost the end of a completion"),
        ("keep_start", 14, ("<s>0123456789", "abc", "f</s>"), "lost the end of a completion"),
        ("drop", 17, ("<s>0123456789", "abcde</s>", "f</s>"), None),
    ],
)
def test_strings(preference, mode, max_length, expected, counted):
    pipeline = preference(truncation_mode=mode, max_length=max_length)
    assert pair(pipeline, **ROW) == expected
    assert counted in report(pipeline, **ROW) if counted else "max_length" not in report(pipeline, **ROW)


@pytest.mark.parametrize(
    ("mode", "max_length", "row"),
    [
        ("drop", 16, ROW),
        ("keep_start", 11, ROW),
        ("keep_start", 13, {**ROW, "rejected": "abXYZ"}),
        ("keep_end", 30, {**ROW, "system": "S" * 30}),
    ],
)
def test_a_dropped_row_is_counted_with_the_limit(preference, mode, max_length, row):
    examples, lines = encode(preference(truncation_mode=mode, max_length=max_length), **row)
    assert not examples
    assert any("dropped" in line and f"max_length={max_length}" in line for line in lines.splitlines())


def test_no_row_left_is_an_error_that_names_the_limit(preference):
    with pytest.raises(DataError, match="max_length=8"):
        preference(source=[ROW, ROW], truncation_mode="keep_start", max_length=8).load()


def test_a_short_row_is_what_it_would_be_alone(preference):
    short, long = {"prompt": "abc", "chosen": "", "rejected": "d"}, {**ROW, "prompt": "p" * 33}
    together = preference(source=[long, short], max_length=16).dataset.examples[1].tokens
    alone = preference(source=[short]).dataset.examples[0].tokens
    assert all(together[name].tolist() == alone[name].tolist() for name in alone)


@pytest.mark.parametrize(
    ("max_length", "kept"),
    [
        (103, "[user]one</s>[assistant]1</s>[user]two</s>[assistant]2</s>[tool]3</s>[user]three"),
        (102, "[user]two</s>[assistant]2</s>[tool]3</s>[user]three"),
        (80, "[user]two</s>[assistant]2</s>[tool]3</s>[user]three"),
        (79, "[user]three"),
        (47, "[user]ree"),
    ],
)
def test_a_chat_loses_whole_turns_and_keeps_system_and_tools(preference, max_length, kept):
    prompt = [system("S"), *chat("one", "1", "two", "2"), {"role": "tool", "content": "3"}, user("three")]
    pipeline = preference(chat_template=templates.TOOLS, max_length=max_length)
    frame = "<s>[tools][{}][system]S</s>", "</s>[assistant]"
    assert pair(pipeline, prompt=prompt, tools=[{}], **ANSWERS) == (kept.join(frame), "yes</s>", "no</s>")


@pytest.mark.parametrize("mode", ["keep_end", "keep_start"])
def test_a_long_chat_is_rendered_only_a_few_times(sft, monkeypatch, mode):
    lengths, render = [], Tokenizer.render
    monkeypatch.setattr(Tokenizer, "render", lambda s, m, **k: lengths.append(len(m)) or render(s, m, **k))
    (text,) = marked(sft(max_length=100, truncation_mode=mode), messages=chat(*map(str, range(1000))))
    assert ("«999</s>»" if mode == "keep_end" else "«1</s>»") in text
    assert sum(lengths) < 10 * 1000


words = st.text("ab é", max_size=12)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(words, words, words, st.integers(2, 50), st.sampled_from(["keep_end", "keep_start"]), st.booleans())
def test_any_pair_fits_and_keeps_the_start_of_its_completions(preference, prompt, a, b, limit, mode, templated):
    row = {"prompt": prompt, "chosen": a, "rejected": b}
    (whole,), _ = encode(preference(use_chat_template=templated), **row)
    examples, lines = encode(preference(use_chat_template=templated, max_length=limit, truncation_mode=mode), **row)
    assert ("dropped" in lines) == (not examples)
    for example in examples:
        cut, uncut = example.tokens, whole.tokens
        assert cut["positions"].max() < limit
        assert cut["input_ids"][0] == 0
        assert ("lost" in lines) == (example.size < whole.size)
        for branch in (1, 2):
            kept, full = (tokens["labels"][tokens["branch_ids"] == branch].tolist() for tokens in (cut, uncut))
            assert kept and kept == full[: len(kept)]


class Images:
    """Makes each image 16 tokens."""

    def placeholders(self, row):
        return [Placeholder(text="<image>", expansion="<image>" * 16)] * row.record.get("images")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImagePreference(Images, Preference):
    chat_template: str = templates.PARTS
    batch_size: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSFT(Images, SFT):
    chat_template: str = templates.PARTS
    batch_size: int = 1


IMAGE, IMAGE_TOKENS = {"type": "image"}, "<image>" * 16


@pytest.mark.parametrize("mode", ["keep_end", "keep_start", "drop"])
def test_an_image_longer_than_the_limit_is_dropped(tiny_tokenizer, mode):
    pipeline = ImagePreference(tokenizer=tiny_tokenizer, max_length=12, truncation_mode=mode)
    examples, lines = encode(pipeline, prompt="<image>", images=1, **ANSWERS)
    assert not examples and "1 dropped" in lines and "max_length=12" in lines


def test_truncation_stops_short_of_an_image(tiny_tokenizer):
    def run(show, max_length, prompt):
        return show(
            ImagePreference(tokenizer=tiny_tokenizer, max_length=max_length), prompt=prompt, images=1, **ANSWERS
        )

    late = [*chat("old", "turn"), user([{"type": "text", "text": "abc"}, IMAGE])]
    assert run(pair, 39, late)[0] == f"<s>[user]{IMAGE_TOKENS}</s>[assistant]"
    assert "would cut into <image>" in run(report, 38, late)
    assert "would cut into <image>" in run(report, 45, chat([IMAGE], "turn", "new"))


def test_images_in_several_turns(tiny_tokenizer):
    assert marked(ImageSFT(tokenizer=tiny_tokenizer), messages=chat([IMAGE], "A", [IMAGE], "B"), images=2) == [
        f"<s>[user]{IMAGE_TOKENS}</s>[assistant]«A</s>»[user]{IMAGE_TOKENS}</s>[assistant]«B</s>»"
    ]


@pytest.mark.parametrize(("prompt", "chosen"), [("none", "a"), ("<image><image>", "a"), ("<image>", "<image>")])
def test_placeholders_must_match_the_prompt(tiny_tokenizer, prompt, chosen):
    with pytest.raises(DataError, match="'<image>'"):
        encode(ImagePreference(tokenizer=tiny_tokenizer), prompt=prompt, chosen=chosen, rejected="b", images=1)
