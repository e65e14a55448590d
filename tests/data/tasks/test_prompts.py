import datetime
import functools

import pytest

from trainer.data import SFT, HeldOut, Preference, Tally
from trainer.data.tasks.prompts import Prompt, Prompts, prompts_in, prompts_like
from trainer.errors import DataError

QUESTION, ANSWER = {"role": "user", "content": "is it"}, {"role": "assistant", "content": "blue"}
ASKED = "<|im_start|>user\nis it<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "text", "prompt", "reference"),
    [
        ({"prompt": "is it"}, "is it", "is it", None),
        ({"prompt": "is it", "completion": " blue"}, "is it", "is it", " blue"),
        ({"prompt": "is it", "chosen": " blue", "rejected": " black"}, "is it", "is it", " blue"),
        ({"prompt": "is it", "system": None}, ASKED, [QUESTION], None),
        ({"prompt": [QUESTION]}, ASKED, [QUESTION], None),
        ({"instruction": "is it", "output": "blue"}, ASKED, [QUESTION], [ANSWER]),
        ({"messages": [QUESTION, ANSWER]}, ASKED, [QUESTION], [ANSWER]),
        (
            {"messages": [QUESTION, ANSWER, QUESTION]},
            f"{ASKED}blue<|im_end|>\n{ASKED}",
            [QUESTION, ANSWER, QUESTION],
            None,
        ),
        ({"prompt": [QUESTION, ANSWER]}, f"{ASKED}blue", [QUESTION, ANSWER], None),
        ({"question": "is it", "answer": "blue"}, ASKED, [QUESTION], None),
        ({"input_ids": [67, 68, 69], "labels": [-100, -100, 69]}, "ab", "ab", "c"),
    ],
)
def test_each_layout_gives_its_prompt_and_reference(row, text, prompt, reference, tiny_model):
    pipeline = Prompts(source=[row], tokenizer=tiny_model, batch_size=1)
    read = Prompt.of(pipeline.dataset.examples[0])
    assert (pipeline.loaded_tokenizer.decode(read.ids), read.prompt, read.reference) == (text, prompt, reference)


def test_other_columns_are_kept_and_what_is_lost_is_counted():
    rows = [{"q": "a", "completion": "b", "tags": [1], "day": datetime.date(2020, 1, 2)}, {"q": "long"}, {"q": ""}]
    dataset = Prompts(source=rows, columns={"prompt": "q"}, max_length=3, batch_size=1).dataset
    assert [Prompt.of(each).columns for each in dataset.examples] == [{"tags": [1], "day": "2020-01-02"}]
    assert all(part in "\n".join(dataset.notes) for part in ("max_length=3 (first: source[1])", "empty", "type date"))
    with pytest.raises(DataError, match=r"source\[0\]: there is no 'prompt'"):
        Prompts(source=rows, batch_size=1).load()


@pytest.mark.parametrize("kind", [SFT, Preference, functools.partial(SFT, streaming=True)])
def test_the_prompts_of_a_held_out_share_are_those_that_are_not_trained_on(kind):
    sources = [
        [{"prompt": f"{name}{n}:", "completion": " x", "chosen": " x", "rejected": " y"} for n in range(9)]
        for name in "ab"
    ]
    pipeline = kind(source=sources, weights=[1, 2], batch_size=1)
    _, held = HeldOut(share=0.3).take_from(pipeline.dataset)
    expected = [pipeline.decode(held.examples[number].tokens["input_ids"][:3]) for number in held.numbers]
    assert [each.prompt for each in prompts_in(held, pipeline, Tally())] == expected and len(expected) == 5
    assert not prompts_like(pipeline).streaming  # An evaluator reads the whole of its own file.
