"""Ready-made reward functions, and how they read an answer. Each takes strings, or lists of one message.

Reading an answer removes only what can't change its meaning.
"""

import collections
import dataclasses
import decimal
import fractions
import importlib.util
import json
import math
import re
import reprlib
import subprocess
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from trainer.errors import ConfigError, DataError, check_at_least_one
from trainer.rl import grade_math
from trainer.rl.episodes import THOUGHT_START, last_text, last_turn
from trainer.system import console

__all__ = ["OverlongPenalty", "RepetitionPenalty", "exact_match", "math_accuracy", "think_format", "word_f1"]

Completion = str | Sequence[Mapping[str, str]]
Completions = Sequence[Completion]

_SECONDS_TO_GRADE = 30
_DELIMITED_MATH = re.compile(r"(?<!\\)\$.+\$|\\\(.+\\\)|\\\[.+\\\]", re.DOTALL)
_SCIENTIFIC = re.compile(r"\A(-?\d+\.?\d*)e([+-]?\d+)\Z")
_LATEX_WORDS = re.compile(r"\\(text\w*|mbox|mathrm)\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[^\W\d]{3}\s+[^\W\d]{2}|[^\W\d]{2}\s+[^\W\d]{3}")

_THOUGHT_START = re.compile(rf"\s*{THOUGHT_START}")
_THOUGHT_END = re.compile(r"</[\w:]*think(?:ing)?>|\[/THINK\]|<channel\|>")
_BOX = r"\boxed{"

_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,30}(?!\d)|\d{1,99})"
_NUMBER = rf"(?:{_DIGITS}/[1-9]\d{{0,99}}|(?:{_DIGITS}(?:\.\d{{1,99}})?|\.\d{{1,99}})(?:e[+-]?\d{{1,3}})?)"
_AMOUNT = re.compile(rf"(?P<sign>[+-]?)(?P<currency>[$€£¥]?)(?P<number>{_NUMBER})(?P<percent>%?)")
_AMOUNT_IN_TEXT = re.compile(rf"(?:(?<![\w)])-)?[$€£¥]?{_NUMBER}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")

_BOLD = re.compile(r"(?<![\w)])\*\*([^\s*][^*]*)\*\*(?![\w(])")
_ENCLOSED = re.compile(
    r""" "([^"]+)" | '([^']+)' | \u201c(.+)\u201d | `([^`]+)` | \$([^$]+)\$ | \((\w+)\) """, re.VERBOSE
)
# An exclamation mark after a digit may be a factorial.
_CLOSING_PUNCTUATION = re.compile(r"(?<=[^.,;:?!])([.,;:?\u3002]|(?<!\d)!)+\Z")
_LEADING_ARTICLE = re.compile(r"\A(a|an|the)\s+(?=[^\W\d]{2})")
_TYPOGRAPHY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})


def exact_match(
    completions: Completions, answer: Sequence[object], completion_is_cut: Sequence[bool] = ()
) -> list[float | None]:
    r"""Rewards a completion that is the right answer and nothing else, after any thought.

    Case, a sentence's punctuation and a leading article are ignored, and numbers are compared by value. Of a text that
    marks its final answer, with `\boxed{}` or with `####` in its last line, only that answer counts. If the data's
    answer marks a number in this way, a completion that marks nothing is judged by its last number, unless it was cut.

    Args:
        completions: What the model wrote.
        answer: The data's column `answer`. A row may list several right answers.
        completion_is_cut: Whether each completion reached `max_new_tokens`. By default none did.

    Returns:
        1 or 0 for each completion, or `None` if its row has no answer.

    Example:
        >>> trainer.rl.exact_match(["Paris.", "In Paris"], answer=["Paris", "Paris"])
        [1.0, 0.0]
    """
    return _best_scores(completions, answer, completion_is_cut, score=lambda ours, theirs: float(ours == theirs))


def word_f1(
    completions: Completions, answer: Sequence[object], completion_is_cut: Sequence[bool] = ()
) -> list[float | None]:
    """Rewards the overlap between a completion's words and the right answer's, as F1.

    It reads both as `exact_match` does.

    Args:
        completions: What the model wrote.
        answer: The data's column `answer`. A row may list several right answers.
        completion_is_cut: Whether each completion reached `max_new_tokens`. By default none did.

    Returns:
        A number from 0 to 1 for each completion, or `None` if its row has no answer.

    Example:
        >>> trainer.rl.word_f1(["Anna lives in Paris."], answer=["Paris"])
        [0.4]
    """
    return _best_scores(completions, answer, completion_is_cut, score=_f1)


def math_accuracy(completions: Completions, solution: Sequence[object]) -> list[float | None]:
    r"""Rewards an answer that is mathematically equal to the solution. It needs the extra `math`, for math-verify.

    The answer must be marked LaTeX, as in `\boxed{\frac{1}{2}}` or `The answer is $0.5$`. One that takes over 30
    seconds to grade counts as wrong. A solution is an expression, with or without dollar signs, or a worked solution
    that marks its final answer. `Rollouts` takes a row whose solution can't be read for a bad row.

    Args:
        completions: What the model wrote.
        solution: The data's column `solution`.

    Returns:
        1 or 0 for each completion, or `None` if its solution is missing or can't be read.
    """
    _check_math_is_installed()
    pairs = [(_as_latex(right), _answer(completion)) for right, completion in zip(solution, completions, strict=True)]
    grades: list[float | None] = []
    # Only a process can be stopped in the middle of computing a huge power, so the grading is done in one.
    command = [sys.executable, "-P", grade_math.__file__, str(_SECONDS_TO_GRADE)]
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
                last_line = done.stderr.strip().rpartition("\n")[2]
                raise RuntimeError(f"math-verify failed: {last_line}")
            console.say(f"An answer took over {_SECONDS_TO_GRADE} seconds to grade, so it counts as wrong.")
            grades.append(0.0)
    return grades


def think_format(completions: Completions) -> list[float]:
    """Rewards a completion that starts with `<think>`, closes it with `</think>`, and opens no second one.

    If the tokenizer has parsed the thought into a field of its own, the message needs both a thought and an answer.

    Args:
        completions: What the model wrote.

    Returns:
        1 or 0 for each completion.

    Example:
        >>> trainer.rl.think_format(["<think>2 + 2</think>4", "4"])
        [1.0, 0.0]
    """
    return [float(_has_one_thought(completion)) for completion in completions]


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
        size, penalties = self.ngram_size, []
        for ids in completion_ids:
            ngrams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
            penalties.append(len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0)
        return penalties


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


def check_solution(solution: object) -> None:
    """Raises if there is a solution, and `math_accuracy` can't read it."""
    _check_math_is_installed()
    text = _text_of(solution)
    if text and not text.isdecimal() and not grade_math.read_solution(_as_latex(solution)):
        raise DataError(
            f"math_accuracy can't read the solution {reprlib.repr(text)}. "
            "Write it as one LaTeX expression, or put its final answer in \\boxed{}."
        )


def _check_math_is_installed() -> None:
    if importlib.util.find_spec("math_verify") is None:
        raise ConfigError("math_accuracy needs math-verify. Install it with pip install 'trainer[math]'.")


def _as_latex(solution: object) -> str:
    """A solution with its mathematics between delimiters. Without them, math-verify would read only a part of it."""
    text = _text_of(solution)
    if (marked := marked_answer(text)) is not None:
        text = marked
    text = _SCIENTIFIC.sub(r"\1 \\times 10^{\2}", text)  # In LaTeX, the letter would be Euler's number.
    if not text or _DELIMITED_MATH.search(text):
        return text
    is_prose = marked is None and _PROSE.search(_LATEX_WORDS.sub("0", text))
    return "" if is_prose else f"$${text}$$"


def _text_of(answer: object) -> str:
    """A right answer as text, which is empty if the answer is missing."""
    if isinstance(answer, Mapping):
        raise DataError(f"an answer should be text or a number, but is {reprlib.repr(answer)}.")
    if isinstance(answer, float):
        return "" if math.isnan(answer) else format(decimal.Decimal(str(answer)), "f")
    return "" if answer is None else str(answer).strip()


def _answer(completion: Completion) -> str:
    """What follows the model's thought. If the thought never ends, that is nothing."""
    text = last_text([last_turn(completion)])
    *thoughts, answer = _THOUGHT_END.split(text)
    return "" if not thoughts and _THOUGHT_START.match(text) else answer


def _has_one_thought(completion: Completion) -> bool:
    message = last_turn(completion)
    text = message["content"]
    if message.get("reasoning_content") or message.get("thinking"):
        return bool(text.strip() or message.get("tool_calls")) and "<think>" not in text
    return text.rfind("<think>") == 0 and "</think>" in text


def _f1(ours: list[str], theirs: list[str]) -> float:
    shared = collections.Counter(ours) & collections.Counter(theirs)
    return 2 * shared.total() / (len(ours) + len(theirs))


def _best_scores(
    completions: Completions,
    answers: Sequence[object],
    cuts: Sequence[bool],
    score: Callable[[list[str], list[str]], float],
) -> list[float | None]:
    """Each completion's score against the nearest of its row's answers."""
    scores = []
    for completion, answer, is_cut in zip(completions, answers, cuts or [False] * len(answers), strict=True):
        choices = map(_text_of, answer if isinstance(answer, list | tuple) else [answer])
        pairs = (words_to_compare(_answer(completion), choice, is_cut=is_cut) for choice in choices)
        scores.append(max((score(ours, theirs) for ours, theirs in pairs if theirs), default=None))
    return scores


def marked_answer(text: str) -> str | None:
    r"""The final answer of a worked solution: what follows `####` in its last line, or else its last `\boxed{}`."""
    last_line = text.rstrip().rpartition("\n")[2]
    if "####" in last_line:
        return last_line.rpartition("####")[2].strip()
    if _BOX not in text:
        return None
    boxed, depth = text.rpartition(_BOX)[2], 1
    for index, character in enumerate(boxed):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth == 0:
            return boxed[:index]
    return None


def words_to_compare(completion: str, answer: str, *, is_cut: bool) -> tuple[list[str], list[str]]:
    """The words of a completion's answer and those of the right one.

    If the right answer is a worked solution that comes to a number, the completion may show its work too. Its answer
    is then the number that it marks, or else its last one. One that was cut never came to its last number.
    """
    our_mark, their_mark = marked_answer(completion), marked_answer(answer)
    ours = _plain(completion if our_mark is None else our_mark)
    theirs = _plain(answer if their_mark is None else their_mark)
    if their_mark is not None and _AMOUNT.fullmatch(theirs):
        numbers = _numbers_in(ours)
        is_clear = not is_cut if our_mark is None else len(numbers) == 1
        last_number = numbers[-1:] if is_clear else []
        return last_number, _numbers_in(theirs)
    return _words(ours), _words(theirs)


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFC", text).casefold().translate(_TYPOGRAPHY).strip()
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",").replace(r"\$", "$")
    return _BOLD.sub(r"\1", text)


def _words(text: str) -> list[str]:
    if enclosed := _ENCLOSED.fullmatch(_CLOSING_PUNCTUATION.sub("", text)):
        text = next(filter(None, enclosed.groups()))
    words = [_CLOSING_PUNCTUATION.sub("", word) for word in _LEADING_ARTICLE.sub("", text).split()]
    amounts = map(_AMOUNT.fullmatch, words)
    return [
        f"{amount['currency']}{_value(amount)}{amount['percent']}" if amount else word
        for word, amount in zip(words, amounts, strict=True)
    ]


def _numbers_in(text: str) -> list[str]:
    return [_value(amount) for found in _AMOUNT_IN_TEXT.findall(text) if (amount := _AMOUNT.fullmatch(found))]


def _value(amount: re.Match[str]) -> str:
    """One spelling for all numbers that are equal."""
    return str(fractions.Fraction(amount["sign"] + amount["number"].replace(",", "")))
