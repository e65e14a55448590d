"""Makes a prompt plus its longest completion fit `max_length`."""

import bisect
import dataclasses
from typing import Literal, TypeVar, get_args

from trainer.data.chat.messages import is_assistant, is_system
from trainer.data.chat.rows import Row
from trainer.data.chat.splitting import Split, placeholder_spans, prompt_frame, render_prompt, split
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.example import Tally
from trainer.errors import ConfigError, suggest

TruncationMode = Literal["keep_end", "keep_start", "drop"]

_T = TypeVar("_T")


def check_truncation_mode(mode: str) -> None:
    if mode not in (modes := get_args(TruncationMode)):
        raise ConfigError(f"There is no truncation_mode {mode!r}. {suggest(mode, modes)}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cut:
    """The tokens to remove from a prompt followed by a completion: those in `gap`, and all from `stop` on."""

    gap: range = range(0)
    stop: int

    def apply(self, sequence: list[_T]) -> list[_T]:
        return sequence[: self.gap.start] + sequence[self.gap.stop : self.stop]

    def touches(self, span: range) -> bool:
        return span.stop > self.stop or max(span.start, self.gap.start) < min(span.stop, self.gap.stop)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Truncation:
    """Shortens rows in two stages: `drop_old_turns` removes messages, and then `cut` removes tokens."""

    tokenizer: Tokenizer
    max_length: int
    mode: TruncationMode

    @property
    def limit(self) -> str:
        return f"max_length={self.max_length}"

    def drop_old_turns(self, row: Row, tokens: Split, tally: Tally) -> tuple[Row, Split]:
        """Drops the oldest turns until the row fits, or until only the last turn is left."""
        if tokens.length <= self.max_length or self.mode != "keep_end":
            return row, tokens
        chat = row.messages

        def starting_at(start: int) -> Row:
            return dataclasses.replace(row, prompt=(*filter(is_system, chat[:start]), *chat[start:]))

        def loses_a_placeholder(start: int) -> bool:
            text = render_prompt(self.tokenizer, starting_at(start))
            return sum(map(text.count, {each.text for each in row.placeholders})) < len(row.placeholders)

        def fits(start: int) -> bool:
            return split(self.tokenizer, starting_at(start)).length <= self.max_length

        # A turn runs from one user message to the next, so a tool call stays with its result.
        said = [i for i, message in enumerate(chat) if not is_system(message)]
        starts = [i for i in said[1:] if chat[i]["role"] == "user"]
        if row.placeholders:
            starts = starts[: bisect.bisect_left(starts, True, key=loses_a_placeholder)]
        if not starts:
            return row, tokens
        shorter = starting_at(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
        tally.count(f"lost their oldest turns to fit {self.limit}")
        return shorter, split(self.tokenizer, shorter)

    def cut(self, row: Row, tokens: Split, tally: Tally) -> Cut | None:
        """Returns the tokens to remove, or `None` if the row is dropped. Both outcomes are counted."""
        if tokens.length <= self.max_length:
            return Cut(stop=tokens.length)
        if self.mode == "drop":
            tally.count(f"dropped: longer than {self.limit}")
            return None
        gap = self._gap(row, tokens) if self.mode == "keep_end" else range(0)
        cut = Cut(gap=gap, stop=self.max_length + len(gap))
        if any(map(cut.touches, placeholder_spans(self.tokenizer, row))):
            tally.count(f"dropped: {self.limit} would cut into {row.placeholders[0].text}")
            return None
        has_earlier_answers = row.is_whole_chat and any(map(is_assistant, row.messages))
        if cut.stop <= len(tokens.prompt) and not (has_earlier_answers and self.mode == "keep_start"):
            what = "the prompt" if self.mode == "keep_start" else "the system message, tools and template"
            tally.count(f"dropped: no room for a completion after {what} within {self.limit}")
            return None
        if gap:
            tally.count(f"lost the start of the prompt to fit {self.limit}")
        if cut.stop < tokens.length:
            tally.count(f"lost the end of a completion to fit {self.limit}")
        return cut

    def _gap(self, row: Row, tokens: Split) -> range:
        head, tail = prompt_frame(self.tokenizer, row, tokens)
        frame = head + max(tail, 0)
        said, room = len(tokens.prompt) - frame, self.max_length - frame
        kept = room - max(map(len, tokens.completions))
        if kept < 1:  # The completion must be cut in any case, so keep some of the prompt for it to answer.
            kept = max(room // 2, 1)
        return range(head, head + max(said - kept, 0))
