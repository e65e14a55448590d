"""`--check`: will this run work, and what will it need? No weight is loaded."""

from collections.abc import Callable, Sequence

import numpy as np

from trainer import config
from trainer.core import trees
from trainer.data.dataset import Dataset
from trainer.errors import ConfigError, NoTokenizer
from trainer.hf import hub
from trainer.planning import changes, chips, report
from trainer.planning.report import Memory
from trainer.planning.search import Search, search_and_show
from trainer.system import console, devices, files
from trainer.tokens.spec import spec_of
from trainer.train.plan import Plan, check_schedules_are_used
from trainer.train.trainer import Trainer, build_trainer

_EXAMPLES_SHOWN = 3
_PERCENTILES = {"least": 0, "25%": 25, "median": 50, "75%": 75, "95%": 95, "most": 100}
_BYTES_FOR_TOKENS = (
    "train_ds.tokenizer=None",
    'train_ds.chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"',
)


def check(
    cfg: config.Node,
    *,
    load_again: Callable[[], config.Node],
    device_count: int | None,
    device_gb: float | None,
    chip_name: str | None = None,
    save_hlo: str | None = None,
    search: bool = True,
) -> None:
    """With a chip or a `device_count`, it plans for devices that are not here.

    If the run doesn't fit, it tries changes on what `load_again` gives, since a config may hold what can't be copied.
    """
    for flag, value in (("--devices", device_count), ("--device_gb", device_gb)):
        if value is not None and not value > 0:
            raise ConfigError(f"{flag} must be above 0, not {value}.")
    hlo_file = None if save_hlo is None else files.absolute(save_hlo)
    if hlo_file is not None and (hlo_file.is_dir() or not hlo_file.parent.is_dir()):
        raise ConfigError(f"--save_hlo needs the name of a file in a folder that exists, not {save_hlo!r}.")
    chip = None if chip_name is None else chips.named(chip_name)
    is_elsewhere = bool(chip or device_count)
    if is_elsewhere:
        target = chips.absent_target(chip, device_count or 1, device_gb)
    else:
        target = devices.current()
        if device_gb:
            target = devices.Target.of(target.devices, device_gb * 1e9)
    with devices.planning_for(target):
        console.say("\n  ".join(["config:", *config.describe(cfg)]))
        lacks_weights = _plan_without_weights(cfg)
        trainer = _with_data(cfg, planning=is_elsewhere)
        if lacks_weights and spec_of(trainer.train_ds).turn_ends():
            console.say(
                "The model's weights are not on this machine. If they show that its chat tokens were never trained, "
                "a launch trains those few vectors too, which this plan leaves out."
            )
        check_schedules_are_used(trainer)
        trainer.datasets.describe()
        if train := trainer.datasets.by_split.get("train"):
            _show_data(train)
        plan = Plan.fitting(trainer)
        plan.check()
        _show_keys(plan)
        plan.describe()
        memory = Memory.least(plan)
        if memory.fits or hlo_file is not None or not search:
            memory = report.compile_and_show(plan, chip, hlo_file)
        else:
            memory.show()
        console.say(f"The config and the data are in order{'' if memory.fits else ', but the run does not fit'}.")

        def make_plan(overrides: Sequence[str]) -> Plan:
            changed = config.override(load_again(), overrides)
            if "workdir" in cfg:  # The launcher may have chosen it.
                changed.workdir = cfg.workdir
            _plan_without_weights(changed)
            return Plan.fitting(_with_data(changed, planning=is_elsewhere))

        if search and not memory.fits:
            search_and_show(Search(plan, memory, make_plan), changes.ladder(cfg, plan))


def _plan_without_weights(cfg: config.Node) -> bool:
    """Sets `model.lora_token_ids` if finding its default would download the weights. Returns whether it has."""
    try:
        if config.build(cfg, "model.lora_rank") is None or config.build(cfg, "model.lora_token_ids") is not None:
            return False
        source = config.build(cfg, "model.pretrained")
        if source is None or hub.adapter_folder(source) or hub.has_weights(source):
            return False
        config.override(cfg, ["model.lora_token_ids=[]"])
    except ConfigError:  # The model has no such fields, or building the trainer will say what is wrong.
        return False
    return True


def _with_data(cfg: config.Node, *, planning: bool) -> Trainer:
    try:
        trainer = build_trainer(cfg)
        _ = trainer.datasets
    except NoTokenizer:
        if not planning:
            raise
        console.say(
            "The model has no tokenizer, so bytes stand in for tokens. That makes examples longer than they are."
        )
        return build_trainer(config.override(cfg, _BYTES_FOR_TOKENS))
    return trainer


def _show_data(dataset: Dataset) -> None:
    if dataset.sizes is not None:
        sizes = np.percentile(dataset.sizes[dataset.numbers], list(_PERCENTILES.values()), method="nearest")
        listed = ", ".join(f"{name} {size:,}" for name, size in zip(_PERCENTILES, sizes, strict=True))
        console.say(f"tokens in an example: {listed}")
    for number in dataset.numbers[:_EXAMPLES_SHOWN]:
        if shown := dataset.pipeline.show(dataset.examples[number]):
            console.say(console.quoted(f"example {number + 1}", shown))


def _show_keys(plan: Plan) -> None:
    console.say("keys, in one microbatch:")
    for key, shapes in plan.key_shapes().items():
        for path, leaf in trees.named_leaves(shapes).items():
            console.say(f"  {key}{'.' if path else ''}{path}: {leaf.dtype}{list(leaf.shape)}")
