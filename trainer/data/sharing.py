"""Whether the examples of a row may share their tokens, which depends on all that reads the batch."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Sharing:
    """What a layout has to know of the model, the losses and the step. By default they are not known.

    Attributes:
        obstacle: The field of the config that can't take trees, or None if all can.
        length_switches: Sequences share tokens only if they are longer than the same ones of these lengths.
    """

    obstacle: str | None = "model"
    length_switches: tuple[int, ...] = ()
