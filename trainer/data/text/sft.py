"""Demonstrations to imitate: prompts with completions, and whole chats."""

import bisect
import dataclasses
from collections.abc import Iterable, Iterator

from trainer.data.example import Example, Tally
from trainer.data.readers import Record
from trainer.data.text.causal import sequence_layout
from trainer.data.text.completion_pipeline import CompletionPipeline
from trainer.data.text.layouts import Row, read_demonstration, shared_length
from trainer.data.text.messages import Chat, is_assistant
from trainer.data.text.splitting import Split, prompt_frame, split
from trainer.errors import DataError

__all__ = ["SFT"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SFT(CompletionPipeline):
    """Supervised fine-tuning, with the loss on a prompt's completion or on every assistant turn of a chat.

    Where a template shows an answer differently once the chat goes on (without its reasoning, say), that answer
    becomes an example of its own, so that each is trained as the model would have to write it.

    Attributes:
        last_turn_only: Of a chat, train only the last assistant turn.
    """

    last_turn_only: bool = False

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        row = self.read_row(record, tally)
        for ids, is_target in self.tokenize(row, tally):
            yield Example(tokens=sequence_layout(ids, is_target), group=row.group)

    def read_row(self, record: Record, tally: Tally) -> Row:
        """The prompt and its completion, as text or messages, from any layout."""
        return read_demonstration(record, tally, use_chat_template=self.use_chat_template)

    def tokenize(self, row: Row, tally: Tally) -> Iterator[tuple[list[int], list[bool]]]:
        """The ids of each of the row's examples, within `max_length`, and which of them are targets."""
        if () in row.completions:
            tally.count("dropped: no assistant turn")
            return
        truncation = self.truncation
        row, tokens = self._drop_unreached_turns(*self.split_row(row, tally))
        while True:
            row, tokens = truncation.drop_old_turns(row, tokens, tally)
            if (cut := truncation.cut(row, tokens, tally)) is None:
                return
            is_target, rewritten = self._targets(row, tokens)
            if any(cut.apply(is_target)[1:]):
                yield cut.apply(tokens.prompt + tokens.completions[0]), cut.apply(is_target)
            else:
                tally.count(f"dropped: no token to train on within {truncation.limit}")
            if rewritten is None:
                return
            tally.count("extra examples hold an assistant turn that the chat template rewrites later in the chat")
            row, tokens = rewritten

    def _targets(self, row: Row, tokens: Split) -> tuple[list[bool], tuple[Row, Split] | None]:
        """Which tokens are targets, and the latest turn that is not among these tokens as it was written, if any."""
        tokenizer = self.loaded_tokenizer
        ids = tokens.prompt + tokens.completions[0]
        is_target = [False] * len(tokens.prompt) + [True] * len(tokens.completions[0])
        if not row.is_whole_chat:
            return is_target, None
        tagged = None if row.placeholders else tokenizer.generation_mask(_chat(row), **row.variables)
        if tagged and any(tagged):
            return [
                tag and (last or not self.last_turn_only) for tag, last in zip(tagged, is_target, strict=True)
            ], None
        self._check_turn(row, tokens)
        for turn in () if self.last_turn_only else reversed(_turns(row)[:-1]):
            own = split(tokenizer, turn)
            own_ids = own.prompt + own.completions[0]
            end = shared_length(own_ids, ids)
            if tokenizer.decode(own_ids[end:]).strip():  # Trailing whitespace may merge with what follows.
                return is_target, (turn, own)
            self._check_turn(turn, own)
            for position in range(len(own.prompt), end):
                is_target[position] = True
        return is_target, None

    def _check_turn(self, turn: Row, tokens: Split) -> None:
        if tokens.unmatched and prompt_frame(self.loaded_tokenizer, turn, tokens)[1] < 0:
            raise DataError(
                f"can't tell where the assistant's turn after message {len(turn.prompt)} starts: the chat template "
                "changes the messages before it when it is added. Set chat_template to one with {% generation %} tags."
            )

    def _drop_unreached_turns(self, row: Row, tokens: Split) -> tuple[Row, Split]:
        """With "keep_start", ends a chat at the turn that crosses the limit. This spares looking for later ones."""
        loses_its_end = self.truncation_mode == "keep_start" and tokens.length > self.max_length
        if not loses_its_end or not row.is_whole_chat or self.last_turn_only or row.placeholders:
            return row, tokens
        turns = _turns(row)
        crossing = bisect.bisect_right(
            turns, self.max_length, hi=len(turns) - 1, key=lambda turn: split(self.loaded_tokenizer, turn).length
        )
        return turns[crossing], split(self.loaded_tokenizer, turns[crossing])


def _chat(row: Row) -> Chat:
    (answer,) = row.completions
    return row.messages if isinstance(answer, str) else row.messages + answer


def _turns(row: Row) -> list[Row]:
    """A whole chat as it stood at each of its answers."""
    chat = _chat(row)
    answers = [i for i, message in enumerate(chat) if is_assistant(message)]
    return [dataclasses.replace(row, prompt=chat[:i], completions=(chat[i : i + 1],)) for i in answers]
