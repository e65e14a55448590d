"""What a prompt can hold besides text."""

from collections.abc import Callable, Collection, Iterable, Sequence

from etils import epath

from trainer.data.chat.rows import Row
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encode
from trainer.data.example import Example, Tally
from trainer.data.layouts.batcher import Pack
from trainer.data.readers import Record


class Attachments:
    """The part of `SFT` and `Preference` that deals with things such as images. This default adds nothing."""

    columns: Collection[str] = ()
    """The columns that the attachments come from."""

    def encode(self, record: Record, tally: Tally, encode_text: Encode) -> Iterable[Example]:
        """Gives the examples that `encode_text` makes of the record, with their attachments."""
        return encode_text(record, tally)

    def prompt(
        self,
        record: Record,
        tally: Tally,
        read_row: Callable[[Record, Tally], Row],
        prompt_ids: Callable[[Row, Tally], list[int]],
    ) -> Sequence[int]:
        """Gives the ids of the record's prompt, with their attachments, for a model to continue."""
        return prompt_ids(read_row(record, tally), tally)

    def mark(self, row: Row) -> Row:
        """Puts a marker for each attachment into the prompt."""
        return row

    def identify(self, dataset: Dataset) -> Dataset:
        """Makes the fingerprint and the held-out groups take account of the attachments."""
        return dataset

    def add_to(self, pack: Pack, examples: Iterable[Example] | None) -> Pack:
        """Wraps `pack` so that it adds the attachments' arrays. `examples` is None if they aren't known in advance."""
        return pack

    def export(self, folder: epath.Path) -> None:
        """Writes the settings with which an exported model's inputs are prepared."""
