"""ViT and DINOv2 with a head for labels. Shapes: B images of H by W pixels, T tokens of D features.

Both read a class token and one token for each patch, with learned positions and norms first. DINOv2 also scales each
branch of a layer, and stretches its positions to any size of image.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.keys import Key
from trainer.errors import ConfigError, ModelError
from trainer.hf.image_processor import load_image_processor
from trainer.hf.weight_names import WeightNames
from trainer.models.encoder.families import EncoderFamily, refuse
from trainer.models.encoder.heads import Classifier
from trainer.models.encoder.stack import EncoderLayer, EncoderShape
from trainer.models.layers import LayerNorm, Linear, activation, parameter, stacked
from trainer.models.layers.basic import Hidden, PatchEmbedding, compute_dtype
from trainer.models.pretrained import HfConfig

_TASK = "ForImageClassification"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Shape(EncoderShape):
    """`max_positions` counts the class token and a square of patches."""

    patch_size: int
    qkv_bias: bool
    scales_branches: bool = False
    branch_dropout: float = 0.0
    """How often a whole branch of a layer is dropped for an image. This is also called stochastic depth."""
    mlp_dropout: float = 0.0


class _Embeddings(nn.Module):
    shape: _Shape

    @nn.compact
    def __call__(self, pixels: jax.Array) -> Hidden:
        shape, side = self.shape, self.shape.patch_size
        class_token = parameter(self, "cls_token", (1, 1, shape.width))
        learned = parameter(self, "position_embeddings", (1, shape.max_positions, shape.width))
        count, rows, columns = len(pixels), pixels.shape[1] // side, pixels.shape[2] // side
        patches = pixels[:, : rows * side, : columns * side].reshape(count, rows, side, columns, side, 3)
        patches = patches.swapaxes(2, 3).reshape(count, -1, side, side, 3).astype(compute_dtype(self, class_token))
        x = PatchEmbedding(shape.width, name="patch_embeddings")(patches)
        x = jnp.concatenate([class_token.astype(x.dtype).repeat(count, 0), x], 1)
        return x + _stretched(learned[0], rows, columns).astype(x.dtype)


def _stretched(positions: jax.Array, rows: int, columns: int) -> jax.Array:
    """Resizes the patches' square of positions, which follows the position of the class token."""
    side = math.isqrt(len(positions) - 1)
    if (rows, columns) == (side, side):
        return positions
    square = positions[1:].reshape(side, side, -1).astype(jnp.float32)
    resized = jnp.einsum("ry,cx,yxd->rcd", _bicubic(side, rows), _bicubic(side, columns), square, precision="highest")
    return jnp.concatenate([positions[:1], resized.reshape(rows * columns, -1)])


def _bicubic(old: int, new: int) -> np.ndarray:
    """The weights `[new, old]` of torch's bicubic resizing. `jax.image.resize` has another kernel, and other edges."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x, a = abs(taps - centres[:, None]), -0.75
    kernel = np.where(x <= 1, (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4))
    return np.einsum("nt,nto->no", kernel, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


class _Layer(EncoderLayer):
    shape: _Shape

    @nn.compact
    def __call__(self, x: Hidden, _: None) -> tuple[Hidden, None]:
        shape = self.shape
        normed = LayerNorm(shape.epsilon, name="attention_norm")(x)
        query, key, value = (
            Linear(shape.width, shape.qkv_bias, name=name)(normed).reshape(*x.shape[:2], shape.heads, -1)
            for name in ("query", "key", "value")
        )
        x += self._branch(self.attend(query, key, value, allowed=None), "attention_scale")

        normed = LayerNorm(shape.epsilon, name="mlp_norm")(x)
        inner = activation(shape.activation)(Linear(shape.mlp_width, name="up")(normed))
        output = self.dropout(shape.mlp_dropout)(Linear(shape.width, name="down")(inner))
        return x + self._branch(output, "mlp_scale"), None

    @nn.nowrap
    def _branch(self, output: Hidden, name: str) -> Hidden:
        if self.shape.scales_branches:
            output *= parameter(self, name, output.shape[-1:], nn.initializers.ones).astype(output.dtype)
        return nn.Dropout(self.shape.branch_dropout, broadcast_dims=(1, 2), deterministic=not self.train)(output)


class _Stack(nn.Module):
    """Turns normalized pixels `[B, H, W, 3]` into hidden states `[B, T, D]`."""

    shape: _Shape
    remat: bool = False

    @nn.compact
    def __call__(self, pixels: jax.Array, train: bool) -> Hidden:
        shape = self.shape
        x = nn.Dropout(shape.dropout, deterministic=not train)(_Embeddings(shape, name="embeddings")(pixels))
        x, _ = stacked(_Layer, shape.depth, remat=self.remat)(shape, train, name="layer")(x, None)
        return LayerNorm(shape.epsilon, name="final_norm")(x)


def _shared(config: HfConfig) -> dict[str, Any]:
    refuse(vars(config), num_channels=3, head_dim=config.hidden_size // config.num_attention_heads)
    for name in ("image_size", "patch_size"):
        if not isinstance(size := getattr(config, name), int):
            raise ModelError(f"The model's config sets {name}={size!r}. Only one number, a square's side, is read.")
    return {
        "max_positions": 1 + (config.image_size // config.patch_size) ** 2,
        "patch_size": config.patch_size,
        "width": config.hidden_size,
        "depth": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "qkv_bias": config.qkv_bias,
        "activation": config.hidden_act,
        "epsilon": config.layer_norm_eps,
        "dropout": config.hidden_dropout_prob,
        "attention_dropout": config.attention_probs_dropout_prob,
        # There is no text, and the head has no dropout.
        **dict.fromkeys(["vocab_size", "token_types", "pooled_dropout", "token_dropout", "span_dropout"], 0),
        "padding_id": None,
    }


def _vit(config: HfConfig) -> _Shape:
    rate = config.hidden_dropout_prob
    return _Shape(
        **_shared(config), mlp_width=config.intermediate_size, attention_output_dropout=rate, mlp_dropout=rate
    )


def _dinov2(config: HfConfig) -> _Shape:
    refuse(vars(config), use_swiglu_ffn=False)
    return _Shape(
        **_shared(config),
        mlp_width=int(config.hidden_size * config.mlp_ratio),
        attention_output_dropout=0.0,
        scales_branches=True,
        branch_dropout=config.drop_path_rate,
    )


_ATTENTION = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "attention_output": "attention.output.dense",
}
_VIT = EncoderFamily(
    class_prefix="ViT",
    base_prefix="vit.",
    shape=_vit,
    stack=_Stack,
    pooler=lambda shape, hidden: hidden[:, 0],
    layers=lambda depth: {"layer": "encoder.layer"},
    in_a_layer={
        **_ATTENTION,
        "attention_norm": "layernorm_before",
        "mlp_norm": "layernorm_after",
        "up": "intermediate.dense",
        "down": "output.dense",
    },
    outside_layers={
        "embeddings.patch_embeddings": "embeddings.patch_embeddings.projection",
        "embeddings": "embeddings",
        "final_norm": "layernorm",
    },
    heads={_TASK: {"classifier": "classifier"}},
    unused=("pooler", "decoder", "embeddings.mask_token"),
)
_DINOV2 = dataclasses.replace(
    _VIT,
    class_prefix="Dinov2",
    base_prefix="dinov2.",
    shape=_dinov2,
    pooler=lambda shape, hidden: jnp.concatenate([hidden[:, 0], hidden[:, 1:].mean(1)], -1),
    in_a_layer={**_ATTENTION, "attention_norm": "norm1", "mlp_norm": "norm2", "up": "mlp.fc1", "down": "mlp.fc2"},
)
_FAMILIES = {"vit": _VIT, "dinov2": _DINOV2}
_BRANCH_SCALES = {"attention_scale$": "layer_scale1.lambda1", "mlp_scale$": "layer_scale2.lambda1"}

# transformers 5 gives its modules other names than their tensors have in its files.
_ATTENTION_MODULES = {
    r"attention\.attention\.(?=query|key|value)(.)\w+": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
}
_MODULES = {
    "vit": {
        **_ATTENTION_MODULES,
        r"encoder\.layer\.": "layers.",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
    },
    "dinov2": _ATTENTION_MODULES,
}


class ImageClassifier(Classifier, kw_only=True):
    """A pretrained ViT or DINOv2 that classifies images, and returns `{"logits": [images, labels]}`.

    It normalizes the pixels as the checkpoint's image processor does. ViT takes the one size that it was trained on,
    and DINOv2 any.

    Attributes:
        image: The key of the images, uint8 `[images, height, width, 3]`.

    Example:
        >>> model = trainer.models.ImageClassifier(pretrained="facebook/dinov2-small", labels=["cat", "dog"])
    """

    image: Key = "batch.image"

    task: ClassVar[str] = _TASK
    peft_task: ClassVar[str | None] = None  # peft has no class for this task.
    head_modules: ClassVar[tuple[str, ...]] = ("classifier",)

    @nn.compact
    def __call__(self, image: jax.Array, train: bool = False) -> dict[str, jax.Array]:
        """Returns the logits of each `image`. Dropout is on if `train` is true."""
        self._check_images(image)
        factor, mean, std = (np.array(values, np.float32) for values in self._normalization())
        hidden = self.family.stack(self.shape, self.remat, name="base")((image * factor - mean) / std, train)
        features = self.family.pooler(self.shape, hidden.astype(jnp.float32))
        return {"logits": Linear(len(self.label_names), name="classifier")(features)}

    @property
    def family(self) -> EncoderFamily:
        return _FAMILIES[self.config.model_type]

    def model_types(self) -> Sequence[str]:
        return list(_FAMILIES)

    def weight_names(self) -> WeightNames:
        names, modules = super().weight_names(), _MODULES[self.config.model_type]
        renames = {**names.renames, **_BRANCH_SCALES}
        return dataclasses.replace(names, renames=renames, old_names=modules, adapter_renames=modules, token_tables=())

    def fingerprints(self) -> Mapping[str, str]:
        return {**super().fingerprints(), "pixel statistics": json.dumps(self._normalization())}

    def export_config(self) -> dict[str, Any]:
        config = super().export_config()
        # Only pretraining uses the mask token, so it is not exported.
        return config | {"use_mask_token": False} if self.config.model_type == "dinov2" else config

    @nn.nowrap
    def _normalization(self) -> tuple[float, Sequence[float], Sequence[float]]:
        """What the processor multiplies the bytes by, then subtracts, and then divides by."""
        processor = load_image_processor(str(self.pretrained))
        factor = processor.rescale_factor if processor.do_rescale else 1.0
        return (factor, processor.image_mean, processor.image_std) if processor.do_normalize else (factor, [0], [1])

    @nn.nowrap
    def _check_images(self, image: jax.Array) -> None:
        if image.dtype != jnp.uint8 or image.ndim != 4 or image.shape[-1] != 3:
            raise ConfigError(
                "ImageClassifier normalizes the pixels itself, so they must be uint8 [images, height, width, 3], and "
                f"not {image.dtype} {list(image.shape)}."
            )
        (height, width), side, patch = image.shape[1:3], self.config.image_size, self.config.patch_size
        if self.config.model_type == "vit" and (height, width) != (side, side):
            raise ConfigError(
                f"{self.pretrained} takes only images of {side} by {side} pixels, not {width} by {height}."
            )
        if min(height, width) < patch:
            raise ConfigError(f"images of {width} by {height} pixels are smaller than a patch of {self.pretrained}.")
