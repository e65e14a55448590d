"""Reads SQuAD's nested JSON, versions 1.1 and 2.0, as one record for each question."""

from typing import Any

from trainer.data.readers.data_file import DataFile, Rows
from trainer.errors import DataError, suggest


def is_squad(document: dict[str, Any]) -> bool:
    articles = document.get("data")
    return isinstance(articles, list) and any(isinstance(each, dict) and "paragraphs" in each for each in articles)


def read_squad(file: DataFile, document: dict[str, Any]) -> Rows:
    for a, article in enumerate(document["data"], start=1):
        for p, paragraph in enumerate(_list(file, f"article {a}", article, "paragraphs"), start=1):
            for q, question in enumerate(_list(file, f"article {a}, paragraph {p}", paragraph, "qas"), start=1):
                where = f"article {a}, paragraph {p}, question {q}"
                try:
                    row = _flatten(article, paragraph, question, default_id=f"{a}-{p}-{q}")
                except DataError as error:
                    yield file.error(where, str(error))
                else:
                    yield file.record(where, row)


def _flatten(article: Any, paragraph: Any, question: Any, *, default_id: str) -> dict[str, Any]:
    text = _field(question, "question", str)
    answers = [] if question.get("is_impossible") is True else _field(question, "answers", list)
    return {
        "id": str(question.get("id", default_id)),
        "title": article.get("title", ""),
        "question": text,
        "context": _field(paragraph, "context", str),
        "answers": {
            "text": [_field(answer, "text", str) for answer in answers],
            "answer_start": [_field(answer, "answer_start", int) for answer in answers],
        },
    }


def _list(file: DataFile, where: str, parent: Any, key: str) -> list[Any]:
    """Returns a list of questions or paragraphs. A fault here would lose many rows, so it can't be skipped."""
    try:
        return _field(parent, key, list)
    except DataError as error:
        raise file.error(where, str(error)) from None


def _field(parent: Any, key: str, kind: type) -> Any:
    if not isinstance(parent, dict):
        raise DataError(f"expected an object with {key!r}, not {type(parent).__name__}.")
    if key not in parent:
        raise DataError(f"{key!r} is missing. {suggest(key, parent)}")
    if type(parent[key]) is not kind:
        raise DataError(f"{key!r} should be {kind.__name__}, not {type(parent[key]).__name__}.")
    return parent[key]
