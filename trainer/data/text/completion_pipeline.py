"""What the pipelines over prompts and completions share."""

import dataclasses
import typing
from collections.abc import Sequence

from etils import epath

from trainer.data.example import Tally
from trainer.data.text.exporting import export_tokenizer, trained_ids
from trainer.data.text.layouts import Placeholder, Row
from trainer.data.text.messages import Chat
from trainer.data.text.splitting import Split, placeholder_spans, split
from trainer.data.text.tokenizer import TEMPLATE_DATE
from trainer.data.text.truncation import Truncation, TruncationMode
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError, DataError, suggest

__all__ = ["CompletionPipeline"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompletionPipeline(TokenPipeline):
    """The base of `Preference` and `SFT`. `max_length` limits a prompt plus one completion.

    Attributes:
        truncation_mode: For a row that is too long, "keep_end" shortens the prompt from its start, whole turns first;
            "keep_start" cuts only the end; "drop" drops the row.
        use_chat_template: Sends plain strings through the chat template, as a user's and an assistant's message.
    """

    truncation_mode: TruncationMode = "keep_end"
    use_chat_template: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.truncation_mode not in (modes := typing.get_args(TruncationMode)):
            mode = self.truncation_mode
            raise ConfigError(f"There is no truncation_mode {mode!r}. {suggest(mode, modes)}")

    def placeholders(self, row: Row) -> Sequence[Placeholder]:
        """Override this to expand text in the rendered prompt, such as an image's marker, before it is tokenized.

        Give one for each occurrence, in order. A row is dropped if truncation would cut into an expansion.
        """
        return ()

    def export(self, folder: epath.Path) -> None:
        tokenizer = self.loaded_tokenizer
        ends = [token for token in (*tokenizer.turn_end_ids, tokenizer.eos_id) if token is not None]
        export_tokenizer(self, folder, trained_ids(self, ends))

    @property
    def truncation(self) -> Truncation:
        return Truncation(tokenizer=self.loaded_tokenizer, max_length=self.max_length, mode=self.truncation_mode)

    def split_row(self, row: Row, tally: Tally) -> tuple[Row, Split]:
        """The row with its placeholders, and its tokens before truncation. Counts what is odd about them."""
        tokenizer = self.loaded_tokenizer
        row = dataclasses.replace(row, placeholders=tuple(self.placeholders(row)))
        if (found := len(placeholder_spans(tokenizer, row))) < len(row.placeholders):
            missing = row.placeholders[found].text
            raise DataError(f"the prompt should hold {missing!r} {len(row.placeholders)} times, not {found}.")
        tokens = split(tokenizer, row)
        self._report_template_use(row, tally)
        if not row.prompt:
            tally.count("have an empty prompt")
        if any(map(_is_empty, row.completions)):
            tally.count("have an empty completion")
        if tokens.unmatched:
            tally.count("have a prompt whose last tokens change before a completion, which starts at the change")
        return row, tokens

    def _report_template_use(self, row: Row, tally: Tally) -> None:
        tokenizer = self.loaded_tokenizer
        if isinstance(row.prompt, str):
            if tokenizer.has_chat_template:
                tally.note(
                    f"{tokenizer.name} is a chat model, but plain strings are joined as they are. "
                    "Set use_chat_template=True to send them through its chat template."
                )
            return
        if tokenizer.template_mentions("strftime_now"):
            tally.note(f"The chat template asks for today's date. It gets {TEMPLATE_DATE}, so that runs repeat.")
        if not tokenizer.turn_end_ids:
            tally.note(
                "The chat template ends an answer with no special token, so no stop token is trained. If the model "
                "doesn't already know where to stop, set chat_template to one that ends each answer with EOS."
            )
        messages = [message for chat in (row.prompt, *row.completions) if not isinstance(chat, str) for message in chat]
        calls = ["tool_calls"] if any(message.get("tool_calls") for message in messages) else []
        for name in (*row.variables, *calls):
            if not tokenizer.template_mentions(name):
                tally.count(f"have {name!r}, which the chat template ignores")


def _is_empty(completion: str | Chat) -> bool:
    if isinstance(completion, str):
        return not completion.strip()
    return not any(message.get("tool_calls") or str(message.get("content") or "").strip() for message in completion)
