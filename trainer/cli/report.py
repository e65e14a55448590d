"""`python -m trainer report RUN...`"""

import collections

from trainer.cli.flags import Parser
from trainer.errors import ConfigError
from trainer.runs.directory import RunDirectory
from trainer.runs.reports.page import page
from trainer.runs.reports.records import RunRecords
from trainer.system import console, files


def run(argv: list[str]) -> None:
    parser = Parser(prog="python -m trainer report", description="Writes one HTML page that ranks and compares runs.")
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="a run's directory, or a folder of them such as a sweep's"
    )
    parser.add_argument("--output", default="report.html", help="the page (default: %(default)s)")
    parser.add_argument("--metric", help="what to rank by (default: the runs' best_metric, or else eval/losses/total)")
    parser.add_argument("--mode", choices=("min", "max"), help="which is better; by default the metric's name decides")
    flags, overrides = parser.parse(argv)
    if overrides:
        raise ConfigError(f"--cfg.{overrides[0]}: a report takes no overrides.")
    directories = [directory for given in flags.runs for directory in _runs_in(RunDirectory(given))]
    uses = collections.Counter(each.path.name for each in directories)
    names = [each.path.name if uses[each.path.name] == 1 else files.shown(each.path) for each in directories]
    runs = list(map(RunRecords.read, names, directories))
    html = page(runs, flags.metric, flags.mode)
    try:
        files.write_atomically(files.absolute(flags.output), html.encode(errors="replace"))
    except OSError as error:
        raise ConfigError(f"--output: can't write {flags.output}: {error.strerror}.") from None
    console.say(f"The report on {len(runs)} run(s) is in {flags.output}")


def _runs_in(given: RunDirectory) -> list[RunDirectory]:
    """The run itself, or the runs in a folder of them."""
    inside = [] if given.has_record() else [RunDirectory(given.path / name) for name in files.names_in(given.path)]
    return [each for each in inside if files.exists(each.metrics_file)] or [given]
