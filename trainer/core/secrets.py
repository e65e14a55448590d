"""Recognizes passwords and API keys, so that a run neither stores nor shows them, and isn't known by them."""

import os
import re
from collections.abc import Callable
from typing import Any

# What stands in a secret's place. If it came from the environment, it is `<secret $NAME>` and can be read again.
_HIDDEN = "<secret>"
_STAND_IN = re.compile(r"<secret(?: \$(\w+))?>")

# Whatever has such a name is a secret.
_SECRET_NAME = re.compile(
    r"(^|_)(api_?key|access_key|private_key|secret(_key)?|passw(or)?d|passphrase|authorization|cookie"
    r"|(access|api|auth|bearer|hf|hub|refresh)_token)$"
)
# Fields such as `pad_token` and `label_key` have such a name too, so the value must also look random.
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|token|auth|credentials?|pass|pat|sig|signature)$")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?!/|batch\.|preds\.|interms\.|params\.)[\w+/=.%~:-]{16,}")

_WELL_KNOWN_KEY = re.compile(r"\b(?:sk-|hf_|gh[pos]_|AKIA|AIza)(?=[\w-]*[A-Z\d])(?=[\w-]*[A-Za-z\d]{16})[\w-]+")
_BEARER = re.compile(r"(?<=\bBearer )[\w+/=.~-]{16,}")
_LOGIN_IN_URL = re.compile(r"(?:(?<=http://)|(?<=https://)|(?<=://)(?=[^/\s@]*:))[^/\s]+(?=@)")
_PARAMETER_IN_URL = re.compile(r"(?<=[?&])([\w-]+)=([^<&\s'\"]+)")

_SHORTEST_KNOWN_BY_VALUE = 8  # A shorter password may equal an ordinary field by chance.


class Hider:
    """Does what `hide` does, and searches the environment only once for many calls."""

    def __init__(self) -> None:
        variables = [(name, value) for name, value in os.environ.items() if len(value) >= _SHORTEST_KNOWN_BY_VALUE]
        # The longest come first, since one may be a part of another.
        self._variables = sorted((pair for pair in variables if _is_secret(*pair)), key=lambda pair: -len(pair[1]))

    def __call__(self, data: Any, name: str = "") -> Any:
        if isinstance(data, str):
            return self._hide_in_text(data, name)
        if isinstance(data, list):
            is_login = name == "auth"  # HTTP libraries take a user and a password under this name.
            return [self(item, "password" if is_login else name) for item in data]
        if isinstance(data, dict):
            return {key: self(item, name if key == "$tuple" else str(key)) for key, item in data.items()}
        return data

    def _hide_in_text(self, text: str, name: str) -> str:
        for variable, secret in self._variables:
            if text == secret or _RANDOM.fullmatch(secret):
                text = text.replace(secret, f"<secret ${variable}>")
        for pattern in (_LOGIN_IN_URL, _WELL_KNOWN_KEY, _BEARER):
            text = pattern.sub(_HIDDEN, text)
        if _is_secret(name, text) and not _STAND_IN.fullmatch(text.removeprefix("Bearer ")):
            return _HIDDEN
        return _PARAMETER_IN_URL.sub(_hide_parameter, text)


def hide(data: Any, name: str = "") -> Any:
    """Returns text or JSON data without its secrets. `name` is that of the field which holds it."""
    return Hider()(data, name)


def reveal(data: Any) -> Any:
    """Puts back the hidden secrets that the environment still has."""
    return _replace_stand_ins(data, lambda match: os.environ.get(match[1] or "", match[0]))


def without_origins(data: Any) -> Any:
    """Hidden data as it would be wherever its secrets had come from, for comparing."""
    return _replace_stand_ins(data, lambda match: _HIDDEN)


def has_hidden(text: str) -> bool:
    return _STAND_IN.search(text) is not None


def _is_secret(name: str, value: str) -> bool:
    """Whether a field, a header or an environment variable with this name and value holds a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    if _SECRET_NAME.search(words):
        return bool(value)
    return bool(_DOUBTFUL_NAME.search(words) and _RANDOM.fullmatch(value))


def _hide_parameter(match: re.Match[str]) -> str:
    name, value = match.groups()
    return f"{name}={_HIDDEN}" if _is_secret(name, value) else match[0]


def _replace_stand_ins(data: Any, replacement: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(data, str):
        return _STAND_IN.sub(replacement, data)
    if isinstance(data, list):
        return [_replace_stand_ins(item, replacement) for item in data]
    if isinstance(data, dict):
        return {key: _replace_stand_ins(item, replacement) for key, item in data.items()}
    return data
