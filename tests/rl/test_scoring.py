import asyncio
import functools
import time

import numpy as np
import pytest

from tests.rl_runs import one_turn
from trainer.data.tasks.prompts import Prompt
from trainer.errors import ConfigError, TrainingError
from trainer.rl.scoring import Scorer, TrainerState, columns_of

CHAT = [{"role": "user", "content": "b"}]
ROWS = [
    Prompt(ids=[1], prompt="a", reference="x", columns={"answer": 1}, place="line 1"),
    Prompt(ids=[2], prompt=CHAT, reference=None, columns={}, place="line 2"),
]


def scores(function, timeout=None):
    turns = [one_turn(ROWS[0], [3], "x"), one_turn(ROWS[1], [4, 5], "y")]
    scorer = Scorer(turns, TrainerState(global_step=7, max_steps=9), timeout)
    return scorer.each("mine", scorer.call("mine", function))


def test_a_function_gets_the_keywords_of_trl_in_copies_of_its_own():
    def function(prompts, trainer_state, log_metric, log_extra, **others):
        assert (prompts, trainer_state.global_step, trainer_state.max_steps) == (["a", CHAT], 7, 9)
        assert others == {
            "completions": ["x", [{"role": "assistant", "content": "y"}]],
            "completion_ids": [[3], [4, 5]],
            "completion_is_cut": [False, False],
            "references": ["x", None],
            "answer": [1, None],
        }
        prompts[1].clear()
        return [True, None]

    for _ in range(2):
        np.testing.assert_array_equal(scores(function), [1, np.nan])


def given(function, columns, elsewhere=()):
    """What a function returns for one row, of data that also has the rows `elsewhere`."""
    row = Prompt(ids=[1], prompt="a", reference=None, columns=columns, place="line 1")
    return Scorer([one_turn(row, [3], "x")], TrainerState(0, 1), None, columns_of(elsewhere)).call("f", function)


@pytest.mark.parametrize(
    "columns",
    [
        {" Answer": 8},
        {"Answer": 1, "answer": 8},
        {"meta": {"answer": 8}},
        {"reward_model": {"ground_truth": 8}, "extra_info": {"answer": "4 + 4"}},
        {"ANSWER": 8, "ground_truth": 1},
    ],
)
def test_a_column_is_found_in_any_case_or_inside_another(columns):
    assert given(lambda answer: answer, columns) == [8]


def test_a_column_may_be_missing_from_a_round_but_not_ambiguous():
    assert given(lambda answer: answer, {}, elsewhere=[{"Answer": 1}]) == [None]
    assert given(lambda style="mine": style, {"reward_model": {"style": "rule"}}) == "mine"
    with pytest.raises(ConfigError, match=r"could be any of \['a.answer', 'b.answer'\]"):
        given(lambda answer: answer, {"a": {"answer": 1}, "b": {"answer": 2}})


def test_async_partial_and_array_functions_work():
    async def lengths(completion_ids, answer=0, **others):
        return np.array([len(ids) * answer for ids in completion_ids])

    assert scores(functools.partial(lengths, answer=2)).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda: [1], TrainingError, "mine returned 1 values for 2 completions"),
        (lambda: None, TrainingError, "mine returned None, not a list"),
        (lambda: [1, "2"], TrainingError, "mine returned '2' for line 2"),
        (
            lambda completions: completions[1].strip(),
            TrainingError,
            r"(?s)mine raised Att.*\['content'\].*test_scoring.py.*completions\[1\].strip",
        ),
        (lambda answer: [1 / len(str(each)[:-1]) for each in answer], TrainingError, "line 1, with the completion 'x'"),
        (lambda answer: [1 / (len(answer) - 2)], TrainingError, "line 1, line 2; no single completion"),
        (lambda answers: [], ConfigError, "mine needs 'answers'.*Did you mean 'answer'"),
        ("exact", ConfigError, "mine must be a function"),
    ],
)
def test_a_faulty_function_is_named(function, kind, message):
    with pytest.raises(kind, match=message):
        scores(function)


def test_a_function_that_hangs_is_interrupted_and_its_row_is_found():
    def hangs(answer):
        time.sleep(60 * (None in answer))

    async def waits(answer):
        await asyncio.sleep(60 * (None in answer))

    for function in (hangs, waits):
        with pytest.raises(TrainingError, match=r"(?s)mine did not return within 0.3 seconds.*line 2, with"):
            scores(function, timeout=0.3)
