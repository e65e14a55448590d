"""`python -m trainer sweep --cfg=CONFIG --grid=PATH=A,B ...`"""

import copy
import itertools
import pathlib
import re
import subprocess
import sys
from collections.abc import Mapping

from trainer import config
from trainer.cli.flags import Parser
from trainer.config.flag_values import split_outside_brackets
from trainer.config.loading import load_sweep
from trainer.core.direction import mode_of
from trainer.errors import ConfigError, Interrupted, TrainingError, stop_signals
from trainer.runs.directory import RunDirectory
from trainer.runs.record import default_workdir
from trainer.runs.reports.ranking import Outcome, Ranking
from trainer.system import console, files

Point = Mapping[str, str]
"""The text of each swept field's value, by path."""

_LONGEST_NAME = 80


def run(argv: list[str]) -> None:
    parser = Parser(
        prog="python -m trainer sweep",
        description="Trains each point of a grid in turn. --cfg.PATH=VALUE applies to all. The same command resumes.",
    )
    parser.add_argument("--cfg", required=True, metavar="CONFIG", help="a config file, or a shipped one's name")
    parser.add_argument("--grid", action="append", metavar="PATH=A,B", help="one axis; by default the config's sweep()")
    parser.add_argument("--index", type=int, metavar="N", help="train only this point, counted from 0")
    parser.add_argument("--metric", default="eval/losses/total", help="what to rank by (default: %(default)s)")
    parser.add_argument("--mode", choices=("min", "max"), help="which is better; by default the metric's name decides")
    flags, overrides = parser.parse(argv)
    mode = flags.mode or mode_of(flags.metric, "--mode")
    cfg = config.override(config.load(flags.cfg), overrides)
    points = _points(dict(map(_axis, flags.grid)) if flags.grid else load_sweep(flags.cfg))
    if flags.index is not None and not 0 <= flags.index < len(points):
        raise ConfigError(f"--index must lie between 0 and {len(points) - 1}, not {flags.index}.")
    configs = {_folder_name(point): config.override(copy.deepcopy(cfg), _assignments(point)) for point in points}
    for each in configs.values():
        config.check(each)
    name = f"{pathlib.PurePath(flags.cfg).stem}-sweep"
    folder = files.absolute(config.build(cfg, "workdir") or default_workdir(name, cfg, points=configs))

    workdirs, failed = [folder / name for name in configs], set()
    for index in range(len(points)) if flags.index is None else [flags.index]:
        console.say(f"\nPoint {index} (of 0 to {len(points) - 1}): {' '.join(_assignments(points[index]))}")
        places = [f"workdir={str(workdirs[index])!r}", f"shared_cache={str(folder / 'cache')!r}"]
        if not _train(flags.cfg, [*overrides, *_assignments(points[index]), *places]):
            failed.add(index)
    outcomes = [Outcome.read(point, RunDirectory(workdirs[n]), failed=n in failed) for n, point in enumerate(points)]
    ranking = Ranking(outcomes, flags.metric, mode)
    files.write_atomically(folder / "results.csv", ranking.csv().encode())
    console.say(f"\n{ranking.table()}\nThe table is in {files.shown(folder / 'results.csv')}")
    if failed:
        raise TrainingError(f"{len(failed)} of the points failed. The same command tries them again.")
    ranking.check_metric()


def _axis(text: str) -> tuple[str, list[str]]:
    path, _, listed = text.removeprefix("cfg.").partition("=")
    values = split_outside_brackets(listed, ",")
    if values and len(values) == 1 and listed.startswith("[") and listed.endswith("]"):
        values = split_outside_brackets(listed[1:-1], ",")
    if not values or not all(values):
        raise ConfigError(f"--grid={text} is not an axis. Write --grid=PATH=A,B as in --grid=seed=0,1,2.")
    return path, values


def _points(sweep: Mapping[str, list[str]] | list[dict[str, str]]) -> list[Point]:
    if isinstance(sweep, Mapping):
        sweep = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    if not any(sweep):
        raise ConfigError("the sweep has no points.")
    if len({tuple(sorted(point.items())) for point in sweep}) < len(sweep):
        raise ConfigError("the sweep has the same point twice.")
    if any("workdir" in point for point in sweep):
        raise ConfigError("workdir can't be swept: each point gets a directory inside it.")
    return list(sweep)


def _assignments(point: Point) -> list[str]:
    return [f"{path}={value}" for path, value in point.items()]


def _folder_name(point: Point) -> str:
    """It does not depend on the other points, so a grid can grow."""
    name = ",".join(f"{path.rpartition('.')[2]}={value}" for path, value in sorted(point.items()))
    return f"{re.sub(r'[^A-Za-z0-9=,._-]+', '', name)[:_LONGEST_NAME]}-{files.digest(sorted(point.items()))[:6]}"


def _train(cfg: str, assignments: list[str]) -> bool:
    """In a process of its own, so that whatever happens to it leaves the other points alone."""
    command = [sys.executable, "-m", "trainer.main", f"--cfg={cfg}", *(f"--cfg.{each}" for each in assignments)]
    with subprocess.Popen(command) as process:
        try:
            status = process.wait()
        except KeyboardInterrupt as interruption:
            if isinstance(interruption, Interrupted):  # Ctrl-C has reached it already; another signal may not have.
                process.terminate()
            process.wait()
            raise
    if status - 128 in stop_signals():
        raise Interrupted(status - 128, "The sweep was interrupted. The same command goes on with it.")
    return status == 0
