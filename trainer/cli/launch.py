"""From flags to a config to a trained model."""

import pathlib
import shlex
import sys

from trainer import config
from trainer.cli.flags import Parser
from trainer.cli.help import configs_help, fields_help
from trainer.errors import ConfigError
from trainer.system import console, runtime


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
    parser.add_argument("--devices", type=int, metavar="N", help="with --check: plan for so many devices")
    parser.add_argument("--chip", metavar="NAME", help="with --check: compile for a100, h100, l4, v5e, v5p or v6e")
    parser.add_argument("--device_gb", type=float, metavar="GB", help="with --check: the memory of each device")
    parser.add_argument(
        "--save_hlo",
        metavar="FILE",
        help="with --check: write the compiled step's text, and any sampler's to FILE.sampler",
    )
    parser.add_argument("--no_search", action="store_true", help="with --check: don't look for a change that fits")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="for several processes: the address of the first")
    parser.add_argument("--num_processes", type=int, metavar="N", help="for several processes: how many")
    parser.add_argument("--process_id", type=int, metavar="I", help="for several processes: which this is, from 0")
    parser.add_argument("--detect_cluster", action="store_true", help="get those from Slurm, a TPU pod or Kubernetes")
    parser.add_argument("--help", "-h", action="store_true", help="show this, and with --cfg that config's fields")
    flags, overrides = parser.parse(argv)
    if flags.cfg is None:
        if flags.help:
            console.say(f"{parser.format_help()}\n{configs_help()}")
            return
        raise ConfigError("name a config, as in --cfg=configs/dpo.py or --cfg=dpo. See --help.")

    def load() -> config.Node:
        return config.override(config.load(flags.cfg), overrides)

    with console.doing("Starting"):
        cfg = load()
        if flags.help:
            console.say(fields_help(cfg, parser.format_help()))
            return

        from trainer.cli import check
        from trainer.models import Decoder
        from trainer.runs.claim import as_begun
        from trainer.runs.directory import RunDirectory
        from trainer.runs.record import default_workdir
        from trainer.system import files, hosts
        from trainer.train.trainer import build_trainer

        config.check(cfg)
    for flag in ("devices", "chip", "device_gb", "save_hlo", "no_search"):
        if not flags.check and getattr(flags, flag) != parser.get_default(flag):
            raise ConfigError(
                f"--{flag} goes with --check. A run uses the devices that are here, as cfg.sharding says."
            )
    if flags.chip is None and flags.devices is None:  # A plan for other devices is made by one process alone.
        runtime.claim_gpus(in_cluster=flags.detect_cluster or flags.coordinator is not None)
        hosts.join(
            coordinator=flags.coordinator,
            count=flags.num_processes,
            index=flags.process_id,
            detect=flags.detect_cluster,
        )
    if config.flatten(config.to_json(cfg)).get("workdir", "") is None:
        name = pathlib.PurePath(flags.cfg).stem
        cfg.workdir = default_workdir(name, cfg, follow_moves=not flags.check)
    if not flags.fresh and (workdir := config.build(cfg, "workdir")):
        cfg = as_begun(cfg, RunDirectory(workdir))
    if flags.chip is None:  # A program for a chip that is not here could not be loaded again.
        runtime.enable_compilation_cache()
    if flags.check:
        check.check(
            cfg,
            load_again=load,
            device_count=flags.devices,
            device_gb=flags.device_gb,
            chip_name=flags.chip,
            save_hlo=flags.save_hlo,
            search=not flags.no_search,
        )
        return
    trainer = build_trainer(cfg)
    console.say(f"workdir: {trainer.workdir}")
    trainer.train(config=cfg, fresh=flags.fresh, allow_changes=flags.allow_changes)
    if trainer.workdir and RunDirectory(trainer.workdir).is_finished():
        python, run = (shlex.quote(files.shown(path)) for path in (sys.executable, trainer.workdir))
        takes_any_prompt = isinstance(trainer.model, Decoder) and not getattr(trainer.train_ds, "_factories", None)
        command = f'sample {run} "How do I boil an egg?"' if takes_any_prompt else f"report {run}"
        console.say(f"Next, try: {python} -m trainer {command}")
