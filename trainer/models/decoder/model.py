"""Decoder-only language models, pretrained or from scratch."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
from flax import struct

from trainer import losses
from trainer.core.marks import MayChange
from trainer.errors import ConfigError, DataError, ModelError, suggest
from trainer.hf.weight_names import WeightNames
from trainer.losses.base import Loss
from trainer.models.decoder import costs
from trainer.models.decoder.cache import Caches, empty_cache
from trainer.models.decoder.families import (
    FAMILIES,
    MULTIMODAL,
    Architecture,
    Family,
    architecture_of,
    family_of,
    placeholder_ids,
)
from trainer.models.decoder.feed_forward import experts_kernel
from trainer.models.decoder.layer import attention_kernel
from trainer.models.decoder.stack import SHARDING_RULES, DecoderStack, StackOutput
from trainer.models.generating import TextGenerator
from trainer.models.kernels import choice
from trainer.models.layers.basic import Embed, Hidden, ShardingRule
from trainer.models.layers.vocabulary import LazyLogits
from trainer.models.pretrained import Pretrained
from trainer.sampling.prompt import TokenPrompt
from trainer.system import placement
from trainer.tokens.batch import TokenBatch, plain_batch
from trainer.tokens.scores import TokenScores
from trainer.tokens.spec import TokenSpec, is_seq2seq

_NEW_MODEL_SIZES = {"vocab_size": 384, "width": 128, "depth": 4, "heads": 4, "top_k": 2}
_SIZE_FIELDS = (*_NEW_MODEL_SIZES, "key_heads", "mlp_width", "num_experts")


class DecoderOutput(struct.PyTreeNode):
    """What a language model returns for R rows of W tokens. It has no logits, which would be too large to keep.

    Attributes:
        scores: Each label's `log_prob`, `logsumexp`, `mean_logit` and `argmax`, all `[R, W]`.
        router_logits: `[layers, R, W, experts]`, if the model has experts.
        lazy_logits: What a loss needs to compute the logits a few positions at a time.
        encoded_images: What a frozen image encoder gave, which the reference then needn't compute.
    """

    scores: TokenScores
    router_logits: jax.Array | None = None
    lazy_logits: LazyLogits | None = None
    encoded_images: jax.Array | None = None


class DecoderBase(Pretrained, kw_only=True):
    """A decoder of any family, without a head.

    Attributes:
        remat: True recomputes each layer in the backward pass, and False keeps the results of its matrix products. By
            default, as many of those are kept as memory allows.
        offload: Whether each layer's input waits for the backward pass in the host's memory. By default it does only if
            the step would not fit otherwise.
        stretch: The MLP takes so many tokens of a row at a time. By default it takes the whole row if that fits.
        unroll: How many layers are compiled as one loop body. Compilation time grows with it.
        attention: The kernel: `"triton"`, `"cudnn"`, `"splash"`, `"blocks"` or `"plain"`. The default is the best one
            for the device.
        aux_loss_scale: With experts, the load-balancing loss has this weight times the config's `router_aux_loss_coef`.
    """

    reads_images: ClassVar[bool] = False

    remat: MayChange[bool | None] = None
    offload: MayChange[bool | None] = None
    stretch: MayChange[int | None] = None
    unroll: MayChange[int] = 1
    attention: MayChange[str | None] = None
    aux_loss_scale: float = 1.0

    def __post_init__(self) -> None:
        for name in ("unroll", "stretch"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ConfigError(f"model.{name} must be at least 1, not {value}.")
        if self.attention not in (None, *choice.ATTENTION):
            raise ConfigError(f"model.attention is {self.attention!r}. {suggest(self.attention, choice.ATTENTION)}")
        super().__post_init__()

    @property
    def family(self) -> Family:
        """How this kind of decoder reads its config and names its tensors."""
        return family_of(self.config)

    @property
    def architecture(self) -> Architecture:
        """The sizes and settings that decide what the decoder computes."""
        return dataclasses.replace(architecture_of(self.config.get_text_config()), tied_embeddings=self._is_tied())

    def check_length(self, length: int) -> None:
        """Raises a `ModelError` if the model has too few positions for a sequence of this length."""
        if (limit := self.architecture.max_positions) is not None and length > limit:
            raise ModelError(f"{self.pretrained} has only {limit} positions, too few for {length} tokens.")

    def for_pipeline(self, pipeline: object) -> Self:
        if is_seq2seq(pipeline):
            raise ConfigError(
                f"{type(pipeline).__name__} makes batches for an encoder-decoder, such as trainer.models.T5. For a "
                f"{type(self).__name__}, use the config sft or dpo."
            )
        return super().for_pipeline(pipeline)

    def check_tokens(self, spec: TokenSpec) -> None:
        spec.check_positions(self.architecture.max_positions, self.pretrained)
        is_its_tokenizer = self.pretrained is not None and spec.tokenizer == self.pretrained
        if spec.vocab_size > (size := self.architecture.vocab_size) and not is_its_tokenizer:
            raise ConfigError(f"The tokenizer has {spec.vocab_size} tokens, but the model's vocab_size is {size}.")
        super().check_tokens(spec)
        if (placeholders := self._placeholders()) and spec.pixels_per_token is not None and not self.reads_images:
            raise ConfigError(
                f"The pipeline reads images, but {type(self).__name__} reads only the text model of {self.pretrained}. "
                "Use trainer.models.VisionLanguageModel."
            )
        if placeholders and (token := spec.find_token(placeholders)):
            raise self._unfilled(repr(token))

    def check_microbatch(self, microbatch: TokenBatch) -> None:
        super().check_microbatch(microbatch)
        self._refuse_placeholders(microbatch.get("input_ids", ()))

    def model_types(self) -> Sequence[str]:
        return [*FAMILIES, *MULTIMODAL]

    def own_losses(self) -> Mapping[str, Loss]:
        if (mixture := self.architecture.mixture) is None or mixture.balancing is None:
            return {}
        weight = self.aux_loss_scale * mixture.balancing
        return {"load_balancing": losses.LoadBalancing(top_k=mixture.top_k, weight=weight)}

    def sharding_rules(self) -> Sequence[ShardingRule]:
        return SHARDING_RULES

    def length_switches(self) -> Sequence[int]:
        return self.architecture.length_switches

    def has_independent_rows(self) -> bool:
        return True

    def describe_choices(self, microbatch: TokenBatch, dtype: str) -> Sequence[str]:
        arch, shape = self.architecture, microbatch["segment_ids"].shape
        tokens = math.prod(shape) // math.prod(map(placement.size_of, placement.current().token_axes(shape)))
        kernels = dict.fromkeys(kernel for kind in arch.by_kind().values() for kernel in self._kernels(kind, dtype))
        wishes = costs.Wishes(remat=self.remat, offload=self.offload, stretch=self.stretch)
        return [*kernels, *costs.describe(arch, costs.savings(arch, wishes, tokens, dtype, shape[1]))]

    @nn.nowrap
    def _stack(self, name: str | None = None) -> DecoderStack:
        return DecoderStack(
            self.architecture, self.remat, self.unroll, self.attention, self.offload, self.stretch, name=name
        )

    def _kernels(self, arch: Architecture, dtype: str) -> list[str]:
        """Names the kernels that one kind of layer uses."""
        kernels = [] if arch.mixer else [f"{attention_kernel(arch, self.attention, dtype)} attention"]
        if arch.experts:
            kernels.append(f"{experts_kernel(arch.experts, arch.width, dtype)} grouped product")
        return kernels

    def weight_names(self) -> WeightNames:
        names, arch = self.family.names, self.architecture
        # A checkpoint may hold projections for layers that use another's keys and values.
        reusing = [n for name, kind in arch.by_kind().items() if kind.keys_from for n in arch.layer_numbers[name]]
        carried = (*names.carried, *(f"layers.{number}.self_attn.[kv]_*" for number in sorted(reusing)))
        fused = names.fused
        if self.family.turns_experts and arch.mixture:
            shapes = [(2 * arch.mixture.width, arch.width), (arch.width, arch.mixture.width)]
            fused = [each.turned(shape) for each, shape in zip(fused, shapes, strict=True)]
        return dataclasses.replace(names, kinds=arch.layer_numbers, carried=carried, fused=fused)

    def is_frozen(self, path: str) -> bool:
        return path.endswith(".layer_scalar") or super().is_frozen(path)  # In transformers it is a buffer.

    def _is_tied(self) -> bool:
        """The head of a multimodal model is outside its text model, so the outer config decides if it says anything."""
        if self.config.model_type in MULTIMODAL and MULTIMODAL[self.config.model_type].ties_by_class:
            return bool(self.config.tie_word_embeddings)
        return bool(self.source_config().get("tie_word_embeddings", self.config.get_text_config().tie_word_embeddings))

    def _placeholders(self) -> list[int]:
        """The tokens that stand for inputs which this model doesn't read, such as images."""
        return placeholder_ids(self.config) if self.config.model_type in MULTIMODAL else []

    def _refuse_placeholders(self, ids: Sequence[int] | jax.Array) -> None:
        for token in self._placeholders():
            if token in ids:
                raise self._unfilled(f"the id {token}")

    def _unfilled(self, token: str) -> DataError:
        return DataError(
            f"The data holds {token}, which stands for an image, a video or a sound, but {type(self).__name__} "
            f"reads only the {'text and images' if self.reads_images else 'text model'} of {self.pretrained}. Drop "
            "such rows with a filter in `transforms`. If the token is typed in a message, set "
            "special_tokens_as_text=True."
        )


class LanguageModel(DecoderBase, TextGenerator, kw_only=True):
    """A decoder that predicts tokens."""

    def empty_cache(self, rows: int, places: int, dtype: str) -> Caches:
        """Returns the cache that `cached_logits` takes, for `rows` sequences of up to `places` tokens."""
        return empty_cache(self.architecture, rows, places, dtype)

    def check_prompts(self, prompts: Sequence[TokenPrompt], max_new_tokens: int) -> None:
        self.check_length(max(map(len, prompts), default=1) + max_new_tokens - 1)
        switch = min(self.length_switches(), default=None)
        for number, prompt in enumerate(prompts, 1):
            # The keys in the cache would have been rotated by other frequencies than the later queries.
            if switch and len(prompt) - 1 <= switch < len(prompt) - 1 + max_new_tokens:
                raise DataError(
                    f"Prompt {number} has {len(prompt)} tokens, and max_new_tokens={max_new_tokens} would take it "
                    f"past the {switch} at which rope_type='longrope' changes its frequencies. Sampling across that "
                    "length is not implemented."
                )
            self.check_prompt(prompt)
        super().check_prompts(prompts, max_new_tokens)

    def check_prompt(self, prompt: TokenPrompt) -> None:
        """Raises a `DataError` if a token of the prompt stands for an input that the model would not get."""
        self._refuse_placeholders(prompt.ids)

    def weight_names(self) -> WeightNames:
        names = super().weight_names()
        tied = {"lm_head.weight": names.name("model.embed_tokens.embedding", ())}
        return dataclasses.replace(names, tied=tied if self._is_tied() else {}, peft_task="CAUSAL_LM")

    def output_table(self) -> jax.Array:
        """Returns the table `[vocabulary, D]` that turns hidden states into logits."""
        raise NotImplementedError

    def _logits(self, hidden: Hidden) -> LazyLogits:
        arch = self.architecture
        return LazyLogits(hidden * arch.logit_scale, self.output_table(), arch.logit_cap, self.padding_rows)

    def _next_logits(self, output: StackOutput) -> tuple[jax.Array, Caches]:
        assert output.cache is not None
        return self._logits(output.hidden[:, -1]).compute(), output.cache


class Decoder(LanguageModel, kw_only=True):
    """A decoder-only language model.

    Without `pretrained` it is a new Llama, or with `num_experts` a new Mixtral, and the fields below give its size.
    Beside `pretrained` they are refused, and a flag that sets `pretrained` drops the sizes that the config gave.

    The layers run as one loop, so the compiled program doesn't grow with depth. As in transformers, looking up the
    config's `pad_token_id` gives that embedding no gradient. Experts drop no token: each expert's tokens are padded to
    whole tiles, which on long rows adds about a quarter to the matrix work. An expert with no token is not run. If they
    are quantized, the sampler dequantizes as many as its tokens can choose, which in a large round is all of them.

    Attributes:
        vocab_size: The number of tokens. The default, 384, suits the byte tokenizer.
        width: The size of the hidden states. The default is 128.
        depth: The number of layers. The default is 4.
        heads: The number of attention heads. The default is 4.
        key_heads: The number of key and value heads. By default it equals `heads`.
        mlp_width: The inner size of each MLP. By default it is three times `width`.
        num_experts: The number of experts in each layer, or None for one plain MLP.
        top_k: The number of experts that each token goes to. The default is 2.

    Example:
        >>> model = trainer.models.Decoder(pretrained="HuggingFaceTB/SmolLM2-135M", lora_rank=16, add_tokens=["<sql>"])
        >>> small = trainer.models.Decoder(width=64, depth=2)
        >>> small.source_config()["intermediate_size"]
        192
    """

    takes_trees = True

    REPLACES: ClassVar[Mapping[str, Sequence[str]]] = {"pretrained": _SIZE_FIELDS}

    vocab_size: int | None = None
    width: int | None = None
    depth: int | None = None
    heads: int | None = None
    key_heads: int | None = None
    mlp_width: int | None = None
    num_experts: int | None = None
    top_k: int | None = None

    def setup(self) -> None:
        """Creates the submodules."""
        arch = self.architecture
        self.model = self._stack()
        self.lm_head = None if arch.tied_embeddings else Embed(arch.vocab_size, arch.width)
        if self.pretrained and self.is_initializing():
            # The head is loaded and exported even if a wrapping module reads only the hidden states.
            self.output_table()

    def __call__(self, batch: TokenBatch, train: bool = False) -> DecoderOutput:
        """Scores the labels of a packed batch in the causal layout. Only adapters have dropout."""
        output = self.model(batch)
        logits = self._logits(output.hidden)
        return DecoderOutput(logits.score(batch), output.router_logits, logits)

    def logits(self, input_ids: jax.Array, attention_mask: jax.Array | None = None) -> jax.Array:
        """Computes the logits at every position, for one sequence in each row.

        Args:
            input_ids: The tokens, `[R, W]`.
            attention_mask: `[R, W]`, with 0 for padding. Positions count only the other tokens.

        Returns:
            Float32 logits, `[R, W, vocabulary]`.
        """
        self.check_length(input_ids.shape[1])
        return self._logits(self.model(plain_batch(input_ids, attention_mask)).hidden).compute()

    def cached_logits(self, batch: TokenBatch, cache: Caches, slot: jax.Array | int | None) -> tuple[jax.Array, Caches]:
        """One step of sampling: stores the tokens in the cache, and computes the logits after the last of them.

        Args:
            batch: The next tokens of each of the R rows. Padding leaves the cache as it is.
            cache: The keys and values so far, from `empty_cache`. It sets the precision.
            slot: Where in the cache the first token goes: one number, or one for each row. With None, the prompts are
                packed, and the one with segment id `i` goes to row `i - 1`.

        Returns:
            Float32 logits `[R, vocabulary]`, and the cache with the new tokens.
        """
        return self._next_logits(self.model(batch, cache=cache, slot=slot))

    def training_flops(self, microbatch: TokenBatch) -> float:
        trains_weights = not self.is_frozen("model.norm.weight")
        return costs.training_flops(self.architecture, microbatch, trains_weights=trains_weights)

    def output_table(self) -> jax.Array:
        return (self.lm_head or self.model.embed_tokens).weight

    def export_config(self) -> dict[str, Any]:
        return self.source_config() | {"architectures": [self.family.language_model]}

    def source_config(self) -> dict[str, Any]:
        if self.pretrained is not None:
            return super().source_config()
        given = {name: value for name in _SIZE_FIELDS if (value := getattr(self, name)) is not None}
        size = _NEW_MODEL_SIZES | given
        size.setdefault("key_heads", size["heads"])
        size.setdefault("mlp_width", 3 * size["width"])
        _check_size(size)
        config = {
            "model_type": "llama",
            "vocab_size": size["vocab_size"],
            "hidden_size": size["width"],
            "intermediate_size": size["mlp_width"],
            "num_hidden_layers": size["depth"],
            "num_attention_heads": size["heads"],
            "num_key_value_heads": size["key_heads"],
            "rms_norm_eps": 1e-5,
            "rope_theta": 10_000.0,
            "tie_word_embeddings": False,
            "bos_token_id": None,
            "eos_token_id": None,
        }
        if self.num_experts is None:
            return config
        experts = {"num_local_experts": self.num_experts, "num_experts_per_tok": size["top_k"]}
        return config | experts | {"model_type": "mixtral", "router_aux_loss_coef": 0.01}


def _check_size(size: Mapping[str, int]) -> None:
    for name, value in size.items():
        if value < 1:
            raise ConfigError(f"model.{name} must be at least 1, not {value}.")
    if size["width"] % (2 * size["heads"]):
        raise ConfigError(f"model.width={size['width']} must be an even multiple of model.heads={size['heads']}.")
    if size["heads"] % size["key_heads"]:
        raise ConfigError(f"model.heads={size['heads']} must be a multiple of model.key_heads={size['key_heads']}.")
    if size["top_k"] > size.get("num_experts", math.inf):
        raise ConfigError(f"model.top_k={size['top_k']} is more than model.num_experts={size['num_experts']}.")


def as_language_model(model: object) -> LanguageModel:
    if not isinstance(model, LanguageModel):
        raise ConfigError(f"this needs a Decoder or a VisionLanguageModel, and the model is a {type(model).__name__}.")
    return model
