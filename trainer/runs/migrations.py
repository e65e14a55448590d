"""Upgrades the record of a run that an earlier release wrote, as it is read.

Releases 0.1.0 and 0.2.0 wrote format 1. An upgraded record has two more entries. `kept_defaults` lists the defaults
that have changed since the run began, so that the same command goes on with the old ones. `mended` lists the faults of
its release that change what the run computes, which the user must accept with `--allow_changes`.
"""

import base64
import contextlib
import copy
import dataclasses
import fnmatch
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flax import serialization

from trainer import config
from trainer.config.constructors import Constructor
from trainer.config.names import import_name
from trainer.config.overrides import schedules_in_use
from trainer.config.serializing import decode, decode_config
from trainer.core import secrets, trees
from trainer.core.keys import parse_path
from trainer.data import Dataset, Feed, InMemory, Questions
from trainer.data.streams.feed import StreamFeed
from trainer.errors import DataError

FORMAT_VERSION = 2

Saved = dict[str, Any]
"""A config, or a call in it, as `config.to_json` gives it."""

_UNSET = {"$unset": True}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record of any format in today's."""
    if record["format_version"] == 1 and "config" in record:  # A follower's record has no config, and needs nothing.
        record = _from_format_1(record)
    return record | {"format_version": FORMAT_VERSION}


def upgraded_note(note: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's note in today's format. Release 0.1.0 kept the feed's position among the other entries."""
    if "feed" in note:
        return note
    interval = note.get("interval")
    return note | {"feed": note, "interval": interval and _upgraded_interval(interval)}


def _upgraded_interval(saved: str) -> str:
    """Release 0.1.0 had a second class for `Average`, which called its count `divisors`."""

    def renamed(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        if tree.keys() == {"total", "divisors"}:
            return {"total": tree["total"], "count": tree["divisors"]}
        return {name: renamed(child) for name, child in tree.items()}

    states = serialization.msgpack_restore(base64.b64decode(saved))
    return base64.b64encode(serialization.msgpack_serialize(renamed(states))).decode()


def with_kept_defaults(cfg: config.Node, kept_defaults: Sequence[Mapping[str, Any]]) -> config.Node:
    """Returns `cfg` with a run's own defaults in the place of today's. If that changes nothing, it is `cfg` itself."""
    saved = config.to_json(cfg)
    applicable = [kept for kept in kept_defaults if _value_at(saved, kept["path"]) == kept["today"]]
    if not applicable:
        return cfg
    cfg = copy.deepcopy(cfg)
    for kept in applicable:
        *parents, field = parse_path(kept["path"])
        owner = cfg
        for parent in parents:
            owner = owner[parent]
        if kept["kept"] == _UNSET:
            del owner[field]
        else:
            owner[field] = decode(kept["kept"])
    return cfg


def _value_at(saved: Saved, path: str) -> Any:
    """The saved value, `_UNSET` if its owner leaves it out, or None if it has no owner."""
    *parents, field = parse_path(path)
    owner: Any = saved
    for parent in parents:
        owner = owner.get(str(parent)) if isinstance(owner, dict) else None
    return owner.get(str(field), _UNSET) if isinstance(owner, dict) else None


# Format 1 hashed some data in other ways. Unlike the rest of a migration, this part needs the data itself.


def with_todays_hashes(record: dict[str, Any], feed: Feed, by_split: Mapping[str, Dataset]) -> dict[str, Any]:
    """Returns a record in which data that is still the same has the hash that it has today."""
    if "why_data_may_differ" not in record:
        return record
    hashes = _former_hashes(feed, by_split)
    evaluation_data = {name: hashes.get(old, old) for name, old in record.get("evaluation_data", {}).items()}
    return record | {"data": hashes.get(record["data"], record["data"]), "evaluation_data": evaluation_data}


def _former_hashes(feed: Feed, by_split: Mapping[str, Dataset]) -> dict[str, str]:
    """Today's hashes of a run's data, by the ones that an earlier release would have recorded."""
    hashes: dict[str, str] = {}
    fingerprints: dict[str, str] = {}
    for split, dataset in by_split.items():
        if dataset.fingerprint not in fingerprints:  # A held-out share has that of the training data, which is first.
            fingerprints[dataset.fingerprint] = _former_fingerprint(dataset)
        former = dataclasses.replace(dataset, fingerprint=fingerprints[dataset.fingerprint])
        if split != "train":
            hashes[former.selection] = dataset.selection
        elif isinstance(feed, StreamFeed):  # A stream was known by the sizes of its files, and not by their contents.
            hashes |= {feed.fingerprint_with(name): feed.fingerprint for name in feed.rows_names}
        elif former.fingerprint != dataset.fingerprint:
            hashes[former.pipeline.feed(former).fingerprint] = feed.fingerprint
    return hashes


def _former_fingerprint(dataset: Dataset) -> str:
    pipeline = dataset.pipeline
    with contextlib.suppress(DataError):  # An iterator can't be read again.
        if isinstance(pipeline, Questions):  # The hash covered the name of each question's file.
            return super(Questions, pipeline).load().fingerprint
        if isinstance(pipeline, InMemory):  # It covered only a sample of a long list.
            return pipeline._table_of(pipeline._open_all()).fingerprint
    return dataset.fingerprint


# Release 0.1.0 left no listing in its export, so its files are told from the user's by their names.


def replaced_in_unlisted_export(coming: Iterable[str]) -> list[str]:
    """Which of a new export's files may be overwritten. That release wrote the same names, but no card or licence."""
    return [name for name in coming if not trees.matches(name, ("README.md", "LICENSE*", "NOTICE*"))]


def written_in_unlisted_export(present: Iterable[str], assets: Iterable[str]) -> list[str]:
    """Which of the present files that release wrote: the model's, and the copies of the run's assets."""
    patterns = ("*config.json", "model*.safetensors*", "adapter/adapter_*")
    return [*(name for name in present if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)), *assets]


# Format 1.


@dataclasses.dataclass(frozen=True)
class _ChangedDefault:
    """A default that a class or a shipped config had, and what stands in its place in a config today."""

    path: str
    was: Any
    today: Any = dataclasses.field(default_factory=lambda: _UNSET)
    concerns: Callable[[Saved], bool] = lambda saved: True


def _streams(saved: Saved) -> bool:
    return _value_at(saved, "train_ds.streaming") is True


def _starts_from_pretrained(saved: Saved) -> bool:
    return isinstance(_value_at(saved, "model.pretrained"), str)


def _has_adapters(saved: Saved) -> bool:
    return isinstance(_value_at(saved, "model.lora_rank"), int)


def _has_two_optimizer_stages(saved: Saved) -> bool:
    return _value_at(saved, "optimizer[1]") not in (None, _UNSET)


def _has_rewards(saved: Saved) -> bool:
    return isinstance(saved.get("train_ds"), dict) and isinstance(saved["train_ds"].get("rewards"), dict)


# A stored config doesn't show these, so they are written into it.
_OF_CLASSES = (
    _ChangedDefault("train_ds.assistant_turns_only", was=False),
    _ChangedDefault("train_ds.special_tokens_as_text", was=False),
    _ChangedDefault("train_ds.turns_as_examples", was=True),
    _ChangedDefault("train_ds.shuffle_blocks", was=False, concerns=_streams),
    _ChangedDefault("model.lora_dropout", was=0, concerns=_starts_from_pretrained),
    _ChangedDefault("model.lora_token_ids", was=[], concerns=_has_adapters),
)
_FASTER_HEAD = {"$call": "trainer.optim.scale_head", "factor": 20}
_OF_SHIPPED_CONFIGS = (
    _ChangedDefault("optimizer[2]", was=_UNSET, today=_FASTER_HEAD, concerns=_has_two_optimizer_stages),
    _ChangedDefault("train_ds.max_new_tokens", was=8, concerns=_has_rewards),
    _ChangedDefault("schedules.learning_rate.peak", was=2e-5, today=1e-6, concerns=_has_rewards),
    _ChangedDefault("schedules.learning_rate.decay", was=_UNSET, today="linear", concerns=_has_rewards),
    _ChangedDefault("schedules.learning_rate.warmup_share", was=_UNSET, today=0.0, concerns=_has_rewards),
    _ChangedDefault("eval_ds.share", was=0.2, concerns=_has_rewards),
    _ChangedDefault("evals.eval.every", was=5, today=100, concerns=_has_rewards),
    _ChangedDefault("evals.eval.num_generations", was=4, concerns=_has_rewards),
)

_MENDED_REWARDS = {
    "trainer.rl.exact_match": "no longer ignores signs and decimal points, or pays for an empty answer",
    "trainer.rl.word_f1": "no longer ignores signs and decimal points, or pays for an empty answer",
    "trainer.rl.math_accuracy": "now reads the whole solution",
    "trainer.rl.think_format": "now sees a thought that the prompt opens",
}
_MENDED_DATA = "the release that began this run read some data wrongly, as CHANGELOG.md lists under 'Data'"

_SIZES = ("vocab_size", "width", "depth", "heads", "key_heads", "mlp_width", "num_experts", "top_k")

# A config could name a class by the module that then held it.
_MOVED = re.compile(
    r"trainer\.(?:(?P<package>data)\.(?:(?:text|vision|vlm)\.\w+|held_out|samples|stream|tasks\.padded_preference)"
    r"|(?P<losses>losses)\.(?:containers|functions|padded_pairs|pair_losses|pairs|preference|task_functions|token_scores)"
    r"|(?P<metrics>metrics)\.everyday"
    r"|(?P<models>models)\.(?:decoder|encoder|t5|loading|reward|sampling|stack|vision_language|weight_names)"
    r"|keys|microbatches|model_hooks|sharding)\.(?P<name>\w+)"
)


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    record = record | {"datasets": secrets.hide(record["datasets"]), "why_data_may_differ": _MENDED_DATA}
    if "settings" in record:
        # Lists were hashed whole, and are now described item by item.
        comparable = {path: value for path, value in record["settings"].items() if not _is_hashed_list(value)}
        record["settings"] = {path: secrets.hide(value, path.rpartition(".")[2]) for path, value in comparable.items()}
    if record["config"] is None:
        return record
    saved = _renamed(secrets.hide(record["config"]))
    _drop_unused_schedules(saved)
    balanced = _balanced_top_k(record["config"], saved)
    of_classes = [default for default in (*_OF_CLASSES, *_of_images(record)) if default.concerns(saved)]
    for default in of_classes:
        owner, _, field = default.path.partition(".")
        if _has_field(saved.get(owner), field):
            saved[owner].setdefault(field, default.was)
    kept = [
        {"path": default.path, "today": default.today, "kept": default.was}
        for default in (*of_classes, *_OF_SHIPPED_CONFIGS, *balanced)
        if default.concerns(saved) and _value_at(saved, default.path) == default.was
    ]
    return record | {"config": saved, "kept_defaults": kept, "mended": _mended(saved, record.get("learned", {}))}


def _of_images(record: Mapping[str, Any]) -> list[_ChangedDefault]:
    """SmolVLM's images were made smaller than its own: one tile, of the most whole tokens that fit 256 pixels."""
    if "VisionLanguageModel" not in str(_value_at(record["config"], 'model["$call"]')):
        return []
    for_sample = {"$call": "trainer.data.if_sample", "path": {"$ref": "train_ds.path"}, "value": 512 * 512}
    defaults = [
        _ChangedDefault("train_ds.split_images", was=False),
        _ChangedDefault("train_ds.max_length", was=1024),
        _ChangedDefault("train_ds.max_pixels", was=None, today=for_sample),
        _ChangedDefault("train_ds.reference_in_step", was=False),
    ]
    # Release 0.1.0 recorded no settings, and had no other family.
    settings = json.loads(record["model"].get("settings in config.json", "{}"))
    vision = settings.get("vision_config", {})
    if settings.get("model_type") == "gemma3" or vision.get("image_size", 512) <= 256:
        return defaults
    token_size = vision.get("patch_size", 16) * settings.get("scale_factor", 4)
    return [*defaults, _ChangedDefault("train_ds.tile_size", was=max(256 // token_size, 1) * token_size)]


def _balanced_top_k(original: Saved, saved: Saved) -> list[_ChangedDefault]:
    """`moe_lm` balanced by `model.top_k`. Beside `pretrained` that field is gone, so its value goes into `saved`."""
    path, was = "train_losses.load_balancing.top_k", {"$ref": "model.top_k"}
    if _value_at(saved, path) != was:
        return []
    if _starts_from_pretrained(saved):
        was = saved["train_losses"]["load_balancing"]["top_k"] = original["model"].get("top_k", 2)
    return [_ChangedDefault(path, was=was, today={"$ref": "model.architecture.mixture.top_k"})]


def _mended(saved: Saved, learned: Mapping[str, Any]) -> list[str]:
    rewards = saved["train_ds"].get("rewards", {}).values() if _has_rewards(saved) else []
    names = [reward.get("$name") or reward.get("$call") for reward in rewards if isinstance(reward, dict)]
    mended = [f"{name} {change}" for name, change in _MENDED_REWARDS.items() if name in names]
    has_reward_model = "trainer.rl.ModelReward" in names or any(isinstance(reward, str) for reward in rewards)
    if has_reward_model and not learned.get("use_chat_template"):
        mended.append("a reward model now gets plain text with the first and last tokens that it was trained with")
    if _trains_on_samples(saved) and "CausalLM" in str(saved.get("train_losses")):
        mended.append("CausalLM no longer trains on the model's own samples")
    if _value_at(saved, "model.add_tokens") not in (None, _UNSET, []):
        mended.append("if add_tokens grew the token table, its padding rows no longer take any probability")
    return mended


def _trains_on_samples(saved: Saved) -> bool:
    if (share := _value_at(saved, "train_ds.sampled_share")) is _UNSET:
        return _value_at(saved, 'train_ds["$call"]') == "trainer.rl.OnPolicy"  # Its default share is 1.
    return bool(share)


def _is_hashed_list(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("list #", "tuple #"))


def _renamed(data: Any) -> Any:
    """Saved data with today's names of classes and fields."""
    if isinstance(data, list):
        return [_renamed(item) for item in data]
    if not isinstance(data, dict):
        return data
    data = {key: _renamed(item) for key, item in data.items()}
    for key in data.keys() & {"$call", "$name"}:
        if moved := _MOVED.fullmatch(data[key]):
            data[key] = ".".join(["trainer", *filter(None, moved.groups())])
    if data.get("$call") == "trainer.models.Decoder" and data.get("pretrained"):
        data = {key: item for key, item in data.items() if key not in _SIZES}  # They were ignored, and are now refused.
    if data.get("$call") in ("trainer.data.InMemory", "trainer.data.Stream") and (last := data.pop("transform", None)):
        earlier = data.get("transforms", [])
        data["transforms"] = [*(earlier["$tuple"] if isinstance(earlier, dict) else earlier), last]
    return data


def _drop_unused_schedules(saved: Saved) -> None:
    """An override could leave the learning rate's schedule in the config, where it was logged and did nothing."""
    if "learning_rate" in saved.get("schedules", {}) and "learning_rate" not in schedules_in_use(decode_config(saved)):
        del saved["schedules"]["learning_rate"]


def _has_field(call: Any, field: str) -> bool:
    with contextlib.suppress(ImportError, AttributeError, KeyError, TypeError):
        return field in Constructor(function=import_name(call["$call"]), name=call["$call"]).parameters
    return False
