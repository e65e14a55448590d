"""Demonstrations to imitate: prompts with completions, and whole chats."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator

from trainer.data.chat import coverage, turns
from trainer.data.chat.messages import is_assistant, is_trained, reasoning_of
from trainer.data.chat.pretokenized import is_pretokenized, read_sequence
from trainer.data.chat.rows import Row, read_demonstration
from trainer.data.chat.splitting import Split, split
from trainer.data.chat.truncation import TruncationMode, check_truncation_mode
from trainer.data.example import Example, Tally
from trainer.data.hashing import is_ours
from trainer.data.readers import Record
from trainer.data.tasks.chat_encoder import EMPTIED, ChatEncoder
from trainer.data.tasks.chat_pipeline import ChatPipeline
from trainer.errors import DataError
from trainer.tokens.layout import sequence_layout

LABEL_COLUMNS = ("label", "kto_tag")
"""Where a row says whether its answer is desirable."""
_HANDLING_EXAMPLES = ("tokenize", "encode", "encoder", "load", "learn_from", "prepare", "collator", "batcher", "feed")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SFT(ChatPipeline):
    """Supervised fine-tuning, with the loss on a prompt's completion or on every assistant turn of a chat.

    A prompt and its completion are tokenized together. The completion starts at the first token that differs from the
    prompt tokenized alone, and in a pair at the earlier of the two places. Targets are chosen by position, so a pad
    token that equals EOS does no harm. A sequence's first token is never a target.

    In a whole chat, the template's `{% generation %}` tags mark the targets, with an end token just after them, unless
    the turn's weight is 0. Without tags, the chat is rendered with and without each assistant turn, and the difference
    is the target. If adding a turn changes the messages before it, the error asks for a template with tags.

    Some templates show an answer differently once the chat goes on, for instance without its reasoning. Such an answer
    gets a branch of its own, with the chat as it stood then, so that it is trained as the model would have to write it.
    The chat is still one example, and its branches share what they have in common.

    Attributes:
        truncation_mode: For a row that is too long, "keep_end" shortens the prompt from its start, whole turns first;
            "keep_start" cuts only the end; "drop" drops the row.
        assistant_turns_only: Leaves the tool and user turns inside a completion out of the loss.
        last_turn_only: Whether to train only the last assistant turn of a chat.
        turns_as_examples: Whether each answer that gets a branch is an example of its own, and so is shuffled apart.

    Example:
        >>> pipeline = trainer.data.SFT(source=[{"prompt": "2 + 2 =", "completion": " 4"}], batch_size=1)
        >>> pipeline.show(pipeline.dataset.examples[0])
        '...2 + 2 =⟦ 4...⟧'
    """

    truncation_mode: TruncationMode = "keep_end"
    assistant_turns_only: bool = True
    last_turn_only: bool = False
    turns_as_examples: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_truncation_mode(self.truncation_mode)

    @functools.cached_property
    def chat_encoder(self) -> "DemonstrationEncoder":
        return DemonstrationEncoder(
            **self._chat_settings(),
            truncation_mode=self.truncation_mode,
            assistant_turns_only=self.assistant_turns_only,
            last_turn_only=self.last_turn_only,
        )

    @property
    def keeps_prompts(self) -> bool:
        """Whether to keep each prompt for sampling, as `info["prompt_ids"]`, where it isn't the example's own start.

        A generation prompt may open a thought, for instance, that the template doesn't show before a given answer.
        """
        return False

    def read_row(self, record: Record, tally: Tally) -> Row:
        """Reads the prompt and its completion, as text or messages, from a row in any layout."""
        return read_demonstration(record, tally, use_chat_template=self.use_chat_template, also_used=self.other_columns)

    def tokenize(self, row: Row, tally: Tally) -> Iterator[tuple[list[int], list[bool]]]:
        """For each of the row's examples, gives the ids, cut to `max_length`, and which of them are targets."""
        return ((ids, is_target) for ids, is_target, _ in self.chat_encoder.sequences(row, tally))

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        examples = super().encode(record, tally)
        return [Example.joined(pieces)] if self._joins_turns and (pieces := list(examples)) else examples

    @property
    def _joins_turns(self) -> bool:
        """A user's code expects single sequences, and a model column has one value for each example."""
        has_users_code = not all(is_ours(getattr(type(self), name)) for name in _HANDLING_EXAMPLES)
        return not (self.turns_as_examples or self.keeps_prompts or self.model_columns or has_users_code)

    def _encoder_key(self) -> object:
        return super()._encoder_key(), self._joins_turns

    def _encode_text(self, record: Record, tally: Tally) -> Iterable[Example]:
        check_desirable(record, self.other_columns)
        if is_pretokenized(record, "input_ids"):
            yield from self.chat_encoder.pretokenized(record, tally)
            return
        row = self.read_row(record, tally)
        if not self.keeps_prompts:
            for ids, is_target in self.tokenize(row, tally):
                yield Example(tokens=sequence_layout(ids, is_target), group=row.group)
            return
        for ids, is_target, prompt in self.chat_encoder.sequences(row, tally):
            last_start = max((i for i in range(1, len(ids)) if is_target[i] and not is_target[i - 1]), default=0)
            info = {"prompt_ids": prompt} if prompt and prompt != ids[:last_start] else {}
            yield Example(tokens=sequence_layout(ids, is_target), info=info, group=row.group)


def check_desirable(record: Record, read_columns: Collection[str]) -> None:
    """Raises if a column that the pipeline doesn't read says that the row's answer is a bad one."""
    for column in LABEL_COLUMNS:
        is_unread = record.has(column) and column not in read_columns
        if is_unread and str(record.get(column)).strip().lower() == "false":
            raise DataError(
                f"column {column!r} is false, which marks an answer that should not be imitated. Train on such "
                "data with the kto config, or set skip_bad_rows=True to use only the other rows."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DemonstrationEncoder(ChatEncoder):
    """Finds the targets among the tokens of a row with one completion."""

    last_turn_only: bool

    def sequences(self, row: Row, tally: Tally) -> Iterator[tuple[list[int], list[bool], list[int]]]:
        """Gives each example's ids, which of them are targets, and the prompt that a model would continue.

        That prompt is empty if it leaves no room for an answer.
        """
        if () in row.completions:
            tally.count("dropped: no assistant turn")
            return
        truncation = self.truncation
        row, tokens = self.split_row(row, tally)
        if tokens.has_emptied_turn:
            tally.count(EMPTIED)
            return
        row, tokens = self._drop_unreached_turns(row, tokens)
        while True:
            row, tokens = truncation.drop_old_turns(row, tokens, tally)
            if (cut := truncation.cut(row, tokens, tally)) is None:
                return
            is_target, rewritten = self._targets(row, tokens, tally)
            if any(cut.apply(is_target)[1:]):
                ids, prompt = tokens.prompt + tokens.completions[0], cut.apply(tokens.prompt) + tokens.unmatched
                yield cut.apply(ids), cut.apply(is_target), prompt if len(prompt) < self.max_length else []
            else:
                tally.count(f"dropped: no token to train on within {truncation.limit}")
            if rewritten is None:
                return
            tally.count("extra sequences hold an assistant turn that the chat template rewrites later in the chat")
            row, tokens = rewritten

    def pretokenized(self, record: Record, tally: Tally) -> Iterator[Example]:
        """Encodes a row of token ids. Everything before its first target counts as the prompt."""
        ids, is_target = read_sequence(record, self.tokenizer)
        start = is_target.index(True) if any(is_target) else len(ids)
        tokens = Split(prompt=ids[:start], completions=(ids[start:],), unmatched=[])
        if (cut := self.truncation.cut(Row(prompt="", completions=("",), record=record), tokens, tally)) is None:
            return
        if any(cut.apply(is_target)[1:]):
            yield Example(
                tokens=sequence_layout(cut.apply(ids), cut.apply(is_target)),
                group=str(ids[:start] if start > 1 else ids),
            )
        else:
            tally.count(f"dropped: no token to train on within {self.truncation.limit}")

    def _targets(self, row: Row, tokens: Split, tally: Tally) -> tuple[list[bool], tuple[Row, Split] | None]:
        """Marks the targets. Also returns the chat up to the last turn that the template rewrote, if any."""
        tokenizer = self.tokenizer
        ids = tokens.prompt + tokens.completions[0]
        (in_completion,) = turns.completion_masks(tokenizer, row, tokens, self.assistant_turns_only)
        is_target = [False] * len(tokens.prompt) + in_completion
        if not row.is_whole_chat:
            return is_target, None
        if tagged := self._tagged(row):
            tagged = self._with_end_tokens(ids, tagged)
            self._count_untagged(row, ids, tagged, tally)
            if not self.last_turn_only and self._follows_tags(row):
                return tagged, None
        else:
            turns.check_start(tokenizer, row, tokens)
        rewritten = None
        if not self.last_turn_only:
            spans, rewritten = turns.earlier_answers(tokenizer, row, tokens)
            for span in spans:
                is_target[span.start : span.stop] = [True] * len(span)
        return [tag and target for tag, target in zip(tagged or is_target, is_target, strict=True)], rewritten

    def _tagged(self, row: Row) -> list[bool] | None:
        if row.placeholders or row.answer_start is not None:
            return None
        tagged = self.tokenizer.generation_mask(row.chats[0], **row.variables)
        return tagged if tagged and any(tagged) else None

    def _with_end_tokens(self, ids: list[int], tagged: list[bool]) -> list[bool]:
        """Extends each tagged stretch that lacks an end token to the one after it, so that the model learns to stop."""
        tokenizer = self.tokenizer
        # The tags know nothing of a closing that we add, nor of a needless header that we remove.
        extended, is_open = (tagged + [False] * len(ids))[: len(ids)], False
        for place, token in enumerate(ids):
            if extended[place]:
                is_open = (is_open or not extended[place - 1]) and token not in tokenizer.turn_end_ids
                after_tags = place + 1
            elif is_open and token in tokenizer.turn_end_ids:
                if not tokenizer.decode(ids[after_tags:place]).strip():
                    extended[after_tags : place + 1] = [True] * (place + 1 - after_tags)
                is_open = False
        return extended

    def _count_untagged(self, row: Row, ids: list[int], tagged: list[bool], tally: Tally) -> None:
        """Counts text that a model has to write but that lies outside the template's generation tags."""
        tokenizer, targets = self.tokenizer, list(itertools.compress(ids, tagged))
        if thoughts := [thought for thought in map(reasoning_of, filter(is_trained, row.chats[0])) if thought]:
            text, trained = tokenizer.decode(ids), tokenizer.decode(targets)
            if any(thought not in trained and thought in text for thought in thoughts):
                tally.count("have reasoning outside the chat template's {% generation %} tags, which is not trained")

    def _follows_tags(self, row: Row) -> bool:
        """Whether the generation tags are enough. They mark every answer, even one that is context only."""
        return self.last_turn_only or all(map(is_trained, filter(is_assistant, row.messages)))

    def _first_trained_message(self, row: Row) -> int:
        return 0 if row.is_whole_chat and not self.last_turn_only else len(row.prompt)

    def _lost_parts(self, row: Row) -> list[coverage.LostPart]:
        """A part that the template drops from an earlier answer is not lost if that answer gets its own example."""
        find = super()._lost_parts
        lost, chat = find(row), row.chats[0]
        earlier = {part.turn for part in lost if self._first_trained_message(row) <= part.turn < len(row.prompt)}
        earlier = {turn for turn in earlier if is_trained(chat[turn])}
        if not earlier or (self._follows_tags(row) and self._tagged(row)):
            return lost
        lost = [part for part in lost if part.turn not in earlier]
        for turn in sorted(earlier):
            own = turns.excerpt(row, chat, turn, turn)
            lost += [dataclasses.replace(part, turn=turn) for part in find(own) if part.turn == len(own.prompt)]
        return lost

    def _drop_unreached_turns(self, row: Row, tokens: Split) -> tuple[Row, Split]:
        """With "keep_start", ends a chat at the turn that crosses the limit. This spares looking for later ones."""
        loses_its_end = self.truncation_mode == "keep_start" and tokens.length > self.max_length
        if not loses_its_end or not row.is_whole_chat or self.last_turn_only or row.placeholders:
            return row, tokens
        (chat,) = row.chats
        answers = [i for i, message in enumerate(chat) if is_trained(message)]

        def length(answer: int) -> int:
            return split(self.tokenizer, turns.ending_at(row, chat, answer)).length

        crossing = answers[bisect.bisect_right(answers, self.max_length, hi=len(answers) - 1, key=length)]
        row = turns.ending_at(row, chat, crossing)
        return row, split(self.tokenizer, row)
