"""The base of the pipelines over prompts. It gives their fields to a `ChatEncoder`, and joins in their images."""

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from etils import epath

from trainer.core.from_root import from_root
from trainer.core.marks import Location
from trainer.data.chat.columns import NOT_TEMPLATE_VARIABLES, has_chat_columns, with_blank_system, without_chat_columns
from trainer.data.chat.messages import text_as_chat
from trainer.data.chat.rows import NO_PROMPT, Placeholder, Row
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encode, Encoder
from trainer.data.example import Example, Tally
from trainer.data.images.packing import with_images
from trainer.data.images.processors import ImageProcessor, Limits
from trainer.data.images.prompts import PromptImages
from trainer.data.layouts.batcher import Batcher
from trainer.data.predictors import Predictor, generating_predictor
from trainer.data.readers import Record
from trainer.data.runner import Runner
from trainer.data.tasks.chat_encoder import ChatEncoder, encode_prompt
from trainer.data.token_pipeline import TokenPipeline, tokenizer_of
from trainer.errors import ConfigError, DataError
from trainer.export.ollama import begin_modelfile
from trainer.tokens.spec import TokenSpec

_ROWS_LOOKED_AT = 100
_EXAMPLES_SEARCHED = 2_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatPipeline(TokenPipeline):
    """The base of the pipelines whose rows have a prompt, as a string or as a chat.

    Attributes:
        use_chat_template: Sends plain strings through the chat template, as a user's and an assistant's message.
            By default they go through it only if the model reads images.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`. A row's own column
            of this name overrides them one by one.
        special_tokens_as_text: Whether a special token that is typed in a message is spelled out, so that it marks
            nothing. By default it is, except in the assistant's messages and for the marker of an image or a sound.
        processor: The hub name or folder with the settings for images. By default it is the model's, if that reads
            images. Without one, rows are text alone.
        image_folder: What image paths are relative to, itself relative to the data file.
        min_pixels: The least area that an image is scaled to. By default it is the checkpoint's.
        max_pixels: The greatest area that the encoder sees of an image. By default it is the checkpoint's.
        tile_size: For SmolVLM, the side of the squares that the encoder sees.
        split_images: For SmolVLM, whether an image is shown as a grid of tiles as well as whole.
        image_size: For SmolVLM, the longer edge that an image is scaled to first, which decides the grid. By default
            there are as many tiles as in the checkpoint's own setting.
    """

    is_seq2seq: ClassVar[bool] = False
    """Whether its tokens are for an encoder-decoder, and not for a decoder."""
    _has_targets: ClassVar[bool] = True  # Whether the data's own answers are trained on.
    _compares_answers: ClassVar[bool] = False

    use_chat_template: bool = from_root("model.reads_images", False)
    chat_template_kwargs: Mapping[str, Any] | None = None
    special_tokens_as_text: bool | None = None
    processor: Location[str | None] = from_root("model.image_processor", None)
    image_folder: Location[str | None] = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    tile_size: int | None = None
    split_images: bool | None = None
    image_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise ConfigError(f"chat_template_kwargs must be a dictionary, not {self.chat_template_kwargs!r}.")
        if reserved := sorted(NOT_TEMPLATE_VARIABLES.intersection(self.chat_template_kwargs or ())):
            raise ConfigError(f"chat_template_kwargs can't set {reserved[0]!r}, which the pipeline decides.")

    @functools.cached_property
    def images(self) -> PromptImages | None:
        """The part that reads a prompt's images, if prompts may have any."""
        limits = {field.name: getattr(self, field.name) for field in dataclasses.fields(Limits)}
        if self.processor is not None:
            return PromptImages(
                processor=ImageProcessor.load(self.processor, Limits(**limits)), folder=self.image_folder
            )
        if given := [name for name in ("image_folder", *limits) if getattr(self, name) is not None]:
            raise ConfigError(f"{given[0]} needs a model that reads images, such as a VisionLanguageModel.")
        return None

    @property
    def grouped_by(self) -> str:  # type: ignore[override]
        """What the rows that are held out together have in common."""
        return "image" if self.images else "prompt"

    @functools.cached_property
    def chat_encoder(self) -> ChatEncoder:
        """The part that turns a row into tokens."""
        return ChatEncoder(**self._chat_settings())

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        if self.images:
            return self.images.load_tokenizer(self.tokenizer, self.chat_template, self.add_tokens)
        return super().loaded_tokenizer

    @property
    def other_columns(self) -> Collection[str]:
        """Further columns that the pipeline reads. They are not counted as unused."""
        return self.images.columns if self.images else ()

    def read_row(self, record: Record, tally: Tally) -> Row:
        """Reads the prompt and its completions, as text or messages."""
        raise NotImplementedError

    def placeholders(self, row: Row) -> Sequence[Placeholder]:
        """Override this to expand text in the rendered prompt, such as an image's marker, before it is tokenized.

        Give one for each occurrence, in order. A row is dropped if truncation would cut into an expansion.
        """
        return self.images.placeholders(row) if self.images else ()

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        return self._with_images(self._encode_text, record, tally)

    def encoder(self, records: Iterable[Record]) -> Encoder:
        """If a column sends some rows of a source through the chat template, the encoder sends all of them."""
        return Encoder(in_one_form(self, self.encode, records), self.skip_bad_rows, check=_check_prompts)

    def linked_files(self, record: Record) -> Iterable[str]:
        return self.images.paths(record, self.read_row) if self.images else ()

    def load(self) -> Dataset:
        dataset = super().load()
        return self.images.identify(dataset) if self.images else dataset

    def batcher(self, like: Example, sizes: np.ndarray, shards: int, every: Iterable[Example] | None = None) -> Batcher:
        batcher = super().batcher(like, sizes, shards, every)
        return with_images(batcher, self.images.processor, every) if self.images else batcher

    def token_spec(self) -> TokenSpec:
        spec = dataclasses.replace(super().token_spec(), compares_answers=self._compares_answers)
        tokenizer = self.loaded_tokenizer
        if self.images:
            spec = dataclasses.replace(spec, pixels_per_token=self.images.processor.token_size)
        if not self._has_targets:
            return spec
        return dataclasses.replace(
            spec, chat_tokens=lambda: tokenizer.chat_token_ids, turn_ends=lambda: tokenizer.turn_end_ids
        )

    def export(self, folder: epath.Path) -> None:
        super().export(folder)
        if self.images:
            self.images.processor.save(folder)
        elif self.loaded_tokenizer.has_chat_template and reads_chats(self):
            self._begin_modelfile(folder)

    def predictor(self, model: Runner) -> Predictor:
        """Has the model answer each row's prompt."""

        def prompt(record: Record, tally: Tally) -> Sequence[int]:
            ids = self.chat_encoder.prompt(self._transformed(record), tally)
            if len(ids) > self.max_length:  # The model says if it has too few positions.
                tally.count(f"have a prompt that is kept whole, but is longer than max_length={self.max_length}")
            return ids

        return generating_predictor(model, self.loaded_tokenizer, prompt)

    def learned_fields(self) -> dict[str, Any]:
        # If a model was trained on chats, a plain string to predict for must go through the chat template too.
        return super().learned_fields() | ({"use_chat_template": True} if reads_chats(self) else {})

    def for_evaluation(self) -> Self:
        pipeline = super().for_evaluation()
        if not self.use_chat_template and self.loaded_tokenizer.has_chat_template and self._forms == {"chat"}:
            return dataclasses.replace(pipeline, use_chat_template=True)
        return pipeline

    def _encode_text(self, record: Record, tally: Tally) -> Iterable[Example]:
        """The row's examples, apart from their images."""
        raise NotImplementedError

    def _with_images(self, encode_text: Encode, record: Record, tally: Tally) -> Iterable[Example]:
        if self.images is None:
            return encode_text(record, tally)
        return self.images.encode(self.images.with_references(record, self._read_messages), tally, encode_text)

    def _read_messages(self, record: Record, tally: Tally) -> Row:
        """Reads a row to find the images in its content parts. One to predict for may lack its answers."""
        with contextlib.suppress(DataError):
            return self.read_row(record, tally)
        return self.chat_encoder.read_prompt(record, tally)

    def _chat_settings(self) -> dict[str, Any]:
        """The arguments that every `ChatEncoder` takes."""
        return {
            "tokenizer": self.loaded_tokenizer,
            "max_length": self.max_length,
            "use_chat_template": self.use_chat_template,
            "chat_template_kwargs": self.chat_template_kwargs or {},
            "special_tokens_as_text": self.special_tokens_as_text,
            "images": self.images,
            "placeholders": self.placeholders,
        }

    def _encoder_key(self) -> object:
        return self.chat_encoder.key

    @property
    def _links_files(self) -> bool:
        return self.images is not None

    def _begin_modelfile(self, folder: epath.Path) -> None:
        tokenizer, variables = self.loaded_tokenizer, self.chat_template_kwargs or {}
        begin_modelfile(
            folder,
            lambda chat: tokenizer.render(chat, add_generation_prompt=True, **variables),
            variables=variables,
            added_bos=tokenizer.hf.bos_token if tokenizer.prepends_bos else None,
            ends=[tokenizer.decode([end]) for end in self._end_ids()],
        )

    def _end_ids(self) -> list[int]:
        """The tokens that can end an answer."""
        tokenizer = self.loaded_tokenizer
        return [token for token in dict.fromkeys([*tokenizer.turn_end_ids, tokenizer.eos_id]) if token is not None]

    def _trained_form(self) -> dict[str, Any]:
        return super()._trained_form() | {
            "use_chat_template": reads_chats(self),
            "chat_template_kwargs": dict(self.chat_template_kwargs or {}),
            "special_tokens_as_text": self.special_tokens_as_text,
        }

    def _stop_ids(self) -> list[int]:
        """The end tokens that are targets in an evenly spaced sample of the examples, or all of them without data."""
        if not self._has_targets:
            return []
        ends = self._end_ids()
        if self.path is None and self.source is None:
            return ends
        examples, missing = self.dataset.examples, set(ends)
        for number in np.unique(np.linspace(0, len(examples) - 1, _EXAMPLES_SEARCHED, dtype=int)):
            for name, column in examples[number].tokens.items():
                if name.endswith("labels"):
                    missing = {token for token in missing if token not in column}
            if not missing:
                break
        return [token for token in ends if token not in missing]

    @functools.cached_property
    def _forms(self) -> set[str]:
        """The forms in which the rows are trained: "plain", "chat" or both."""
        found: set[str] = set()
        if self.path is None and self.source is None:
            return found
        for source in self.sources():
            first = itertools.islice(source.records(), _ROWS_LOOKED_AT)
            forms = set(filter(None, (_form_of(self, record) for record in first)))
            if "plain" in forms and self.loaded_tokenizer.has_chat_template:
                forms = {"chat"} if any(map(has_chat_columns, source.records())) else forms
            found |= forms
        return found


def in_one_form(pipeline: ChatPipeline, encode: Encode, records: Iterable[Record]) -> Encode:
    """Wraps `encode` for a source, of which `records` are all the rows or, in a stream, the first."""
    if pipeline.use_chat_template or not pipeline.loaded_tokenizer.has_chat_template:
        return encode
    if any(map(has_chat_columns, records)):
        return lambda record, tally: encode(with_blank_system(record), tally)

    def encode_as_it_is(record: Record, tally: Tally) -> Iterable[Example]:
        if has_chat_columns(record) and _form_of(pipeline, without_chat_columns(record)) == "plain":
            raise DataError(
                "this row has a system message, tools or a history, which need the chat template, but the first "
                "rows have none and were used as plain strings. Set use_chat_template=True."
            )
        return encode(record, tally)

    return encode_as_it_is


def _form_of(pipeline: ChatPipeline, record: Record) -> str | None:
    with contextlib.suppress(DataError, NotImplementedError):  # A bad row is reported when it is encoded.
        return "plain" if isinstance(pipeline.read_row(record, Tally()).prompt, str) else "chat"
    return None


def _check_prompts(tally: Tally) -> None:
    if (count := tally.counts[NO_PROMPT]) > tally.rows / 2:
        raise DataError(
            f"{tally.first[NO_PROMPT]}: {count:,} of {tally.rows:,} rows would have an empty prompt. Name the "
            "column that holds it with columns={'prompt': ...}, or add an empty 'prompt' column."
        )


def reads_chats(pipeline: object) -> bool:
    """Whether any of a pipeline's data goes through the chat template."""
    return isinstance(pipeline, ChatPipeline) and (pipeline.use_chat_template or "chat" in pipeline._forms)


def encode_question(pipeline: object, text: str, *, as_chat: bool, images: Sequence[str] = ()) -> Sequence[int]:
    """The tokens of a prompt that a person typed: a user's message in one of the pipeline's rows, or a plain string."""
    if not isinstance(pipeline, ChatPipeline):
        return encode_prompt(tokenizer_of(pipeline), text)
    encoder = dataclasses.replace(pipeline.chat_encoder, max_length=sys.maxsize)  # Nothing would tell of a cut.
    if not (as_chat or images):
        return encoder.text_ids(text)
    prompt = list(text_as_chat(text, "user")) if as_chat else text
    if not as_chat:
        encoder = dataclasses.replace(encoder, use_chat_template=False)
    return encoder.prompt(Record({"prompt": prompt, **({"images": list(images)} if images else {})}), Tally())
