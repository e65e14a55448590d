"""Ready-made reward functions. Each takes completions that are strings, or lists of one message."""

import dataclasses
import importlib.util
import json
import pathlib
import subprocess
import sys
from collections.abc import Mapping, Sequence

from trainer.errors import ConfigError, check_at_least_one
from trainer.metrics.spans import answer_scores
from trainer.system import console

__all__ = ["OverlongPenalty", "RepetitionPenalty", "exact_match", "math_accuracy", "think_format", "word_f1"]

Completions = Sequence[str | Sequence[Mapping[str, str]]]

_SECONDS_TO_GRADE = 30


def exact_match(completions: Completions, answer: Sequence[object]) -> list[float | None]:
    """Rewards a completion that is the right answer and nothing else, ignoring case, punctuation and articles.

    Args:
        completions: What the model wrote.
        answer: The data's column `answer`. A row may list several right answers.

    Returns:
        1 or 0 for each completion, or `None` if its row has no answer.

    Example:
        >>> trainer.rl.exact_match(["Paris.", "In Paris"], answer=["Paris", "Paris"])
        [1.0, 0.0]
    """
    return _best_scores(completions, answer, kind=0)


def word_f1(completions: Completions, answer: Sequence[object]) -> list[float | None]:
    """Rewards the overlap between a completion's words and the right answer's, as SQuAD's F1 measures it.

    Args:
        completions: What the model wrote.
        answer: The data's column `answer`. A row may list several right answers.

    Returns:
        A number from 0 to 1 for each completion, or `None` if its row has no answer.

    Example:
        >>> trainer.rl.word_f1(["Anna lives in Paris."], answer=["Paris"])
        [0.4]
    """
    return _best_scores(completions, answer, kind=1)


def math_accuracy(completions: Completions, solution: Sequence[object]) -> list[float | None]:
    r"""Rewards an answer that is mathematically equal to the solution. It needs the extra `math`, for math-verify.

    The answer must be marked LaTeX, as in `\boxed{\frac{1}{2}}` or `The answer is $0.5$`. One that takes over 30
    seconds to grade counts as wrong.

    Args:
        completions: What the model wrote.
        solution: The data's column `solution`.

    Returns:
        1 or 0 for each completion, or `None` if its solution can't be parsed.
    """
    if importlib.util.find_spec("math_verify") is None:
        raise ConfigError("math_accuracy needs math-verify. Install it with pip install 'trainer[math]'.")
    pairs = [(str(right), text) for right, text in zip(solution, _texts(completions), strict=True)]
    grades: list[float | None] = []
    # Only a process can be stopped in the middle of computing a huge power, so the grading is done in one.
    command = [sys.executable, "-P", str(pathlib.Path(__file__).with_name("grade_math.py")), str(_SECONDS_TO_GRADE)]
    while len(grades) < len(pairs):
        done = subprocess.run(
            command,
            input=json.dumps(pairs[len(grades) :]),
            capture_output=True,
            encoding="utf-8",
            start_new_session=True,
        )
        grades += map(json.loads, done.stdout.splitlines())
        if len(grades) < len(pairs):
            if "Timeout (" not in done.stderr:
                raise RuntimeError(f"math-verify failed: {done.stderr.strip().rpartition(chr(10))[2]}")
            console.say(f"An answer took over {_SECONDS_TO_GRADE} seconds to grade, so it counts as wrong.")
            grades.append(0.0)
    return grades


def think_format(completions: Completions) -> list[float]:
    """Rewards a completion that starts with `<think>`, closes it with `</think>`, and opens no second one.

    Args:
        completions: What the model wrote.

    Returns:
        1 or 0 for each completion.

    Example:
        >>> trainer.rl.think_format(["<think>2 + 2</think>4", "4"])
        [1.0, 0.0]
    """
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in _texts(completions)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RepetitionPenalty:
    """Gives a completion minus the share of its n-grams that repeat an earlier one.

    Attributes:
        ngram_size: The number of tokens in an n-gram.

    Example:
        >>> trainer.rl.RepetitionPenalty(ngram_size=2)([[5, 6, 5, 6, 5]])
        [-0.5]
    """

    ngram_size: int = 3

    def __post_init__(self) -> None:
        check_at_least_one(self, "ngram_size")

    def __call__(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        """Returns the penalty, from -1 to 0, for the tokens of each completion."""
        size = self.ngram_size
        ngrams = ([tuple(ids[i : i + size]) for i in range(len(ids) - size + 1)] for ids in completion_ids)
        return [len(set(each)) / len(each) - 1 if each else 0.0 for each in ngrams]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OverlongPenalty:
    """DAPO's soft length penalty, which falls evenly from 0 to -1 between two lengths.

    Attributes:
        free_length: The most tokens that cost nothing.
        max_length: The length from which a completion gets -1.

    Example:
        >>> trainer.rl.OverlongPenalty(free_length=2, max_length=4)([[7] * 2, [7] * 3, [7] * 9])
        [0.0, -0.5, -1.0]
    """

    free_length: int
    max_length: int

    def __post_init__(self) -> None:
        if not 0 <= self.free_length < self.max_length:
            raise ConfigError(f"free_length must be from 0 to below max_length, not {self.free_length}.")

    def __call__(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        """Returns the penalty, from -1 to 0, for the tokens of each completion."""
        span = self.max_length - self.free_length
        return [max(-1.0, min(0.0, (self.free_length - len(ids)) / span)) for ids in completion_ids]


def _texts(completions: Completions) -> list[str]:
    return [each if isinstance(each, str) else each[-1]["content"] for each in completions]


def _best_scores(completions: Completions, answers: Sequence[object], kind: int) -> list[float | None]:
    choices = (each if isinstance(each, list) else [each] for each in answers)
    return [
        max((answer_scores(text, str(right))[kind] for right in rights if right is not None), default=None)
        for text, rights in zip(_texts(completions), choices, strict=True)
    ]
