"""Preference pairs for an encoder-decoder.

| Column | Meaning |
|---|---|
| `encoder_input_ids`, `encoder_segment_ids` | the prompts, one for each pair |
| `labels`, `segment_ids` | the decoder's targets: each pair's chosen, then its rejected completion |
| `branch_ids` | 1 for chosen, 2 for rejected |

A pair starts at the same place in both rows, and takes as much room as its longer side.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from trainer.data.chat import oddities
from trainer.data.chat.messages import Chat
from trainer.data.chat.rows import Row
from trainer.data.chat.splitting import Split, render_prompt
from trainer.data.chat.tokenizer import Message
from trainer.data.example import Example, Tally
from trainer.data.layouts.rows import EncoderDecoderRows
from trainer.data.tasks.preference import PairEncoder, Preference
from trainer.errors import DataError


class _Seq2SeqEncoder(PairEncoder):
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

    def _uses_template(self, row: Row) -> bool:
        return bool(row.chats) and (self.tokenizer.has_chat_template or self.use_chat_template)

    def _render(self, row: Row) -> str:
        prompt = render_prompt(self.tokenizer, row) if self._uses_template(row) else _transcript(row)
        return prompt + _answer(row.completions[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqPreference(Preference):
    """Prompt and completions are tokenized separately, each with the tokenizer's special tokens.

    A chat prompt goes through the chat template if there is one. Otherwise a lone user message is its text, and
    anything longer is a transcript. A chat completion is the text of its one message.
    """

    layout = EncoderDecoderRows()
    _encoder_class = _Seq2SeqEncoder

    def pair_tokens(self, prompt: list[int], chosen: list[int], rejected: list[int]) -> dict[str, np.ndarray]:
        return {
            "encoder_input_ids": np.array(prompt, np.int32),
            "encoder_segment_ids": np.ones(len(prompt), np.int32),
            "labels": np.array(chosen + rejected, np.int32),
            "branch_ids": np.repeat(np.array([1, 2], np.int32), [len(chosen), len(rejected)]),
        }

    def show(self, example: Example) -> str:
        answers = {"input_ids": example.tokens["labels"], **example.tokens}
        return self.decode(example.tokens["encoder_input_ids"]) + super().show(Example(tokens=answers))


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
