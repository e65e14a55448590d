"""Prompts and completions for an encoder-decoder.

| Column | Meaning |
|---|---|
| `encoder_input_ids`, `encoder_segment_ids` | the prompts, one for each example |
| `labels`, `segment_ids` | the decoder's targets: each example's completions, one after another |
| `branch_ids` | the number of the completion in its example, from 1 |
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import numpy as np

from trainer.data.chat import oddities
from trainer.data.chat.messages import Chat, is_trained
from trainer.data.chat.rows import Row, read_demonstration
from trainer.data.chat.splitting import Split, render_prompt
from trainer.data.chat.tokenizer import Message
from trainer.data.chat.truncation import TruncationMode, check_truncation_mode
from trainer.data.example import Example, Tally
from trainer.data.hashing import is_ours
from trainer.data.layouts.batcher import Batcher
from trainer.data.layouts.rows import EncoderDecoderRows
from trainer.data.readers import Record
from trainer.data.tasks.chat_encoder import ChatEncoder
from trainer.data.tasks.chat_pipeline import ChatPipeline
from trainer.data.tasks.prompts import Prompts, QuestionEncoder
from trainer.data.tasks.sft import check_desirable
from trainer.errors import DataError


class Seq2SeqEncoder(ChatEncoder):
    """Tokenizes the prompt and each completion on its own."""

    def split_row(self, row: Row, tally: Tally) -> tuple[Row, Split]:
        tokenizer = self.tokenizer
        if self._uses_template(row):
            prompt = render_prompt(tokenizer, self._prepared(dataclasses.replace(row, answer_start=None), tally))
            prompt_ids = tokenizer.encode_rendered(prompt)
        else:
            prompt = row.prompt if isinstance(row.prompt, str) else _transcript(row)
            prompt_ids = tokenizer.encode(prompt)
            if row.chats:
                tally.note(
                    f"{tokenizer.name} has no chat template, so a lone user message is used as it is, and a longer "
                    "chat becomes 'User: ... Assistant:'. Set chat_template for another form."
                )
        texts = tuple(map(_answer, row.completions))
        ids = tuple([] if side == () else tokenizer.encode(t) for side, t in zip(row.completions, texts, strict=True))
        if not prompt.strip():
            tally.count("have an empty prompt")
        if not all(text.strip() for text in texts):
            tally.count("have an empty completion")
        tokens = Split(prompt=prompt_ids, completions=ids, unmatched=[])
        oddities.count_unknown_characters(tokenizer, tokens, tally)
        if row.chats:
            self._check_lost_parts(row, tally)
        return dataclasses.replace(row, prompt=prompt, completions=texts), tokens

    def prompt_ids(self, row: Row, tally: Tally) -> list[int]:
        """A prompt to answer is cut too: the encoder's memory grows with the square of its length."""
        return self.cut_prompt(super().prompt_ids(row, tally), tally)

    def cut_prompt(self, ids: list[int], tally: Tally) -> list[int]:
        """Shortens a prompt to `max_length`, unless long rows are to be dropped."""
        if len(ids) <= self.max_length or self.truncation_mode == "drop":
            return ids
        if self.truncation_mode == "keep_end":
            tally.count(f"lost the start of the prompt to fit {self.truncation.limit}")
            return ids[-self.max_length :]
        tally.count(f"lost the end of the prompt to fit {self.truncation.limit}")
        end = ids[-1:] if ids[-1] == self.tokenizer.eos_id else []  # The encoder was trained to find it there.
        return ids[: self.max_length - len(end)] + end

    def _uses_template(self, row: Row) -> bool:
        return bool(row.chats) and self.tokenizer.has_chat_template

    def _render(self, row: Row) -> str:
        prompt = render_prompt(self.tokenizer, row) if self._uses_template(row) else _transcript(row)
        return prompt + "".join(map(_answer, row.completions))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoderPipeline(ChatPipeline):
    """The base of the pipelines that train an encoder-decoder."""

    is_seq2seq = True
    layout = EncoderDecoderRows()

    def batcher(self, like: Example, sizes: np.ndarray, shards: int, every: Iterable[Example] | None = None) -> Batcher:
        """If all examples are known and their completions are short, the decoder gets narrower rows."""
        if every is None or not is_ours(type(self).pack):
            return super().batcher(like, sizes, shards, every)
        layout, sizes = self.layout.suited_to(every, self.microbatch_tokens)
        return Batcher(
            packer=self.packer(sizes, shards), pack=layout.pack, token_mask=self.token_mask, like=like, size=layout.size
        )

    def show(self, example: Example) -> str:
        answers = {"input_ids": example.tokens["labels"], **example.tokens}
        if answers["branch_ids"].max(initial=1) == 1:  # A lone completion is neither chosen nor rejected.
            del answers["branch_ids"]
        return self.decode(example.tokens["encoder_input_ids"]) + super().show(Example(tokens=answers))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2Seq(EncoderDecoderPipeline):
    """Supervised fine-tuning of an encoder-decoder, on rows in the text layouts that `SFT` reads.

    The prompt and the completion are tokenized separately, each with the tokenizer's special tokens. A chat prompt
    goes through the chat template if there is one. Otherwise a lone user message is its text, and anything longer is a
    transcript. Of a whole chat, the last answer is trained.

    Attributes:
        max_length: The most tokens in a prompt, and the most in a completion. A longer completion loses its end.
        truncation_mode: A prompt that is too long loses its end with "keep_start", and its start with "keep_end", in
            training as in evaluation and prediction. "drop" drops a training row if either side is too long.

    Example:
        >>> pipeline = trainer.data.Seq2Seq(source=[{"prompt": "Translate: yes", "completion": "ja"}], batch_size=1)
        >>> pipeline.show(pipeline.dataset.examples[0])
        'Translate: yes</s>⟦ja</s>⟧'
    """

    max_length: int = 512
    truncation_mode: TruncationMode = "keep_start"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_truncation_mode(self.truncation_mode)

    @functools.cached_property
    def chat_encoder(self) -> Seq2SeqEncoder:
        return Seq2SeqEncoder(**self._chat_settings(), truncation_mode=self.truncation_mode)

    def read_row(self, record: Record, tally: Tally) -> Row:
        """Reads the prompt and its completion, as text or messages, from a row in any layout."""
        return read_demonstration(record, tally, use_chat_template=self.use_chat_template, also_used=self.other_columns)

    def _encode_text(self, record: Record, tally: Tally) -> Iterable[Example]:
        check_desirable(record, self.other_columns)
        row = self.read_row(record, tally)
        if () in row.completions:
            tally.count("dropped: no assistant turn")
            return
        if row.is_whole_chat and any(map(is_trained, row.messages)):
            tally.count("have earlier answers, which are part of the prompt and are not trained")
        encoder = self.chat_encoder
        _, tokens = encoder.split_row(row, tally)
        (completion,), limit = tokens.completions, encoder.truncation.limit
        if self.truncation_mode == "drop" and max(len(tokens.prompt), len(completion)) > self.max_length:
            tally.count(f"dropped: longer than {limit}")
            return
        if len(completion) > self.max_length:
            tally.count(f"lost the end of a completion to fit {limit}")
        columns = seq2seq_columns(encoder.cut_prompt(tokens.prompt, tally), completion[: self.max_length])
        yield Example(tokens=columns, group=row.group)


class _QuestionEncoder(Seq2SeqEncoder, QuestionEncoder):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqPrompts(Prompts):
    """The prompts of an evaluator's own file, for an encoder-decoder."""

    is_seq2seq = True

    truncation_mode: TruncationMode = "keep_start"

    @functools.cached_property
    def chat_encoder(self) -> ChatEncoder:
        return _QuestionEncoder(**self._chat_settings(), truncation_mode=self.truncation_mode)


def seq2seq_columns(prompt: list[int], *completions: list[int]) -> dict[str, np.ndarray]:
    branches = np.arange(1, 1 + len(completions), dtype=np.int32)
    return {
        "encoder_input_ids": np.array(prompt, np.int32),
        "encoder_segment_ids": np.ones(len(prompt), np.int32),
        "labels": np.array([token for completion in completions for token in completion], np.int32),
        "branch_ids": np.repeat(branches, [len(completion) for completion in completions]),
    }


def _transcript(row: Row) -> str:
    if [message["role"] for message in row.messages] == ["user"]:
        return _text(row.messages[0])
    turns = [f"{message['role'].capitalize()}: {_text(message)}" for message in row.messages]
    return "\n\n".join([*turns, "Assistant:"]) if turns else ""


def _answer(completion: str | Chat) -> str:
    if isinstance(completion, str):
        return completion
    if len(completion) > 1:
        raise DataError(f"a completion has {len(completion)} messages, but an encoder-decoder answers with one.")
    return "".join(map(_text, completion))


def _text(message: Message) -> str:
    content = message.get("content", "")
    parts = content if isinstance(content, list) else [{"text": content}]
    if message.get("tool_calls") or not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
        raise DataError("a message holds a tool call or something else that isn't text, which can't be written out.")
    return "".join(part["text"] for part in parts)
