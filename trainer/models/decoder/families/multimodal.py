"""Multimodal checkpoints. Each holds the text model of another family, beside weights that a decoder leaves alone."""

import dataclasses

from trainer.models.decoder.families.base import Family
from trainer.models.pretrained import HfConfig

# The prefix of the text model is `model.language_model.` or, in older checkpoints, `language_model.model.`.
_WITHOUT_PREFIX = {r"^language_model\.lm_head\.": "lm_head.", r"^(model\.)?language_model\.(model\.)?": "model."}
_PLACEHOLDERS = ("boi_token_id", "image_token_id", "video_token_id", "audio_token_id")


@dataclasses.dataclass(frozen=True)
class Multimodal:
    """One `model_type` whose config has its text model's under `text_config`."""

    language_model: str
    """The transformers class with the language-model head."""
    classifier: str | None
    """The transformers class with a head for whole sequences, if it has one."""
    carried: tuple[str, ...]
    """The modules other than the text model, which an export copies."""

    def around(self, text: Family) -> Family:
        """Returns the text model's family, with the names that its classes and tensors have in this checkpoint."""
        names = dataclasses.replace(
            text.names,
            renames={**text.names.renames, r"^model\.": "model.language_model."},
            old_names={**_WITHOUT_PREFIX, **text.names.old_names},
            carried=(*text.names.carried, *self.carried),
            keeps_spelling=True,
        )
        return dataclasses.replace(text, language_model=self.language_model, classifier=self.classifier, names=names)


def placeholder_ids(config: HfConfig) -> list[int]:
    """Returns the tokens that stand for an image, a video or a sound."""
    return [token for name in _PLACEHOLDERS if (token := getattr(config, name, None)) is not None]


def _named(prefix: str, *carried: str, has_classifier: bool = False) -> Multimodal:
    classifier = f"{prefix}ForSequenceClassification" if has_classifier else None
    return Multimodal(f"{prefix}ForConditionalGeneration", classifier, carried)


MULTIMODAL = {
    "gemma3": _named("Gemma3", "vision_tower", "multi_modal_projector", has_classifier=True),
    "gemma4": _named("Gemma4", "vision_tower", "embed_vision", "audio_tower", "embed_audio"),
    "gemma4_unified": _named("Gemma4Unified", "vision_embedder", "embed_vision", "embed_audio"),
    "mistral3": _named("Mistral3", "vision_tower", "multi_modal_projector"),
    "qwen3_5": _named("Qwen3_5", "visual", has_classifier=True),
    "qwen3_5_moe": _named("Qwen3_5Moe", "visual"),
}
