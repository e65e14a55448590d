"""What `--help` says about configs and their fields."""

import ast
import textwrap

from trainer import config
from trainer.config import listing
from trainer.config.loading import shipped_configs
from trainer.system import console

_WIDTH = 110
_USUAL_FIELDS = (
    "model.pretrained",
    "model.lora_rank",
    "model.quantize",
    "train_ds.path",
    "train_ds.columns",
    "train_ds.batch_size",
    "train_ds.max_length",
    "train_ds.microbatch_*",
    "train_ds.max_pixels",
    "train_ds.rewards",
    "train_ds.num_generations",
    "train_ds.max_new_tokens",
    "train_losses.*.beta",
    "train_losses.*.loss_type",
    "schedules.learning_rate.peak",
    "num_epochs",
    "num_train_steps",
    "eval_ds.path",
    "evals.*.every",
    "checkpointer.save_interval_steps",
    "precision",
    "seed",
    "workdir",
)
_USUAL_IF_SET = ("train_ds.max_pixels",)  # Every chat pipeline has it, and few models read images.


def fields_help(cfg: config.Node, flags: str) -> str:
    """The usual fields with their meanings, then the launcher's flags, then all other fields."""
    values = listing.values_by_path(cfg)
    lines, shown = ["usual fields:"], set()
    for pattern in _USUAL_FIELDS:
        paths = listing.matching(values, pattern)
        if not paths or (pattern in _USUAL_IF_SET and values[paths[0]] is None):
            continue
        settings = [listing.line_for(path, values[path]) for path in paths]
        shown.update(settings)
        lines += [f"  --cfg.{setting}" for setting in settings]
        meaning = listing.meaning_at(values, paths[0])
        lines += textwrap.wrap(meaning, _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
    others = [f"  --cfg.{line}" for line in config.describe(cfg) if line not in shown]
    return "\n".join([*lines, "", flags, "other fields:", *others])


def configs_help() -> str:
    """The shipped configs, each with the first line of its docstring."""
    rows = []
    for name, file in shipped_configs().items():
        docstring = ast.get_docstring(ast.parse(file.read_bytes())) or ""
        rows.append([f"  {name}", docstring.partition("\n")[0]])
    return f"shipped configs:\n{console.columns(rows)}\n\nFor the fields of one, add it: --cfg=NAME --help"
