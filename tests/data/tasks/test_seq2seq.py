"""The rows of an encoder-decoder. Here the tokens are bytes, and every text ends with `</s>`."""

import numpy as np
import pytest

from trainer.core.microbatches import each_microbatch
from trainer.data import Record, Seq2Seq, Seq2SeqPreference, Tally
from trainer.data.tasks.chat_pipeline import encode_question
from trainer.errors import DataError


def shown(pipeline, **row):
    tally = Tally()
    return [pipeline.show(example) for example in pipeline.encode(Record(row), tally)], list(tally.counts)


@pytest.mark.parametrize(
    ("mode", "prompt", "count"),
    [("keep_start", "abc</s>", "lost the end of the prompt"), ("keep_end", "def</s>", "lost the start of the prompt")],
)
def test_each_side_has_max_length_and_a_prompt_to_answer_is_cut_as_in_training(mode, prompt, count):
    pipeline = Seq2Seq(batch_size=1, max_length=4, truncation_mode=mode)
    assert shown(pipeline, prompt="abc", completion="xyz") == (["abc</s>⟦xyz</s>⟧"], [])
    counts = [f"{what} to fit max_length=4" for what in ("lost the end of a completion", count)]
    assert shown(pipeline, prompt="abcdef", completion="vwxyz") == ([f"{prompt}⟦vwxy⟧"], counts)
    decode, tally = pipeline.loaded_tokenizer.decode, Tally()
    assert decode(pipeline.chat_encoder.prompt(Record({"prompt": "abcdef"}), tally)) == prompt
    assert list(tally.counts) == counts[1:]
    assert decode(encode_question(pipeline, "abcdef", as_chat=False)) == "abcdef</s>"


def test_long_rows_can_be_dropped():
    pipeline = Seq2Seq(batch_size=1, max_length=4, truncation_mode="drop")
    for prompt, completion in [("abcd", "x"), ("a", "wxyz")]:
        assert shown(pipeline, prompt=prompt, completion=completion) == ([], ["dropped: longer than max_length=4"])


def test_a_chat_is_a_transcript_and_its_last_answer():
    pipeline = Seq2Seq(batch_size=1)
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate("abcd")]
    examples, (count,) = shown(pipeline, messages=chat)
    assert examples == ["User: a\n\nAssistant: b\n\nUser: c\n\nAssistant:</s>⟦d</s>⟧"] and "earlier answers" in count
    assert shown(pipeline, messages=chat[:1]) == ([], ["dropped: no assistant turn"])
    with pytest.raises(DataError, match="should not be imitated"):
        shown(pipeline, prompt="a", completion="b", label=False)


def test_a_pair_shows_both_sides():
    examples, _ = shown(Seq2SeqPreference(batch_size=1), prompt="a", chosen="b", rejected="c")
    assert examples == ["a</s>\nchosen: ⟦b</s>⟧\nrejected: ⟦c</s>⟧"]


@pytest.mark.parametrize(("longest_answer", "narrowing"), [(4, 8), (30, 4), (200, 1)])
def test_short_answers_get_narrow_rows_which_hold_every_token(longest_answer, narrowing):
    random = np.random.default_rng(0)
    lengths = zip(random.integers(50, 150, 64), random.integers(1, longest_answer, 64), strict=True)
    rows = [{"prompt": "p" * prompt, "completion": "c" * answer} for prompt, answer in lengths]
    dataset = Seq2Seq(source=rows, batch_size=16, microbatch_tokens=256).dataset
    for indexes in dataset.once():
        seen = []
        for arrays in each_microbatch(dataset.collator(2)(indexes).arrays):
            assert arrays["encoder_input_ids"].shape[1] == narrowing * arrays["labels"].shape[1]
            for row, slot in np.argwhere(arrays["example_mask"]):
                seen.append(number := arrays["example_ids"][row, slot])
                for name, segments in [("encoder_input_ids", "encoder_segment_ids"), ("labels", "segment_ids")]:
                    packed = arrays[name][row, arrays[segments][row] == slot + 1]
                    np.testing.assert_array_equal(packed, dataset.examples[number].tokens[name])
        assert sorted(seen) == sorted(indexes)
