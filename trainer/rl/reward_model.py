"""A pretrained reward model as a reward function."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from trainer.core import trees
from trainer.data.chat.columns import Columns
from trainer.data.chat.messages import is_assistant
from trainer.data.chat.prompts import encode_answered
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.chat.tool_calls import calls_of
from trainer.data.example import Tally
from trainer.data.readers import Record
from trainer.errors import ConfigError
from trainer.hf import hub
from trainer.models.decoder.reward import RewardModel
from trainer.system import devices
from trainer.tokens.batch import TokenBatch, plain_batch
from trainer.train.computing import Precision, resolve_precision

__all__ = ["ModelReward"]

_LEAST_WIDTH = 32


@dataclasses.dataclass(frozen=True)
class ModelReward:
    """Rewards a completion with a decoder's score of the prompt and the completion together.

    The model uses its own tokenizer and chat template. It gets the tokens that `trainer.data.Preference` would give
    it in training. It is loaded whole onto one device when it is first called.

    Attributes:
        pretrained: The hub name or folder of a sequence classifier with one label, such as an export of
            `configs/reward.py`.
        precision: The type that it is held and computed in. By default, what suits the device.

    Example:
        >>> rewards = {"helpful": trainer.rl.ModelReward("runs/reward/export")}
    """

    pretrained: str
    precision: Precision | None = None

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        """Returns the score of each completion.

        Args:
            prompts: Strings, or lists of messages.
            completions: The whole answers, in the same form.
            **columns: The data's other columns. The chat template gets `tools` and `chat_template_kwargs` from them.
        """
        lists = {name: column for name, column in columns.items() if isinstance(column, list)}
        texts = [
            self._encode(prompt, completion, {name: column[number] for name, column in lists.items()})
            for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        self._model.check_length(max(map(len, texts)))
        # Widths are powers of two, so that few shapes are compiled.
        widths = np.array([1 << (max(_LEAST_WIDTH, len(ids)) - 1).bit_length() for ids in texts])
        scores = np.zeros(len(texts))
        for width in np.unique(widths):
            waiting, rows = np.flatnonzero(widths == width), max(1, devices.current().row_tokens // width)
            for chosen in np.split(waiting, range(rows, len(waiting), rows)):
                ids = np.full((rows, width), -1, np.int32)
                for row, index in enumerate(chosen):
                    ids[row, : len(texts[index])] = texts[index]
                scores[chosen] = np.asarray(self._score(ids))[: len(chosen)]
        return scores.tolist()

    def check(self, prompts: Sequence[Any]) -> None:
        """Raises unless the model has a reward head and can read these prompts. It loads no weights.

        Args:
            prompts: Strings, or lists of messages.
        """
        if len(hub.head_labels(self._model.source_config(), "ForSequenceClassification") or ()) != 1:
            raise ConfigError(f"{self.pretrained} is no reward model: it is not a sequence classifier with one label.")
        _ = self._model.architecture
        for prompt in prompts:
            self._encode(prompt, "" if isinstance(prompt, str) else [{"role": "assistant", "content": ""}], {})

    def _encode(self, prompt: Any, completion: Any, columns: dict[str, Any]) -> list[int]:
        if not isinstance(prompt, str) and is_assistant(prompt[-1]) and not calls_of(prompt[-1]):
            prompt = prompt[:-1]  # It is the start of the answer, which the completion includes.
        variables = Columns(Record(columns), Tally()).variables
        ids = encode_answered(Tokenizer.load(self.pretrained), prompt, completion, variables)
        while len(ids) > 1 and ids[-1] == self._pad_id:  # transformers scores the last token that is not padding.
            ids.pop()
        return ids

    @functools.cached_property
    def _model(self) -> RewardModel:
        return RewardModel(pretrained=self.pretrained)

    @functools.cached_property
    def _pad_id(self) -> int | None:
        return self._model.config.get_text_config().pad_token_id

    @functools.cached_property
    def _score(self) -> Callable[[np.ndarray], jax.Array]:
        model, dtype = self._model, resolve_precision(self.precision)
        shapes = jax.eval_shape(
            lambda: trees.cast_floats(model.init(jax.random.key(0), _batch(np.zeros((1, 1), int))), dtype)
        )
        params = model.initial_weights().transform({"params": shapes["params"]})["params"]

        def score(params: trees.Tree, ids: jax.Array) -> jax.Array:
            with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
                output: Any = model.apply({"params": params}, _batch(ids))
            return output.rewards[:, 0, 0]

        return functools.partial(jax.jit(score), params)


def _batch(ids: Any) -> TokenBatch:
    """One text in each row, with -1 for padding. To the model it is a pair whose completions are empty."""
    batch = plain_batch(ids.clip(0), ids >= 0)
    batch["example_mask"] = ids[:, :1] >= 0
    return batch
