"""What the sampler continues: a prompt's tokens, with its images."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainer.tokens.images import TokenImage, rotary_offsets


@dataclasses.dataclass(frozen=True, eq=False)
class TokenPrompt(Sequence[int]):
    """A prompt or a reply. It is also the sequence of its ids, so text alone can be given as a plain list.

    Attributes:
        ids: The tokens. The last one is text.
        images: The images, in the order of their tokens.
        image_id: The id of those tokens, if it comes from a pipeline that reads images.
    """

    ids: Sequence[int]
    images: Sequence[TokenImage] = ()
    image_id: int | None = None

    @classmethod
    def of(cls, prompt: Sequence[int]) -> "TokenPrompt":
        return prompt if isinstance(prompt, TokenPrompt) else cls(prompt)

    @functools.cached_property
    def is_image(self) -> np.ndarray:
        return np.asarray(self.ids) == self.image_id if self.images else np.zeros(len(self), bool)

    @functools.cached_property
    def rotary_offsets(self) -> np.ndarray:
        return rotary_offsets(self.is_image, self.images)

    @property
    def shift(self) -> int:
        """The rotary offset of the text that follows."""
        return int(self.rotary_offsets[-1, 0]) if self.images else 0

    def before_image(self, place: int) -> int:
        """The start of the image that a cut before this place would divide, or else the place itself."""
        while 0 < place < len(self) and self.is_image[place - 1 : place + 1].all():
            place -= 1
        return place

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Any:
        return self.ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)
