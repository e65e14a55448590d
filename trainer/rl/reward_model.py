"""A pretrained reward model as a reward function."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from PIL import Image

from trainer.core.context import Context
from trainer.core.microbatches import each_microbatch
from trainer.data.chat.columns import Columns
from trainer.data.chat.messages import is_assistant, map_strings
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.chat.tool_calls import Message, calls_of
from trainer.data.example import Example, Tally
from trainer.data.images.packing import with_images
from trainer.data.images.processors import IMAGE_TOKEN, ImageProcessor, Limits
from trainer.data.images.prompts import PromptImages, has_image
from trainer.data.images.reading import ImageReference, image_references
from trainer.data.layouts.batcher import Batcher
from trainer.data.layouts.packing import Packer
from trainer.data.layouts.rows import PackedRows
from trainer.data.readers import Record
from trainer.data.runner import Runner
from trainer.data.sharing import Sharing
from trainer.data.tasks.chat_encoder import ChatEncoder, encode_answered
from trainer.errors import ConfigError
from trainer.hf import hub
from trainer.models.decoder.reward import RewardModel
from trainer.models.vlm.families import VISION_FAMILIES
from trainer.models.vlm.model import VisionRewardModel
from trainer.rl.episodes import last_text
from trainer.sampling.slots import power_of_two
from trainer.system import devices
from trainer.tokens.layout import pair_layout
from trainer.train.computing import Precision
from trainer.train.runner import StepRunner
from trainer.train.sharding import AXES, ShardingStrategy

__all__ = ["ModelReward"]

Text = str | Sequence[Message]

_LEAST_WIDTH = 32


@dataclasses.dataclass(frozen=True)
class ModelReward:
    """Rewards a completion with a decoder's score of the prompt and the completion together.

    The model uses its own tokenizer and chat template. It gets the tokens that `trainer.data.Preference` would give
    it in training, and is loaded when it is first called. Among `train_ds.rewards` it is a frozen model, sharded over
    the run's mesh like any other. Anywhere else only one host may call it, so it is held whole on one device. If it
    has an image encoder, it gets the images too, as its own processor scales them. Otherwise it reads the text alone.

    Attributes:
        pretrained: The hub name or folder of a sequence classifier with one label, such as an export of
            `configs/reward.py`.
        precision: The type that it is held and computed in. By default, what suits the device.

    Example:
        >>> rewards = {"helpful": trainer.rl.ModelReward("runs/reward/export")}
    """

    pretrained: str
    precision: Precision | None = None

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], images: Sequence[Any] = (), **columns: Any
    ) -> list[float]:
        """Returns the score of each completion.

        Args:
            prompts: Strings, or lists of messages.
            completions: The whole answers, in the same form.
            images: For each completion, a list of the PIL images that it and its prompt mark.
            **columns: The data's other columns. The chat template gets `tools` and `chat_template_kwargs` from them.
        """
        return self._scores(self._on_one_device, prompts, completions, images, **columns)

    def _scores(
        self,
        runner: Runner,
        /,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        images: Sequence[Any] = (),
        **columns: Any,
    ) -> list[float]:
        lists = {name: column for name, column in columns.items() if isinstance(column, list)}
        reader, texts = self._images, []
        references = [_references(each) for each in images or [None] * len(prompts)]
        for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            row = {name: column[number] for name, column in lists.items()}
            texts.append(self._encode(prompt, completion, row, references[number]))
        self._model.check_length(max(map(len, texts)))
        # To the model, a text is the prompt of a pair whose completions are empty.
        examples = [
            Example(
                tokens=pair_layout(ids, [], []),
                values={"example_ids": np.array(number, np.int32)},
                info={"images": reader.inspect(references[number]) if reader else []},
            )
            for number, ids in enumerate(texts)
        ]
        batcher = _batcher(examples, runner.shards).with_sharing(Sharing(None, tuple(self._model.length_switches())))
        if reader:
            batcher = with_images(batcher, reader.processor, None)
        scores = np.zeros(len(texts))
        for microbatch in each_microbatch(batcher(examples).arrays):
            is_real = microbatch["example_mask"]
            scores[microbatch["example_ids"][is_real]] = runner.apply(microbatch, _rewards)[is_real]
        return scores.tolist()

    def check(self, prompts: Sequence[Text]) -> None:
        """Raises unless the model has a reward head and can read these prompts. It loads no weights.

        Args:
            prompts: Strings, or lists of messages.
        """
        config = self._model.source_config()
        # Our export names no class for a family that transformers has no classifier for.
        labels = (
            hub.head_labels(config, "ForSequenceClassification")
            if config.get("architectures")
            else config.get("id2label")
        )
        if len(labels or ()) != 1:
            raise ConfigError(f"{self.pretrained} is no reward model: it is not a sequence classifier with one label.")
        _ = self._model.architecture
        for prompt in prompts:
            self._encode(prompt, "" if isinstance(prompt, str) else [{"role": "assistant", "content": ""}], {}, [])

    def _beside(self, model: Runner) -> Callable[..., list[float]]:
        """The same reward function, sharded over the mesh of `model`. Every host has to call it."""
        return functools.partial(self._scores, model.beside(self._model, self.precision))

    def _encode(
        self, prompt: Text, completion: Text, columns: dict[str, Any], images: Sequence[ImageReference]
    ) -> list[int]:
        if not isinstance(prompt, str) and is_assistant(prompt[-1]) and not calls_of(prompt[-1]):
            prompt = prompt[:-1]  # It is the start of the answer, which the completion includes.
        variables = Columns(Record(columns), Tally()).variables
        encoder, reader = ChatEncoder(tokenizer=self._tokenizer), self._images
        if reader and images:
            encoder = dataclasses.replace(encoder, images=reader, placeholders=reader.placeholders)
            prompt, completion = _with_images_first(prompt, completion, reader.processor)
        else:
            prompt = prompt.replace(IMAGE_TOKEN, "") if isinstance(prompt, str) and images else prompt
            tokens = [reader.processor.image_token] if reader else []
            prompt, completion = (_broken(_text_of(text), tokens) for text in (prompt, completion))
        ids = encode_answered(encoder, prompt, completion, variables, images)
        while len(ids) > 1 and ids[-1] == self._pad_id:  # transformers scores the last token that is not padding.
            ids.pop()
        return ids

    @functools.cached_property
    def _model(self) -> RewardModel:
        config = hub.read_json(hub.model_folder(self.pretrained) / "config.json")
        has_processor = any(hub.model_folder(self.pretrained).glob("*processor_config.json"))
        reads_images = config.get("model_type") in VISION_FAMILIES and has_processor
        return (VisionRewardModel if reads_images else RewardModel)(pretrained=self.pretrained)

    @functools.cached_property
    def _images(self) -> PromptImages | None:
        if not self._model.reads_images:
            return None
        return PromptImages(processor=ImageProcessor.load(self.pretrained, Limits()))

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._images.load_tokenizer(None, None, ()) if self._images else Tokenizer.load(self.pretrained)

    @functools.cached_property
    def _pad_id(self) -> int | None:
        return self._model.config.get_text_config().pad_token_id

    @functools.cached_property
    def _on_one_device(self) -> Runner:
        return StepRunner.of_frozen(self._model, _OneDevice(), self.precision)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OneDevice(ShardingStrategy):
    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.reshape(jax.local_devices()[:1], [1] * len(AXES)), AXES)


def _references(images: object) -> list[ImageReference]:
    """In a run on text, a column of this name may hold anything."""
    pictures = [image for image in images if isinstance(image, Image.Image)] if isinstance(images, list) else []
    return image_references(Record({"images": pictures}))


def _with_images_first(prompt: Text, completion: Text, processor: ImageProcessor) -> tuple[Text, Text]:
    """Only a prompt can have images, so it takes the completion's messages up to the last one that has any."""
    typed = [processor.image_token, processor.marker, IMAGE_TOKEN]
    if isinstance(prompt, str) or isinstance(completion, str):
        return prompt, _broken(completion, typed)
    last = max((n for n, message in enumerate(completion) if has_image(message)), default=-1)
    return [*prompt, *_broken(completion[: last + 1], typed)], _broken(completion[last + 1 :], typed)


def _broken(text: Any, markers: Sequence[str]) -> Any:
    """Puts a space into these markers. A model may write one, and it must not stand for an image."""
    for marker in markers:
        text = map_strings(operator.methodcaller("replace", marker, f"{marker[0]} {marker[1:]}"), text)
    return text


def _text_of(text: Text) -> Text:
    """A chat without the parts that mark its images."""
    if isinstance(text, str):
        return text
    return [{**message, "content": last_text([message])} if has_image(message) else message for message in text]


def _batcher(examples: Sequence[Example], shards: int) -> Batcher:
    """Its widths and slots are powers of two, so that few shapes are compiled."""
    limit, sizes = devices.current().row_tokens, [example.size for example in examples]
    wanted = max(_LEAST_WIDTH, *sizes, min(limit, sum(sizes) // shards))
    wide, count = power_of_two(wanted), power_of_two(len(examples))
    packer = Packer(widths=(wide // 2, wide), limit=wide, shards=shards, batch_size=count, smallest=1, largest=wide)
    layout = PackedRows()
    return Batcher(packer=packer, pack=layout.pack, token_mask=layout.token_mask, like=examples[0])


def _rewards(context: Context) -> jax.Array:
    return context.preds.rewards[..., 0]
