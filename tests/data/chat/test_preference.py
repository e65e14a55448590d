import itertools
import pathlib

import numpy as np
import pytest

from tests.data.chat import templates
from tests.data.chat.helpers import assistant, chat, encode, marked, pair, report, user
from trainer.data import readers
from trainer.errors import ConfigError, DataError
from trainer.tokens.layout import pair_layout

SAMPLES = pathlib.Path(__file__).parents[3] / "configs" / "samples"
ROW = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
CHAT_ROW = {"prompt": [user("Q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]}


def test_the_layout_of_a_pair():
    columns = pair_layout([10, 11], [20, 21, 22], [30, 31])
    assert {name: column.tolist() for name, column in columns.items()} == {
        "input_ids": [10, 11, 20, 21, 22, 30, 31],
        "positions": [0, 1, 2, 3, 4, 2, 3],
        "branch_ids": [0, 0, 1, 1, 1, 2, 2],
        "labels": [-100, -100, 20, 21, 22, 30, 31],
        "lookback": [1, 1, 1, 1, 1, 4, 1],
    }
    assert {column.dtype for column in columns.values()} == {np.dtype(np.int32)}


def test_the_real_eos_is_trained_and_padding_is_not(preference):
    pipeline = preference(source=[ROW])
    tokenizer = pipeline.loaded_tokenizer
    assert tokenizer.hf.pad_token_id == tokenizer.eos_id
    labels = next(iter(pipeline)).sample["labels"]
    assert labels.size > pipeline.dataset.examples[0].size
    assert tokenizer.decode(labels[labels >= 0]) == "yes</s>no</s>"


def test_one_eos_ends_each_completion(preference):
    assert pair(preference(), prompt="Q</s>", chosen="a</s>", rejected="b") == ("<s>Q</s>", "a</s>", "b</s>")
    assert pair(preference(), prompt="Q</s>", chosen="a", rejected="") == ("<s>Q</s>", "a</s>", "</s>")
    assert pair(preference(tokenizer=None), prompt="Q", chosen="a", rejected="") == ("Q", "a</s>", "</s>")


def test_a_default_system_message_is_in_the_prompt_once(preference):
    assert marked(preference(chat_template=templates.DEFAULT_SYSTEM), **CHAT_ROW) == [
        "<s>[system]Be kind.</s>[user]Q</s>[assistant]«yes</s>no</s>»"
    ]


def test_a_token_that_spans_the_join_moves_both_completions(preference):
    row = {"prompt": "ax", "chosen": "b", "rejected": "y"}
    assert pair(preference(), **row) == ("<s>a", "xb</s>", "xy</s>")
    assert "last tokens change" in report(preference(), **row)


def test_a_generation_prompt_that_is_no_prefix_loses_no_answer_token(preference):
    pipeline = preference(chat_template=templates.OPENS_A_THOUGHT)
    assert pair(pipeline, **CHAT_ROW) == ("<s>[user]Q</s>[assistant]", "yes</s>", "no</s>")
    assert "1 have a prompt whose last tokens change" in report(pipeline, **CHAT_ROW)


@pytest.mark.parametrize(
    ("row", "shown", "counted"),
    [
        ({**ROW, "rejected": "yes"}, "Q«yes</s>yes</s>»", "the same chosen and rejected"),
        ({**ROW, "rejected": ""}, "Q«yes</s></s>»", "an empty completion"),
        ({**ROW, "rejected": "ye"}, "Q«yes</s>ye</s>»", "the start of the other"),
        ({**ROW, "prompt": ""}, "y«es</s>»n«o</s>»", "an empty prompt"),
        ({**ROW, "prompt": "", "rejected": ""}, None, "dropped: a completion has no token"),
    ],
)
def test_odd_pairs_are_counted_and_both_sides_have_targets(preference, row, shown, counted):
    assert marked(preference(tokenizer=None), **row) == ([shown] if shown else [])
    assert counted in report(preference(tokenizer=None), **row)


def test_odd_chats(preference):
    examples, lines = encode(preference(), **{**CHAT_ROW, "rejected": []})
    assert not examples and "dropped: a completion has no token" in lines
    assert "the same chosen" in report(preference(), chosen=chat("Q", "A"), rejected=chat("Q", "A"))
    assert pair(preference(), **{**CHAT_ROW, "prompt": []}) == ("<s>[assistant]", "yes</s>", "no</s>")


def test_numeric_columns(preference):
    numbers = {"reference_chosen_log_probs": -1.5, "reference_rejected_log_probs": "-2", "w": 3, "meta": {"s": 0.5}}
    (example,), _ = encode(preference(extra_columns=["w", "meta.s"]), **ROW, **numbers)
    assert {name: value.tolist() for name, value in example.values.items()} == {
        "reference_log_probs": [-1.5, -2],
        "extras/w": 3,
        "extras/meta.s": 0.5,
    }
    assert {value.dtype for value in example.values.values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("extra", "numbers", "message"),
    [
        ((), {"reference_chosen_log_probs": -1}, "only 'reference_chosen_log_probs'"),
        ((), {"reference_chosen_log_probs": -1, "reference_rejected_log_probs": float("nan")}, "finite"),
        ("weight", {"weight": "heavy"}, "'weight' should be a finite number"),
        ("meta.scor", {"meta": {"score": 1}}, "in column 'meta'.*Did you mean 'score'"),
    ],
)
def test_bad_numeric_columns(preference, extra, numbers, message):
    with pytest.raises(DataError, match=message):
        encode(preference(extra_columns=extra), **ROW, **numbers)


def test_the_group_is_the_whole_prompt(preference):
    def group(**row):
        return encode(preference(max_length=8), **{**ROW, **row})[0][0].group

    assert group(prompt="a long prompt") == group(prompt="a long prompt", chosen="b") != group(prompt="A long prompt")


def test_an_unknown_truncation_mode(preference):
    with pytest.raises(ConfigError, match="Did you mean 'keep_end'"):
        preference(truncation_mode="keep-end")


@pytest.mark.parametrize(
    "name",
    [
        "hh-rlhf-helpful/test.jsonl.gz",
        "hh-rlhf-helpful/test-explicit.jsonl.gz",
        "ultrafeedback/test.jsonl",
        "llms-from-scratch-preference/test.json",
        "llama-factory-dpo-demo/test.json",
    ],
)
def test_public_data_as_it_is(preference, shared_data, name):
    pipeline = preference(max_length=20_000)
    records = list(itertools.islice(readers.read(shared_data / name), 25))
    assert len(records) == 25
    for record in records:
        prompt, *completions = pair(pipeline, **record.values)
        for side, completion in zip(("chosen", "rejected"), completions, strict=True):
            given = record.values[side]
            if name.endswith("test.jsonl.gz"):
                assert prompt.endswith("\n\nAssistant:") and prompt + completion == f"<s>{given}</s>"
            else:
                assert completion == (given if isinstance(given, str) else given["value"]) + "</s>"


def test_the_samples_are_clean(preference, sft):
    for make, name, rows in ((preference, "preferences.jsonl", 160), (sft, "instructions.jsonl", 80)):
        dataset = make(path=str(SAMPLES / name)).dataset
        assert len(dataset) == len(set(dataset.groups)) == rows
        assert not any("first:" in note for note in dataset.notes)
