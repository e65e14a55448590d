import functools

import numpy as np
import pytest

from trainer.data.tasks.prompts import Prompt
from trainer.errors import ConfigError, TrainingError
from trainer.metrics.rewards import Scorer

CHAT = [{"role": "user", "content": "b"}]
ROWS = [
    Prompt(ids=[1], prompt="a", reference="x", columns={"answer": 1}, place="line 1"),
    Prompt(ids=[2], prompt=CHAT, reference=None, columns={}, place="line 2"),
]


def scores(function):
    scorer = Scorer(ROWS, ["x", "y"], [[3], [4, 5]], step=7)
    return scorer.each("mine", scorer.call("mine", function))


def test_a_function_gets_the_keywords_of_trl_in_copies_of_its_own():
    def function(prompts, trainer_state, log_metric, log_extra, **others):
        assert (prompts, trainer_state.global_step) == (["a", CHAT], 7)
        assert others == {
            "completions": ["x", [{"role": "assistant", "content": "y"}]],
            "completion_ids": [[3], [4, 5]],
            "references": ["x", None],
            "answer": [1, None],
        }
        prompts[1].clear()
        return [True, None]

    for _ in range(2):
        np.testing.assert_array_equal(scores(function), [1, np.nan])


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
            r"(?s)mine raised Att.*test_rewards.*\['content'\]",
        ),
        (lambda answers: [], ConfigError, "mine needs 'answers'.*Did you mean 'answer'"),
        ("exact", ConfigError, "mine must be a function"),
    ],
)
def test_a_faulty_function_is_named(function, kind, message):
    with pytest.raises(kind, match=message):
        scores(function)
