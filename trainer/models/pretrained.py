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

from trainer import console, files, hub, trees
from trainer.checkpoints.init_transform import InitTransform
from trainer.errors import ConfigError, ModelError, TrainingError, suggest
from trainer.model_hooks import INITIAL_WEIGHTS, ModelHooks
from trainer.models import exporting, lora
from trainer.models.loading import FromPretrained, Tensor, adapter_tensors, list_tensors
from trainer.models.weight_names import WeightNames
from trainer.trees import Tree

__all__ = ["Pretrained"]

_LORA_FIELDS = ("lora_rank", "lora_alpha", "lora_targets", "frozen_dtype")
_FROZEN_DTYPES = ("float32", "bfloat16", "float16")


class Pretrained(ModelHooks, nn.Module, kw_only=True):
    """Gives a model loading, LoRA and export.

    A subclass builds itself from `self.config` out of the layers in `trainer.models.layers`, and overrides
    `model_types` and `weight_names`, and `export_config` if it changes the head.
    """

    pretrained: str | None = None
    """A hub name or a local folder, of a whole model or of a peft adapter whose training is to continue."""
    lora_rank: int | None = None
    """Trains adapters of this rank, and the heads, in place of all weights."""
    lora_alpha: float | None = None
    """Adapters are scaled by `lora_alpha / lora_rank`. By default it is twice the rank."""
    lora_targets: str | Sequence[str] | None = None
    """The layers to adapt, such as `["q_proj", "v_proj"]`. By default, every linear layer but the heads."""
    frozen_dtype: str | None = None
    """Stores the weights that LoRA freezes in this dtype. The precision of the arithmetic stays as it is."""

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
        local = sorted(files.absolute(self.pretrained).glob("*.safetensors")) if self.pretrained else []
        return {INITIAL_WEIGHTS: files.digest([files.sampled_digest(file) for file in local])} if local else {}

    def extend_params(self, params: Tree, key: jax.Array) -> Tree:
        if (adapter := self._lora()) is None:
            return params
        flat, names = trees.flatten(params), self.weight_names()
        if self.frozen_dtype:
            flat = {
                path: leaf if names.is_head(path) else leaf.astype(self.frozen_dtype) for path, leaf in flat.items()
            }
        return trees.unflatten(adapter.add_to(flat, names, key))

    def is_frozen(self, path: str) -> bool:
        if self.lora_rank is None and self._adapter_folder() is None:
            return False
        return not (path.endswith((lora.DOWN, lora.UP)) or self.weight_names().is_head(path))

    def export(self, params: Tree, folder: epath.Path, *, dtype: str | None = None) -> None:
        """Writes a folder that transformers loads, with adapters merged in and also alone in `adapter/`.

        A tokenizer or processor that is in the folder stays. Otherwise the source's is copied.
        """
        flat, names, folder = trees.flatten(params), self.weight_names(), epath.Path(folder)
        config = self.export_config()
        chosen = exporting.choose_dtype(dtype, sum(leaf.size for leaf in flat.values()), config)
        source = self._base_tensors(names)
        survival = exporting.write_weights(flat, names, folder, chosen, source=source, convert_unchanged=bool(dtype))
        if survival.update:
            console.say(survival.describe(chosen))
        elif source:
            console.say("The exported weights are those of the base model: training has changed none.")
        elif chosen != "float32":
            console.say(f"There are no base weights to compare with, so the update kept in {chosen} is not measured.")
        exporting.write_json(folder / "config.json", _with_dtype(config, chosen) | {"dtype": chosen})
        if self.pretrained is None:
            return
        exporting.copy_files(hub.model_folder(self.pretrained), exporting.COMPANION_FILES, folder)
        if not (folder / "tokenizer_config.json").exists():
            exporting.copy_files(hub.tokenizer_folder(self.pretrained), exporting.TOKENIZER_FILES, folder)
        if any(map(lora.is_adapter, flat)):
            exporting.write_adapter(flat, names, folder / "adapter", self._base_name(self.pretrained))
            exporting.copy_files(folder, exporting.TOKENIZER_FILES, folder / "adapter")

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

    def _base_name(self, name: str) -> str:
        if folder := self._adapter_folder():
            name = hub.read_json(folder / "adapter_config.json")["base_model_name_or_path"]
        path = pathlib.Path(name).expanduser()
        return str(path.resolve()) if path.is_dir() else name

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
        # A stack of layers is adapted as a whole, so the indices don't count.
        targets = {re.sub(r"(?<![^.])\d+(?=\.)", "*", layer) for layer in layers}
        return dataclasses.replace(adapter, targets=sorted(targets))


@functools.lru_cache(maxsize=32)
def _parse_config(text: str) -> Any:
    import transformers

    return transformers.AutoConfig.for_model(**json.loads(text))


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """transformers loads each part of a model in the dtype that the part's config names."""
    return {
        key: dtype if key in ("dtype", "torch_dtype") else _with_dtype(value, dtype) if type(value) is dict else value
        for key, value in config.items()
    }
