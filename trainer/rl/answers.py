"""Reads answers for comparison. It removes only what can't change their meaning."""

import fractions
import re
import unicodedata

_THOUGHT_START = re.compile(r"\s*(<[\w:]*think(ing)?>|\[THINK\]|<\|channel>thought)")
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


def after_thought(text: str) -> str:
    """What follows the model's thought. If the thought never ends, that is nothing."""
    *thoughts, answer = _THOUGHT_END.split(text)
    return "" if not thoughts and _THOUGHT_START.match(text) else answer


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
