"""A tiny policy, prompts and rewards, shared by the tests of reinforcement learning."""

import json
import pathlib

import optax

import trainer
from tests.tiny import tiny_llama
from trainer.rl.episodes import Episode

PROMPTS, GROUP, NEW_TOKENS = 3, 4, 6
KINDS = ("plain", "flat", "plain", "unscored", "plain", "lone", "plain")
ROWS = [
    {"prompt": [{"role": "user", "content": f"{n} is" + " it" * (n % 4)}], "kind": KINDS[n % len(KINDS)]}
    for n in range(18)
]


def tiny_policy(folder):
    """A sixth of its tokens end a completion, so some completions end early and some are cut."""
    model = tiny_llama(folder)
    ends = {"eos_token_id": [2, *range(100, 150)], "pad_token_id": 0}
    (pathlib.Path(folder) / "generation_config.json").write_text(json.dumps(ends))
    return model


def even(completion_ids, kind, **others):
    """The share of even ids. It is the same for a whole `flat` group, and a `lone` group has only one reward."""
    special = {"flat": 0.3, "unscored": None}
    return [
        special.get(kind, None if kind == "lone" and index % GROUP else sum(i % 2 == 0 for i in ids) / len(ids))
        for index, (ids, kind) in enumerate(zip(completion_ids, kind, strict=True))
    ]


def short(completion_ids, kind, **others):
    return [-len(ids) / 4 if k == "plain" and ids[0] % 5 else None for ids, k in zip(completion_ids, kind, strict=True)]


def make_run(model, workdir, loss=None, data=None, **changes):
    settings = {
        "source": ROWS,
        "batch_size": PROMPTS,
        "num_generations": GROUP,
        "max_new_tokens": NEW_TOKENS,
        "shuffle": False,
        "microbatch_tokens": 32,  # One row width, and some groups are too long for it.
        "rewards": {"even": even, "short": short},
        "reward_weights": {"short": 0.5},
    }
    fields = {
        "workdir": workdir,
        "model": trainer.models.Decoder(pretrained=model) if isinstance(model, str) else model,
        "train_ds": trainer.rl.Rollouts(**settings | (data or {})),
        "train_losses": {"policy": loss or trainer.losses.GRPO()},
        "optimizer": optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3)),
        "precision": "float32",
        "num_train_steps": 6,
        "log_metrics_every": 1,
        "writers": [],
    }
    return trainer.Trainer(**fields | changes)


def one_turn(row, ids, text):
    return Episode(row, ids, [1] * len(ids), messages=[{"role": "assistant", "content": text}], texts=[text])


def rollouts(workdir):
    return [json.loads(line) for line in (pathlib.Path(workdir) / "rollouts.jsonl").read_text().splitlines()]
