"""Restates a Jinja chat template as the Go template that Ollama needs, as far as that can be done exactly.

It reads no Jinja. It renders short chats, and notes the text that the template puts between the messages of each two
roles. That covers a default system prompt, and one that is joined to the first question, with no special case.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from trainer.errors import DataError

Chat = Sequence[Mapping[str, str]]
Render = Callable[[Chat], str]
"""Gives the prompt for a chat, or raises a `DataError` if the template refuses it."""
Joins = Mapping[tuple[str, str], str]

_START, _END = "start", "end"
_SYSTEM, _USER, _ASSISTANT = "system", "user", "assistant"
_DIALOGUES = [(_USER, _ASSISTANT) * turns + (_USER,) for turns in range(4)]
# A template may refuse any of these groups, or rearrange its chats. The others still work then.
_OPTIONAL_CHATS = (
    [(_SYSTEM, *roles) for roles in _DIALOGUES],
    [(_ASSISTANT, *roles) for roles in _DIALOGUES],
    [(_SYSTEM, _ASSISTANT, *roles) for roles in _DIALOGUES],
    [(_USER, _ASSISTANT, _SYSTEM, *roles) for roles in _DIALOGUES],
)
_PROBE = re.compile(r"Message \d+ of a probe")
_THOUGHT = "A thought of a probe"

# Go templates can't trim or subtract. `len (slice . 1)` is the last index, and the numbers are ASCII's white space.
_TRIMMED = """\
{{- define "trimmed" }}
  {{- if not . }}
  {{- else if eq (index . 0) 9 10 11 12 13 32 }}{{ template "trimmed" (slice . 1) }}
  {{- else if eq (index . (len (slice . 1))) 9 10 11 12 13 32 }}{{ template "trimmed" (slice . 0 (len (slice . 1))) }}
  {{- else }}{{ . }}
  {{- end }}
{{- end }}"""
# This writes nothing. Ollama reads the tags from it, and then keeps a thought out of the answer that comes back later.
_THOUGHT_TAGS = "  {{- if false }}<think>{{ .Thinking }}</think>{{ end }}"
# No template has this name, so the request fails with it.
_REFUSAL = '{{ template "this order of roles is not in the chat template" . }}'


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """What a chat template makes of the text of a system, a user and an assistant.

    Attributes:
        joins: The text between a message of one role and the next, or the start or the end of the prompt.
        trimmed: The roles whose messages lose the white space around them.
        drops_thoughts: Whether an earlier answer loses its thought.
        differences: Where the template does something else than this format, in words.
    """

    joins: Joins
    trimmed: frozenset[str] = frozenset()
    drops_thoughts: bool = False
    differences: tuple[str, ...] = ()

    @classmethod
    def of(cls, render: Render) -> Self | None:
        """Returns None if even a plain dialogue is more than its messages with fixed text between them."""
        if (joins := _extended({}, _DIALOGUES, render)) is None:
            return None
        for chats in _OPTIONAL_CHATS:
            joins = _extended(joins, chats, render) or joins
        plain, trimmed, differences = cls(joins=joins), set(), []

        has_system = (_START, _SYSTEM) in joins
        if not has_system:
            differences.append("It refuses a system prompt, which the chat template refuses, drops or moves.")
        chat = _probe((_SYSTEM,) * has_system + _DIALOGUES[1])

        for role in dict.fromkeys(message["role"] for message in chat):
            padded = _reworded(chat, role, "\n {} \n")
            if (text := _tried(render, padded)) == plain.prompt(chat):
                trimmed.add(role)
            elif text != plain.prompt(padded):
                differences.append(f"It keeps all white space around {role} messages, unlike the chat template.")

        thoughtful = _reworded(chat, _ASSISTANT, f"<think>\n{_THOUGHT}\n</think>\n\n{{}}")
        text = _tried(render, thoughtful)
        drops_thoughts = _THOUGHT not in text
        if not drops_thoughts and text != plain.prompt(thoughtful):
            differences.append("It keeps the thought of an earlier answer as it is, unlike the chat template.")
        return cls(
            joins=joins, trimmed=frozenset(trimmed), drops_thoughts=drops_thoughts, differences=tuple(differences)
        )

    def prompt(self, chat: Chat) -> str:
        """Renders a chat whose order of roles is in `joins`."""
        texts = [m["content"].strip() if m["role"] in self.trimmed else m["content"] for m in chat]
        neighbours = _neighbours([message["role"] for message in chat])
        return "".join(self.joins[pair] + text for pair, text in zip(neighbours, [*texts, ""], strict=True))

    def without_first(self, token: str) -> Self | None:
        """Leaves out the token that starts every prompt. Returns None if some prompt doesn't start with it."""
        starts = {pair: text for pair, text in self.joins.items() if pair[0] == _START}
        if not all(text.startswith(token) for text in starts.values()):
            return None
        shortened = {pair: text.removeprefix(token) for pair, text in starts.items()}
        return dataclasses.replace(self, joins={**self.joins, **shortened})

    def go_template(self) -> str:
        """Returns a template that renders as `prompt` does, and fails on any other order of roles."""
        actions = {pair: f"{{{{ {_quoted(text)} }}}}" for pair, text in self.joins.items()}
        ending = actions.pop((_USER, _END))
        # Ollama cuts a long chat from the front, which can leave an answer without its question.
        for opening in (_START, _SYSTEM):
            actions.setdefault((opening, _ASSISTANT), "{{ continue }}")
        branches = [f'if eq $roles "{last} {role}" }}}}{action}' for (last, role), action in actions.items()]

        content = "  {{- .Content }}"
        if self.trimmed:
            roles = " ".join(map(_quoted, sorted(self.trimmed)))
            content = "  {{- if eq .Role " + roles + ' }}{{ template "trimmed" .Content }}'
            content += "{{ else }}{{ .Content }}{{ end }}"
        lines = [
            *([_TRIMMED] if self.trimmed else []),
            '{{- $last := "start" }}',
            "{{- range .Messages }}",
            '  {{- $roles := print $last " " .Role }}',
            "  {{- " + "\n  {{- else ".join(branches),
            "  {{- else }}" + _REFUSAL,
            "  {{- end }}",
            *([_THOUGHT_TAGS] if self.drops_thoughts else []),
            content,
            "  {{- $last = .Role }}",
            "{{- end }}",
            '{{- if eq $last "user" }}' + ending + "{{ else }}" + _REFUSAL + "{{ end }}",
        ]
        return "\n".join(lines)


def _extended(joins: Joins, chats: Sequence[Sequence[str]], render: Render) -> Joins | None:
    """Adds the joins of chats with these roles. Returns None if any two disagree, or a message is not in its place."""
    found = dict(joins)
    for roles in chats:
        chat = _probe(roles)
        text = _tried(render, chat)
        if _PROBE.findall(text) != [message["content"] for message in chat]:
            return None
        for pair, between in zip(_neighbours(roles), _PROBE.split(text), strict=True):
            if found.setdefault(pair, between) != between:
                return None
    return found


def _probe(roles: Sequence[str]) -> list[dict[str, str]]:
    return [{"role": role, "content": f"Message {number} of a probe"} for number, role in enumerate(roles)]


def _reworded(chat: Chat, role: str, form: str) -> Chat:
    return [{**m, "content": form.format(m["content"])} if m["role"] == role else m for m in chat]


def _neighbours(roles: Sequence[str]) -> list[tuple[str, str]]:
    return list(itertools.pairwise([_START, *roles, _END]))


def _tried(render: Render, chat: Chat) -> str:
    try:
        return render(chat)
    except DataError:
        return ""


def _quoted(text: str) -> str:
    """Returns a Go string. Ollama drops unprintable characters as it reads a Modelfile, so they are escaped."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False))
