"""From flags to a config to a trained model."""

import pathlib

from trainer import config, console, runtime
from trainer.cli.flags import Parser
from trainer.errors import ConfigError


def launch(argv: list[str]) -> None:
    parser = Parser(
        prog="python -m trainer.main",
        usage="%(prog)s --cfg=CONFIG [--cfg.PATH=VALUE ...] [flags]",
        description="Trains what a config describes. The same command goes on after any interruption.",
        add_help=False,
    )
    parser.add_argument("--cfg", metavar="CONFIG", help="a config file, or the name of a shipped one such as dpo")
    parser.add_argument("--check", action="store_true", help="check the config and the data without training")
    parser.add_argument("--fresh", action="store_true", help="move an existing run aside and start again")
    parser.add_argument("--allow_changes", action="store_true", help="resume although config, data or code differ")
    parser.add_argument("--help", "-h", action="store_true", help="show this, and with --cfg every field")
    flags, overrides = parser.parse(argv)
    if flags.help:
        parser.print_help()
    if flags.cfg is None:
        if flags.help:
            return
        raise ConfigError("name a config, as in --cfg=configs/dpo.py or --cfg=dpo. See --help.")

    cfg = config.load(flags.cfg)
    config.override(cfg, overrides)
    if flags.help:
        console.say("\n  --cfg.".join(["\nfields:", *config.describe(cfg)]))
        return

    from trainer.train import experiment
    from trainer.train.trainer import Trainer

    config.check(cfg)
    if config.flatten(config.to_json(cfg)).get("workdir", "") is None:
        cfg.workdir = experiment.default_workdir(pathlib.PurePath(flags.cfg).stem, cfg)
    runtime.enable_compilation_cache()
    trainer = config.build(cfg)
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"{flags.cfg}: get_config() must return a trainer.Trainer, not a {type(trainer).__name__}.")
    console.say(f"workdir: {trainer.workdir}")
    if flags.check:
        trainer.check()
        console.say("The config and the data are in order.")
    else:
        trainer.train(config=cfg, fresh=flags.fresh, allow_changes=flags.allow_changes)
