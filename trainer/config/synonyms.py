"""Finds the field that a user means by a name from TRL, transformers or Unsloth, or by a name in the wrong place."""

from collections.abc import Iterable

from trainer.config.listing import matching, values_by_path
from trainer.config.nodes import Node
from trainer.core.keys import Path, format_path

_MOST_FIELDS_NAMED = 3

# For their names, the places that our field may have. The first that a config has is the answer.
_RENAMED = {
    "learning_rate lr": "schedules.learning_rate.peak schedules.learning_rate optimizer*.learning_rate",
    "lr_scheduler_type": "schedules.learning_rate.decay",
    "warmup_ratio warmup_steps": "schedules.learning_rate.warmup_share",
    "max_grad_norm": "optimizer*.max_norm",
    "adam_beta1": "optimizer*.b1",
    "adam_beta2": "optimizer*.b2",
    "adam_epsilon": "optimizer*.eps",
    "optim": "optimizer",
    "num_train_epochs epochs": "num_epochs",
    "max_steps": "num_train_steps",
    "output_dir run_name": "workdir",
    "model_name_or_path model_name model_revision": "model.pretrained",
    "dataset_name dataset train_dataset data_files": "train_ds.path",
    "dataset_config": "train_ds.config",
    "dataset_train_split": "train_ds.split",
    "dataset_test_split": "eval_ds.split",
    "eval_dataset": "eval_ds.path",
    "dataset_text_field": "train_ds.columns",
    "formatting_func": "train_ds.transforms",
    "dataset_streaming": "train_ds.streaming",
    "dataset_num_proc dataloader_num_workers": "train_ds.num_workers",
    "shuffle_dataset": "train_ds.shuffle",
    "data_seed": "train_ds.seed",
    "batch_size per_device_train_batch_size gradient_accumulation_steps": "train_ds.batch_size",
    "per_device_eval_batch_size": "eval_ds.batch_size",
    "max_length max_seq_length max_prompt_length": "train_ds.max_length",
    "max_completion_length": "train_ds.max_new_tokens train_ds.max_length",
    "chat_template_path": "train_ds.chat_template",
    "assistant_only_loss completion_only_loss": "train_ds.assistant_turns_only",
    "reward_funcs": "train_ds.rewards",
    "ref_model": "train_ds.reference_model",
    "lmbda": "train_ds.sampled_share",
    "label_smoothing_factor": "train_losses.*.label_smoothing",
    "loss_weights": "train_losses.*.weight",
    "router_aux_loss_coef": "model.aux_loss_scale",
    "use_peft peft_config lora_r r": "model.lora_rank",
    "lora_target_modules target_modules": "model.lora_targets",
    "load_in_4bit load_in_8bit quantization_config bnb_4bit_quant_type": "model.quantize",
    "gradient_checkpointing activation_checkpointing": "model.remat",
    "attn_implementation": "model.attention",
    "bf16 fp16 dtype torch_dtype": "precision",
    "fsdp fsdp_config deepspeed": "sharding.fsdp",
    "full_determinism": "deterministic",
    "logging_steps": "log_metrics_every",
    "report_to": "writers",
    "eval_steps eval_strategy evaluation_strategy": "evals.*.every",
    "eval_on_start": "evals.*.at_start",
    "save_steps save_strategy": "checkpointer.save_interval_steps",
    "save_total_limit": "checkpointer.keep_last",
    "metric_for_best_model load_best_model_at_end": "checkpointer.best_metric",
    "greater_is_better": "checkpointer.best_mode",
}
# What else they need to know: where our field takes another kind of value, or where there is no field.
_ADVICE = {
    "per_device_train_batch_size gradient_accumulation_steps": (
        "That is all the examples of one update: TRL's batch size × devices × accumulation steps. An update is split "
        "to fit in memory by train_ds.microbatch_tokens (or microbatch_size)."
    ),
    "warmup_steps": "That is a share of the run, such as 0.1.",
    "model_revision": "Write it as NAME@REVISION.",
    "dataset_text_field": "Write it as {text:NAME}.",
    "optim": "It takes a call, such as 'optax.adafactor(1e-4)'.",
    "use_peft peft_config": "Giving a rank turns LoRA on.",
    "load_in_4bit load_in_8bit quantization_config bnb_4bit_quant_type": "It is nf4 or int8.",
    "bf16 fp16 dtype torch_dtype": "It is bfloat16, float16 or float32.",
    "eval_strategy evaluation_strategy save_strategy": "It is a number of updates.",
    "report_to": "It takes a list, such as '[trainer.writers.WandB(project=NAME)]'.",
    "packing padding_free": "Rows are always packed.",
    "precompute_ref_log_probs": "The reference always scores an example only once.",
    "resume_from_checkpoint": "To resume a run, launch the same command again.",
    "push_to_hub hub_model_id": "After training, run: python -m trainer export RUN --push=OWNER/NAME",
    "use_liger_kernel torch_compile use_vllm": "It is not needed, since the step and the sampler are always compiled.",
}


def field_meant_by(unknown: Path, cfg: Node) -> str:
    """A sentence that says what to set in place of an unknown field, or nothing if the name is no more than a typo."""
    values = values_by_path(cfg)
    values.pop(unknown, None)  # A config file may have set it.
    places, advice = _entry(_RENAMED, unknown[-1]).split(), _entry(_ADVICE, unknown[-1])
    if advice and not places:
        return advice
    # A field of the same name right below the place that was given is the likeliest.
    below = [path for path in values if path[: len(unknown) - 1] == unknown[:-1]] if len(unknown) > 1 else []
    if unknown[0] == "evals":  # An evaluator's data is `eval_ds`.
        below += [path for path in values if path[:1] == ("eval_ds",)]
    found = [_called(unknown[-1], below), *(matching(values, place) for place in places), _called(unknown[-1], values)]
    if not (paths := next(filter(None, found), None)):
        return ""
    named = " or ".join(f"--cfg.{format_path(path)}" for path in paths[:_MOST_FIELDS_NAMED])
    return f"Set {named}. {advice}".strip()


def _entry(table: dict[str, str], name: object) -> str:
    return next((text for names, text in table.items() if name in names.split()), "")


def _called(name: object, paths: Iterable[Path]) -> list[Path]:
    """The fields of this name that lie nearest to the root. Deeper ones usually follow those."""
    found = [path for path in paths if path[-1:] == (name,)]
    return [path for path in found if len(path) == min(map(len, found))]
