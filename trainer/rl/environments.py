"""What an agent acts on: the user's tools and environments, and the one way in which their code is called."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import inspect
import math
import re
import reprlib
import textwrap
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from trainer.core.marks import MayChange
from trainer.data.chat.tool_calls import Message
from trainer.data.readers.record import Record, folded
from trainer.errors import ConfigError, DataError, TrainingError, check_at_least_one, suggest
from trainer.system import threads
from trainer.system.time_limit import TimeIsUp, time_limit

T = TypeVar("T")
Function = Callable[..., Any]

FAILURES = (Exception, SystemExit, asyncio.CancelledError)
"""The ways in which the user's code fails."""

_NOT_TOOLS = ("reset", "get_reward")
# How `signal`, `sqlite3` and math-verify refuse a thread.
_REFUSES_THREAD = re.compile("only works in main thread|only be used in that same thread|support threaded environment")
_POLL_SECONDS = 0.2
_RESULTS = reprlib.Repr()
_RESULTS.maxstring = _RESULTS.maxother = 4000
_NEEDS_AGENT = ("max_turns", "max_turn_tokens", "max_tool_result_tokens")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """What answers the model's turns. With none of the first three fields, an episode is a single turn.

    Attributes:
        tools: Functions that the model may call, plain or `async`, each with type hints and a Google-style docstring.
        environment_factory: As in TRL, makes an object whose `reset(**row)` starts an episode, whose `get_reward()`
            scores it, and whose other public methods are tools. Of a dictionary of them, the column `environment`
            picks one.
        step_environment: Makes an object with `reset(**row)` and `step(text)`, which returns
            `(observation, reward, done, info)`. The observation is the next user message, and the rewards are summed.
        max_tool_calling_iterations: The most turns whose calls are run. By default there is no limit.
        max_turns: The most turns of the model in an episode. By default there is no limit.
        max_turn_tokens: A turn is cut after so many tokens, and the episode goes on.
        max_tool_result_tokens: A longer result or observation is cut, to this or to half of what is left of the
            episode, and says so. By default it is `max_new_tokens`.
        tool_timeout: The seconds after which a call's result is an error, or `None` for no limit.
        tool_threads: Whether the episodes' plain tools and steps run side by side. Turn it off if they share what
            threads can't, such as `sys.stdout`. They then run one at a time, on the main thread.
        response_template: How transformers' `parse_response` reads a turn. By default it is the tokenizer's or, with
            tools, the one of ours that reads what the chat template writes.
    """

    tools: Sequence[Function] = ()
    environment_factory: Function | Mapping[str, Function] | None = None
    step_environment: Function | None = None
    max_tool_calling_iterations: int | None = None
    max_turns: int | None = None
    max_turn_tokens: int | None = None
    max_tool_result_tokens: int | None = None
    tool_timeout: MayChange[float | None] = 120.0
    tool_threads: MayChange[bool] = True
    response_template: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_at_least_one(self, *_NEEDS_AGENT)
        if self.tools is not None and not (isinstance(self.tools, Sequence) and all(map(callable, self.tools))):
            raise ConfigError(f"tools must be a list of functions, not {self.tools!r}.")
        if self.environment_factory is not None and self.step_environment is not None:
            raise ConfigError("an episode has one environment. Give environment_factory or step_environment.")
        for factory in self._factories.values():
            if not callable(factory):
                raise ConfigError(f"{self._factory_field} must be a class or a function, not {factory!r}.")
        if self.tool_timeout is not None and not 0 < self.tool_timeout < math.inf:
            raise ConfigError(f"tool_timeout must be above 0, not {self.tool_timeout}.")
        if (iterations := self.max_tool_calling_iterations) is not None:
            if iterations < 0:
                raise ConfigError(f"max_tool_calling_iterations must be 0 or more, not {iterations}.")
            if not self.tools and self.environment_factory is None:
                raise ConfigError("max_tool_calling_iterations would do nothing without tools. Use max_turns.")
        for name in _NEEDS_AGENT:
            if getattr(self, name) is not None and not self._is_agent:
                raise ConfigError(f"{name} would do nothing without tools or an environment.")

    @property
    def _is_agent(self) -> bool:
        return bool(self.tools or self._factories)

    @property
    def _factories(self) -> Mapping[str | None, Function]:
        """By the name in the column `environment`, or under `None` if there is only one."""
        given = self.step_environment if self.environment_factory is None else self.environment_factory
        if isinstance(given, Mapping):
            return dict(given.items())
        return {} if given is None else {None: given}

    @property
    def _factory_field(self) -> str:
        return "environment_factory" if self.step_environment is None else "step_environment"


class Environments:
    """The seats of a pipeline's episodes. As in TRL, an environment is made when it is needed, and then reused."""

    def __init__(self, settings: AgentSettings, timeout: float | None) -> None:
        """`timeout` is for the environments' own methods, such as `reset`."""
        self.settings, self.timeout = settings, timeout
        self.uses_threads = settings.tool_threads
        self._seats: dict[str | None, list[Seat]] = {}
        self._reset_parameters: dict[str | None, list[str]] = {}
        self.schemas: dict[str | None, list[Message]] = {}
        self.reward_names: dict[str | None, str] = {}
        for kind in settings._factories or [None]:
            (seat,) = self.seats([kind])
            self.schemas[kind] = [_schema(name, tool) for name, tool in seat.tools.items()]
            if seat.environment is not None:
                self._reset_parameters[kind] = sorted(inspect.signature(seat.environment.reset).parameters)
            if seat.has_reward:
                self.reward_names[kind] = type(seat.environment).__name__

    @property
    def key(self) -> object:
        """All that decides the examples of a row."""
        return list(self.schemas.items()), list(self._reset_parameters.items())

    def kind_of(self, columns: Mapping[str, Any]) -> str | None:
        """The key of the row's environment."""
        if None in self.schemas:
            return None
        if not isinstance(name := columns.get("environment"), str) or name not in self.schemas:
            choices = suggest(str(name), list(map(str, self.schemas)))
            raise DataError(f"the column 'environment' is {name!r}, which is no key of environment_factory. {choices}")
        return name

    def without_tools(self, record: Record) -> Record:
        """For an agent, a column of that name may hold anything."""
        if not self.settings._is_agent:
            return record
        values = {name: value for name, value in record.values.items() if folded(name) not in ("tools", "functions")}
        return dataclasses.replace(record, values=values)

    def with_tools(self, variables: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
        """A row's variables for the chat template. An agent is shown the tools that it has, whatever the row says."""
        if not self.settings._is_agent:
            return dict(variables)
        schemas = self.schemas[self.kind_of(columns)]
        others = {name: value for name, value in variables.items() if name != "tools"}
        return others | {"tools": schemas} if schemas else others

    def seats(self, kinds: Sequence[str | None]) -> list["Seat"]:
        """A seat for each episode. Those of an earlier call are given out again."""
        self._seats = {kind: [seat for seat in seats if not seat.is_stuck] for kind, seats in self._seats.items()}
        chosen: list[Seat] = []
        taken = dict.fromkeys(kinds, 0)
        for kind in kinds:
            seats = self._seats.setdefault(kind, [])
            if taken[kind] == len(seats):
                new = Seat(self, self.settings._factories.get(kind))
                if new.environment is not None and any(seat.environment is new.environment for seat in seats):
                    raise ConfigError(f"{new.field} must make a new object each time. Episodes would share this one.")
                seats.append(new)
            chosen.append(seats[taken[kind]])
            taken[kind] += 1
        return chosen

    def leave_threads(self) -> None:
        """From now on, plain functions run on the main thread. The environments, left in mid-episode, are made anew."""
        self.uses_threads, self._seats = False, {}

    def task_columns(self, columns: Mapping[str, Any], *, has_prompt: bool) -> dict[str, Any]:
        """What tells a row's task from others of its prompt: the columns that `reset` names, or else all if need be."""
        kind = self.kind_of(columns)
        named = {name: value for name, value in columns.items() if name in self._reset_parameters[kind]}
        return (named or ({} if has_prompt else dict(columns))) | {"environment": kind}


class Seat:
    """An environment, if there is one, with its tools. It serves one episode at a time.

    As in TRL, the environment is made, reset and asked for its reward on the main thread.

    Attributes:
        is_stuck: Whether a call never returned. A thread can't be stopped, so that call may still change the object.
    """

    def __init__(self, owner: Environments, factory: Function | None) -> None:
        self._owner, settings = owner, owner.settings
        self.is_stuck = False
        self.environment: Any = None
        self.field = f"train_ds.{settings._factory_field}"
        tools = list(settings.tools or ())
        if factory is not None:
            self.environment = self._checked(self.field, factory)
            for method in ("reset", "step") if settings.step_environment else ("reset",):
                if not callable(getattr(self.environment, method, None)):
                    raise ConfigError(
                        f"{self.field} made a {type(self.environment).__name__}, which has no `{method}`."
                    )
            if settings.environment_factory is not None:
                tools += _public_methods(self.environment)
        self.tools: dict[str, Function] = {}
        for tool in tools:
            if not hasattr(tool, "__name__"):
                raise ConfigError(
                    f"train_ds.tools: {tool!r} has no `__name__`. Wrap it in a function with a docstring."
                )
            if self.tools.setdefault(tool.__name__, tool) is not tool:
                raise ConfigError(f"two tools are named {tool.__name__!r}.")
        self.has_reward = settings.step_environment is not None or hasattr(self.environment, "get_reward")

    def call_tool(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """Raises whatever the tool raises, or `TimeIsUp`."""
        return self._call(functools.partial(self.tools[name], **arguments), self._owner.settings.tool_timeout)

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls one of the environment's own methods. A failure there is none of the model's, and stops the run."""
        function = functools.partial(getattr(self.environment, method), *arguments, **keywords)
        return self._checked(f"{type(self.environment).__name__}.{method}", function)

    def _checked(self, name: str, function: Callable[[], T]) -> T:
        try:
            return self._call(function, self._owner.timeout)
        except TimeIsUp:
            raise TrainingError(
                f"{name} did not return within train_ds.reward_timeout={self._owner.timeout:g}."
            ) from None
        except FAILURES as error:
            where = textwrap.indent(traceback.format_exc().rstrip(), "  ")
            raise TrainingError(f"{name} raised {type(error).__name__}: {error}\n{where}") from error

    def _call(self, function: Callable[[], Any], timeout: float | None) -> Any:
        is_threaded = threads.is_background() and not threads.is_async(function)
        try:
            result = threads.awaited(_within(timeout, function), timeout)
        except TimeIsUp:
            self.is_stuck = True
            raise
        except Exception as error:
            if is_threaded and _REFUSES_THREAD.search("".join(traceback.format_exception(error))):
                raise NeedsMainThread from error
            raise
        if is_threaded and _REFUSES_THREAD.search(_RESULTS.repr(result)):  # Many tools return their errors.
            raise NeedsMainThread
        return result


class NeedsMainThread(BaseException):
    """The user's code refused to run on another thread."""


class Task(Generic[T]):
    """Work with a seat. It starts at once on a thread of its own, or else is done when its result is asked for."""

    def __init__(self, function: Callable[[], T], *, in_background: bool) -> None:
        self._function = function
        self._future = threads.started(function) if in_background else None

    def wait(self, meanwhile: Callable[[], object]) -> None:
        while self._future and concurrent.futures.wait([self._future], _POLL_SECONDS).not_done:
            meanwhile()

    def result(self) -> T:
        return self._future.result() if self._future else self._function()


def _within(seconds: float | None, function: Callable[[], T]) -> T:
    """The main thread can be interrupted. Any other has to leave a late function running."""
    if not threads.is_background():
        with time_limit(seconds):
            return function()
    return threads.result_within(threads.started(function), seconds)


def _public_methods(environment: object) -> list[Function]:
    """They are looked up in the class, so that no property is run."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return [getattr(environment, name) for name in names if not name.startswith("_") and name not in _NOT_TOOLS]


def _schema(name: str, tool: Function) -> Message:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, NameError, TypeError) as error:
        hint = " Every public method of an environment is a tool." if inspect.ismethod(tool) else ""
        raise ConfigError(
            f"the tool {name!r} needs type hints, and a docstring with an `Args:` section: {error}{hint}"
        ) from None
