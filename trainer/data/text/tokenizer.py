"""A thin wrapper over a transformers tokenizer and its chat template."""

import dataclasses
import datetime
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from trainer import hub
from trainer.errors import ConfigError, DataError, NoTokenizer

__all__ = ["TEMPLATE_DATE", "Message", "Tokenizer"]

Message = Mapping[str, Any]

TEMPLATE_DATE = datetime.date(2025, 1, 1)
"""What a chat template is told when it asks for today's date, so that every launch sees the same tokens."""

_DATE_DIRECTIVES = ("%-d", "%-m", *(f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTUwWxXyYzZ"))
# A macro hides the function of the same name that transformers gives to templates.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({code!r}, {TEMPLATE_DATE.strftime(code)!r})" for code in _DATE_DIRECTIVES)
    + " }}{% endmacro %}\n"
)
_GENERATION_TAG = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Tokenizer:
    """Turns text and chats into token ids. Get one from `load`.

    Attributes:
        hf: The transformers tokenizer. It is shared by all who load the same name, so don't change it.
        name: What messages call it.
    """

    hf: Any
    name: str

    @staticmethod
    def load(name_or_folder: str | os.PathLike[str] | None, chat_template: str | None = None) -> "Tokenizer":
        """Loads a model's tokenizer, once in a process.

        Args:
            name_or_folder: A hub name or a folder. With None the tokens are UTF-8 bytes, and nothing is downloaded.
            chat_template: Jinja text, or the path of a file with it, to use in place of the model's own.
        """
        name = None if name_or_folder is None else os.fspath(name_or_folder)
        return _load(name, None if chat_template is None else _template_text(chat_template))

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
    def appends_eos(self) -> bool:
        """Whether `encode` ends every text with EOS."""
        return self.encode("a")[-1:] == [self.eos_id] != self.encode("a", add_special_tokens=False)[-1:]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the token ids, the same wherever the files lie."""
        if self.hf.is_fast:
            rules = json.loads(self.hf.backend_tokenizer.to_str())
            rules.update(truncation=None, padding=None)  # Left over from the latest call.
        else:
            rules = {"class": type(self.hf).__name__, "vocabulary": self.hf.get_vocab()}
        settings = [self.hf.special_tokens_map, self.hf.split_special_tokens, self.hf.chat_template, TEMPLATE_DATE]
        return hashlib.sha256(json.dumps([rules, settings], sort_keys=True, default=str).encode()).hexdigest()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of plain text."""
        return self._encode(text, add_special_tokens=add_special_tokens)

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of text from `render`, which spells out its own special tokens."""
        return self._encode(text, add_special_tokens=False, split_special_tokens=False)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return self.hf.decode(
            [int(token) for token in ids], skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = False, **variables: Any) -> str:
        """A chat as text. `variables`, such as `tools`, go to the template."""
        return self._apply_template(messages, variables, tokenize=False, add_generation_prompt=add_generation_prompt)

    def generation_mask(self, messages: Sequence[Message], **variables: Any) -> list[bool] | None:
        """Which tokens of the rendered chat lie between `{% generation %}` tags; None if tags can't tell."""
        if not self.hf.is_fast or not _GENERATION_TAG.search(self._template(variables)):
            return None
        encoded = self._apply_template(
            messages,
            variables,
            return_dict=True,
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"verbose": False, "split_special_tokens": False},
        )
        return [bool(flag) for flag in encoded["assistant_masks"]]

    def template_mentions(self, name: str) -> bool:
        """Whether the chat template has this name in it. One that doesn't can't be using it."""
        return name in str(self.hf.chat_template)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files that transformers loads, with the chat template in use, to a local folder."""
        self.hf.save_pretrained(os.fspath(folder))

    def _encode(self, text: str, **options: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"the text holds {text[error.start]!a}, half of a surrogate pair.") from None
        return self.hf.encode(text, verbose=False, **options)

    def _template(self, variables: Mapping[str, Any]) -> str:
        if not self.has_chat_template:
            raise ConfigError(
                f"The data holds chats or instructions, but {self.name} has no chat template. "
                "Set the pipeline's chat_template to Jinja text or a file, or use a chat model."
            )
        template = self.hf.get_chat_template(tools=variables.get("tools"))
        return _FIXED_CLOCK + template if "strftime_now" in template else template

    @functools.cached_property
    def _content_type(self) -> type | None:
        """`str` or `list` if the template shows only that kind of content. Given the other, many drop or garble it."""

        def shows(content: Any) -> bool:
            try:
                text = self._run_template([{"role": "user", "content": content}], {}, tokenize=False)
            except DataError:
                return False
            return "a probe" in text and repr("a probe") not in text

        shown = [type(content) for content in ("a probe", [{"type": "text", "text": "a probe"}]) if shows(content)]
        return shown[0] if len(shown) == 1 else None

    def _apply_template(self, messages: Sequence[Message], variables: Mapping[str, Any], **options: Any) -> Any:
        return self._run_template([_with_content_as(self._content_type, m) for m in messages], variables, **options)

    def _run_template(self, messages: list[Message], variables: Mapping[str, Any], **options: Any) -> Any:
        import jinja2

        template = self._template(variables)
        try:
            return self.hf.apply_chat_template(messages, chat_template=template, **variables, **options)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error.message}") from error
        except Exception as error:  # A template is a program, and can raise anything.
            raise DataError(f"the chat template refused these messages: {error}") from error


def _with_content_as(kind: type | None, message: Message) -> Message:
    content = message.get("content")
    if kind is list and isinstance(content, str):
        return {**message, "content": [{"type": "text", "text": content}]}
    if kind is str and isinstance(content, list) and message["role"] != "tool":
        if others := [part["type"] for part in content if "text" not in part or part["type"] != "text"]:
            raise DataError(f"a message has a part of type {others[0]!r}, but the chat template shows only text.")
        return {**message, "content": "".join(part["text"] for part in content)}
    return message


def _template_text(text_or_path: str) -> str:
    if "{{" in text_or_path or "{%" in text_or_path:
        return text_or_path
    path = epath.Path(text_or_path)
    if not path.exists() or path.is_dir():
        raise ConfigError(f"chat_template={text_or_path!r} is neither Jinja text nor a file.")
    return path.read_text()


@functools.cache
def _load(name: str | None, chat_template: str | None) -> Tokenizer:
    import transformers

    if name is None:
        eos = transformers.AddedToken("</s>", lstrip=False, rstrip=False, special=True)
        hf = transformers.ByT5Tokenizer(eos_token=eos, extra_ids=0, split_special_tokens=True)
    else:
        folder = hub.tokenizer_folder(name)
        try:
            hf = transformers.AutoTokenizer.from_pretrained(os.fspath(folder), trust_remote_code=False)
        except Exception as error:  # Missing and broken files surface as many kinds of error.
            raise NoTokenizer(f"Can't load a tokenizer from {name}: {' '.join(str(error).split())[:300]}") from error
        # Given only a config.json, transformers builds a tokenizer that knows no words.
        if len(hf) <= len(hf.all_special_ids) + 1:
            raise NoTokenizer(f"{name} has no tokenizer files. Set the pipeline's tokenizer to a model that has them.")
    if chat_template is not None:
        hf.chat_template = chat_template
    return Tokenizer(hf=hf, name=name or "the byte tokenizer")
