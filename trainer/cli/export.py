"""`python -m trainer export RUN DIR`"""

from trainer import console, files, runtime
from trainer.cli.flags import Parser
from trainer.errors import ConfigError
from trainer.models.pretrained import Pretrained
from trainer.train import export
from trainer.train.saved_run import SavedRun


def run(argv: list[str]) -> None:
    parser = Parser(prog="python -m trainer export", description="Writes a run's model as transformers loads it.")
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--step", type=int, help="by default the newest")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="by default as in RUN/export")
    flags, overrides = parser.parse(argv)
    runtime.enable_compilation_cache()
    saved, folder = SavedRun(flags.run, overrides), files.absolute(flags.folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{flags.folder} is in use. Name a new or empty folder.")
    step = saved.choose_step(flags.step)
    with saved.where_launched():
        model = saved.trainer.trainstep.model
        if not export.can_export(model):
            raise ConfigError(f"{type(model).__name__} has no format of its own. Its weights are in RUN/checkpoints.")
        params = saved.params(step)
        export.export(model, params, saved.folder, folder, flags.dtype)
        console.say(f"Step {step} is in {flags.folder}")
        if isinstance(model, Pretrained) and not files.is_remote(folder):
            rounding = model.check_export(params, folder)
            console.say(f"Read back, every weight is in place. The dtype changed none by more than {rounding:.2g}.")
