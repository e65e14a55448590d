"""What the user's code makes of an episode's start and of its turns, as JSON data that every host can be sent."""

import copy
import inspect
import json
import math
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from PIL import Image

from trainer.data.chat.tool_calls import Message
from trainer.data.images.prompts import images_in_parts, is_image_part
from trainer.data.images.reading import as_data_url, image_references
from trainer.data.readers import Record
from trainer.data.tasks.prompts import Prompt
from trainer.errors import DataError, TrainingError, suggest
from trainer.rl.environments import FAILURES, Seat
from trainer.rl.scoring import is_number
from trainer.system.threads import LoopIsBlocked
from trainer.system.time_limit import TimeIsUp

EMPTY_PROMPT = [{"role": "user", "content": ""}]
"""The prompt of a row that has none, since its environment gives it."""

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_MALFORMED = "The tool call is malformed, so nothing was run."


class Response(TypedDict):
    """What answers a turn.

    Attributes:
        messages: The results of its calls, or the environment's observation. An image in one is a `data:` URL.
        faults: The kinds of what went wrong with the calls, as `Episode.counts` has them.
    """

    messages: list[Message]
    faults: list[str]
    reward: float | None
    done: bool


def lacks_question(prompt: str | Sequence[Message]) -> bool:
    """Whether it ends with `EMPTY_PROMPT`, before which there may be a system message."""
    return list(prompt[-1:]) == EMPTY_PROMPT


def reset(seat: Seat, row: Prompt, kind: str | None) -> str | list[Message]:
    """Starts the episode. Returns the text or the messages that the environment adds to the prompt."""
    if seat.environment is None:
        return ""
    given = {name: value for name, value in row.columns.items() if kind is None or name != "environment"}
    if prompt := row.prompt[:-1] if lacks_question(row.prompt) else row.prompt:
        given["prompt"] = prompt
    parameters = inspect.signature(seat.environment.reset).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        given = {name: value for name, value in given.items() if name in parameters}
    for name, parameter in parameters.items():
        is_needed = parameter.default is parameter.empty and parameter.kind in _NAMED
        if is_needed and name not in given:
            owner = type(seat.environment).__name__
            raise DataError(
                f"{owner}.reset needs the column {name!r}, which the data's {row.place} lacks. {suggest(name, given)}"
            )
    result = seat.call("reset", **copy.deepcopy(given))  # The group's other episodes have the same row.
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):  # As in Gymnasium.
        result = result[0]
    return _observed(seat, "reset", result)


def step(seat: Seat, text: str) -> Response:
    result, name = seat.call("step", text), type(seat.environment).__name__
    if not isinstance(result, tuple | list) or len(result) != 4:
        raise TrainingError(f"{name}.step returned {reprlib.repr(result)}, not (observation, reward, done, info).")
    observation, reward, done, _ = result
    observed = [] if done else _observed(seat, "step", observation)
    messages = [{"role": "user", "content": observed}] if isinstance(observed, str) else observed
    return Response(messages=list(messages), faults=[], reward=_reward(seat, "step", reward), done=bool(done))


def final_reward(seat: Seat) -> float | None:
    return _reward(seat, "get_reward", seat.call("get_reward"))


def malformed() -> Response:
    return Response(
        messages=[_result("unknown", {"error": _MALFORMED})], faults=["failure", "malformed"], reward=None, done=False
    )


class Calls:
    """Runs a turn's calls in order."""

    def __init__(self, seat: Seat, calls: Sequence[Message], timeout: float | None) -> None:
        self._seat, self._calls, self._timeout = seat, calls, timeout
        self._response = Response(messages=[], faults=[], reward=None, done=False)
        self.outcomes: list[tuple[str, str | None]] = []
        """The name of each tool that was run, and its traceback if it failed."""

    def __call__(self) -> Response:
        for call in self._calls:
            name = call["function"]["name"]
            self._response["messages"].append(_result(name, self._run(name, call["function"]["arguments"])))
        return self._response

    def _run(self, name: str, arguments: Any) -> object:
        """The errors have TRL's form and words."""
        if name not in self._seat.tools:
            return self._failed(f"Tool {name} not found.", "unknown_name")
        if not isinstance(arguments, Mapping):
            return self._failed("The arguments must be an object, with a value for each name.", "malformed")
        try:
            result = self._seat.call_tool(name, copy.deepcopy(arguments))
            result = _with_image_urls(result)  # If the model asks for an empty crop, the call has failed.
        except LoopIsBlocked:
            raise TrainingError(
                f"the tool {name!r} timed out while an `async` function blocked the event loop, which all of them "
                "share. Await what is slow in that function, or make it a plain one."
            ) from None
        except TimeIsUp:
            self.outcomes.append((name, f"It did not return within train_ds.tool_timeout={self._timeout:g} seconds."))
            return self._failed(f"Tool {name} took too long.", "timeout")
        except FAILURES as error:
            self.outcomes.append((name, traceback.format_exc().rstrip()))
            return self._failed(str(error))
        self.outcomes.append((name, None))
        return result

    def _failed(self, message: str, *kinds: str) -> dict[str, str]:
        self._response["faults"] += ["failure", *kinds]
        return {"error": message}


def _result(name: str, result: object) -> Message:
    return {"role": "tool", "name": _writable(name), "content": _content(result, f"the tool {name!r}")}


def _observed(seat: Seat, method: str, observation: object) -> str | list[Message]:
    """An observation is messages, or else text. One with an image is a user's message."""
    source = f"{type(seat.environment).__name__}.{method}"
    items = [observation] if isinstance(observation, Mapping) else observation
    if observation is None or (isinstance(items, list) and not items):
        return ""
    if not _all_have(items, "role"):
        content = _content(_with_image_urls(observation), source)
        return content if isinstance(content, str) else [{"role": "user", "content": content}]
    assert isinstance(items, list)
    messages = [{**item, "content": _content(_with_image_urls(item.get("content")) or "", source)} for item in items]
    return json.loads(json.dumps(messages, default=str))


def _with_image_urls(value: object) -> object:
    """An image, or a list of images and texts, becomes the parts of a message, with each image as a `data:` URL."""
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    has_picture = any(_is_image(item.get("image") if is_image_part(item) else item) for item in items)
    # Any other value is data, even if it says that its type is "image".
    if not has_picture and not (_all_have(value, "type") and any(map(is_image_part, items))):
        return value

    def part(item: Any) -> Message:
        if not (_is_image(item) or is_image_part(item)):
            return item if isinstance(item, Mapping) and "type" in item else {"type": "text", "text": str(item)}
        given = [item] if _is_image(item) else images_in_parts([{"content": [item]}])
        if not (references := image_references(Record({"images": given}))):
            raise DataError("a part of type 'image' holds no image.")
        return {"type": "image", "image": as_data_url(references[0])}

    return list(map(part, items))


def _is_image(value: object) -> bool:
    is_rgb = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)
    return is_rgb or isinstance(value, Image.Image)


def _content(value: object, source: str) -> str | list[Message]:
    """A list is taken as the parts of a message only if every item is one. Without an image, they are one text."""
    if isinstance(value, list) and _all_have(value, "type"):
        if any(part["type"] in ("audio", "video") for part in value):
            raise TrainingError(f"{source} returned a video or a sound, but an episode can hold only text and images.")
        if any(map(is_image_part, value)):
            texts = ({"type": "text", "text": _writable(str(part.get("text", part)))} for part in value)
            return [part if is_image_part(part) else text for part, text in zip(value, texts, strict=True)]
        if all(part["type"] == "text" and isinstance(part.get("text"), str) for part in value):
            return _writable("".join(part["text"] for part in value))
    return _writable(str(value))


def _all_have(items: object, key: str) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, Mapping) and key in item for item in items)


def _writable(text: str) -> str:
    """Half of a surrogate pair can't be tokenized."""
    return text.encode(errors="replace").decode()


def _reward(seat: Seat, method: str, value: object) -> float | None:
    if value is None:
        return None
    if not is_number(value) or math.isinf(float(value)):
        name = type(seat.environment).__name__
        raise TrainingError(f"{name}.{method} gave the reward {reprlib.repr(value)}, not a finite number or None.")
    return None if math.isnan(float(value)) else float(value)
