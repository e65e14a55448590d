"""The decoder families: each translates its transformers config into the settings of one shared decoder."""

import dataclasses
from collections.abc import Mapping

from trainer.errors import ModelError
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.families import gemma, gpt, llama, qwen
from trainer.models.decoder.families.base import Family
from trainer.models.pretrained import HfConfig

FAMILIES: Mapping[str, Family] = llama.FAMILIES | qwen.FAMILIES | gemma.FAMILIES | gpt.FAMILIES


# The prefix of the text model is `model.language_model.` or, in older checkpoints, `language_model.model.`.
_WITHOUT_PREFIX = {r"^language_model\.lm_head\.": "lm_head.", r"^(model\.)?language_model\.(model\.)?": "model."}
_PLACEHOLDERS = ("boi_token_id", "image_token_id", "video_token_id", "audio_token_id")


@dataclasses.dataclass(frozen=True)
class Multimodal:
    """One `model_type` with another family's model under `text_config`, and weights that a decoder leaves alone."""

    class_prefix: str
    """The start of the names of transformers' classes."""
    carried: tuple[str, ...]
    """The modules other than the text model, which an export copies."""
    has_classifier: bool = False

    def around(self, text: Family) -> Family:
        """Returns the text model's family, with the names that its classes and tensors have in this checkpoint."""
        names = dataclasses.replace(
            text.names,
            renames={**text.names.renames, r"^model\.": "model.language_model."},
            old_names={**_WITHOUT_PREFIX, **text.names.old_names},
            carried=(*text.names.carried, *self.carried),
            keeps_spelling=True,
        )
        language_model = f"{self.class_prefix}ForConditionalGeneration"
        classifier = f"{self.class_prefix}ForSequenceClassification" if self.has_classifier else None
        return dataclasses.replace(text, language_model=language_model, classifier=classifier, names=names)


def placeholder_ids(config: HfConfig) -> list[int]:
    """Returns the tokens that stand for an image, a video or a sound."""
    return [token for name in _PLACEHOLDERS if (token := getattr(config, name, None)) is not None]


MULTIMODAL = {
    "gemma3": Multimodal("Gemma3", ("vision_tower", "multi_modal_projector"), has_classifier=True),
    "gemma4": Multimodal("Gemma4", ("vision_tower", "embed_vision", "audio_tower", "embed_audio")),
    "gemma4_unified": Multimodal("Gemma4Unified", ("vision_embedder", "embed_vision", "embed_audio")),
    "mistral3": Multimodal("Mistral3", ("vision_tower", "multi_modal_projector")),
    "qwen3_5": Multimodal("Qwen3_5", ("visual",), has_classifier=True),
    "qwen3_5_moe": Multimodal("Qwen3_5Moe", ("visual",)),
}


def family_of(config: HfConfig) -> Family:
    """Returns the family of a transformers config, or of the text model in a multimodal one."""
    if multimodal := MULTIMODAL.get(config.model_type):
        return multimodal.around(family_of(config.text_config))
    if (family := FAMILIES.get(config.model_type)) is None:
        raise ModelError(
            f"Decoders of type {config.model_type!r} are not implemented. These are: {', '.join(FAMILIES)}."
        )
    return family


def architecture_of(config: HfConfig) -> Architecture:
    """Reads a transformers config, and refuses one that describes anything we would compute differently."""
    return family_of(config).architecture(config)
