"""Small constructors for the config tests, and a config made of them."""

import dataclasses
import enum
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from trainer import config
from trainer.core.from_root import from_root
from trainer.core.keys import Key
from trainer.errors import DataError

made = []


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    delimiter: str = ","
    header: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    path: str | Sequence[str] | None = None
    batch_size: int = 4
    format: Format = Format(header=False)
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    seed: int = from_root("seed", 0)
    mode: Literal["keep_end", "keep_start"] = "keep_end"

    def __post_init__(self):
        made.append(self)
        if self.batch_size == 0:
            raise ValueError("batch_size must be positive")
        if self.path == "missing":
            raise DataError("no such file")

    @property
    def label_names(self):
        return ["no", "yes"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    width: int
    inputs: Key | None = None
    shape: tuple[int, ...] = (1,)
    color: Color = Color.RED
    values: "float | None" = None
    anything: Any = None
    format: Format | str = "csv"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    seed: int = 7
    name: str = "run"
    folder: pathlib.Path | None = None
    train_ds: Data | None = None
    eval_ds: Data | None = None
    model: Model | None = None
    optimizer: Any = None
    schedules: Mapping[str, float | Callable] = dataclasses.field(default_factory=dict)
    limits: Mapping[str, int] = dataclasses.field(default_factory=lambda: {"low": 1})
    steps: int | None = None
    epochs: float | None = None

    @staticmethod
    def derive_steps(train_ds, epochs=1):
        return int(epochs * 100) // train_ds.batch_size


def ramp(peak: float, steps: int = 10):
    return lambda step: peak * step / steps


def clip(max_norm: float):
    return ("clip", max_norm)


def chain(first, second="default", *rest):
    return (first, second, *rest)


def pipe(*stages):
    return stages


def example():
    with config.imports():
        from tests.config import toys

    cfg = toys.Run()
    cfg.train_ds = toys.Data(path="a.jsonl")
    cfg.eval_ds = toys.Data(batch_size=cfg.ref.train_ds.batch_size * 2)
    cfg.model = toys.Model(width=8)
    cfg.schedules = {"learning_rate": toys.ramp(0.5, cfg.ref.steps)}
    cfg.optimizer = toys.pipe(toys.clip(1.0), cfg.ref.schedules["learning_rate"])
    return cfg
