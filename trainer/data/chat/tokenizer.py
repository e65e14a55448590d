"""A thin wrapper over a transformers tokenizer and its chat template."""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import pathlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from trainer.data.chat.chat_template import TEMPLATE_DATE, ChatTemplate
from trainer.data.chat.messages import strings_in
from trainer.data.chat.tool_calls import Message, calls_of
from trainer.errors import ConfigError, DataError
from trainer.export.tokenizer import copy_tokenizer, write_added_tokens, write_tokenizer
from trainer.hf import hub
from trainer.hf.added_tokens import add_to_tokenizer, checked_tokens, load_tokenizer
from trainer.system import console

_SURROGATE = re.compile("[\ud800-\udfff]")
_AS_TEXT = "\ufdd0\ufdd7"  # Put before a special token that is meant as text. Unicode keeps both free for such uses.
_MARKED_AS_TEXT = re.compile(f"{_AS_TEXT}|{re.escape(json.dumps(_AS_TEXT)[1:-1])}")  # `tojson` may escape it.
PIECE_SIZE = 100_000
_MARGIN = 2_000  # The characters on either side of a seam that are tokenized only as its context.

Offsets = Sequence[tuple[int, int]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Tokenizer:
    """Turns text and chats into token ids. Get one from `load`.

    Attributes:
        hf: The transformers tokenizer. It is shared by all who load the same name, so don't change it.
        name: The tokenizer's name in error messages.
        folder: The folder with its files, if it has any.
        new_template: The chat template in use, if it is not the one in those files.
        new_tokens: The id of each token that was added to those in the files.
        guards_all_markers: Whether `special_tokens` has every added token that the template can write, as those around
            a call or a thought.
    """

    hf: Any
    name: str
    folder: pathlib.Path | None = None
    new_template: str | None = None
    new_tokens: Mapping[str, int] = dataclasses.field(default_factory=dict)
    guards_all_markers: bool = False

    @staticmethod
    def load(
        name_or_folder: str | os.PathLike[str] | None, chat_template: str | None = None, add_tokens: Sequence[str] = ()
    ) -> "Tokenizer":
        """Loads a model's tokenizer, once in a process.

        Args:
            name_or_folder: A hub name or a folder. With None the tokens are UTF-8 bytes, and nothing is downloaded.
            chat_template: Jinja text, or the path of a file with it, to use in place of the model's own.
            add_tokens: New tokens, which get the ids that follow the tokenizer's own.
        """
        name = None if name_or_folder is None else os.fspath(name_or_folder)
        template = None if chat_template is None else _template_text(chat_template)
        folder = None if name is None else hub.tokenizer_folder(name).absolute()  # A name may come to mean another.
        return _load(name, folder, template, checked_tokens(add_tokens, "add_tokens"))

    @property
    def bos_id(self) -> int | None:
        return self.hf.bos_token_id

    @property
    def eos_id(self) -> int | None:
        return self.hf.eos_token_id

    @property
    def vocab_size(self) -> int:
        """The number of ids, added tokens included."""
        return len(self.hf)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.hf.chat_template)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(hf=self.hf, name=self.name)

    @functools.cached_property
    def turn_end_ids(self) -> list[int]:
        """The tokens that end an answer or a tool call in a chat."""
        if not self.has_chat_template:
            return []
        if self._closings:
            return list(dict.fromkeys(token for text in self._closings for token in self.markers_in(text)))
        ends = [token for ending in self.template.answer_endings for token in self.markers_in(ending)[-1:]]
        after_call = self.markers_in(self.template.call_ending)[-1:]
        after_call = [token for token in after_call if self._markers[token].special]
        return list(dict.fromkeys(ends + after_call))

    @functools.cached_property
    def chat_token_ids(self) -> list[int]:
        """The added tokens that the chat template can write."""
        written = f"{self.hf.chat_template}{self.template.frame}" if self.has_chat_template else ""
        return sorted(number for number, token in self._markers.items() if token.content in written)

    def closing(self, answer: Message) -> str:
        """The text to add to a chat that ends with this answer, so that a token ends it. Most templates need none."""
        if not self._closings:
            return ""
        after_text, after_call = self._closings
        return after_call if calls_of(answer) else after_text

    def is_closing(self, text: str) -> bool:
        """Whether `closing` adds this text, which a chat that goes on may lack."""
        return any(text == closing.strip() for closing in self._closings or ())

    @functools.cached_property
    def prepends_bos(self) -> bool:
        """Whether `encode` starts every text with BOS."""
        return self._added_ids[0][:1] == [self.bos_id]

    @functools.cached_property
    def appends_eos(self) -> bool:
        """Whether `encode` ends every text with EOS."""
        return self._added_ids[1][-1:] == [self.eos_id]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of everything that determines the token ids. It does not depend on where the files are."""
        if self.hf.is_fast:
            rules = json.loads(self.hf.backend_tokenizer.to_str())
            rules.update(truncation=None, padding=None)  # Left over from the latest call.
        else:
            rules = {"class": type(self.hf).__name__, "vocabulary": self.hf.get_vocab()}
        settings = [self.hf.special_tokens_map, self.hf.split_special_tokens, self.hf.chat_template, TEMPLATE_DATE]
        return hashlib.sha256(json.dumps([rules, settings], sort_keys=True, default=str).encode()).hexdigest()

    @functools.cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """Matches the text of a special token, or of another added token with which the template marks turns."""
        frame = self.template.frame if self.has_chat_template else ""
        added = self._markers.values()
        markers = [t.content for t in added if t.special or (t.content in frame and "think" not in t.content)]
        if self.guards_all_markers:
            markers += [self._markers[number].content for number in self.chat_token_ids]
        texts = {text for text in (*self.hf.all_special_tokens, *markers) if text.strip()}
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes plain text. Special tokens that it already starts or ends with are not added again."""
        return list(self.stream(text)) if add_special_tokens else self._encode_list(text)

    def stream(self, text: str, *, append_eos: bool = True) -> Iterator[int]:
        """Yields the ids of `encode` in constant memory. With `append_eos=False`, the tokenizer adds no EOS."""
        (before, after), start, end = self._added_ids, text[:200], text[-200:]
        if before and self.special_tokens.match(start) and self._encode_list(start)[: len(before)] == before:
            before = []
        if self.appends_eos and not append_eos:
            after = after[:-1]
        if after and self.special_tokens.search(end) and self._encode_list(end)[-len(after) :] == after:
            after = []
        return itertools.chain(before, self._encode(text), after)

    def as_text(self, text: str, *, but: Collection[str] = ()) -> str:
        """Marks the special tokens in a message, so that `encode_rendered` spells them out."""
        return self.special_tokens.sub(lambda token: token[0] if token[0] in but else _AS_TEXT + token[0], text)

    def split_at(self, text: str, marker: str) -> list[str]:
        """Splits text from `render` at a marker, except where `as_text` has marked it."""
        return re.split(f"(?<!{_AS_TEXT}){re.escape(marker)}", text)

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes text from `render`, which already contains its special tokens."""
        if not _MARKED_AS_TEXT.search(text):
            return self._encode_list(text, split_special_tokens=False)
        # Only the stretches with a marked token are encoded apart, since some tokenizers start each with a space.
        text, ids, waiting = _MARKED_AS_TEXT.sub(_AS_TEXT, text), [], ""
        for piece in re.split(f"(?<!{_AS_TEXT})({self.special_tokens.pattern})", text):
            if _MARKED_AS_TEXT.search(piece):
                ids += self._encode_list(waiting, split_special_tokens=False)
                ids += self._spelled_out(_MARKED_AS_TEXT.sub("", piece))
                waiting = ""
            else:
                waiting += piece
        return ids + self._encode_list(waiting, split_special_tokens=False)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return self.hf.decode(
            [int(token) for token in ids], skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = False, **variables: Any) -> str:
        """Renders a chat as text. `variables`, such as `tools`, go to the template."""
        return self.template.render(messages, variables, add_generation_prompt=add_generation_prompt)

    def generation_mask(self, messages: Sequence[Message], **variables: Any) -> list[bool] | None:
        """Marks the tokens that lie between `{% generation %}` tags. It returns `None` if the tags can't be used."""
        if not self.template.has_generation_tags(variables) or _AS_TEXT in "".join(strings_in([messages, variables])):
            return None
        return self.template.generation_mask(messages, variables)

    def markers_in(self, text: str) -> list[int]:
        """Returns the added tokens, special or not, in text from the template."""
        return [token for token in self.encode_rendered(text) if token in self._markers]

    def template_mentions(self, name: str) -> bool:
        """Whether this name occurs in the chat template. If it doesn't, the template can't be using it."""
        return name in str(self.hf.chat_template)

    def save(self, folder: str | os.PathLike[str], *, beside_own_model: bool = False) -> None:
        """Writes the files that transformers loads, with the chat template in use, to a local folder."""
        target = pathlib.Path(os.fspath(folder))
        if self.folder is None:
            write_tokenizer(self.hf, target)
        else:
            copy_tokenizer(self.hf, self.folder, target, self.new_template, beside_own_model=beside_own_model)
        if self.new_tokens:
            write_added_tokens(self.hf, epath.Path(target))

    @functools.cached_property
    def _closings(self) -> tuple[str, str] | None:
        """For a template that puts no token after a last answer: the closing of an answer, and of a call.

        Such a model ends its turn by writing the marker of the next one. If there is none either, EOS ends it.
        """
        template = self.template
        if self.markers_in(template.answer_endings[0]):
            return None

        def up_to_marker(text: str, default: str) -> str:
            for token in self.markers_in(text)[:1]:
                before, marker, _ = text.partition(self._markers[token].content)
                return before + marker
            return default

        after_text = template.before_next_question.removeprefix(template.answer_endings[1])
        after_text = up_to_marker(after_text, self.hf.eos_token or "")
        return after_text, up_to_marker(template.before_result.removeprefix(template.call_ending), after_text)

    def _spelled_out(self, text: str) -> list[int]:
        """Encodes text so that none of its characters become a special token."""
        ids = self._encode_list(text, split_special_tokens=True)
        for token in self.special_tokens.finditer(text):
            if self.hf.convert_tokens_to_ids(token[0]) in ids:  # The tokenizer doesn't count this marker as special.
                if len(token[0]) == 1:
                    raise DataError(f"a message holds {token[0]!r}, which the tokenizer can't spell out as text.")
                middle = token.start() + 1
                return self._spelled_out(text[:middle]) + self._spelled_out(text[middle:])
        return ids

    @functools.cached_property
    def _markers(self) -> dict[int, Any]:
        return {number: token for number, token in self.hf.added_tokens_decoder.items() if token.content.strip()}

    @functools.cached_property
    def _added_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after every text."""
        word = "a" if self._encode_list("a") else self.decode([min(set(range(self.vocab_size)) - set(self._markers))])
        bare, framed = self._encode_list(word), self.hf.encode(word, verbose=False)
        start = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    def _encode_list(self, text: str, **options: bool) -> list[int]:
        return list(self._encode(text, **options))

    def _encode(self, text: str, **options: bool) -> Iterable[int]:
        if half := not text.isascii() and _SURROGATE.search(text):
            raise DataError(f"the text holds {half[0]!a}, half of a surrogate pair.")
        call = functools.partial(self.hf, add_special_tokens=False, verbose=False, **options)
        if len(text) > PIECE_SIZE and self.hf.is_fast:
            return encode_in_pieces(functools.partial(call, return_offsets_mapping=True), text)
        return call(text, return_attention_mask=False)["input_ids"]


def _template_text(text_or_path: str) -> str:
    if "{{" in text_or_path or "{%" in text_or_path:
        return text_or_path
    path = epath.Path(text_or_path)
    if not path.exists() or path.is_dir():
        raise ConfigError(f"chat_template={text_or_path!r} is neither Jinja text nor a file.")
    return path.read_text(encoding="utf-8")


@functools.cache
@console.doing("Loading the tokenizer")
def _load(
    name: str | None, folder: pathlib.Path | None, chat_template: str | None, add_tokens: tuple[str, ...]
) -> Tokenizer:
    import transformers

    if name is None:
        if add_tokens:
            raise ConfigError("add_tokens needs a tokenizer to add them to. Set model.pretrained, or `tokenizer`.")
        eos = transformers.AddedToken("</s>", lstrip=False, rstrip=False, special=True)
        hf = transformers.ByT5Tokenizer(eos_token=eos, extra_ids=0, split_special_tokens=True)
    else:
        hf = load_tokenizer(name)
    ids = add_to_tokenizer(hf, add_tokens, str(name)) if add_tokens else ()
    new_template = None if chat_template == hf.chat_template else chat_template
    if new_template is not None:
        hf.chat_template = new_template
    new_tokens = dict(zip(add_tokens, ids, strict=True))
    return Tokenizer(
        hf=hf, name=name or "the byte tokenizer", folder=folder, new_template=new_template, new_tokens=new_tokens
    )


def encode_in_pieces(encode: Callable[[str], Mapping[str, Any]], text: str) -> Iterator[int]:
    """Yields the ids of the whole text. `encode` must return `input_ids` and `offset_mapping`.

    A tokenizer takes over a hundred times a text's size in memory, so a long text is given to it in pieces.

    The pieces overlap, and are joined at a point where a token ends in both. The result can differ from tokenizing the
    whole text at once only within a word that is longer than the margin.
    """
    start = done = 0
    while True:
        encoded = encode(text[start : start + PIECE_SIZE])
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        first = _tokens_up_to(offsets, done - start) if done > start else 0
        if done > start and (not first or offsets[first - 1][1] != done - start):
            start = done  # No token ends at the seam now, so go on from there without context.
            continue
        last = _tokens_up_to(offsets, PIECE_SIZE - _MARGIN)
        if start + PIECE_SIZE >= len(text) or last <= first:
            yield from ids[first:]
            start = done = start + PIECE_SIZE
            if done >= len(text):
                return
            continue
        yield from ids[first:last]
        context = _tokens_up_to(offsets, offsets[last - 1][1] - _MARGIN)
        start, done = start + offsets[(context or last) - 1][1], start + offsets[last - 1][1]


def _tokens_up_to(offsets: Offsets, character: int) -> int:
    """Counts the tokens that end by this character, stopping where no character is split between two tokens."""
    for count in range(len(offsets) - 1, 0, -1):
        (start, end), (next_start, next_end) = offsets[count - 1], offsets[count]
        if start < end <= min(character, next_start) and end < next_end:
            return count
    return 0
