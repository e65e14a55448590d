"""Writes a model as a folder that transformers loads, and its adapter as one that peft loads.

Every process must take part, since tensors are gathered from all. Only the first one writes.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from trainer.checkpoints.init_transform import InitTransform
from trainer.core import trees
from trainer.errors import ConfigError, TrainingError, suggest
from trainer.export import configs, ollama, rounding, tokenizer
from trainer.export.tensors import Mergeable, NamedTensor, Values, Weights, named_tensors, stream
from trainer.export.weights import WeightWriter, copy_tensors, write_safetensors
from trainer.hf import base_model, hub, layerwise, peft, peft_experts
from trainer.hf.checkpoint import STORED_AS, ExpertSlice, Mxfp4, Tensor, list_tensors
from trainer.hf.weight_names import DOWN, ROW_IDS, SCALE, WeightNames
from trainer.system import console, hosts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contents:
    """What a model hands over to be exported.

    Attributes:
        source: The hub name or folder of the model that training started from, or None for a new model.
        config: The trained model's `config.json`.
        names: The names that the weights have in a checkpoint.
        weights: All weights, each with whatever adapts it.
        adapter: The leaves of an adapter, and the parameters that were trained beside it. It is empty without LoRA.
        adapter_dropout: The adapter's `lora_dropout`.
        grown_tokenizer: The source's tokenizer with the tokens that the model adds, if it adds any.
    """

    source: str | None
    config: Mapping[str, Any]
    names: WeightNames
    weights: Weights
    adapter: Weights
    adapter_dropout: float
    grown_tokenizer: "PreTrainedTokenizerBase | None"


def write_model(model: Contents, folder: epath.Path, dtype: str | None) -> None:
    """Writes the merged weights, the small files and the adapter. The pipeline's files in `folder` are kept."""
    names = base_model.with_its_spellings(model.source, model.names)
    base = base_model.parameter_tensors(model.source, names)
    chosen = _choose_dtype(dtype, model.config, base)

    config = dict(model.config)
    in_mxfp4 = {} if dtype else _still_in_mxfp4(model.weights, names, base)
    if not in_mxfp4:
        if hub.has_mxfp4(config):
            console.say(f"The export holds the experts dequantized, not in MXFP4 as {model.source} does.")
        config.pop("quantization_config", None)
    packed = dict.fromkeys(tensor for stored in in_mxfp4.values() for tensor in stored)
    carried = [*packed, *base_model.carried_tensors(model.source, names)]

    tensors = named_tensors({path: weight for path, weight in model.weights.items() if path not in in_mxfp4}, names)
    writer = WeightWriter(folder, tensors, names, dtype=chosen, converts_all=bool(dtype), base=base, carried=carried)
    stream(tensors, writer.add)
    hosts.on_first(writer.finish)
    _say_what_is_kept(writer.survival, chosen, has_base=bool(base))

    hosts.on_first(lambda: _write_small_files(model, config, chosen, folder))
    if model.adapter:
        _write_adapter(model, folder / "adapter")


def check_model(weights: Weights, folder: str, names: WeightNames, loader: InitTransform) -> float:
    """Raises unless `loader` reads these weights from `folder`, merged and rounded. Returns the largest rounding."""
    variables = {"params": trees.unflatten({path: weight.base for path, weight in weights.items()})}
    if missing := sorted(trees.named_leaves(variables).keys() - loader.overwrites(variables)):
        raise TrainingError(f"the export in {folder} is faulty: {missing[0]} is not read back from it.")
    names = base_model.with_its_spellings(folder, names)
    exported = names.to_read(list_tensors(hub.model_folder(folder, weights=True)))
    errors = [0.0]

    def check(tensor: NamedTensor, values: Values) -> None:
        written = exported[names.canonical(tensor.name)]
        stored = written.read(())
        if not rounding.is_rounded_from(stored, values.trained):
            raise TrainingError(f"{written.file} is faulty: {tensor.name} does not read back as it was trained.")
        errors.append(float(abs(stored - values.trained).max()))

    stream(named_tensors(weights, names), check)
    return hosts.on_first(lambda: max(errors))


def write_stand_in(source: str, names: WeightNames, folder: epath.Path) -> None:
    """Copies all that an export can't do without, so that `folder` can stand in for `source` once that is gone."""
    origin: dict[str, object] = {"name": base_model.original_name(source), "license": hub.license_of(source)}
    if hub.adapter_folder(source) is None:
        read = dict.fromkeys(tensor.name for tensor in base_model.parameter_tensors(source, names).values())
        carried = base_model.carried_tensors(source, names)
        origin["tensors"] = [*read, *(tensor.name for tensor in carried)]
        small_files = ("config.json", hub.GENERATION, *configs.COPIED_FILES, *tokenizer.FILES)
        configs.copy_files(hub.model_folder(source), small_files, folder)
        copy_tensors(carried, folder, hub.CARRIED)
    configs.write_json(folder / hub.ORIGIN, origin)


def _choose_dtype(requested: str | None, config: Mapping[str, Any], base: Mapping[str, Tensor]) -> str:
    """The default is the base model's dtype, which a server loads without rounding it again."""
    if requested is not None:
        if requested not in DTYPES:
            raise ConfigError(f"Weights can't be exported as {requested!r}. {suggest(requested, DTYPES)}")
        return requested
    if (named := hub.dtype_of(config)) in STORED_AS:
        return named
    if not base:
        return "float32"
    # A config may name no dtype, or float32 for what are really 16-bit weights. The largest tensor shows which.
    largest = max(base.values(), key=lambda tensor: math.prod(tensor.shape))
    sample = largest.read((slice(0, min(64, largest.shape[0])),))
    if sample.dtype == np.float16:
        return "float16"
    return "bfloat16" if np.array_equal(sample, sample.astype(jnp.bfloat16)) else "float32"


def _still_in_mxfp4(weights: Weights, names: WeightNames, base: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """Returns the stored tensors of each weight that the base has in MXFP4, or nothing if any such weight has changed.

    A checkpoint has all its experts in that format or none, and rounding them to it again would undo their training.
    """
    packed: dict[str, list[Tensor]] = {}
    for path, weight in weights.items():
        for name in names.tensors(path, weight.base.shape).values():
            stored = base.get(names.canonical(name))
            if isinstance(stored, ExpertSlice) and isinstance(stored.whole, Mxfp4):
                packed.setdefault(path, []).extend([stored.whole.blocks, stored.whole.scales])
    changed: list[str] = []

    def compare(tensor: NamedTensor, values: Values) -> None:
        if not changed and not np.array_equal(base[names.canonical(tensor.name)].read(()), values.trained):
            changed.append(tensor.name)

    for path in packed:
        stream(named_tensors({path: weights[path]}, names), compare)
        if hosts.on_first(lambda: changed):
            return {}
    return packed


def _say_what_is_kept(survival: rounding.Survival, dtype: str, *, has_base: bool) -> None:
    if survival.update:
        console.say(survival.describe(dtype))
    elif has_base:
        console.say("Training has changed none of the base model's weights, so there is no update to keep.")
    elif dtype != "float32":
        console.say(f"There are no base weights to compare with, so the update kept in {dtype} is not measured.")


def _write_small_files(model: Contents, config: Mapping[str, Any], dtype: str, folder: epath.Path) -> None:
    source = model.source
    if source and not tokenizer.is_in(folder):
        configs.copy_files(hub.tokenizer_folder(source), tokenizer.FILES, folder)
    if model.grown_tokenizer is not None:
        tokenizer.write_added_tokens(model.grown_tokenizer, folder)

    trained_ends = configs.write_generation_config(source, config, folder)
    base_ends = hub.end_ids(hub.generation_settings(source and str(hub.model_folder(source)), config))
    if new_ends := [end for end in trained_ends if end not in base_ends]:
        # The first trained end closes an answer. Any other closes a tool call or plain text, so it is not the EOS.
        eos = trained_ends[0] if trained_ends[0] in new_ends else None
        tokenizer.mark_ends(new_ends, eos, folder)
        if eos is not None:
            config = hub.with_setting(config, eos_token_id=eos)

    configs.write_model_config(source, config, dtype, folder)
    if source:
        configs.copy_files(hub.model_folder(source), configs.COPIED_FILES, folder)
    configs.drop_private_settings(folder)
    ollama.finish_modelfile(folder, config["model_type"], is_language_model=model.names.peft_task == "CAUSAL_LM")


def _write_adapter(model: Contents, folder: epath.Path) -> None:
    """Writes the parameters that LoRA trained, in float32. Its scale and its token ids go into its config."""
    names = dataclasses.replace(model.names, renames={**model.names.renames, **model.names.adapter_renames})
    adapter = model.adapter
    module = next(path.removesuffix(f".{DOWN}") for path in adapter if path.endswith(f".{DOWN}"))
    scales = adapter[f"{module}.{SCALE}"]
    scale = float(_first_layer(scales, stacked_axes=len(scales.base.shape)))
    token_ids = []
    if ids_path := next((path for path in adapter if path.endswith(ROW_IDS)), None):
        token_ids = _first_layer(adapter[ids_path], stacked_axes=0).tolist()

    tensors: dict[str, np.ndarray] = {}

    def collect(tensor: NamedTensor, values: Values) -> None:
        tensors[tensor.name] = values.trained

    def write() -> None:
        # peft unties the modules that it saves, so each needs its own copy.
        tensors.update({copy: tensors[name] for copy, name in names.tied.items() if name in tensors})
        joined = peft_experts.join(tensors, names)
        write_safetensors(folder / peft.WEIGHTS, {peft.PREFIX + name: tensor for name, tensor in joined.items()})
        config = peft.adapter_config(
            tensors,
            base=base_model.original_name(str(model.source)),
            task=names.peft_task,
            rank=adapter[f"{module}.{DOWN}"].base.shape[-2],
            scale=scale,
            dropout=model.adapter_dropout,
            transposed=names.is_transposed(f"{module}.weight"),
            token_ids=token_ids,
        )
        configs.write_json(folder / peft.CONFIG, config)
        configs.copy_files(folder.parent, (*tokenizer.FILES, hub.GENERATION), folder)

    trained = {path: weight for path, weight in adapter.items() if not path.endswith((SCALE, ROW_IDS))}
    stream(named_tensors(trained, names), collect)
    hosts.on_first(write)


def _first_layer(weight: Mergeable, stacked_axes: int) -> np.ndarray:
    """Gives every process the values of a small weight that has no adapter."""
    (leaf,) = jax.tree.leaves(weight)
    return np.asarray(layerwise.gather(leaf, (0,) * stacked_axes))
