"""`--check`: will this run work, and what will it need? No weight is loaded."""

import jax
import numpy as np

from trainer import config, console, devices, trees
from trainer.data.dataset import Dataset
from trainer.errors import ConfigError, NoTokenizer
from trainer.train.plan import Plan, bytes_per_device
from trainer.train.trainer import Trainer, build_trainer

_EXAMPLES_SHOWN = 3
_PLANNED_DEVICE_GB = 80
_BYTES_FOR_TOKENS = (
    "train_ds.tokenizer=None",
    'train_ds.chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"',
)


def check(cfg: config.Node, *, device_count: int | None, device_gb: float | None) -> None:
    """With a `device_count`, so many CPU devices stand in for devices that are not here."""
    for flag, value in (("--devices", device_count), ("--device_gb", device_gb)):
        if value is not None and not value > 0:
            raise ConfigError(f"{flag} must be above 0, not {value}.")
    if device_count:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", device_count)
        device_gb = device_gb or _PLANNED_DEVICE_GB
    console.say("\n  ".join(["config:", *config.describe(cfg)]))
    trainer = _with_data(cfg, planning=device_count is not None)
    trainer.datasets.describe()
    _show_data(trainer.datasets.train)
    available = device_gb * 1e9 if device_gb else devices.current().memory_bytes
    plan = Plan.fitting(trainer, available)
    plan.check()
    _show_keys(plan)
    plan.describe()
    _show_memory(plan, available)
    console.say("The config and the data are in order.")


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
        names, shares = ("least", "25%", "median", "75%", "95%", "most"), (0, 25, 50, 75, 95, 100)
        sizes = np.percentile(dataset.sizes[dataset.numbers], shares, method="nearest")
        console.say("tokens in an example: " + ", ".join(f"{n} {s:,}" for n, s in zip(names, sizes, strict=True)))
    for number in dataset.numbers[:_EXAMPLES_SHOWN]:
        if shown := dataset.pipeline.show(dataset.examples[number]):
            console.say(console.quoted(f"example {number + 1}", shown))


def _show_keys(plan: Plan) -> None:
    console.say("keys, in one microbatch:")
    for key, shapes in plan.key_shapes().items():
        for path, leaf in trees.named_leaves(shapes).items():
            console.say(f"  {key}{'.' if path else ''}{path}: {leaf.dtype}{list(leaf.shape)}")


def _show_memory(plan: Plan, available: float) -> None:
    shapes = plan.state_shapes
    step = jax.jit(plan.step, donate_argnums=0).lower(shapes, plan.batch_shapes).compile().memory_analysis()
    assert step is not None
    total = step.argument_size_in_bytes + step.output_size_in_bytes - step.alias_size_in_bytes + step.temp_size_in_bytes
    parts = {"weights": bytes_per_device(shapes.all_params), "optimizer": bytes_per_device(shapes.opt_state)}
    parts |= {"gradients, activations and the rest": total - sum(parts.values()), "total": total}
    console.say(
        f"GB on each device, as the compiler estimates them:\n{console.table({k: v / 1e9 for k, v in parts.items()})}"
    )
    if total > available:
        console.say(
            f"That is more than a device's {available / 1e9:.0f} GB. Lower train_ds.microbatch_tokens or max_length, "
            "or set model.remat, model.lora_rank or sharding.fsdp."
        )
