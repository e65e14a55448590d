"""`python -m trainer eval|predict|export|sample|report|sweep ...`"""

import importlib
import sys

from trainer.cli.exits import exit_status
from trainer.errors import ConfigError, suggest
from trainer.system import runtime

_COMMANDS = {
    "eval": ("evaluate", "evaluates any step of a run on any file, or each checkpoint as it appears"),
    "predict": ("predict", "writes a run's prediction for each row of a file"),
    "export": ("export", "writes any step of a run as a Hugging Face folder"),
    "sample": ("sample", "shows a model's answers before and after training"),
    "report": ("report", "writes one HTML page that compares runs"),
    "sweep": ("sweep", "trains every point of a grid, and ranks them"),
}


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: python -m trainer COMMAND [--help] ...\n")
        print("\n".join(f"  {name:9}{purpose}" for name, (_, purpose) in _COMMANDS.items()))
        print("\nTo train: python -m trainer.main --cfg=CONFIG")
    elif argv[0] not in _COMMANDS:
        hint = "To train, run python -m trainer.main." if argv[0].startswith("-") else suggest(argv[0], _COMMANDS)
        raise ConfigError(f"there is no command {argv[0]!r}. {hint}")
    else:
        importlib.import_module(f"trainer.cli.{_COMMANDS[argv[0]][0]}").run(argv[1:])


def main(argv: list[str]) -> int:
    return exit_status(_dispatch, argv)


if __name__ == "__main__":
    runtime.restart_with_huge_pages("trainer")
    sys.exit(main(sys.argv[1:]))
