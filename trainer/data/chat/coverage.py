"""Finds the parts of a chat that the template leaves out of the rendered text.

Each part is put between two numbered marks, and the chat is rendered again. A part is present if both marks appear with
its own text between them. Searching for the text alone would not do: a lost "4" would be found in any date.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from trainer.data.chat.messages import REASONING_FIELDS, WEIGHT_FIELDS
from trainer.data.chat.rows import Row
from trainer.data.chat.tool_calls import Message, parsed_arguments, with_calls, with_function
from trainer.errors import DataError

_MARK = re.compile(r"Qzq([0-9]{1,9})([AZ])")  # Letters and digits pass through every kind of escaping.
_TAG = re.compile(r"(</?think>|</?tool_response>)")  # Templates take messages apart at these.
_LINKS = ("role", "tool_call_id", *WEIGHT_FIELDS)
_PART_LINKS = ("type", "id", "tool_use_id", "signature")
_CALLS, _RESULT, _TOOLS = "'tool_calls'", "a tool's result", "'tools'"
_MEDIA = re.compile("image|audio|video|file")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LostPart:
    """A part of a row that is missing from the rendered text.

    Attributes:
        what: A description that completes the sentence "3 rows have ...".
        turn: The index of the part's message, or -1 if it belongs to no message.
        empties_turn: Whether the rest of that message is missing too.
        is_missing_tool_use: Whether it belongs to a call, a result or a tool, and the text shows nothing of it.
    """

    what: str
    turn: int
    empties_turn: bool = False
    is_missing_tool_use: bool = False


def lost_parts(row: Row, render: Callable[[Row], str], mentions: Callable[[str], bool]) -> list[LostPart]:
    """Returns the parts of a chat with one completion, or none, that `render` leaves out or changes.

    Settings and a message's other fields control a template without appearing in its output, so they can't be marked.
    They count as lost if the template never `mentions` their name.
    """
    marker = _Marker(mentions, shows_images=bool(row.placeholders))
    variables = {name: marker.variable(name, value) for name, value in row.variables.items()}
    marked = dataclasses.replace(row, variables=variables, answer_start=None).with_messages(marker.message)
    try:
        text = render(marked)
    except DataError:
        return [LostPart(what="parts that can't be traced, perhaps some", turn=-1)]
    found: dict[int, set[str]] = {}
    starts: dict[int, int] = {}
    for mark in _MARK.finditer(text):
        texts = found.setdefault(number := int(mark[1]), set())
        if mark[2] == "A":
            starts[number] = mark.end()
        elif number in starts:
            texts.add(text[starts.pop(number) : mark.start()])
    shown_turns = {turn for number, (_, turn, _) in enumerate(marker.marked) if number in found}
    return marker.unmarked + [
        LostPart(
            what=what,
            turn=turn,
            empties_turn=turn not in shown_turns,
            is_missing_tool_use=what in (_CALLS, _RESULT, _TOOLS) and number not in found,
        )
        for number, (what, turn, content) in enumerate(marker.marked)
        if not _is_present(content, found.get(number, set()))
    ]


def _is_present(content: str | None, texts: set[str]) -> bool:
    if content is None or not texts:
        return bool(texts)
    return content in texts or any(json.dumps(content, ensure_ascii=escape)[1:-1] in texts for escape in (False, True))


class _Marker:
    """Marks the parts of one chat, message by message."""

    def __init__(self, mentions: Callable[[str], bool], *, shows_images: bool) -> None:
        self._mentions, self._shows_images, self._turn = mentions, shows_images, -1
        self.marked: list[tuple[str, int, str | None]] = []
        """The description and the turn of each marked part, and its text if that must appear unchanged."""
        self.unmarked: list[LostPart] = []
        """The parts that are known to be lost without rendering."""

    def variable(self, name: str, value: Any) -> Any:
        if name != "tools":
            return self._setting(name, value)
        return [self._tool(tool) for tool in value]

    def message(self, message: Message) -> Message:
        self._turn += 1
        role, marked, reasonings = message["role"], {}, {}
        for field, value in message.items():
            if field == "content":
                marked[field] = self._content(value, role)
            elif field in REASONING_FIELDS and isinstance(value, str):
                if value not in reasonings:  # Some data sets store the same reasoning under two names.
                    reasonings[value] = self._text(value, "reasoning")
                marked[field] = reasonings[value]
            elif field == "name" and role in ("system", "user", "assistant") and isinstance(value, str):
                marked[field] = self._mark(value, "a speaker's 'name'")
            else:
                marked[field] = value if field in (*_LINKS, "name", "tool_calls") else self._setting(field, value)
        return with_calls(marked, self._call)

    def _content(self, content: Any, role: str) -> Any:
        what = {"assistant": "an answer's text", "tool": _RESULT}.get(role, f"a {role} message")
        if isinstance(content, str):
            thought, end, answer = content.rpartition("</think>") if role == "assistant" else ("", "", content)
            return self._text(thought, "reasoning") + end + self._text(answer, what)
        if content == []:
            return content
        if isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content):
            return [self._part(part, role) for part in content]
        marked = self._data(content, what)
        return self._mark(str(content), what) if marked == content else marked  # Numbers alone can't hold a mark.

    def _part(self, part: Mapping[str, Any], role: str) -> Mapping[str, Any]:
        kind = str(part["type"])
        if kind == "text" and isinstance(part.get("text"), str):
            return {**part, "text": self._content(part["text"], role)}
        what = _RESULT if role == "tool" else f"a part of type {kind[:40]!r}"
        if not _MEDIA.search(kind):
            return {key: value if key in _PART_LINKS else self._data(value, what) for key, value in part.items()}
        if not self._shows_images:
            self.unmarked.append(LostPart(what=f"the data of {what}", turn=self._turn))
        return part

    def _call(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments = self._data(parsed_arguments(call), _CALLS)
        return with_function(call, name=self._mark(call["function"]["name"], _CALLS), arguments=arguments)

    def _tool(self, tool: Any) -> Any:
        if not isinstance(tool, Mapping):
            return self._setting("tools", tool)
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": self._tool(tool["function"])}
        texts = {key: tool[key] for key in ("name", "description") if isinstance(tool.get(key), str)}
        return {**tool, **{key: self._mark(text, _TOOLS) for key, text in texts.items()}}

    def _setting(self, name: str, value: Any) -> Any:
        is_blank = isinstance(value, str | list | dict) and not value
        if not is_blank and not self._mentions(name):
            self.unmarked.append(LostPart(what=repr(name[:40]), turn=self._turn))
        return value

    def _data(self, value: Any, what: str) -> Any:
        """Marks nested data. Keys are marked too, so that a number or a flag can be traced by its key."""
        if isinstance(value, Mapping):
            return {self._mark(str(key), what): self._data(item, what) for key, item in value.items()}
        if isinstance(value, list):
            return [self._data(item, what) for item in value]
        return self._mark(value, what) if isinstance(value, str) else value

    def _text(self, text: str, what: str) -> str:
        pieces = _TAG.split(text)
        return "".join(piece if i % 2 else self._mark(piece, what, exact=True) for i, piece in enumerate(pieces))

    def _mark(self, text: str, what: str, *, exact: bool = False) -> str:
        """Puts the marks inside any leading and trailing spaces, because templates may trim those."""
        if not (content := text.strip()):
            return text
        number = len(self.marked)
        self.marked.append((what, self._turn, content if exact else None))
        return text.replace(content, f"Qzq{number}A{content}Qzq{number}Z", 1)
