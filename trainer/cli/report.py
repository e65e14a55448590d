"""`python -m trainer report RUN...`"""

import collections

from trainer.cli.flags import Parser
from trainer.errors import ConfigError
from trainer.runs.reports.page import RunRecords, page
from trainer.system import console, files


def run(argv: list[str]) -> None:
    parser = Parser(prog="python -m trainer report", description="Writes one HTML page that compares runs.")
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="a run's directory, or a folder of them such as a sweep's"
    )
    parser.add_argument("--output", default="report.html", help="the page (default: %(default)s)")
    flags, overrides = parser.parse(argv)
    if overrides:
        raise ConfigError(f"--cfg.{overrides[0]}: a report takes no overrides.")
    folders = []
    for given in map(files.absolute, flags.runs):
        inside = [] if (given / "config.json").exists() else sorted(given.glob("*/metrics.jsonl"))
        folders += [file.parent for file in inside] or [given]
    uses = collections.Counter(folder.name for folder in folders)
    runs = [RunRecords.read(each.name if uses[each.name] == 1 else files.shown(each), each) for each in folders]
    try:
        files.write_atomically(files.absolute(flags.output), page(runs).encode(errors="replace"))
    except OSError as error:
        raise ConfigError(f"--output: can't write {flags.output}: {error.strerror}.") from None
    console.say(f"The report on {len(runs)} run(s) is in {flags.output}")
