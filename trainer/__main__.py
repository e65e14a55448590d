"""`python -m trainer eval|predict|export|sample|report|sweep ...`"""

import contextlib
import importlib
import sys

from trainer.cli.exits import exit_status
from trainer.cli.flags import Parser
from trainer.errors import ConfigError, suggest
from trainer.system import console, runtime

_COMMANDS = {
    "eval": ("evaluate", "evaluates a model or any step of a run on any file, or each checkpoint as it appears"),
    "predict": ("predict", "writes a run's or a model's prediction for each row of a file"),
    "export": ("export", "writes any step of a run as a Hugging Face folder"),
    "sample": ("sample", "shows a model's answers, or a run's before and after training"),
    "report": ("report", "writes one HTML page that compares runs"),
    "sweep": ("sweep", "trains every point of a grid, and ranks them"),
}


def _dispatch(argv: list[str]) -> None:
    parser = Parser(prog="python -m trainer", epilog="To train: python -m trainer.main --cfg=CONFIG")
    commands = parser.add_subparsers(metavar="COMMAND")
    for command, (module, purpose) in _COMMANDS.items():
        commands.add_parser(command, help=purpose).set_defaults(module=module)
    name, *rest = argv or ["--help"]
    if name not in (*_COMMANDS, "-h", "--help"):
        hint = "To train, run python -m trainer.main." if name.startswith("-") else suggest(name, _COMMANDS)
        raise ConfigError(f"there is no command {name!r}. {hint}")
    # A command's module imports JAX, so only the chosen one is imported. It then reads its own flags.
    module = f"trainer.cli.{parser.parse_args([name]).module}"
    with contextlib.redirect_stdout(sys.stderr), console.doing("Starting"):  # The output may be a command's results.
        chosen = importlib.import_module(module)
    chosen.run(rest)


def main(argv: list[str]) -> int:
    return exit_status(_dispatch, argv)


if __name__ == "__main__":
    runtime.restart_with_huge_pages("trainer")
    sys.exit(main(sys.argv[1:]))
