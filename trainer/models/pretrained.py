"""The base class of models that are read from, and written as, Hugging Face checkpoints."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import flax.linen as nn
import jax
from etils import epath

from trainer.checkpoints.init_transform import InitTransform
from trainer.core import trees
from trainer.core.marks import Location
from trainer.core.quantized import FORMATS
from trainer.core.trees import Tree
from trainer.errors import ConfigError, DataError, ModelError, NoTokenizer, suggest
from trainer.export.pretrained import Contents, check_model, write_model, write_stand_in
from trainer.export.tensors import device_bytes, without_padding
from trainer.hf import base_model, hub, peft
from trainer.hf.added_tokens import AddedTokens, checked_tokens, load_tokenizer, missing_from
from trainer.hf.checkpoint import STORED_AS, is_fp8
from trainer.hf.loading import FromPretrained
from trainer.hf.weight_names import DOWN, ROWS, WeightNames, is_adapter, is_trained_adapter
from trainer.models.hooks import INITIAL_WEIGHTS, ModelHooks
from trainer.models.layers.weights import Lora, Weight, is_of_experts, quantize, weights_in, with_dropout
from trainer.system import console, files
from trainer.tokens.spec import TokenSpec, spec_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

__all__ = ["Pretrained"]

HfConfig: TypeAlias = "PreTrainedConfig"  # transformers is slow to import.

_LORA_FIELDS = ("lora_rank", "lora_alpha", "lora_targets", "frozen_dtype")
_LORA_OPTIONS = ("lora_token_ids", "lora_dropout")  # Without LoRA, these may still be empty or 0.
_NOT_SETTINGS = ("_name_or_path", "transformers_version")
_TABLE_SIZES = ("vocab_size", "vocab_size_per_layer_input")
_FROZEN_DTYPES = ("float32", "bfloat16", "float16")


class Pretrained(ModelHooks, nn.Module, kw_only=True):
    """Gives a model loading, LoRA, quantization, added tokens and export.

    A subclass builds itself from `self.config`, using the layers in `trainer.models.layers`. It overrides
    `model_types` and `weight_names`, and also `export_config` if it changes the head.

    Attributes:
        pretrained: The model to start from, or a peft adapter to go on training: `NAME[@REVISION]` on the hub, or a
            folder.
        add_tokens: New tokens. The pipelines' tokenizer gains them, and the model gets a vector for each. Those vectors
            are trained under LoRA too.
        lora_rank: If set, only adapters of this rank, the heads and the added tokens are trained.
        lora_alpha: Adapters are scaled by `lora_alpha / lora_rank`. By default it is twice the rank.
        lora_targets: The layers to adapt, such as `["q_proj", "v_proj"]`. The default is every linear layer except
            the heads. Experts are adapted only by name, so `["*", "experts"]` is all of both.
        lora_token_ids: The tokens, besides the added ones, whose vectors are trained under LoRA. By default they are
            the chat template's tokens that a base model was never trained on.
        lora_dropout: The share of each adapter's inputs that is dropped in training. The default is 0. An adapter in
            `pretrained` keeps its own rate, unless it is trained on preferences or rewards.
        frozen_dtype: The dtype in which the weights that LoRA freezes are held. On an accelerator the default is
            the checkpoint's. On a CPU it is float32, unless the computation has the checkpoint's dtype.
        quantize: `"nf4"` or `"int8"` holds the matrices of linear layers and of experts in 4 or 8 bits. They can't be
            trained then, so a model that is trained needs LoRA.
    """

    REPLACES: ClassVar[Mapping[str, Sequence[str]]] = {"pretrained": ()}
    """The fields that describe a new model, and so must be unset beside `pretrained`."""

    pretrained: Location[str | None] = None
    add_tokens: Sequence[str] = ()
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: str | Sequence[str] | None = None
    lora_token_ids: Sequence[int] | None = None
    lora_dropout: float | None = None
    frozen_dtype: str | None = None
    quantize: str | None = None

    def __post_init__(self) -> None:
        for name in self.REPLACES["pretrained"]:
            if self.pretrained is not None and getattr(self, name) is not None:
                raise ConfigError(
                    f"model.{name} sets the size of a new model, but {self.pretrained} has its own. "
                    f"Set model.{name} or model.pretrained to None."
                )
        if self.lora_rank is not None and self.lora_rank < 1:
            raise ConfigError(
                f"model.lora_rank must be at least 1, not {self.lora_rank}. Use None to train all weights."
            )
        if self.lora_alpha is not None and not self.lora_alpha > 0:
            raise ConfigError(f"model.lora_alpha must be positive, not {self.lora_alpha}.")
        if self.lora_dropout is not None and not 0 <= self.lora_dropout < 1:
            raise ConfigError(f"model.lora_dropout must be at least 0 and below 1, not {self.lora_dropout}.")
        if self.frozen_dtype not in (None, *_FROZEN_DTYPES):
            raise ConfigError(
                f"model.frozen_dtype is {self.frozen_dtype!r}. {suggest(self.frozen_dtype, _FROZEN_DTYPES)}"
            )
        if self.quantize not in (None, *FORMATS):
            raise ConfigError(f"model.quantize is {self.quantize!r}. {suggest(str(self.quantize), FORMATS)}")
        if self.lora_targets is not None:
            targets = self.lora_targets.split(",") if isinstance(self.lora_targets, str) else self.lora_targets
            if not targets:
                raise ConfigError("model.lora_targets is empty. Use None to adapt every linear layer.")
            self.lora_targets = tuple(targets)  # A module must be hashable.
        if self.lora_token_ids is not None:
            self.lora_token_ids = tuple(self.lora_token_ids)
        self.add_tokens = checked_tokens(self.add_tokens, "model.add_tokens")
        super().__post_init__()

    def model_types(self) -> Sequence[str]:
        """Returns the values of `model_type` in `config.json` that this class implements."""
        raise NotImplementedError

    def weight_names(self) -> WeightNames:
        """Returns how the parameters' paths correspond to the names of the checkpoint's tensors."""
        return WeightNames()

    def source_config(self) -> dict[str, Any]:
        """Returns the contents of the checkpoint's `config.json`."""
        if self.pretrained is None:
            raise ConfigError(f"{type(self).__name__} needs model.pretrained: a hub name or a local folder.")
        return hub.read_json(hub.model_folder(self.pretrained) / "config.json")

    def export_config(self) -> dict[str, Any]:
        """Returns the `config.json` of the trained model. `export` raises its `vocab_size` for any added tokens."""
        return self.source_config()

    @property
    def config(self) -> HfConfig:
        """The checkpoint's transformers config, with room for the added tokens. It is shared, so don't change it."""
        source = self.source_config()
        if (kind := source.get("model_type")) not in self.model_types():
            raise ModelError(
                f"{self.pretrained} is a model of type {kind!r}, which {type(self).__name__} doesn't implement. "
                f"It implements {', '.join(self.model_types())}."
            )
        if source.get("quantization_config") and not (hub.has_mxfp4(source) or is_fp8(source)):
            raise ModelError(f"{self.pretrained} sets quantization_config. Use the model's unquantized weights.")
        return self._parsed(self._with_table_size(source, self.added_tokens().table_size))

    @property
    def padding_rows(self) -> int:
        """How many rows at the end of a grown token table only round up its size. They must get no probability."""
        if not (added := self.added_tokens()).ids:
            return 0
        return added.table_size(self._base_vocab_size) - added.rows_in_use(self._base_vocab_size)

    def with_checkpoint(self, name: str) -> Self:
        """Returns a model like this one that loads another checkpoint, and adds only the tokens which that lacks."""
        unset = [*self.REPLACES["pretrained"], *_LORA_OPTIONS]
        if hub.adapter_folder(name):
            unset += _LORA_FIELDS
        changes: dict[str, Any] = dict.fromkeys(unset)
        return self.clone(pretrained=name, add_tokens=missing_from(name, self.add_tokens), **changes)

    def added_tokens(self) -> AddedTokens:
        """Returns the tokens of `add_tokens` and `lora_token_ids`, or of an adapter in `pretrained`, in `ids`."""
        if adapter := peft.read_adapter(self.pretrained):
            for field in ("add_tokens", "lora_token_ids"):
                if getattr(self, field):
                    raise ConfigError(
                        f"model.{field} is decided by the adapter {self.pretrained}. Leave it unset, or start from a "
                        "merged model."
                    )
            return AddedTokens(ids=adapter.token_ids)
        added = AddedTokens()
        if self.add_tokens:
            if self.pretrained is None:
                raise ConfigError(
                    "model.add_tokens needs model.pretrained, whose tokenizer they are added to. For a new model, set "
                    "train_ds.tokenizer and train_ds.add_tokens, and a model.vocab_size that is large enough."
                )
            added = AddedTokens.to_model(self.pretrained, tuple(self.add_tokens))
        others = [token for token in dict.fromkeys(self.lora_token_ids or ()) if token not in added.ids]
        if outside := [token for token in others if not 0 <= token < self._base_vocab_size]:
            raise ConfigError(f"model.lora_token_ids holds {outside[0]}, which {self.pretrained} has no vector for.")
        return dataclasses.replace(added, ids=(*added.ids, *others))

    def for_pipeline(self, pipeline: object) -> Self:
        try:
            if self.lora_dropout is None and self._lora_dropout and spec_of(pipeline).compares_answers:
                return self.clone(lora_dropout=0.0)  # Its noise would pass for a difference between the answers.
            ids = self._untrained_chat_tokens(pipeline)
        except (ConfigError, DataError, ModelError):  # An export does without these files. A launch reports them.
            return self
        return self.clone(lora_token_ids=ids) if ids else self

    def check_pipeline(self, pipeline: object) -> None:
        spec = spec_of(pipeline)
        ours = dict(zip(self.add_tokens, self.added_tokens().ids, strict=False))
        if not self.weight_names().token_tables:
            if ours:
                raise ConfigError(f"model.add_tokens needs token_tables in the weight_names of {type(self).__name__}.")
        elif self.pretrained is not None and spec.tokenizer is not None and spec.added_tokens != ours:
            raise ConfigError(
                f"The model adds the tokens {ours}, but the pipeline adds {spec.added_tokens} to {spec.tokenizer}. "
                "Set model.add_tokens, and give the pipeline the model's tokenizer and add_tokens."
            )
        self.check_chat_tokens(pipeline)
        self.check_tokens(spec)

    def check_chat_tokens(self, pipeline: object) -> None:
        """Raises if LoRA would freeze the vectors of untrained chat tokens, as it does inside a user's module.

        Only the weights can tell, and a check downloads none. So a launch asks again once it has loaded them.
        """
        if self.pretrained is None or not hub.has_weights(self.pretrained):
            return
        if ids := self._untrained_chat_tokens(pipeline):
            raise ConfigError(
                f"{self.pretrained} was never trained on its chat tokens, so with their vectors frozen it can't learn "
                f"to stop. Give its {type(self).__name__} lora_token_ids={ids}."
            )

    def check_as_frozen(self, pipeline: object) -> None:
        spec = spec_of(pipeline)
        if self.pretrained is not None and (vocabulary := spec.vocabulary()):
            try:
                tokenizer = self.added_tokens().tokenizer or load_tokenizer(str(self.pretrained))
            except NoTokenizer:
                console.say(f"{self.pretrained} has no tokenizer, so it is taken to use that of {spec.tokenizer}.")
            else:
                if different := tokenizer.get_vocab().items() ^ vocabulary.items():
                    raise ConfigError(
                        f"{self.pretrained} has another vocabulary than {spec.tokenizer}, so it would misread the "
                        f"data's token ids. They differ in {min(different)[0]!r}. Choose a model with the same tokens."
                    )
                spec = dataclasses.replace(spec, tokenizer=self.pretrained)
        self.check_tokens(spec)

    def check_tokens(self, spec: TokenSpec) -> None:
        """Raises a `ConfigError` if the model can't take the tokens that a pipeline describes."""
        if not self.weight_names().token_tables:
            return
        # A model's own tokenizer may list tokens that only a larger sibling has vectors for, so the data decides.
        if spec.vocab_size > (size := self.config.get_text_config().vocab_size):
            largest, text = spec.largest_token()
            if largest >= size:
                raise ConfigError(
                    f"The data holds the token {text!r} (id {largest}), but {self.pretrained} has vectors for only "
                    f"{size} tokens. Use the model's own tokenizer, and put new tokens in model.add_tokens."
                )

    def check_microbatch(self, microbatch: Tree) -> None:
        columns = (ids for name, ids in trees.named_leaves(microbatch).items() if "input_ids" in name)
        largest = max((int(ids.max()) for ids in columns), default=0)
        if self.weight_names().token_tables and largest >= (size := self.config.get_text_config().vocab_size):
            raise DataError(
                f"The stream holds the token with id {largest}, but the model has vectors for only {size} tokens. "
                "Drop such rows with a filter in `transforms`, or start again with the token in model.add_tokens."
            )

    def initial_weights(self) -> InitTransform:
        return InitTransform() if self.pretrained is None else FromPretrained(source=self.pretrained, model=self)

    def fingerprints(self) -> Mapping[str, str]:
        if self.pretrained is None:
            return {}
        settings = {key: value for key, value in self.source_config().items() if key not in _NOT_SETTINGS}
        # The settings are recorded whole and not as a hash, so that a change can be shown.
        found = {"settings in config.json": json.dumps(settings, sort_keys=True)}
        if hub.is_hub_name(self.pretrained):
            return found | {INITIAL_WEIGHTS: f"revision {hub.commit_of(self.pretrained)}"}
        folder = hub.adapter_folder(self.pretrained, weights=True) or hub.model_folder(self.pretrained, weights=True)
        weights = [file for file in sorted(folder.glob("*.safetensors")) if not file.name.startswith(hub.CARRIED)]
        if weights:
            found[INITIAL_WEIGHTS] = files.digest([files.sampled_digest(epath.Path(file)) for file in weights])
        return found

    def extend_params(self, params: Tree, key: jax.Array) -> Tree:
        flat, names = trees.flatten(params), self.weight_names()
        lora = self._lora([path for path in names.token_tables if path in flat])
        if lora is None and self.quantize is None:
            return params
        if self.frozen_dtype:
            flat |= {path: leaf.astype(self.frozen_dtype) for path, leaf in flat.items() if not self._in_full(path)}
        if lora is not None:
            flat = lora.add_to(flat, names, key)
            if self._lora_dropout and any(is_adapter(path) and is_of_experts(path) for path in flat):
                raise ConfigError(
                    "model.lora_dropout must be 0 to adapt experts. peft loads no such adapter with dropout."
                )
        if self.quantize is not None:
            if self.pretrained is None:
                raise ConfigError("model.quantize needs model.pretrained: it would freeze random weights.")
            flat = quantize(flat, self.quantize, names, is_trained=self._in_full)
        return trees.unflatten(flat)

    def training_params(self, params: Tree, key: jax.Array) -> Tree:
        return with_dropout(params, self._lora_dropout, key) if self._lora_dropout else params

    def is_frozen(self, path: str) -> bool:
        if self.lora_rank is None and peft.read_adapter(self.pretrained) is None:
            return False
        return not (is_trained_adapter(path) or self._in_full(path))

    def is_exact_in(self, path: str, dtype: str) -> bool:
        if self.pretrained is None or self.frozen_dtype or is_adapter(path) or self._in_full(path):
            return False
        names = self.weight_names()
        if hub.dtype_of(self.source_config()) != dtype or names.is_in(path, names.wide):
            return False
        # A config can be wrong about its weights. Weights on the hub are not fetched for this; loading checks them.
        if hub.is_hub_name(self.pretrained):
            return True
        stored = base_model.parameter_tensors(self.pretrained, names)
        return all(tensor.dtype == STORED_AS[dtype] or names.is_in(name, names.wide) for name, tensor in stored.items())

    def export(self, params: Tree, folder: epath.Path, *, dtype: str | None = None) -> None:
        """Writes a folder that transformers loads. With LoRA, the weights are merged and `adapter/` is for peft.

        A tokenizer or processor that is already in the folder stays, and otherwise the source's is copied. If the
        folder has a `generation_config.json`, its end tokens are added to the source's. Quantized weights are
        written with the values that the model computes with.

        Args:
            params: All parameters, including the frozen ones.
            folder: Where to write.
            dtype: The dtype of the weights. The default is the source's, and float32 for a new model.
        """
        flat = without_padding(trees.flatten(params), self.weight_names(), self.padding_rows)
        added = self.added_tokens()
        contents = Contents(
            source=self.pretrained,
            config=self._with_table_size(self.export_config(), added.rows_in_use),
            names=self.weight_names(),
            weights=weights_in(flat),
            adapter=self._adapter_in(flat),
            adapter_dropout=self._lora_dropout,
            grown_tokenizer=added.tokenizer,
        )
        write_model(contents, epath.Path(folder), dtype)

    def keep_for_export(self, folder: epath.Path) -> None:
        if self.pretrained is not None:
            write_stand_in(self.pretrained, self.weight_names(), folder)

    def export_bytes(self, shapes: Tree) -> int:
        return device_bytes(weights_in(trees.flatten(shapes)), self.weight_names())

    def check_export(self, params: Tree, folder: epath.Path) -> float:
        """Opens an export as a new model, and raises unless it holds these weights. Returns the largest rounding."""
        unset: dict[str, Any] = dict.fromkeys([*self.REPLACES["pretrained"], *_LORA_FIELDS, *_LORA_OPTIONS])
        opened = self.clone(pretrained=str(folder), add_tokens=(), **unset)  # It has the head that was trained.
        flat = without_padding(trees.flatten(params), self.weight_names(), self.padding_rows)
        return check_model(weights_in(flat), str(folder), opened.weight_names(), opened.initial_weights())

    def _adapter_in(self, params: Mapping[str, jax.Array]) -> dict[str, Weight]:
        """Picks out the parameters that a peft adapter is made from. There are none without LoRA."""
        if not any(is_adapter(path) for path in params):
            return {}
        return {path: Weight(leaf) for path, leaf in params.items() if is_adapter(path) or self._in_full(path)}

    def _parsed(self, config: Mapping[str, Any]) -> HfConfig:
        try:
            return _parse_config(json.dumps(config))
        except Exception as error:  # transformers validates with exception classes of several libraries.
            raise ModelError(f"The config of {self.pretrained} is not valid: {' '.join(str(error).split())}") from None

    @property
    def _lora_dropout(self) -> float:
        if self.lora_dropout is not None:
            return float(self.lora_dropout)
        adapter = peft.read_adapter(self.pretrained)
        return adapter.dropout if adapter else 0.0

    @property
    def _base_vocab_size(self) -> int:
        return self._parsed(self.source_config()).get_text_config().vocab_size

    def _with_table_size(self, config: dict[str, Any], grown: Callable[[int], int]) -> dict[str, Any]:
        """Returns the contents of a `config.json` with a `vocab_size` that has room for the added tokens."""
        if not self.added_tokens().ids:
            return config
        text = self._parsed(config).get_text_config()
        sizes = {name: grown(getattr(text, name)) for name in _TABLE_SIZES if hasattr(text, name)}
        return hub.with_setting(config, **sizes)

    def _untrained_chat_tokens(self, pipeline: object) -> list[int]:
        """Returns the default of `lora_token_ids`, or nothing if that field is set or has no use.

        It reads the token tables, and so downloads the weights.
        """
        if self.lora_rank is None or self.lora_token_ids is not None or peft.read_adapter(self.pretrained):
            return []
        spec = spec_of(pipeline)
        if not (ends := spec.turn_ends()):
            return []
        tables = base_model.token_tables(self.pretrained, self.weight_names())
        # An instruct model can end its turn. It may have untrained rows too, of tokens that it never has to write.
        if not base_model.untrained(ends[:1], tables):
            return []
        return base_model.untrained(sorted({*ends, *spec.chat_tokens()} - {*self.added_tokens().ids}), tables)

    def _in_full(self, path: str) -> bool:
        """Whether LoRA trains the parameter itself: a head, or one of a continued adapter's `modules_to_save`."""
        names = self.weight_names()
        if names.is_head(path):
            return True
        if (adapter := peft.read_adapter(self.pretrained)) is None:
            return False
        saved = {_any_layer(names, name) for name in peft.saved_in_full(adapter.tensors)}
        return _any_layer(names, names.first_name(path)) in saved

    def _lora(self, tables: Sequence[str]) -> Lora | None:
        """Returns what LoRA trains in a model with these token tables, or None if all weights are trained."""
        if adapter := peft.read_adapter(self.pretrained):
            return self._continued_lora(adapter, tables)
        if self.lora_rank is not None:
            if self.pretrained is None:
                raise ConfigError("model.lora_rank needs model.pretrained: LoRA would freeze random weights.")
            scale = 2.0 if self.lora_alpha is None else self.lora_alpha / self.lora_rank
            ids = self.added_tokens().ids
            return Lora(rank=self.lora_rank, scale=scale, targets=self.lora_targets, token_ids=ids, tables=tables)
        for field in _LORA_FIELDS:
            if getattr(self, field) is not None:
                raise ConfigError(f"model.{field} has no effect without model.lora_rank.")
        for field in _LORA_OPTIONS:
            if getattr(self, field):
                raise ConfigError(f"model.{field} has no effect without model.lora_rank.")
        return None

    def _continued_lora(self, adapter: peft.Adapter, tables: Sequence[str]) -> Lora:
        for field, value in [("lora_rank", adapter.rank), ("lora_alpha", adapter.alpha), ("lora_targets", None)]:
            if getattr(self, field) not in (None, value):
                raise ConfigError(f"model.{field} is decided by the adapter {self.pretrained}. Leave it unset.")
        names = self.weight_names()
        if unloaded := next(filter(names.is_carried, adapter.tensors), None):
            raise ModelError(
                f"The adapter {self.pretrained} has {unloaded}, in a part of its base model that "
                f"{type(self).__name__} doesn't load. Merge it with peft, and train from that model."
            )
        with_rows = {names.canonical(f"{module}.weight") for module in peft.modules_with(ROWS, adapter.tensors)}
        adapted = peft.modules_with(DOWN, adapter.tensors_for(names))
        return Lora(
            rank=adapter.rank,
            scale=adapter.scale,
            targets=sorted({_any_layer(names, module) for module in adapted}),
            whole_names=True,
            token_ids=adapter.token_ids,
            tables=[path for path in tables if names.canonical(names.first_name(path)) in with_rows],
        )


def _any_layer(names: WeightNames, name: str) -> str:
    """Returns a pattern that matches the tensor in every layer, since a stack of layers is trained as a whole."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", names.canonical(name))


@functools.lru_cache(maxsize=32)
def _parse_config(text: str) -> HfConfig:
    import transformers

    def decoded(value: dict[str, Any]) -> Any:
        """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""
        return float(value["__float__"]) if value.keys() == {"__float__"} else value

    settings = json.loads(text, object_hook=decoded)
    if (kind := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers {transformers.__version__} doesn't know models of type {kind!r}, and their configs are read "
            "with it. Install a newer one: pip install --upgrade transformers"
        )
    return transformers.AutoConfig.for_model(**settings)
