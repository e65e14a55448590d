"""Parsing that every command shares: its own flags, and `--cfg.PATH=VALUE` overrides."""

import argparse
from typing import Any, NoReturn

from trainer.errors import ConfigError, suggest

_OVERRIDE = "--cfg."


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._flags: list[str] = []

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        self._flags = [*getattr(self, "_flags", []), *(name for name in names if name.startswith("--"))]
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See --help.")

    def parse(self, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
        """The flags, and the overrides as `PATH=VALUE`."""
        overrides, others = [], []
        words = iter(argv)
        for word in words:
            if not word.startswith(_OVERRIDE):
                others.append(word)
                continue
            if "=" not in word:
                value = next(words, "--")
                if value.startswith("--"):
                    raise ConfigError(f"{word} needs a value: {word}=VALUE")
                word = f"{word}={value}"
            overrides.append(word.removeprefix(_OVERRIDE))
        flags, unknown = self.parse_known_args(others)
        if unknown:
            name = unknown[0].partition("=")[0]
            raise ConfigError(f"unknown argument {name}. {self._hint(name, flags)} Fields are set by --cfg.PATH=VALUE.")
        return flags, overrides

    def _hint(self, name: str, flags: argparse.Namespace) -> str:
        """TRL's command line has a flag for each field, such as `--learning_rate`."""
        if chosen := getattr(flags, "cfg", None):
            from trainer import config
            from trainer.config.synonyms import field_meant_by

            field = name.lstrip("-").replace("-", "_")
            if meant := field_meant_by((field,), config.load(chosen)):
                return meant
        return suggest(name, self._flags)


def step_or_best(text: str) -> int | str:
    """Reads the value of a `--step` flag."""
    if text not in ("best", "last") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number, best or last, not {text!r}")
    return int(text) if text.isdecimal() else text
