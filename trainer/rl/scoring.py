"""Calls the Python functions that score completions, and sums a run's rewards. They have the signature of TRL's."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import numbers
import reprlib
import textwrap
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat, TypeGuard

import jax
import numpy as np
from jax.experimental import multihost_utils
from PIL import Image

from trainer.data.images.reading import read_image
from trainer.data.runner import Runner
from trainer.errors import ConfigError, TrainingError, suggest
from trainer.losses import advantages
from trainer.rl.episodes import Episode
from trainer.rl.reward_model import ModelReward
from trainer.system import hosts, threads
from trainer.system.time_limit import TimeIsUp, time_limit

_PLACES_SHOWN = 4
_ENVIRONMENTS = "environments"
_ANSWER_NAMES = ("answer", "solution")

RewardFunction = Callable[..., Any]
"""Takes some of the keywords of `Scorer`, and returns a number or `None` for each completion. It may be `async`."""

ColumnPath = tuple[str, ...]
"""The name of a column, followed by that of a key if the column holds dictionaries."""


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """How far the run has come: `global_step` updates are done, of `max_steps`."""

    global_step: int
    max_steps: int


class Scorer:
    """A set of completions, ready to be scored by any number of functions.

    A function gets those of these keywords that it names, or all of them if it takes `**kwargs`:

    - `prompts`, `completions` and `references`: strings, or lists of messages where the prompt is a chat;
    - `completion_ids`, `completion_is_cut` and every other column of the data: lists with an entry for each completion;
    - `images`, a list of PIL images for each completion, and `image`, its first, but only if the function names them;
    - `environments`, if the episodes have any: a list of their objects;
    - `trainer_state`, a `TrainerState`;
    - `log_metric(name, value)` and `log_extra(column, values)`, for `take_logged` and `extra_columns`.

    A keyword that a function names may also stand for a column as `_column_path` finds it.

    Args:
        episodes: The completions.
        state: How far the run has come.
        timeout: The seconds that a function may take.
        all_columns: `columns_of` the whole data, if these rows are only a part of it. A row that lacks one has `None`.
        has_images: Whether the pipeline reads images.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        state: TrainerState,
        timeout: float | None = None,
        all_columns: Collection[ColumnPath] = (),
        has_images: bool = False,
    ) -> None:
        self.episodes = episodes
        self.rows = rows = [episode.row for episode in episodes]
        self._timeout, self._has_images = timeout, has_images
        self._logged: dict[str, list[float]] = {}
        self.extra_columns: dict[str, list[object]] = {}
        self._columns = list(dict.fromkeys([*all_columns, *columns_of(row.columns for row in rows)]))
        self._data: dict[str, object] = {
            "references": [row.reference for row in rows],
            **{path[0]: self._column(path) for path in self._columns if len(path) == 1},
            "prompts": [row.prompt for row in rows],
            "completions": [episode.completion for episode in episodes],
            "completion_ids": [episode.ids for episode in episodes],
            "completion_is_cut": [episode.is_cut for episode in episodes],
            "trainer_state": state,
        }
        if any(episode.environment is not None for episode in episodes):
            self._data[_ENVIRONMENTS] = [episode.environment for episode in episodes]
        self._loggers = {
            "log_metric": lambda name, value: self._logged.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: self.extra_columns.setdefault(column, []).extend(values),
        }

    def call(self, name: str, function: RewardFunction) -> object:
        """Returns whatever the function returns. `name` is its field in the config, for messages."""
        inputs = self._inputs(name, function)
        try:
            return self._result(function, inputs, slice(None))
        except (Exception, TimeIsUp) as error:
            if isinstance(error, TimeIsUp):
                what = f"did not return within {self._timeout:g} seconds"
            else:
                what = f"raised {type(error).__name__}: {error}"
            where = textwrap.indent(traceback.format_exc().rstrip(), "  ")
            culprit = self._culprit(function, inputs, error)
            raise TrainingError(f"{name} {what}\n  {culprit}{self._hint(error)}\n{where}") from error

    def take_logged(self) -> dict[str, float]:
        """The mean of what the functions gave `log_metric` under each name, since this was last called."""
        # Functions that run together log in any order.
        means = {name: float(np.mean(sorted(values))) for name, values in sorted(self._logged.items())}
        self._logged.clear()
        return means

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

    def _inputs(self, name: str, function: RewardFunction) -> dict[str, object]:
        """The keywords that the function takes, with their values for all completions."""
        if not callable(function):
            raise ConfigError(f"{name} must be a function, not {reprlib.repr(function)}.")
        offered = self._data | self._loggers
        inputs: dict[str, object] = {}
        for parameter in inspect.signature(function).parameters.values():
            key = parameter.name
            if parameter.kind == parameter.VAR_KEYWORD:
                inputs |= offered
            elif parameter.kind == parameter.VAR_POSITIONAL:
                continue
            elif key in offered:
                inputs[key] = offered[key]
            elif key in ("image", "images") and (images := self._images()):
                inputs[key] = images if key == "images" else [next(iter(each), None) for each in images]
            elif path := _column_path(key, self._columns, nested=parameter.default is parameter.empty):
                inputs[key] = self._column(path)
            elif parameter.default is parameter.empty:
                raise ConfigError(f"{name} needs {key!r}, which is not a column of the data. {suggest(key, offered)}")
        fixed = getattr(function, "keywords", {})  # Those of a `functools.partial` stay as they are.
        return {key: value for key, value in inputs.items() if key not in fixed}

    def _images(self) -> list[list[Image.Image]]:
        """Each completion's images, with those of its replies. It is empty if the pipeline reads none."""
        if not self._has_images:
            return []
        read = functools.cache(read_image)
        return [[read(image["reference"]) for image in episode.all_images] for episode in self.episodes]

    def _column(self, path: ColumnPath) -> list[object]:
        return [_value_at(row.columns, path) for row in self.rows]

    def _result(self, function: RewardFunction, inputs: Mapping[str, object], part: slice) -> object:
        # Each function gets a copy, so one that changes its lists can't change another's score.
        keywords = dict(inputs)
        for key, column in inputs.items():
            if isinstance(column, list):
                keywords[key] = column[part] if key == _ENVIRONMENTS else copy.deepcopy(column[part])
        with time_limit(self._timeout):
            result = threads.awaited(function(**keywords), self._timeout)
            return list(result) if inspect.isgenerator(result) else result

    def _culprit(self, function: RewardFunction, inputs: Mapping[str, object], error: BaseException) -> str:
        """Looks for a completion that makes the function fail in the same way on its own."""
        for index, row in enumerate(self.rows):
            try:
                self._result(function, inputs, slice(index, index + 1))
            except (Exception, TimeIsUp) as alone:
                if repr(alone) == repr(error):
                    return f"for the data's {row.place}, with the completion {self.episodes[index].text[:200]!r}"
                if isinstance(alone, TimeIsUp):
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
            return "\n  For a chat, a completion is a list of messages. The answer is completion[-1]['content']."
        return ""


@contextlib.contextmanager
def as_trial(stand_ins: str) -> Iterator[None]:
    """A function that fails before training is a mistake in the config."""
    try:
        yield
    except TrainingError as error:
        raise ConfigError(f"{error}\nThis was a trial before training, with {stand_ins}.") from error


def is_number(value: object) -> TypeGuard[SupportsFloat]:
    """Whether this is one real number or truth value, of Python or of an array library."""
    return isinstance(value, numbers.Real) or (getattr(value, "ndim", None) == 0 and not isinstance(value, str | bytes))


def columns_of(rows: Iterable[Mapping[str, object]]) -> list[ColumnPath]:
    """Every column that some row has, and every key of the columns that hold dictionaries."""
    paths: dict[ColumnPath, None] = {}
    for row in rows:
        for name, value in row.items():
            paths[name,] = None
            if isinstance(value, Mapping):
                paths |= dict.fromkeys((name, key) for key in value)
    return list(paths)


def column_value(row: Mapping[str, object], keyword: str) -> object:
    """What a function that needs this keyword gets for one row."""
    path = _column_path(keyword, columns_of([row]))
    return None if path is None else _value_at(row, path)


def _column_path(keyword: str, paths: Collection[ColumnPath], *, nested: bool = True) -> ColumnPath | None:
    """The column that a keyword stands for: the one of that name in any case, or else a key inside a column."""
    named = [path for path in paths if str(path[-1]).strip().casefold() == keyword.casefold()]
    if (keyword,) in named:
        return (keyword,)
    found: list[ColumnPath] = [path for path in named if len(path) == 1]
    if nested and not found:
        # verl's layout has the right answer in `reward_model.ground_truth`, and may have a worked one in `extra_info`.
        found = [path for path in paths if path[-1] == "ground_truth" and keyword in _ANSWER_NAMES] or named
    if len(found) > 1:
        names = [".".join(path) for path in found]
        raise ConfigError(f"{keyword!r} could be any of {names}. Choose with columns={{{keyword!r}: ...}}.")
    return found[0] if found else None


def _value_at(value: object, path: ColumnPath) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


class Rewards:
    """A run's K reward functions by name, with their weights `[K]`, from the fields of `Rollouts`."""

    def __init__(
        self,
        rewards: Mapping[str, RewardFunction | str | None],
        weights: Mapping[str, float],
        of_environments: Iterable[str] = (),
    ) -> None:
        self.functions: dict[str, RewardFunction] = {}
        for name, reward in rewards.items():
            if reward is not None:
                self.functions[name] = ModelReward(reward) if isinstance(reward, str) else reward
        for name in dict.fromkeys(of_environments):
            if name in self.functions:
                raise ConfigError(f"rewards.{name} has the name under which the environment's reward is logged.")
            self.functions[name] = _of_environment
        if not self.functions:
            raise ConfigError("rewards must have at least one reward function, unless the environment gives a reward.")
        for name in weights.keys() - {*rewards, *self.functions}:
            raise ConfigError(f"reward_weights: there is no reward {name!r}. {suggest(name, self.functions)}")
        self.weights = np.array([weights.get(name, 1.0) for name in self.functions])
        self._on_mesh: dict[str, RewardFunction] = {}  # Training and evaluation share a reward model's weights.

    def score(self, scorer: Scorer, model: Runner) -> tuple[np.ndarray, dict[str, float]]:
        """Returns each function's value for each of the N completions, `[N, K]`, and the metrics to log.

        Only the first host calls the functions, so the hosts agree even if a function is random. All of them run a
        reward model together, on the mesh of `model`.
        """
        values = self.missing(scorer)
        for index, (name, function) in enumerate(self.functions.items()):
            if isinstance(function, ModelReward):
                if name not in self._on_mesh:
                    self._on_mesh[name] = function._beside(model)
                values[:, index] = _call(scorer, name, self._on_mesh[name])

        def call_the_others() -> dict[str, float]:
            calls: dict[str, Callable[[], np.ndarray]]
            calls = {name: functools.partial(_call, scorer, name, each) for name, each in self.functions.items()}
            for name in [name for name, function in self.functions.items() if threads.is_async(function)]:
                calls[name] = threads.started(calls[name]).result  # These start now, and run together.
            for index, name in enumerate(self.functions):
                if name not in self._on_mesh:
                    values[:, index] = calls[name]()
            return scorer.take_logged()

        logged = hosts.on_first(call_the_others)
        shared = multihost_utils.broadcast_one_to_all(values) if jax.process_count() > 1 else values
        rewards = np.asarray(shared, np.float64)
        return rewards, logged | self.metrics(rewards)

    def missing(self, scorer: Scorer) -> np.ndarray:
        return np.full((len(scorer.rows), len(self.functions)), np.nan, np.float32)

    def metrics(self, rewards: np.ndarray) -> dict[str, float]:
        totals = self.totals(rewards)
        metrics = {"reward": advantages.mean(totals).item(), "reward_std": advantages.deviation(totals).item()}
        for name, column in zip(self.functions, rewards.T, strict=True):
            metrics[f"rewards/{name}/mean"] = advantages.mean(column).item()
            metrics[f"rewards/{name}/std"] = advantages.deviation(column).item()
        metrics["frac_unrewarded"] = float(np.isnan(rewards).all(1).mean())
        return metrics

    def totals(self, rewards: np.ndarray) -> np.ndarray:
        return advantages.total(rewards, self.weights)

    def check(self, scorer: Scorer) -> None:
        """Calls each function once. A reward model is checked without its weights."""
        for name, function in self.functions.items():
            if isinstance(function, ModelReward):
                function.check([row.prompt for row in scorer.rows])
            else:
                _call(scorer, name, function)


def _of_environment() -> None:
    """Stands for the reward that an episode has from its environment."""


def _call(scorer: Scorer, name: str, function: RewardFunction) -> np.ndarray:
    if function is _of_environment:
        field = name
        result: object = [episode.rewards.get(name) for episode in scorer.episodes]
    else:
        field = f"train_ds.rewards.{name}"
        result = scorer.call(field, function)
    values = scorer.each(field, result)
    for value, row in zip(values, scorer.rows, strict=True):
        if abs(value) > np.finfo(np.float32).max:
            raise TrainingError(f"{field} returned {value} for {row.place}. A reward must be finite, or None.")
    return values


def length_metrics(lengths: Sequence[int], ended: Sequence[bool]) -> dict[str, float]:
    """The lengths of all completions, and of those that ended before `max_new_tokens` cut them."""
    metrics = {"completions/clipped_ratio": 1 - float(np.mean(ended))}
    ended_lengths = [length for length, has_ended in zip(lengths, ended, strict=True) if has_ended]
    for kind, values in {"length": lengths, "terminated_length": ended_lengths}.items():
        values = values or [0]
        metrics[f"completions/mean_{kind}"] = float(np.mean(values))
        metrics[f"completions/min_{kind}"] = float(min(values))
        metrics[f"completions/max_{kind}"] = float(max(values))
    return metrics
