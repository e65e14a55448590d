"""`python -m trainer export RUN [DIR] [--push=OWNER/NAME]`"""

import argparse
import tempfile

from etils import epath

from trainer.cli.flags import Parser, step_or_best
from trainer.errors import ConfigError, ModelError
from trainer.export.pretrained import DTYPES
from trainer.export.pushing import Repository
from trainer.hf import hub
from trainer.hf.checkpoint import list_tensors
from trainer.models.pretrained import Pretrained
from trainer.runs import export
from trainer.system import console, files, runtime
from trainer.train.plan import Plan
from trainer.train.saved_run import SavedRun


def run(argv: list[str]) -> None:
    flags, overrides = _parse(argv)
    repository = None if flags.push is None else Repository(flags.push, public=flags.public)
    runtime.enable_compilation_cache()
    if flags.folder is not None:
        _export(flags, overrides, files.absolute(flags.folder), repository)
        return
    cache = files.absolute(runtime.cache_folder())  # The system's temporary folder is often too small for a model.
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="push-", dir=cache) as temporary:
        _export(flags, overrides, epath.Path(temporary) / "export", repository)


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(prog="python -m trainer export", description="Writes a run's model as transformers loads it.")
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument("folder", metavar="DIR", nargs="?", help="a new or empty folder; --push needs none")
    parser.add_argument("--step", type=step_or_best, help="a number, best or last; by default as in RUN/export")
    parser.add_argument("--dtype", choices=DTYPES, help="by default as in RUN/export")
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload it to this private repository on the hub")
    parser.add_argument("--public", action="store_true", help="with --push: the repository is public")
    flags, overrides = parser.parse(argv)
    if flags.push is None and flags.public:
        raise ConfigError("--public goes with --push.")
    if flags.push is None and flags.folder is None:
        raise ConfigError("name a folder to write to, or give --push=OWNER/NAME. See --help.")
    if flags.push is not None and files.is_remote(flags.folder or ""):
        raise ConfigError("--push uploads from a local folder. Leave out DIR, or name a local one.")
    return flags, overrides


def _export(flags: argparse.Namespace, overrides: list[str], folder: epath.Path, repository: Repository | None) -> None:
    saved = SavedRun(flags.run, overrides, without_data=True)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{flags.folder} is in use. Name a new or empty folder.")
    if stand_in := _stand_in_for_the_base_model(saved, overrides):
        console.say("The base model is not where it was. The run's copy of its settings stands in for it.")
        saved = SavedRun(flags.run, [f"model.pretrained={stand_in!r}", *overrides], without_data=True)
    step = saved.choose_step(flags.step)
    with saved.where_launched():
        model = saved.trainer.trainstep.bound_model
        if not model.exporter.has_export():  # A submodule may have a format, and only the data can show those.
            model = Plan.fitting(saved.trainer).trainstep.bound_model
        if not model.exporter.has_export():
            name = type(model.module).__name__
            raise ConfigError(f"{name} has no format of its own. Its weights are in RUN/checkpoints.")
        if repository:
            repository.prepare()
        params = saved.params(step)
        export.export(model, params, saved.directory, folder, flags.dtype, step=step)
        if flags.folder is not None:
            console.say(f"Step {step} is in {flags.folder}")
        if isinstance(model.module, Pretrained) and not files.is_remote(folder):
            rounding = model.module.check_export(params, folder)
            console.say(f"Read back, every weight is in place. The dtype changed none by more than {rounding:.2g}.")
    if repository:
        console.say(f"Uploading to {repository.name}.")
        address = repository.push(folder, message=f"Upload step {step}")
        console.say(f"Step {step} is at {address}, which is {'public' if repository.public else 'private'}.")


def _stand_in_for_the_base_model(saved: SavedRun, overrides: list[str]) -> str | None:
    """The folder that the run kept, if the base model is gone and no other is named."""
    kept = saved.directory.base_model
    base = (saved.record["config"] or {}).get("model", {}).get("pretrained")
    if not isinstance(base, str) or any(override.startswith("model.pretrained=") for override in overrides):
        return None
    try:
        with saved.where_launched():
            hub.read_json(hub.model_folder(base) / "config.json")
            list_tensors(hub.model_folder(base, weights=True))  # An export copies some, and follows their layout.
    except ModelError:
        return str(kept) if files.exists(kept / "config.json") else None
    return None
