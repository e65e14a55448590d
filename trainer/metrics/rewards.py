"""Calls Python functions that score completions. They have the signature of TRL's reward functions."""

import asyncio
import copy
import functools
import inspect
import math
import numbers
import reprlib
import threading
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trainer.errors import ConfigError, TrainingError, suggest
from trainer.system.time_limit import TimeIsUp, time_limit

_PLACES_SHOWN = 4

RewardFunction = Callable[..., Any]
"""Takes some of the keywords of `Scorer`, and returns a number or `None` for each completion. It may be `async`."""


class PromptRow(Protocol):
    """A prompt with the rest of its row, such as a `trainer.data.Prompt`."""

    @property
    def prompt(self) -> object: ...
    @property
    def reference(self) -> object: ...
    @property
    def columns(self) -> Mapping[str, object]: ...
    @property
    def place(self) -> str: ...


class Scorer:
    """A set of completions, ready to be scored by any number of functions.

    A function gets those of these keywords that it names, or all of them if it takes `**kwargs`:

    - `prompts`, `completions` and `references`: strings, or lists of messages where the prompt is a chat;
    - `completion_ids`, and every other column of the data: lists with an entry for each completion;
    - `trainer_state`, whose `global_step` is the number of updates done;
    - `log_metric(name, value)` and `log_extra(column, values)`, which fill `logged` and `extra_columns`.

    Args:
        rows: The prompt of each completion. A prompt with several completions is repeated.
        texts: The text of each completion.
        ids: The tokens of each completion.
        step: The number of updates done.
        timeout: The seconds that a function may take.
    """

    def __init__(
        self,
        rows: Sequence[PromptRow],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        step: int,
        timeout: float | None = None,
    ) -> None:
        self.rows, self._texts, self._timeout = rows, texts, timeout
        self.logged: dict[str, list[float]] = {}
        self.extra_columns: dict[str, list[object]] = {}
        names = dict.fromkeys(name for row in rows for name in row.columns)
        self._data = {
            "references": [row.reference for row in rows],
            **{name: [row.columns.get(name) for row in rows] for name in names},
            "prompts": [row.prompt for row in rows],
            "completions": [
                text if isinstance(row.prompt, str) else [{"role": "assistant", "content": text}]
                for row, text in zip(rows, texts, strict=True)
            ],
            "completion_ids": list(ids),
            "trainer_state": types.SimpleNamespace(global_step=step),
        }
        self._loggers = {
            "log_metric": lambda name, value: self.logged.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: self.extra_columns.setdefault(column, []).extend(values),
        }

    def call(self, name: str, function: RewardFunction) -> object:
        """Returns whatever the function returns. `name` is its field in the config, for messages."""
        keywords = _keywords_of(name, function, [*self._data, *self._loggers])
        try:
            return self._result(function, keywords, slice(None))
        except (Exception, TimeIsUp) as error:
            frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name != "interrupt"]
            own_file = getattr(getattr(function, "__code__", None), "co_filename", None)
            frame = next((frame for frame in frames[::-1] if frame.filename == own_file), frames[-1])
            if isinstance(error, TimeIsUp):
                what = f"did not return within {self._timeout:g} seconds"
            else:
                what = f"raised {type(error).__name__}: {error}"
            raise TrainingError(
                f"{name} {what}\n  in {frame.filename}, line {frame.lineno}\n"
                f"  {self._culprit(function, keywords, error)}{self._hint(error)}"
            ) from error

    def each(self, name: str, result: object) -> np.ndarray:
        """Checks that a function's result has a value for each completion, and returns them with NaN for `None`."""
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            raise TrainingError(
                f"{name} returned {reprlib.repr(result)}, not a list with a number for each completion."
            )
        if len(values) != len(self.rows):
            raise TrainingError(
                f"{name} returned {len(values)} values for {len(self.rows)} completions, of {self._places}."
            )
        for value, row in zip(values, self.rows, strict=True):
            if value is not None and not is_number(value):
                raise TrainingError(f"{name} returned {reprlib.repr(value)} for {row.place}, not a number or None.")
        return np.array([math.nan if value is None else float(value) for value in values])

    def _result(self, function: RewardFunction, keywords: Sequence[str], part: slice) -> object:
        data = {key: value[part] if isinstance(value, list) else value for key, value in self._data.items()}
        # Each function gets a copy, so one that changes its lists can't change another's score.
        inputs = {key: self._loggers.get(key) or copy.deepcopy(data[key]) for key in keywords}
        with time_limit(self._timeout):
            result = function(**inputs)
            if inspect.iscoroutine(result):
                future = asyncio.run_coroutine_threadsafe(result, _event_loop())
                try:
                    return future.result()
                finally:
                    future.cancel()
            return list(result) if inspect.isgenerator(result) else result

    def _culprit(self, function: RewardFunction, keywords: Sequence[str], error: BaseException) -> str:
        """Looks for a completion that makes the function fail in the same way on its own."""
        for index, row in enumerate(self.rows):
            try:
                self._result(function, keywords, slice(index, index + 1))
            except (Exception, TimeIsUp) as own:
                if repr(own) == repr(error):
                    return f"for the data's {row.place}, with the completion {self._texts[index][:200]!r}"
                if isinstance(own, TimeIsUp):
                    break
        return f"for {self._places}; no single completion does this"

    @property
    def _places(self) -> str:
        places = list(dict.fromkeys(row.place for row in self.rows))
        more = f" and {len(places) - _PLACES_SHOWN:,} more" if len(places) > _PLACES_SHOWN else ""
        return f"the data's {', '.join(places[:_PLACES_SHOWN])}{more}"

    def _hint(self, error: BaseException) -> str:
        is_chat = any(not isinstance(row.prompt, str) for row in self.rows)
        if is_chat and isinstance(error, AttributeError | TypeError) and "list" in str(error):
            return "\n  For a chat, a completion is a list of one message. Its text is completion[0]['content']."
        return ""


def is_number(value: object) -> bool:
    """Whether this is one real number or truth value, of Python or of an array library."""
    return isinstance(value, numbers.Real) or (getattr(value, "ndim", None) == 0 and not isinstance(value, str | bytes))


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since an `async` function may keep a client that is bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _keywords_of(name: str, function: RewardFunction, offered: Sequence[str]) -> list[str]:
    if not callable(function):
        raise ConfigError(f"{name} must be a function, not {reprlib.repr(function)}.")
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    for each in named:
        if each.default is each.empty and each.name not in offered:
            raise ConfigError(
                f"{name} needs {each.name!r}, which is not a column of the data. {suggest(each.name, offered)}"
            )
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
    fixed = getattr(function, "keywords", {})  # Those of a `functools.partial` stay as they are.
    return [key for key in offered if key not in fixed and (takes_all or key in {each.name for each in named})]
