"""Every public name, method and field is documented, and the examples in docstrings run."""

import dataclasses
import doctest
import importlib
import socket

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trainer
from scripts import public_api
from tests.toy import ROOT

MODULES_WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(ROOT.glob("trainer/**/*.py"))
    if ">>> " in file.read_text(encoding="utf-8")
]


def test_everything_public_is_documented():
    problems = public_api.all_problems()
    assert not problems, "\n".join(["`python -m scripts.public_api` finds:", *problems])


def test_the_check_reaches_the_inner_packages():
    expected = {
        "trainer.Trainer",
        "trainer.errors.DataError",
        "trainer.models.layers.Linear",
        "trainer.data.readers.read",
    }
    assert expected <= public_api.public_names().keys()


@dataclasses.dataclass
class Base:
    """Has one field of each kind.

    Attributes:
        described: Its description
            takes two lines.
        removed: Is no longer a field.
    """

    described: int = 0
    forgotten: int = 0

    def explained(self, kept):
        """Has a docstring.

        Args:
            kept: Exists.
            renamed: Does not.
        """


@dataclasses.dataclass
class Child(Base):
    def explained(self, kept):  # The docstring of a base of our own counts.
        pass

    @property
    def unexplained(self):
        pass


class Layer(nn.Module):
    width: int

    def __call__(self):
        pass

    def init(self):  # Flax's docstring does not count.
        pass

    @nn.nowrap
    def helper(self):
        pass

    @property
    def size(self):
        pass


def function(first, *rest):
    """Has a docstring.

    Args:
        *rest: Exists.
        old: Does not.
    """


def bare():
    pass


EXPLAINED = ("a constant",)
"""Has a docstring."""
UNEXPLAINED = ("another",)

FAULTS = {
    "Child": [
        "Child has no docstring",
        "Base: the field forgotten is not under Attributes:",
        "Child.unexplained has no docstring",
        "Base: Attributes: lists removed, which does not exist",
        "Base.explained: Args: lists renamed, which does not exist",
    ],
    "Layer": [
        "Layer has no docstring",
        "Layer: the field width is not under Attributes:",
        *(f"Layer.{method} has no docstring" for method in ("__call__", "init", "helper", "size")),
    ],
    "function": [
        "function: the argument first is not under Args:",
        "function: Args: lists old, which does not exist",
    ],
    "bare": ["bare has no docstring"],
    "EXPLAINED": [],
    "UNEXPLAINED": ["UNEXPLAINED has no docstring on the line after its assignment"],
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_check_finds_each_kind_of_fault(name):
    found = public_api.problems(f"{__name__}.{name}", globals()[name])
    assert sorted(line.removeprefix(f"{__name__}.") for line in found) == sorted(FAULTS[name])


def test_a_field_keeps_the_description_that_its_base_gives():
    assert public_api.fields(Child) == {"described": "Its description takes two lines.", "forgotten": ""}


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_the_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"An example went to {address}."))
    names = {"trainer": trainer, "jax": jax, "jnp": jnp, "np": np, "optax": optax, "__name__": "__main__"}
    found = doctest.DocTestFinder().find(importlib.import_module(module), globs=names)
    examples = [example for example in found if example.examples]
    assert examples, "doctest does not see this module's examples."
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for example in examples:
        (tmp_path / example.name).mkdir()
        monkeypatch.chdir(tmp_path / example.name)
        runner.run(example, out=report.append)
    assert not runner.failures, "".join(report)
