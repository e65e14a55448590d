"""The decoder families: each translates its transformers config into the settings of one shared decoder."""

import dataclasses
from collections.abc import Mapping, Sequence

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
    text_module: str = "language_model"
    old_names: Mapping[str, str] = dataclasses.field(default_factory=lambda: _WITHOUT_PREFIX)
    ties_by_class: bool = False
    """Whether the outer config's class decides if the head is tied, even where the file doesn't say."""

    def around(self, text: Family) -> Family:
        """Returns the text model's family, with the names that its classes and tensors have in this checkpoint."""
        names = dataclasses.replace(
            text.names,
            renames={**text.names.renames, r"^model\.": f"model.{self.text_module}."},
            old_names={**self.old_names, **text.names.old_names},
            carried=(*text.names.carried, *self.carried),
            keeps_spelling=True,
        )
        language_model = f"{self.class_prefix}ForConditionalGeneration"
        classifier = f"{self.class_prefix}ForSequenceClassification" if self.has_classifier else None
        return dataclasses.replace(text, language_model=language_model, classifier=classifier, names=names)


def placeholder_ids(config: HfConfig, names: Sequence[str] = _PLACEHOLDERS) -> list[int]:
    """Returns the tokens that stand for an image, a video or a sound."""
    return [token for name in names if (token := getattr(config, name, None)) is not None]


MULTIMODAL = {
    "gemma3": Multimodal(
        "Gemma3",
        ("vision_tower", "vision_tower.head", "multi_modal_projector"),  # Gemma 3 never runs SigLIP's pooling head.
        has_classifier=True,
        old_names={**_WITHOUT_PREFIX, r"vision_tower\.vision_model": "vision_tower"},
    ),
    "gemma4": Multimodal("Gemma4", ("vision_tower", "embed_vision", "audio_tower", "embed_audio")),
    "gemma4_unified": Multimodal("Gemma4Unified", ("vision_embedder", "embed_vision", "embed_audio")),
    "idefics3": Multimodal(
        "Idefics3",
        ("vision_model", "connector"),
        text_module="text_model",
        old_names={r"^(model\.)?text_model\.": "model."},
        ties_by_class=True,
    ),
    "mistral3": Multimodal("Mistral3", ("vision_tower", "multi_modal_projector")),
    "qwen2_5_vl": Multimodal("Qwen2_5_VL", ("visual",), ties_by_class=True),
    "qwen3_5": Multimodal("Qwen3_5", ("visual",), has_classifier=True),
    "qwen3_5_moe": Multimodal("Qwen3_5Moe", ("visual",)),
    "qwen3_vl": Multimodal("Qwen3VL", ("visual",), ties_by_class=True),
    "qwen3_vl_moe": Multimodal("Qwen3VLMoe", ("visual",), ties_by_class=True),
}


def family_of(config: HfConfig) -> Family:
    """Returns the family of a transformers config, or of the text model in a multimodal one."""
    if multimodal := MULTIMODAL.get(config.model_type):
        return multimodal.around(family_of(config.text_config))
    if (family := {**FAMILIES, **qwen.TEXT_OF_MULTIMODAL}.get(config.model_type)) is None:
        raise ModelError(
            f"Decoders of type {config.model_type!r} are not implemented. These are: {', '.join(FAMILIES)}."
        )
    return family


def architecture_of(config: HfConfig) -> Architecture:
    """Reads a transformers config, and refuses one that describes anything we would compute differently."""
    return family_of(config).architecture(config)
