"""The evaluator that runs lm-eval's tasks."""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import jax
import numpy as np

from trainer.core.from_root import from_root, is_given
from trainer.core.marks import MayChange
from trainer.data.chat.tool_calls import Message
from trainer.data.dataset import Dataset
from trainer.data.example import Tally
from trainer.data.hashing import contents_digest
from trainer.data.pipeline import Pipeline
from trainer.data.readers import FileFormat
from trainer.data.token_pipeline import TokenPipeline, tokenizer_of
from trainer.errors import ConfigError, DataError, TrainingError, blaming, check_at_least_one
from trainer.harness.likelihoods import read_scores
from trainer.harness.requests import STAND_INS, Encoder, Responder, Response
from trainer.harness.tasks import explaining_failure, lm_evals_globals, load_tasks, metrics_of
from trainer.models.decoder.model import LanguageModel
from trainer.summaries.base import TextValue
from trainer.system import console, files, hosts
from trainer.tokens.batch import TokenBatch
from trainer.tokens.spec import TokenSpec, spec_of
from trainer.train.evaluator import BaseEvaluator, Evaluation
from trainer.train.runner import StepRunner
from trainer.train.sharing import sharing_for
from trainer.train.state import TrainState
from trainer.train.step import TrainStep

if TYPE_CHECKING:
    from lm_eval.api.group import Group
    from lm_eval.api.instance import Instance
    from lm_eval.api.task import Task

__all__ = ["HarnessEvaluator"]

_ANSWERS_LOGGED = 4
_CHARACTERS_OF_A_LOGGED_PROMPT = 500


@dataclasses.dataclass(frozen=True, kw_only=True)
class HarnessEvaluator(BaseEvaluator):
    """Scores the current weights of a decoder on tasks of lm-evaluation-harness. It needs the extra `harness`.

    A metric is logged as `metrics/TASK/METRIC`, or as `metrics/TASK/FILTER/METRIC` if the task names its filters. So an
    evaluator named `harness` can serve as `best_metric="harness/metrics/arc_easy/acc"`. The fields that lm-eval's
    `simple_evaluate` also has mean what they do there.

    Attributes:
        tasks: Names of tasks, groups or tags, patterns such as `"mmlu_college_*"`, YAML files, or folders of them.
        include_path: Folders of further tasks, which `tasks` and its groups can then name.
        num_fewshot: The number of solved examples before each question. By default each task has its own.
        limit: Only so many documents of each task are used or, if it is below 1, this share of them.
        apply_chat_template: Whether the prompts go through the chat template of `train_ds`.
        fewshot_as_multiturn: With the chat template, whether each solved example is a turn of its own.
        system_instruction: Text to put before each prompt, or in its system message.
        gen_kwargs: Changes to the settings of the tasks that generate, such as `{"max_gen_toks": 64}`.
        confirm_run_unsafe_code: Allows tasks that execute what the model writes, on this machine and with no sandbox.
        max_length: The most tokens that the model reads. A longer context loses its start, and a longer document is
            scored in windows. By default it is the length in the model's config.
        seed: The seed of the tasks that sample, which draw the same at every step. By default it is the run's.
        batch_size: The most answers in progress at once. It changes only speed and memory.
        train_ds: The pipeline whose tokenizer, chat template and `microbatch_tokens` are used. By default it is the
            trainer's.

    Example:
        >>> harness = trainer.HarnessEvaluator(tasks=["arc_easy", "gsm8k"], limit=200, every=500)
        >>> checkpointer = trainer.checkpoints.Checkpointer(best_metric="harness/metrics/arc_easy/acc_norm")
    """

    takes_trees = True

    tasks: str | Sequence[str]
    include_path: str | Sequence[str] = ()
    num_fewshot: int | None = None
    limit: int | float | None = None
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = True
    system_instruction: str | None = None
    gen_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    confirm_run_unsafe_code: bool = False
    max_length: int | None = None
    seed: int = from_root("seed", 0)
    batch_size: MayChange[int | None] = None
    train_ds: TokenPipeline = from_root("train_ds")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least_one(self, "max_length", "batch_size")
        if not self.tasks or not all(isinstance(entry, str) and entry for entry in _listed(self.tasks)):
            raise ConfigError(f"tasks must list names, files or folders, not {self.tasks!r}.")
        if self.num_fewshot is not None and self.num_fewshot < 0:
            raise ConfigError(f"num_fewshot must be 0 or more, not {self.num_fewshot}.")
        if self.limit is not None and not self.limit > 0:
            raise ConfigError(f"limit must be above 0, not {self.limit}.")
        if is_given(self, "ds"):
            raise ConfigError("its tasks bring their own data, so it takes no ds.")

    def data(self) -> Pipeline:
        if importlib.util.find_spec("lm_eval") is None:
            raise ConfigError("HarnessEvaluator needs lm-eval. Install it with pip install 'trainer[harness]'.")
        tokenizer = tokenizer_of(self.train_ds)
        if self.apply_chat_template and not tokenizer.has_chat_template:
            raise ConfigError(f"apply_chat_template is set, but {tokenizer.name} has no chat template.")
        return _TaskPipeline(evaluator=self, batch_size=1).dataset.pipeline  # Loaded here, a fault is not blamed on ds.

    def on_files(
        self, paths: Sequence[str], *, columns: Mapping[str, str] | None = None, format: FileFormat | None = None
    ) -> Self:
        """Returns the same evaluator for the tasks in the files at `paths`."""
        if columns or format:
            raise ConfigError("a task's file says how its data is read, so it takes no columns or format.")
        return dataclasses.replace(self, tasks=paths)

    def start(self, name: str, trainstep: TrainStep, total_steps: Callable[[], int]) -> Evaluation:
        return _Harness(name, self, trainstep)


def _listed(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Requests(Dataset):
    """Its examples are lm-eval's requests, as text. One that is to be answered several times is listed as often."""

    tasks: Mapping[str, "Task"]
    groups_by_name: Mapping[str, "Group"]

    @property
    def summary(self) -> str:
        documents = len({(request.task_name, request.doc_id) for request in self.examples})
        return f"{len(self):,} requests for {documents:,} documents of {len(self.tasks):,} task(s)"

    def metrics(self, responses: Sequence[Response]) -> dict[str, float]:
        for request in self.examples:
            request.resps = []
        for request, response in zip(self.examples, responses, strict=True):
            request.resps.append(response)
        with console.doing("Computing the tasks' metrics"), lm_evals_globals():
            return metrics_of(self.tasks, self.groups_by_name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TaskPipeline(Pipeline):
    """Loads the tasks as a run loads any evaluation data: once, before training, and with a hash in its record."""

    evaluator: HarnessEvaluator

    def load(self) -> Dataset:
        evaluator, tally = self.evaluator, Tally()
        with console.doing("Loading lm-eval's tasks"), lm_evals_globals():
            loaded, groups = load_tasks(_listed(evaluator.tasks), _listed(evaluator.include_path))
            for name, task in console.track(loaded.items(), "Writing the prompts of task", len(loaded)):
                self._check(name, task)
                # lm-eval would draw a progress bar for each task.
                with explaining_failure(f"the task {name}"), contextlib.redirect_stderr(io.StringIO()):
                    self._build_requests(task, tally)
        requests = [request for task in loaded.values() for request in task.instances for _ in range(request.repeats)]
        asked = [files.digest(request.task_name, request.args) for request in requests]
        documents = [contents_digest(request.doc) for request in requests if request.idx == 0]
        fingerprint = files.digest(asked, documents, evaluator.max_length)
        if hosts.on_first(lambda: fingerprint) != fingerprint:
            raise DataError("the tasks give this host other prompts than the first. All hosts need the same files.")
        return _Requests(
            pipeline=self,
            examples=requests,
            parts=(np.arange(len(requests)),),
            fingerprint=fingerprint,
            notes=tuple(tally.lines()),
            tasks=loaded,
            groups_by_name=groups,
        )

    def token_spec(self) -> TokenSpec:
        """A model that reads images may be asked about text alone. All else was checked with the training data."""
        return TokenSpec(pixels_per_token=spec_of(self.evaluator.train_ds).pixels_per_token)

    def _check(self, name: str, task: "Task") -> None:
        if getattr(task, "UNSAFE_CODE", False) and not self.evaluator.confirm_run_unsafe_code:
            raise ConfigError(
                f"the task {name} executes code that the model writes. To allow that on this machine, with no sandbox, "
                "set confirm_run_unsafe_code=True."
            )
        if getattr(task, "MULTIMODAL", False):
            raise ConfigError(f"the task {name} has images or sounds, and only tasks of text can be run.")

    def _build_requests(self, task: "Task", tally: Tally) -> None:
        from lm_eval.defaults import DEFAULT_OTHER_SEED
        from lm_eval.evaluator_utils import get_sample_size

        evaluator = self.evaluator
        if evaluator.gen_kwargs and task.get_config("output_type") == "generate_until":
            task.set_config("generation_kwargs", dict(evaluator.gen_kwargs), update=True)
        if evaluator.num_fewshot and task.get_config("num_fewshot") == 0:
            tally.note(f"{task.task_name} sets num_fewshot: 0, so it gets no solved examples, as in lm-eval.")
        elif evaluator.num_fewshot is not None:
            task.set_config("num_fewshot", evaluator.num_fewshot)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        task.build_all_requests(
            limit=get_sample_size(task, evaluator.limit),
            system_instruction=evaluator.system_instruction,
            apply_chat_template=evaluator.apply_chat_template,
            fewshot_as_multiturn=evaluator.fewshot_as_multiturn,
            chat_template=functools.partial(self._render, tally) if evaluator.apply_chat_template else None,
        )

    def _render(self, tally: Tally, chat: Sequence[Message], add_generation_prompt: bool = True) -> str:
        train_ds = self.evaluator.train_ds
        template, variables = train_ds.loaded_tokenizer.template, getattr(train_ds, "chat_template_kwargs", None) or {}
        try:
            if add_generation_prompt:
                return template.render(chat, variables, add_generation_prompt=True)
            return template.render_unfinished(chat, variables)
        except DataError:
            if chat[0]["role"] != "system":
                raise
        tally.note("The chat template refuses system messages, so they are left out, as in lm-eval.")
        return self._render(tally, chat[1:], add_generation_prompt)


class _Harness:
    def __init__(self, name: str, evaluator: HarnessEvaluator, trainstep: TrainStep) -> None:
        if not isinstance(model := trainstep.model, LanguageModel):
            raise ConfigError(
                f"evals.{name}: lm-eval's tasks need a Decoder or a VisionLanguageModel, and the model is a "
                f"{type(model).__name__}."
            )
        self._name, self._evaluator, self._trainstep, self._model = name, evaluator, trainstep, model
        self._responder: Responder | None = None

    def check(self, state_shapes: TrainState, dataset: Dataset) -> Collection[str]:
        assert isinstance(dataset, _Requests)
        stand_ins = [STAND_INS[request.request_type] for request in dataset.examples]
        with blaming(f"evals.{self._name}"):
            for microbatch in self._responder_for(dataset).likelihoods.microbatches[:1]:
                try:
                    jax.eval_shape(self._scores, _for_scoring(state_shapes), microbatch)
                except KeyError as error:
                    raise ConfigError(f"the model or the step reads {error}, which a task's text lacks.") from error
            with warnings.catch_warnings(action="ignore"):  # They would be about the stand-ins.
                return hosts.on_first(lambda: list(dataset.metrics(stand_ins)))

    def run(self, state: TrainState, dataset: Dataset, between_batches: Callable[[], None]) -> dict[str, Any]:
        assert isinstance(dataset, _Requests)
        respond, title = self._responder_for(dataset), f"Evaluating {self._name}"
        responses = respond(_for_scoring(state), self._evaluator.seed, title, between_batches)
        try:  # Only the first host computes the metrics, so all agree on the best step even if one is random.
            values: dict[str, Any] = hosts.on_first(lambda: dataset.metrics(responses))
        except DataError as error:
            raise TrainingError(f"evals.{self._name}: {error}") from error
        answered = [pair for pair in zip(dataset.examples, responses, strict=True) if isinstance(pair[1], str)]
        if answered:
            values["summaries/answers"] = TextValue([_describe(*pair) for pair in answered[:_ANSWERS_LOGGED]])
        return values

    def _scores(self, state: TrainState, microbatch: Mapping[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return read_scores(self._trainstep.forward(state, microbatch, train=False))

    def _responder_for(self, dataset: _Requests) -> Responder:
        """Tokenizes and checks the requests, the first time that it is called."""
        if self._responder is None:
            from lm_eval.models.utils import resolve_max_length

            evaluator, tokenizer = self._evaluator, tokenizer_of(self._evaluator.train_ds)
            encoder = Encoder(tokenizer, evaluator.max_length or resolve_max_length(self._model.config, tokenizer.hf))
            self._model.check_length(encoder.max_length)
            runner = StepRunner(self._trainstep)
            runner = runner.with_fields(sharing=sharing_for(runner, f"evals.{self._name}", evaluator))
            responder = Responder(
                dataset.examples, encoder, runner, rows_like=evaluator.train_ds, batch_size=evaluator.batch_size
            )
            for microbatch in responder.likelihoods.microbatches:
                self._model.check_microbatch(cast(TokenBatch, microbatch))
            for line in encoder.tally.lines():
                console.say(f"{self._name}: {line}")
            self._responder = responder
        return self._responder


def _for_scoring(state: TrainState) -> TrainState:
    """Without its frozen models, the step runs only the trained one."""
    return state.for_inference.replace(opt_state=None, ema=None, frozen_models={})


def _describe(request: "Instance", answer: Response) -> str:
    return f"{request.args[0][-_CHARACTERS_OF_A_LOGGED_PROMPT:]}\n→ {answer}"
