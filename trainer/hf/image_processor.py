"""Opens a checkpoint's own image processor, in the form that needs only Pillow."""

import os
from typing import TYPE_CHECKING

from trainer.errors import ModelError
from trainer.hf import hub

if TYPE_CHECKING:
    from transformers.image_processing_backends import PilBackend


def load_image_processor(name_or_folder: str | os.PathLike[str]) -> "PilBackend":
    """Code that came with the checkpoint is never run."""
    import transformers

    hub.image_processor_config(name_or_folder)  # Its error names the file that is missing or damaged.
    folder = hub.model_folder(name_or_folder)
    try:
        return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except (ImportError, OSError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"The image processor of {name_or_folder} can't be loaded: {reason}") from None
