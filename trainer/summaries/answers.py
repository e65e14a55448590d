"""What a language model answers to fixed prompts."""

import dataclasses
from collections.abc import Sequence

from trainer.core.from_root import from_root
from trainer.core.keys import Key
from trainer.core.trees import Tree
from trainer.data.runner import Runner
from trainer.data.tasks.chat_pipeline import encode_question, reads_chats
from trainer.data.token_pipeline import TokenPipeline, tokenizer_of
from trainer.sampling.sampler import Sampler
from trainer.sampling.settings import SamplingSettings
from trainer.summaries.base import HostSummary, TextValue

__all__ = ["Answers"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answers(SamplingSettings, HostSummary):
    """Logs a language model's answers to a few fixed prompts. To score answers, use `trainer.GenerationEvaluator`.

    Attributes:
        prompts: The texts to answer. With none, nothing is logged.
        plain: Continues each prompt as it is. Otherwise it is a user's message, if the training data holds chats.
        seed: The seed of the random draws, which are the same at every step.
        params: The key of the weights to sample from.
        train_ds: The pipeline whose tokenizer is used. By default it is the trainer's.

    Example:
        >>> answers = trainer.summaries.Answers(prompts=["What is a prime number?"], max_new_tokens=100)
        >>> evaluator = trainer.Evaluator(every=500, summaries={"answers": answers})
    """

    prompts: Sequence[str] = ()
    plain: bool = False
    max_new_tokens: int = 64
    seed: int = 0
    params: Key = "all_params"
    train_ds: TokenPipeline = from_root("train_ds")

    def check(self, model: Runner) -> None:
        if self.prompts:
            self._sampler(model).check(self._prompt_ids())

    def on_host(self, model: Runner, params: Tree) -> TextValue | None:
        if not self.prompts:
            return None
        answers = self._sampler(model)(params, self._prompt_ids(), seed=self.seed)
        return TextValue([f"{prompt}\n→ {answer.text}" for prompt, answer in zip(self.prompts, answers, strict=True)])

    def _prompt_ids(self) -> list[Sequence[int]]:
        as_chat = not self.plain and reads_chats(self.train_ds)
        return [encode_question(self.train_ds, prompt, as_chat=as_chat) for prompt in self.prompts]

    def _sampler(self, model: Runner) -> Sampler:
        """It computes in the type of the weights, and not in that of the step."""
        return dataclasses.replace(model.sampler(tokenizer_of(self.train_ds), self), precision=None)
