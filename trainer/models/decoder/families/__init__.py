"""The decoder families: each translates its transformers config into the settings of one shared decoder."""

from collections.abc import Mapping

from trainer.errors import ModelError
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.families import gemma, gemma4, gpt2, gpt_oss, granite, lfm2, llama, olmo, phi, qwen, qwen3_5
from trainer.models.decoder.families.base import Family
from trainer.models.decoder.families.multimodal import MULTIMODAL
from trainer.models.pretrained import HfConfig

FAMILIES: Mapping[str, Family] = {
    **llama.FAMILIES,
    **qwen.FAMILIES,
    **qwen3_5.FAMILIES,
    **gemma.FAMILIES,
    **gemma4.FAMILIES,
    **phi.FAMILIES,
    **olmo.FAMILIES,
    **granite.FAMILIES,
    **lfm2.FAMILIES,
    **gpt2.FAMILIES,
    **gpt_oss.FAMILIES,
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
