"""Fields that say of themselves that they don't affect results."""

import dataclasses

import pytest

from tests import toy
from tests.toy import ROOT
from trainer import config
from trainer.config import Location, MayChange
from trainer.config.nodes import Recorder
from trainer.core.marks import marked_fields
from trainer.errors import ConfigError
from trainer.runs import record


class Chunked(toy.Mlp):
    chunk: MayChange[int] = 1


@dataclasses.dataclass(kw_only=True)
class Base:
    plain: int = 0
    optional: MayChange[int] | None = None
    quoted: "MayChange[int]" = 0
    unknown: "config.MayChange[OnlyForTypeCheckers]" = 0  # noqa: F821
    folder: Location[str] = ""


@dataclasses.dataclass(kw_only=True)
class Child(Base):
    quoted: int = 1


class Ordinary:
    def __init__(self, size: int, threads: MayChange[int] = 1): ...


def function(size: int, threads: MayChange[int] = 1): ...


@pytest.mark.parametrize(
    ("constructor", "names"),
    [(Child, {"optional", "quoted", "unknown"}), (Ordinary, {"threads"}), (function, {"threads"}), (dict, set())],
)
def test_marks_are_found_on_any_constructor(constructor, names):
    assert marked_fields(constructor, MayChange) == names
    assert marked_fields(constructor, Location) == ({"folder"} if constructor is Child else set())


def test_a_users_marked_field_is_checked_and_makes_no_other_experiment():
    def workdir(*overrides):
        cfg = config.load(ROOT / "tests/toy_config.py")
        cfg.model = Recorder(Chunked, f"{__name__}.Chunked")()
        return record.default_workdir("toy", config.override(cfg, overrides))

    assert workdir() == workdir("model.chunk=4", "writers=[]", "train_ds.microbatch_size=2") != workdir("seed=1")
    with pytest.raises(ConfigError, match=r"model\.chunk: expected int"):
        workdir("model.chunk=many")
