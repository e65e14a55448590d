"""`SFT` and `Preference` with the defaults that suit images."""

import dataclasses

from trainer.core.from_root import from_root
from trainer.core.marks import Location
from trainer.data.tasks.preference import Preference
from trainer.data.tasks.sft import SFT


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionSFT(SFT):
    """Supervised fine-tuning on prompts with any number of images. It has room for longer rows than `SFT`."""

    max_length: int = 4096
    processor: Location[str | None] = from_root("model.pretrained", None)
    use_chat_template: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionPreference(Preference):
    """Preference pairs whose prompt has any number of images. They are encoded once for both completions."""

    max_length: int = 4096
    processor: Location[str | None] = from_root("model.pretrained", None)
    use_chat_template: bool = True
