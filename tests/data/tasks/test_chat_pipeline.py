"""Every use of a pipeline follows the form in which its data is trained."""

import pytest

from trainer.data import SFT, HeldOut, Prompts, Record, Tally, Text, Unpaired
from trainer.data.streams.windows import FIRST_ROWS
from trainer.data.tasks.chat_pipeline import encode_question, reads_chats
from trainer.errors import DataError

PLAIN = {"prompt": "is it", "completion": " blue"}
WITH_SYSTEM = PLAIN | {"system": "Be brief."}
ASKED = "<|im_start|>user\nis it<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("kind", "rows", "text"),
    [
        (SFT, [PLAIN], "is it"),
        (Text, [{"text": "it is"}], "is it"),
        (SFT, [{"instruction": "is it", "output": "blue"}], ASKED),
        (SFT, [PLAIN] * 200 + [WITH_SYSTEM], ASKED),
        (Prompts, [WITH_SYSTEM], ASKED),
    ],
)
def test_a_typed_question_has_the_form_of_the_training_data(kind, rows, text, tiny_model):
    pipeline = kind(source=rows, tokenizer=tiny_model, batch_size=1)
    assert pipeline.loaded_tokenizer.decode(encode_question(pipeline, "is it", as_chat=reads_chats(pipeline))) == text
    assert pipeline.learned_fields().get("use_chat_template", False) == (text == ASKED)


def test_evaluation_data_has_the_form_of_the_training_data(tiny_model):
    train = SFT(source=[PLAIN, WITH_SYSTEM], tokenizer=tiny_model, batch_size=1).dataset
    _, held = HeldOut(source=[PLAIN]).take_from(train)
    assert held.pipeline.show(held.examples[0]) == train.pipeline.show(train.examples[0])


def test_a_stream_of_plain_strings_refuses_a_late_system_message(tiny_model):
    encoder = SFT(tokenizer=tiny_model, batch_size=1).encoder([Record(PLAIN)] * FIRST_ROWS)
    with pytest.raises(DataError, match=r"line 2001: .* Set use_chat_template=True"):
        list(encoder(Record(WITH_SYSTEM, origin="line 2001"), Tally()))
    assert list(encoder(Record({"instruction": "is it", "output": "blue", "system": "Be brief."}), Tally()))


@pytest.mark.parametrize(("label", "kind"), [(True, "desirable"), (False, "undesirable")])
def test_kto_needs_both_kinds_of_example(label, kind):
    rows = [{"prompt": str(number), "completion": "a", "label": label} for number in range(3)]
    pipeline = Unpaired(source=rows, batch_size=2)
    with pytest.raises(DataError, match=f"all 3 training examples are {kind}"):
        pipeline.feed(pipeline.dataset)
    notes = Unpaired(source=[*rows, PLAIN | {"label": not label}], batch_size=2).dataset.notes
    assert f"loss's {'undesirable' if label else 'desirable'}_weight is 3 times" in notes[-1]
