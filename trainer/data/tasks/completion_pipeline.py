"""What the pipelines over prompts and completions share."""

import dataclasses
import typing
from collections.abc import Collection, Iterable

import numpy as np
from etils import epath

from trainer.data.chat import oddities
from trainer.data.chat.rows import NO_PROMPT, Row
from trainer.data.chat.splitting import Split
from trainer.data.chat.truncation import Truncation, TruncationMode
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encoder
from trainer.data.example import Example, Tally
from trainer.data.layouts.batcher import Batcher
from trainer.data.readers import Record
from trainer.data.tasks.chat_pipeline import ChatPipeline
from trainer.data.tasks.stop_tokens import trained_ids, write_stop_tokens
from trainer.errors import ConfigError, DataError, suggest
from trainer.tokens.spec import TokenSpec

__all__ = ["EMPTIED", "CompletionPipeline"]

EMPTIED = "dropped: the chat template shows nothing of one of their answers"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompletionPipeline(ChatPipeline):
    """The base of `Preference` and `SFT`. `max_length` limits a prompt plus one completion.

    Attributes:
        truncation_mode: For a row that is too long, "keep_end" shortens the prompt from its start, whole turns first;
            "keep_start" cuts only the end; "drop" drops the row.
        assistant_turns_only: Leaves the tool and user turns inside a completion out of the loss.
    """

    truncation_mode: TruncationMode = "keep_end"
    assistant_turns_only: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.truncation_mode not in (modes := typing.get_args(TruncationMode)):
            mode = self.truncation_mode
            raise ConfigError(f"There is no truncation_mode {mode!r}. {suggest(mode, modes)}")

    def encoder(self, records: Iterable[Record]) -> Encoder:
        return dataclasses.replace(super().encoder(records), check=_check_prompts)

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        return self.attachments.encode(record, tally, self._encode_text)

    def load(self) -> Dataset:
        return self.attachments.identify(super().load())

    def batcher(self, like: Example, sizes: np.ndarray, shards: int, every: Iterable[Example] | None = None) -> Batcher:
        batcher = super().batcher(like, sizes, shards, every)
        return dataclasses.replace(batcher, pack=self.attachments.add_to(batcher.pack, every))

    def token_spec(self) -> TokenSpec:
        tokenizer = self.loaded_tokenizer
        return dataclasses.replace(
            super().token_spec(), chat_tokens=lambda: tokenizer.chat_token_ids, turn_ends=lambda: tokenizer.turn_end_ids
        )

    def export(self, folder: epath.Path) -> None:
        super().export(folder)
        tokenizer = self.loaded_tokenizer
        ends = [token for token in (*tokenizer.turn_end_ids, tokenizer.eos_id) if token is not None]
        write_stop_tokens(folder, trained_ids(self, ends))
        self.attachments.export(folder)

    @property
    def truncation(self) -> Truncation:
        """The part that shortens a row to `max_length`."""
        return Truncation(tokenizer=self.loaded_tokenizer, max_length=self.max_length, mode=self.truncation_mode)

    @property
    def other_columns(self) -> Collection[str]:
        """Further columns that the pipeline reads. They are not counted as unused."""
        return self.attachments.columns

    def split_row(self, row: Row, tally: Tally) -> tuple[Row, Split]:
        row, tokens = super().split_row(row, tally)
        if not row.completions:
            return row, tokens
        if not row.prompt:
            tally.count("have an empty prompt")
        if any(map(oddities.is_empty, row.completions)):
            tally.count("have an empty completion")
        if tokens.unmatched:
            tally.count("have a prompt whose last tokens change before a completion, which starts at the change")
        oddities.count_odd_turns(row, tally, assistant_turns_only=self.assistant_turns_only)
        return row, tokens

    def _encode_text(self, record: Record, tally: Tally) -> Iterable[Example]:
        raise NotImplementedError


def _check_prompts(tally: Tally) -> None:
    if (count := tally.counts[NO_PROMPT]) > tally.rows / 2:
        raise DataError(
            f"{tally.first[NO_PROMPT]}: {count:,} of {tally.rows:,} rows would have an empty prompt. Name the "
            "column that holds it with columns={'prompt': ...}, or add an empty 'prompt' column."
        )
