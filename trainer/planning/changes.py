"""The changes to a config that save memory, in order of how little they alter the experiment."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import optax

from trainer import config, optim
from trainer.config.nodes import constructor_of, fields_of, walk
from trainer.core import trees
from trainer.core.keys import format_path
from trainer.hf.weight_names import is_adapter
from trainer.models.decoder.model import DecoderBase
from trainer.system import devices
from trainer.train.computing import resolve_precision
from trainer.train.plan import Plan

_LORA_RANK = 16
_MOST_HALVINGS_OF_LENGTH = 3
_ONLY_SPEED = "This changes only speed and memory."
_ADAM_FIELDS = {"learning_rate", "rate_factors", "weight_decay", "b1", "b2", "eps"}

REMAT = "remat"

Fields = Mapping[str, object]
"""A config's values, by their dotted paths."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change:
    """Some overrides, and what a user should know about them.

    Attributes:
        kind: A later change of the same kind takes the place of an earlier one.
        needs: The changes without which this one would be refused.
    """

    kind: str
    name: str
    overrides: tuple[str, ...]
    effect: str
    needs: tuple["Change", ...] = ()


Rung = tuple[Change, ...]
"""Alternatives, of which one is used at a time. Most rungs have only one."""


def ladder(cfg: config.Node, plan: Plan) -> list[Rung]:
    """Lists the changes that this config has the fields for. Each rung is meant to be added to those before it."""
    fields = config.flatten(config.to_json(cfg))
    only_speed = (*_fewer_slots(fields, plan), *_microbatches(fields, plan), *_remat(fields))
    rungs: list[Rung] = [(change,) for change in only_speed]
    if meshes := tuple(_meshes(plan)):
        rungs.append(meshes)
    if not devices.current().widens_in_memory:
        rungs += [(change,) for change in (*_precision(plan), *_adam_8bit(cfg))]
    return rungs + [(change,) for change in (*_frozen_weights(fields, plan), *_shorter_rows(fields, plan))]


def _microbatches(fields: Fields, plan: Plan) -> Iterator[Change]:
    data: Any = plan.trainer.train_ds
    if (field := "train_ds.microbatch_tokens") in fields:
        target = devices.current()
        size, least, unit = data.microbatch_tokens or target.row_tokens, target.row_multiple, "token"
    elif (field := "train_ds.microbatch_size") in fields:
        size, least, unit = data.microbatch_size or data.batch_size, plan.trainstep.sharding.batch_shards, "example"
    else:
        return
    has_statistics = "batch_stats" in plan.state_shapes.collections
    effect = "Batch statistics then come from fewer examples." if has_statistics else _ONLY_SPEED
    for smaller in _powers_of_two_below(size, least):
        name = f"microbatches of 1 {unit}" if smaller == 1 else f"microbatches of {smaller:,} {unit}s"
        yield Change(kind="microbatches", name=name, overrides=(f"{field}={smaller}",), effect=effect)


def _fewer_slots(fields: Fields, plan: Plan) -> Iterator[Change]:
    """Only for a size that the user has set. The default already follows the memory."""
    if isinstance(size := fields.get(field := "train_ds.sampling_batch_size"), int):
        for smaller in _powers_of_two_below(size, plan.trainstep.sharding.batch_shards):
            name = f"sampling {smaller:,} at a time"
            yield Change(kind="slots", name=name, overrides=(f"{field}={smaller}",), effect=_ONLY_SPEED)


def _remat(fields: Fields) -> Iterator[Change]:
    if overrides := tuple(f"{model}.remat=True" for model in _models_with("remat", fields, (None, False))):
        yield Change(kind=REMAT, name="full rematerialization", overrides=overrides, effect=_ONLY_SPEED)


def _meshes(plan: Plan) -> Iterator[Change]:
    """Spreads the state over all devices, or long rows too. `sp` takes devices from `fsdp`, so it can cost more."""
    given, target = plan.trainer.trainstep.sharding, devices.current()
    left = target.count // given.tp
    if left == given.sp:
        return
    most_sp = max(given.sp, _longest_example(plan) // target.row_tokens)
    sp = given.sp
    while sp <= most_sp and left % sp == 0:
        sizes = {"fsdp": left // sp}
        if sp != given.sp:
            sizes["sp"] = sp
        if given.dp:
            sizes["dp"] = 1
        axes = [f"{axis}={size}" for axis, size in sizes.items()]
        overrides = tuple(f"sharding.{axis}" for axis in axes)
        yield Change(kind="mesh", name=f"the mesh {' '.join(axes)}", overrides=overrides, effect=_ONLY_SPEED)
        sp *= 2


def _precision(plan: Plan) -> Iterator[Change]:
    half = "bfloat16" if devices.current().precision == "bfloat16" else "float16"
    if half == "float16" and _overflows_float16(plan):
        return
    if resolve_precision(plan.trainstep.precision) == "float32":
        effect = "The computation rounds more. The trained weights stay in float32."
        yield Change(kind="precision", name=half, overrides=(f"precision={half}",), effect=effect)


def _overflows_float16(plan: Plan) -> bool:
    modules = (part.module for part in plan.trainstep.bound_model.parts)
    return any(isinstance(module, DecoderBase) and module.family.overflows_float16 for module in modules)


def _adam_8bit(cfg: config.Node) -> Iterator[Change]:
    """Replaces each Adam whose arguments `adamw_8bit` has too, and keeps those."""
    overrides = []
    for path, node in walk(cfg["optimizer"], ("optimizer",)):
        if not isinstance(node, config.Node):
            continue
        constructor, arguments = constructor_of(node), fields_of(node)
        if constructor.function is optax.adamw:  # It is the only one that decays by default.
            arguments.setdefault("weight_decay", constructor.default("weight_decay"))
        if constructor.function in (optax.adam, optax.adamw, optim.adamw) and arguments.keys() <= _ADAM_FIELDS:
            listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
            overrides.append(f"{format_path(path)}=trainer.optim.adamw_8bit({listed})")
    if overrides:
        effect = "Adam's moments are rounded, which adds a little noise to each update."
        yield Change(kind="optimizer", name="8-bit Adam", overrides=tuple(overrides), effect=effect)


def _frozen_weights(fields: Fields, plan: Plan) -> Iterator[Change]:
    """LoRA, and then ever fewer bits for the weights that it freezes."""
    lora: tuple[Change, ...] = ()
    has_adapters = any(map(is_adapter, trees.named_leaves(plan.state_shapes.params)))
    if not has_adapters and (overrides := _set_if_pretrained(fields, "lora_rank", _LORA_RANK, (None,))):
        effect = f"Only adapters of rank {_LORA_RANK} are trained. They usually need a higher learning rate."
        lora = (Change(kind="lora_rank", name="LoRA", overrides=overrides, effect=effect),)
        yield from lora
    # A step in float16 would make a second copy of weights in any other type.
    half = "float16" if resolve_precision(plan.trainstep.precision) == "float16" else "bfloat16"
    for field, value, replaced, name, bits in (
        ("frozen_dtype", half, (None, "float32"), half, 16),
        ("quantize", "int8", (None,), "int8", 8),
        ("quantize", "nf4", (None, "int8"), "NF4", 4),
    ):
        if overrides := _set_if_pretrained(fields, field, value, replaced):
            effect = f"The frozen weights are rounded to {bits} bits."
            yield Change(kind=field, name=f"frozen weights in {name}", overrides=overrides, effect=effect, needs=lora)


def _set_if_pretrained(fields: Fields, field: str, value: object, replaced: tuple[object, ...]) -> tuple[str, ...]:
    models = _models_with(field, fields, replaced)
    return tuple(f"{model}.{field}={value}" for model in models if fields.get(f"{model}.pretrained"))


def _shorter_rows(fields: Fields, plan: Plan) -> Iterator[Change]:
    if (field := "train_ds.max_length") in fields and (length := getattr(plan.trainer.train_ds, "max_length", None)):
        for shorter in _powers_of_two_below(min(length, _longest_example(plan)), 2)[:_MOST_HALVINGS_OF_LENGTH]:
            name, effect = f"sequences of {shorter:,} tokens", "Longer examples are cut or dropped."
            yield Change(kind="length", name=name, overrides=(f"{field}={shorter}",), effect=effect)


def _models_with(field: str, fields: Fields, values: tuple[object, ...]) -> list[str]:
    """The paths of the model, and of the models inside it, that have this field with one of these values."""
    paths = (path for path, value in fields.items() if path.endswith(f".{field}") and value in values)
    return [path.removesuffix(f".{field}") for path in paths if path.startswith("model.")]


def _longest_example(plan: Plan) -> int:
    """In tokens, or 0 for data without them."""
    training = plan.trainer.datasets.training
    return 0 if training is None else training.largest_size


def _powers_of_two_below(size: int, least: int) -> list[int]:
    return [2**power for power in reversed(range((size - 1).bit_length())) if 2**power >= least]
