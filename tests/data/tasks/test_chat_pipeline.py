"""Every use of a pipeline follows the form in which its data is trained."""

import pytest

from tests.toy import write_rows
from trainer.data import SFT, HeldOut, Preference, Prompts, Record, Tally, Text, Unpaired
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


@pytest.mark.parametrize("label", [{"label": False}, {"label": "False"}, {"kto_tag": False}])
def test_sft_does_not_imitate_an_answer_that_is_marked_as_undesirable(label):
    rows = [PLAIN | {"label": True}, PLAIN | label, PLAIN | {"label": 0}]
    with pytest.raises(DataError, match=r"source\[1\]: .* is false, .* kto config"):
        SFT(source=rows, batch_size=1).load()
    assert len(SFT(source=rows, skip_bad_rows=True, batch_size=1).dataset) == 2


@pytest.mark.parametrize(
    ("kind", "change", "is_reused"),
    [
        (SFT, {"last_turn_only": True}, False),
        (SFT, {"truncation_mode": "drop"}, False),
        (SFT, {"columns": {"prompt": "rejected"}}, False),
        (Preference, {"extra_columns": "label"}, False),
        (Preference, {"reference_model": object()}, True),
        (Unpaired, {"partner_block": 4}, True),
    ],
)
def test_the_cache_follows_the_settings_of_the_source_and_the_encoder(kind, change, is_reused, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path))
    path = write_rows(tmp_path / "a.jsonl", [PLAIN | {"chosen": " a", "rejected": " b", "label": 1}])
    _ = [kind(path=path, batch_size=1, **fields).load() for fields in ({}, change)]
    assert len(list(tmp_path.glob("examples/*/index.npy"))) == (1 if is_reused else 2)
