"""Opens what `sample`, `eval` and `predict` are given: a run, or a model by its name or folder."""

import argparse
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import optax

from trainer import config
from trainer.config.nodes import Recorder, constructor_of
from trainer.data import sample_path
from trainer.data.tasks.chat_pipeline import ChatPipeline
from trainer.errors import ConfigError, DataError, ModelError
from trainer.hf import hub
from trainer.models.decoder.families import FAMILIES, MULTIMODAL
from trainer.models.vlm.families import VISION_FAMILIES
from trainer.runs.directory import RunDirectory
from trainer.system import files
from trainer.train.saved_run import Opened, SavedRun

# The shipped config for an encoder, by the end of the name of its class in transformers.
_ENCODER_TASKS = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "qa",
    "ForImageClassification": "image_finetune",
}
_FORM_FIELDS = ("max_length", "use_chat_template", "chat_template_kwargs", "special_tokens_as_text")
_WITH_LABELS = ("SEQ_CLS", "TOKEN_CLS")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's directory, or a model's hub name or folder")
    parser.add_argument(
        "--cfg", metavar="CONFIG", help="for a model: its task, by default the one that its head is for"
    )


def open_model(flags: argparse.Namespace, overrides: Sequence[str], *, without_data: bool = False) -> Opened:
    """Opens what the arguments of `add_model_arguments` name."""
    if _is_model(flags.run):
        return Baseline(flags.run, flags.cfg, overrides)
    saved = SavedRun(flags.run, overrides, without_data=without_data)
    if flags.cfg is not None:
        raise ConfigError("--cfg goes with a model. A run has its own config, which --cfg.PATH=VALUE changes.")
    return saved


class Baseline(Opened):
    """A model as it is, in the config of a task. It has no training data, unless it is given some."""

    def __init__(self, name: str, task: str | None, overrides: Sequence[str]) -> None:
        super().__init__(overrides)
        self.name = name
        try:
            self._folder = hub.model_folder(name)
        except ModelError as error:
            raise ConfigError(f"{name} is not a run's directory, and can't be opened as a model. {error}") from None
        if (adapter := hub.adapter_folder(name)) and (adapter.parent / hub.PIPELINE).exists():
            self._folder = adapter.parent  # The export around an adapter of ours describes its head.
        self._settings = hub.read_json(self._folder / "config.json")
        self._trained_form = hub.read_json(form) if (form := self._folder / hub.PIPELINE).exists() else {}
        self._given_task, self.task = task, task or self._task_of_head()

    def config_with(self, overrides: Sequence[str]) -> config.Node:
        cfg = config.override(config.load(self.task), [f"model.pretrained={self.name!r}"])
        # Nothing is trained, so the run has no length to work out and its optimizer no state to hold.
        cfg.workdir, cfg.num_train_steps = None, 1
        cfg.optimizer = Recorder(optax.identity, "optax.identity")()
        if _is_sample(getattr(cfg.train_ds, "path", None)):
            cfg.train_ds.path = None
        fields = {name: self._trained_form[name] for name in _FORM_FIELDS if name in self._trained_form}
        if self._given_task:  # A config that the user chose has its own length.
            fields.pop("max_length", None)
        for name, value in (fields | _fields_for_head(self._settings)).items():
            if name in constructor_of(cfg.train_ds).parameters:
                setattr(cfg.train_ds, name, value)
        return config.override(cfg, [*self.overrides, *overrides])

    @contextlib.contextmanager
    def where_launched(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise DataError(
                f"{error}\nThe rows are read as the config {self.task} reads them. --cfg=CONFIG chooses another, such "
                "as lm for plain text or dpo for pairs."
            ) from None

    @property
    def has_data(self) -> bool:
        """Whether the config or an override names training data."""
        pipeline = self.config_with([]).train_ds
        return any(getattr(pipeline, field, None) is not None for field in ("path", "source", "data"))

    def answering_chats(self) -> Self:
        """Unless data or an export says otherwise, a prompt goes through the model's chat template if it has one."""
        pipeline = self.trainer.train_ds
        is_overridden = any(each.startswith("train_ds.use_chat_template=") for each in self.overrides)
        is_decided = is_overridden or self.has_data or "use_chat_template" in self._trained_form
        if is_decided or not isinstance(pipeline, ChatPipeline) or not pipeline.loaded_tokenizer.has_chat_template:
            return self
        return self.with_overrides(["train_ds.use_chat_template=True"])

    def with_overrides(self, overrides: Sequence[str]) -> Self:
        return type(self)(self.name, self._given_task, [*self.overrides, *overrides])

    def _task_of_head(self) -> str:
        kind, adapter = self._settings.get("model_type"), hub.adapter_folder(self.name)
        if (
            adapter
            and not self._trained_form
            and hub.read_json(adapter / "adapter_config.json").get("task_type") in _WITH_LABELS
        ):
            raise ModelError(
                f"the adapter {self.name} has a head of its own, and doesn't say what its labels are. Give the model "
                "with the adapter merged into it."
            )
        gives_rewards = hub.head_labels(self._settings, "ForSequenceClassification") is not None
        if kind in VISION_FAMILIES:
            return "vlm_reward" if gives_rewards else "vlm_sft"
        if kind in FAMILIES or kind in MULTIMODAL:
            return "reward" if gives_rewards else "sft"
        if kind == "t5":
            return "seq2seq"
        for head, task in _ENCODER_TASKS.items():
            if hub.head_labels(self._settings, head) is not None:
                return task
        if (self._folder / hub.MODULES).exists():
            return "embed"
        classes = " or ".join(self._settings.get("architectures") or [f"model of type {kind}"])
        raise ModelError(
            f"{self.name} is a {classes}, which no shipped config can run without training it first. "
            "To choose a config yourself, add --cfg=CONFIG, such as --cfg=embed for an encoder's mean vector."
        )


def _is_model(name: str) -> bool:
    """What is not is opened as a run, and gets a run's errors."""
    directory = RunDirectory(name)
    if directory.has_record():
        try:
            return "model_type" in hub.read_json(hub.model_folder(name) / "config.json")
        except ModelError:
            return False
    if "adapter_config.json" in files.names_in(directory.path):
        return True
    # A mistyped `runs/frist` is not sent to the hub.
    return hub.is_hub_name(name) and not os.path.exists(name.partition("/")[0])


def _is_sample(path: object) -> bool:
    return isinstance(path, config.Node) and constructor_of(path).function is sample_path


def _fields_for_head(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What a pipeline would otherwise learn from its training data."""
    labels = next(filter(None, (hub.head_labels(settings, head) for head in _ENCODER_TASKS)), None)
    if labels is None:
        return {}
    # transformers decides in the same way.
    problem = settings.get("problem_type") or ("regression" if len(labels) == 1 else "single_label_classification")
    if problem == "regression":
        return {"problem_type": problem, "score_columns": list(labels) if len(labels) > 1 else []}
    return {"problem_type": problem, "labels": list(labels)}
