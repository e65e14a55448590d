"""The base class of models that are read from, and written as, Hugging Face checkpoints."""

import dataclasses
import functools
import json
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from etils import epath

from trainer.checkpoints.init_transform import InitTransform
from trainer.core import trees
from trainer.core.marks import Location
from trainer.core.trees import Tree
from trainer.errors import ConfigError, ModelError, TrainingError, suggest
from trainer.hf import companions, exporting, hub, lora
from trainer.hf.loading import STORED_AS, FromPretrained, Tensor, adapter_tensors, list_tensors
from trainer.hf.weight_names import WeightNames
from trainer.models.hooks import INITIAL_WEIGHTS, ModelHooks
from trainer.system import console, files, hosts

__all__ = ["Pretrained"]

_LORA_FIELDS = ("lora_rank", "lora_alpha", "lora_targets", "frozen_dtype")
_NOT_SETTINGS = ("_name_or_path", "transformers_version")
_FROZEN_DTYPES = ("float32", "bfloat16", "float16")


class Pretrained(ModelHooks, nn.Module, kw_only=True):
    """Gives a model loading, LoRA and export.

    A subclass builds itself from `self.config` out of the layers in `trainer.models.layers`, and overrides
    `model_types` and `weight_names`, and `export_config` if it changes the head.
    """

    pretrained: Location[str | None] = None
    """A whole model, or a peft adapter whose training is to continue: `NAME[@REVISION]` on the hub, or a folder."""
    lora_rank: int | None = None
    """Trains adapters of this rank, and the heads, in place of all weights."""
    lora_alpha: float | None = None
    """Adapters are scaled by `lora_alpha / lora_rank`. By default it is twice the rank."""
    lora_targets: str | Sequence[str] | None = None
    """The layers to adapt, such as `["q_proj", "v_proj"]`. By default, every linear layer but the heads."""
    frozen_dtype: str | None = None
    """The dtype of the weights that LoRA freezes. By default that of the computation, if the source has the same."""

    def __post_init__(self) -> None:
        if self.lora_rank is not None and self.lora_rank < 1:
            raise ConfigError(
                f"model.lora_rank must be at least 1, not {self.lora_rank}. Use None to train all weights."
            )
        if self.lora_alpha is not None and not self.lora_alpha > 0:
            raise ConfigError(f"model.lora_alpha must be positive, not {self.lora_alpha}.")
        if self.frozen_dtype not in (None, *_FROZEN_DTYPES):
            raise ConfigError(
                f"model.frozen_dtype is {self.frozen_dtype!r}. {suggest(self.frozen_dtype, _FROZEN_DTYPES)}"
            )
        if self.lora_targets is not None:
            targets = self.lora_targets.split(",") if isinstance(self.lora_targets, str) else self.lora_targets
            if not targets:
                raise ConfigError("model.lora_targets is empty. Use None to adapt every linear layer.")
            self.lora_targets = tuple(targets)  # A module must be hashable.
        super().__post_init__()

    def model_types(self) -> Sequence[str]:
        """The values of `model_type` in `config.json` that this class implements."""
        raise NotImplementedError

    def weight_names(self) -> WeightNames:
        return WeightNames()

    def source_config(self) -> dict[str, Any]:
        """The contents of the checkpoint's `config.json`."""
        if self.pretrained is None:
            raise ConfigError(f"{type(self).__name__} needs model.pretrained: a hub name or a local folder.")
        return hub.read_json(hub.model_folder(self.pretrained) / "config.json")

    def export_config(self) -> dict[str, Any]:
        """The `config.json` of the trained model."""
        return self.source_config()

    @property
    def config(self) -> Any:
        """The checkpoint's transformers config, with its defaults filled in. It is shared, so don't change it."""
        source = self.source_config()
        if (kind := source.get("model_type")) not in self.model_types():
            raise ModelError(
                f"{self.pretrained} is a model of type {kind!r}, which {type(self).__name__} doesn't implement. "
                f"It implements {', '.join(self.model_types())}."
            )
        if source.get("quantization_config"):
            raise ModelError(f"{self.pretrained} sets quantization_config. Use the model's unquantized weights.")
        try:
            return _parse_config(json.dumps(source))
        except Exception as error:  # transformers validates with exception classes of several libraries.
            raise ModelError(f"The config of {self.pretrained} is not valid: {' '.join(str(error).split())}") from None

    def initial_weights(self) -> InitTransform:
        return InitTransform() if self.pretrained is None else FromPretrained(source=self.pretrained, model=self)

    def fingerprints(self) -> Mapping[str, str]:
        if self.pretrained is None:
            return {}
        settings = {key: value for key, value in self.source_config().items() if key not in _NOT_SETTINGS}
        # The settings stand in full, so that a change can be shown.
        found = {"settings in config.json": json.dumps(settings, sort_keys=True)}
        if hub.is_hub_name(self.pretrained):
            return found | {INITIAL_WEIGHTS: f"revision {hub.commit_of(self.pretrained)}"}
        folder = self._adapter_folder() or hub.model_folder(self.pretrained, weights=True)
        digests = [files.sampled_digest(epath.Path(file)) for file in sorted(folder.glob("*.safetensors"))]
        return found | ({INITIAL_WEIGHTS: files.digest(digests)} if digests else {})

    def extend_params(self, params: Tree, key: jax.Array) -> Tree:
        if (adapter := self._lora()) is None:
            return params
        flat, names = trees.flatten(params), self.weight_names()
        if self.frozen_dtype:
            flat |= {path: leaf.astype(self.frozen_dtype) for path, leaf in flat.items() if not self._in_full(path)}
        return trees.unflatten(adapter.add_to(flat, names, key))

    def is_frozen(self, path: str) -> bool:
        if self.lora_rank is None and self._adapter_folder() is None:
            return False
        return not (path.endswith((lora.DOWN, lora.UP)) or self._in_full(path))

    def is_exact_in(self, path: str, dtype: str) -> bool:
        if self.pretrained is None or self.frozen_dtype or lora.is_adapter(path) or self._in_full(path):
            return False
        config = self.source_config()
        if (config.get("dtype") or config.get("torch_dtype")) != dtype:
            return False
        # A config can be wrong about its weights. Those on the hub are not fetched just to see, and loading tells.
        stored = {} if hub.is_hub_name(self.pretrained) else self._base_tensors(self.weight_names())
        return all(tensor.dtype == STORED_AS[dtype] for tensor in stored.values())

    def export(self, params: Tree, folder: epath.Path, *, dtype: str | None = None) -> None:
        """Writes a folder that transformers loads, with adapters merged in and also alone in `adapter/`.

        A tokenizer or processor that is in the folder stays. Otherwise the source's is copied. The end tokens of a
        `generation_config.json` in the folder are added to the source's.
        """
        flat, names, folder = trees.flatten(params), self.weight_names(), epath.Path(folder)
        config = self.export_config()
        chosen = exporting.choose_dtype(dtype, sum(leaf.size for leaf in flat.values()), config)
        source = self._base_tensors(names)
        survival = exporting.write_weights(flat, names, folder, chosen, source=source, convert_unchanged=bool(dtype))
        if survival.update:
            console.say(survival.describe(chosen))
        elif source:
            console.say("Training has changed none of the base model's weights, so there is no update to keep.")
        elif chosen != "float32":
            console.say(f"There are no base weights to compare with, so the update kept in {chosen} is not measured.")
        hosts.on_first(lambda: companions.write(self.pretrained, config, chosen, folder))
        if any(map(lora.is_adapter, flat)):
            in_full = [path for path in flat if not lora.is_adapter(path) and self._in_full(path)]
            exporting.write_adapter(flat, names, folder / "adapter", self._base_name(), in_full)

    def keep_for_export(self, folder: epath.Path) -> None:
        if self.pretrained is not None and self._adapter_folder() is None:
            tensors = [tensor.name for tensor in self._base_tensors(self.weight_names()).values()]
            companions.keep(self.pretrained, {"name": self._base_name(), "tensors": tensors}, folder)

    def export_bytes(self, shapes: Tree) -> int:
        return exporting.device_bytes(trees.flatten(shapes), self.weight_names())

    def check_export(self, params: Tree, folder: epath.Path) -> float:
        """Opens an export as a new model, and raises unless it holds these weights. Returns the largest rounding."""
        changes: dict[str, Any] = {"pretrained": str(folder), **dict.fromkeys(_LORA_FIELDS)}
        _, merged = trees.partition(params, lora.is_adapter)
        loaded = self.clone(**changes).initial_weights().overwrites({"params": merged})
        if missing := sorted(trees.flatten({"params": merged}).keys() - loaded):
            raise TrainingError(f"the export in {folder} is faulty: {missing[0]} is not read back from it.")
        stored = list_tensors(hub.model_folder(folder, weights=True))
        return exporting.check_weights(trees.flatten(params), self.weight_names(), stored)

    def _base_tensors(self, names: WeightNames) -> dict[str, Tensor]:
        """The base model's tensors by canonical name, if they are still there. An export can do without."""
        try:
            stored = list_tensors(hub.model_folder(self.pretrained, weights=True)) if self.pretrained else {}
        except ModelError:
            return {}
        return {names.canonical(name): tensor for name, tensor in stored.items() if not names.is_unused(name)}

    def _adapter_folder(self) -> pathlib.Path | None:
        return None if self.pretrained is None else hub.adapter_folder(self.pretrained, weights=True)

    def _origin(self) -> dict[str, Any]:
        """If `pretrained` is a folder from `keep_for_export`, what it knows of the model that it stands for."""
        file = hub.model_folder(str(self.pretrained)) / hub.ORIGIN
        return hub.read_json(file) if file.exists() else {}

    def _tensor_names(self) -> list[str]:
        return self._origin().get("tensors") or list(list_tensors(hub.model_folder(str(self.pretrained), weights=True)))

    def _base_name(self) -> str:
        folder = self._adapter_folder()
        name = hub.base_of(folder) if folder else str(self._origin().get("name", self.pretrained))
        path = pathlib.Path(name).expanduser()
        return str(path.resolve()) if path.is_dir() else name

    def _in_full(self, path: str) -> bool:
        """Whether LoRA trains the parameter itself: a head, or one of a continued adapter's `modules_to_save`."""
        names, folder = self.weight_names(), self._adapter_folder()
        saved = _saved_in_full(folder, files.stamp(folder / "adapter_model.safetensors")) if folder else ()
        name = _any_layer(names.canonical(names.name(path, (0,) * names.stacked_axes(path))))
        return names.is_head(path) or any(_any_layer(names.canonical(each)) == name for each in saved)

    def _lora(self) -> lora.Lora | None:
        if folder := self._adapter_folder():
            return self._continued_lora(folder)
        if self.lora_rank is not None:
            if self.pretrained is None:
                raise ConfigError("model.lora_rank needs model.pretrained: LoRA would freeze random weights.")
            scale = 2.0 if self.lora_alpha is None else self.lora_alpha / self.lora_rank
            return lora.Lora(rank=self.lora_rank, scale=scale, targets=self.lora_targets)
        for field in _LORA_FIELDS:
            if getattr(self, field) is not None:
                raise ConfigError(f"model.{field} has no effect without model.lora_rank.")
        return None

    def _continued_lora(self, folder: pathlib.Path) -> lora.Lora:
        adapter = lora.read_peft_config(folder)
        alpha = hub.read_json(folder / "adapter_config.json").get("lora_alpha")
        for field, value in [("lora_rank", adapter.rank), ("lora_alpha", alpha), ("lora_targets", None)]:
            if getattr(self, field) not in (None, value):
                raise ConfigError(f"model.{field} is decided by the adapter {self.pretrained}. Leave it unset.")
        names, suffix = self.weight_names(), f".{lora.DOWN}.weight"
        layers = [
            names.canonical(name).removesuffix(suffix) for name in adapter_tensors(folder) if name.endswith(suffix)
        ]
        return dataclasses.replace(adapter, targets=sorted(set(map(_any_layer, layers))))


def _any_layer(name: str) -> str:
    """A pattern for the name with any index, since a stack of layers is trained as a whole."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)


@functools.lru_cache(maxsize=8)
def _saved_in_full(adapter: pathlib.Path, stamp: object) -> tuple[str, ...]:
    """The tensors that an adapter replaces. `stamp` keeps the cache from outliving a change to its file."""
    return tuple(name for name in adapter_tensors(adapter) if not lora.is_adapter_tensor(name))


@functools.lru_cache(maxsize=32)
def _parse_config(text: str) -> Any:
    import transformers

    return transformers.AutoConfig.for_model(**json.loads(text))
