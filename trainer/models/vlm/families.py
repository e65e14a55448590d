"""The vision-language families. Each puts its own connector between a SigLIP encoder and a decoder.

The parameters of all of them lie under `vision_model`, `connector`, `text_model` and `lm_head`.
"""

import dataclasses
import math
from collections.abc import Callable

from trainer.errors import ModelError
from trainer.hf.weight_names import WeightNames
from trainer.models.pretrained import HfConfig
from trainer.models.vlm.siglip import Connector, PoolingConnector

_SIGLIP = {
    r"^vision_model\.(\w+_embedding)": r"vision_model.embeddings.\1",
    r"^vision_model\.layers": "vision_model.encoder.layers",
    r"\.(fc[12])\.": r".mlp.\1.",
}
_UNDER_MODEL = {r"^(?!lm_head)": "model."}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionFamily:
    """One `model_type` whose config has a `vision_config` and a `text_config`."""

    text_type: str
    """The `model_type` of its decoder."""
    connector: Callable[[HfConfig], Connector | PoolingConnector]
    """Makes the connector from the transformers config."""
    names: WeightNames
    scales_positions: bool = False
    """Whether the encoder takes tiles of any size."""
    two_way_images: bool = False
    """Whether the tokens of an image attend to one another in both directions."""


def _pooling_connector(config: HfConfig) -> PoolingConnector:
    vision, tokens = config.vision_config, config.mm_tokens_per_image
    patches, side = vision.image_size // vision.patch_size, math.isqrt(tokens)
    if vision.model_type != "siglip_vision_model":
        raise ModelError(f"The model's image encoder is of type {vision.model_type!r}, which is not implemented.")
    if tokens < 1 or side**2 != tokens or patches % side:
        raise ModelError(
            f"The model's config sets mm_tokens_per_image={tokens}, which doesn't divide {patches} by {patches} "
            "patches into equal squares."
        )
    return PoolingConnector(patches // side, config.text_config.hidden_size, vision.layer_norm_eps, parent=None)


VISION_FAMILIES = {
    "gemma3": VisionFamily(
        text_type="gemma3_text",
        connector=_pooling_connector,
        names=WeightNames(
            renames={
                **_SIGLIP,
                "^vision_model": "vision_tower",
                "^connector": "multi_modal_projector",
                "^text_model": "language_model",
                **_UNDER_MODEL,
            },
            old_names={
                r"^language_model\.lm_head": "lm_head",
                r"^language_model\.model": "language_model",
                r"vision_tower\.vision_model": "vision_tower",
            },
            carried=["vision_tower.head"],  # SigLIP's pooling head, which Gemma 3 never runs.
            keeps_spelling=True,
        ),
        two_way_images=True,
    ),
    "idefics3": VisionFamily(
        text_type="llama",
        connector=lambda config: Connector(config.scale_factor, config.text_config.hidden_size, parent=None),
        names=WeightNames(renames={**_SIGLIP, "^connector": "connector.modality_projection", **_UNDER_MODEL}),
        scales_positions=True,
    ),
}
