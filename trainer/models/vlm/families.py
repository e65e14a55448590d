"""The vision-language families. Each puts an image encoder and a connector before one of the decoders.

The parameters of all of them lie under `vision_model`, `connector`, `text_model` and `lm_head`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn

from trainer.errors import ModelError
from trainer.models.decoder.architecture import Architecture, Kind
from trainer.models.pretrained import HfConfig
from trainer.models.vlm import gemma4, qwen, siglip
from trainer.models.vlm.patches import Encoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionFamily:
    """One `model_type` whose config has a `vision_config` and a `text_config`."""

    encoder: Callable[..., Encoder]
    connector: Callable[[HfConfig], nn.Module]
    """It maps the encoder's output to a list: the decoder's input, and what is added after each of its first layers."""
    token_size: Callable[[HfConfig], int]
    """The side of the square of pixels that becomes one token."""
    pixel_defaults: Mapping[str, Any]
    """How transformers normalizes pixels if the checkpoint's processor doesn't say."""
    renames: Mapping[str, str]
    """From the paths of the encoder and the connector to the names of transformers' modules."""
    modules: Sequence[str]
    """Those modules."""
    decoder: Callable[[HfConfig, Architecture], Architecture] = lambda config, text: text
    """Changes the text model's architecture as images need it."""


def _gemma3_token_size(config: HfConfig) -> int:
    vision, tokens = config.vision_config, config.mm_tokens_per_image
    patches, side = vision.image_size // vision.patch_size, math.isqrt(tokens)
    if vision.model_type != "siglip_vision_model":
        raise ModelError(f"The model's image encoder is of type {vision.model_type!r}, which is not implemented.")
    if tokens < 1 or side**2 != tokens or patches % side:
        raise ModelError(
            f"The model's config sets mm_tokens_per_image={tokens}, which doesn't divide {patches} by {patches} "
            "patches into equal squares."
        )
    return vision.image_size // side


def _gemma4_decoder(config: HfConfig, text: Architecture) -> Architecture:
    """In some models, the tokens of an image see one another in the sliding layers."""
    if config.text_config.use_bidirectional_attention != "vision":
        return text
    kinds = [kind.changed(two_way_images=True) if kind.name.startswith("local") else kind for kind in text.kinds]
    return dataclasses.replace(text, kinds=tuple(kinds))


def _qwen_decoder(config: HfConfig, text: Architecture) -> Architecture:
    """The layers after which features are added are kinds of their own, so that the others have no such input."""
    if not (count := len(qwen.deep_layers(config.vision_config))):
        return text
    if count > text.depth or max(config.vision_config.deepstack_visual_indexes) >= config.vision_config.depth:
        raise ModelError("The model's config has more deepstack_visual_indexes than it has layers for.")
    kinds = text.kinds or (Kind.of("plain"),) * text.depth
    first = [kind.changed(f"first_{kind.name}", adds_features=True) for kind in kinds[:count]]
    return dataclasses.replace(text, kinds=(*first, *kinds[count:]))


_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_SIGLIP = {
    r"^vision_model\.(\w+_embedding)": r"vision_model.embeddings.\1",
    r"^vision_model\.layers": "vision_model.encoder.layers",
    r"^(vision_model\..*)\.(fc[12])\.": r"\1.mlp.\2.",
}
_GATED_MLP = {r"^(vision_model\.layers\.\d+)\.(gate|up|down)_proj": r"\1.mlp.\2_proj"}
_QWEN_MODULES = {
    r"^vision_model\.layers": "model.visual.blocks",
    r"^vision_model\.patch_embed": "model.visual.patch_embed.proj",
    r"^(vision_model|connector)": "model.visual",
}
_QWEN3 = VisionFamily(
    encoder=qwen.Qwen3Encoder,
    connector=qwen.Mergers,
    token_size=lambda config: config.vision_config.patch_size * config.vision_config.spatial_merge_size,
    pixel_defaults={
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
    renames={
        r"^(vision_model\..*)\.(fc[12])\.": r"\1.mlp.linear_\2.",
        r"^(connector\..*)\.(fc[12])\.": r"\1.linear_\2.",
        r"^connector\.deep_merger_": "connector.deepstack_merger_list.",
        **_QWEN_MODULES,
    },
    modules=["visual"],
    decoder=_qwen_decoder,
)

VISION_FAMILIES = {
    "gemma3": VisionFamily(
        encoder=functools.partial(siglip.Siglip, pools=True),
        connector=siglip.Gemma3Connector,
        token_size=_gemma3_token_size,
        pixel_defaults=_HALVES,
        renames={**_SIGLIP, "^vision_model": "model.vision_tower", "^connector": "model.multi_modal_projector"},
        modules=["vision_tower", "multi_modal_projector"],
        decoder=lambda config, text: dataclasses.replace(text, two_way_images=True),
    ),
    "gemma4": VisionFamily(
        encoder=gemma4.Gemma4Encoder,
        connector=gemma4.Gemma4Connector,
        token_size=lambda config: config.vision_config.patch_size * config.vision_config.pooling_kernel_size,
        pixel_defaults={"do_normalize": False, "image_mean": 0.0, "image_std": 1.0},
        renames={
            **_GATED_MLP,
            r"^vision_model\.layers": "vision_model.encoder.layers",
            r"^vision_model\.(input_proj|position_)": r"vision_model.patch_embedder.\1",
            "^vision_model": "model.vision_tower",
            "^connector": "model.embed_vision",
        },
        modules=["vision_tower", "embed_vision"],
        decoder=_gemma4_decoder,
    ),
    "idefics3": VisionFamily(
        encoder=siglip.Siglip,
        connector=siglip.Idefics3Connector,
        token_size=lambda config: config.vision_config.patch_size * config.scale_factor,
        pixel_defaults=_HALVES,
        renames={**_SIGLIP, "^vision_model": "model.vision_model", "^connector": "model.connector.modality_projection"},
        modules=["vision_model", "connector"],
    ),
    "qwen2_5_vl": dataclasses.replace(
        _QWEN3,
        encoder=qwen.WindowedEncoder,
        renames={
            **_GATED_MLP,
            r"^connector\.merger\.norm": "connector.merger.ln_q",
            r"^connector\.merger\.fc1": "connector.merger.mlp.0",
            r"^connector\.merger\.fc2": "connector.merger.mlp.2",
            **_QWEN_MODULES,
        },
    ),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"], _QWEN3),
}
