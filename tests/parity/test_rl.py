"""Six float32 updates of GRPO and RLOO against TRL, which is given the completions that our run sampled."""

import numpy as np
import pytest
import safetensors.numpy

import trainer
from tests.parity.trl_settings import LIKE_OURS
from tests.rl_runs import GROUP, NEW_TOKENS, PROMPTS, ROWS, even, make_run, rollouts, short, tiny_policy
from tests.tiny import tiny_llama
from tests.toy import logged

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")

DATA_FIELDS = ("num_iterations", "temperature", "mask_truncated_completions")
TWICE = {"num_iterations": 2}
NARROW = TWICE | {"epsilon": 0.02, "epsilon_high": 0.03}  # Small steps need narrow bounds to be clipped.
EVERYTHING = NARROW | {"beta": 0.5, "temperature": 0.7, "mask_truncated_completions": True}
SLOW_CASES = [
    *(("GRPO", {"loss_type": kind}) for kind in ("dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo")),
    *(("GRPO", NARROW | {"loss_type": kind}) for kind in ("dapo", "grpo", "dr_grpo", "bnpo", "luspo")),
    ("GRPO", TWICE | {"loss_type": "cispo", "epsilon_high": 1.05}),
    ("GRPO", TWICE | {"loss_type": "sapo"}),
    ("GRPO", TWICE | {"loss_type": "vespo"}),
    ("GRPO", NARROW | {"loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.5}),
    ("GRPO", NARROW | {"importance_sampling_level": "sequence", "scale_rewards": "batch"}),
    ("GRPO", NARROW | {"delta": 1.05, "scale_rewards": "none"}),
    ("GRPO", {"multi_objective_aggregation": "normalize_then_sum", "beta": 0.5}),
    ("GRPO", {"beta": 0.5, "use_bias_correction_kl": False}),
    ("GRPO", {"loss_type": "grpo", "mask_truncated_completions": True}),
    ("RLOO", {}),
    ("RLOO", NARROW | {"beta": 0.0, "reward_clip_range": (0.0, 0.5)}),
    ("RLOO", EVERYTHING | {"normalize_advantages": True}),
]


def train_trl(method, model, settings, sampled, folder):
    class Replaying(getattr(trl, f"{method}Trainer")):
        def _generate_single_turn(self, prompt_ids, *others, **more):
            lines = [line for line in sampled if line["step"] == self.state.global_step + 1]
            assert prompt_ids == [line["prompt_ids"] for line in lines]
            ids = [line["completion_ids"] for line in lines]
            return (ids, None, None) if method == "GRPO" else ids

    config = getattr(trl, f"{method}Config")(
        output_dir=str(folder),
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        reward_weights=[1, 0.5],
        max_steps=6,
        shuffle_dataset=False,
        **LIKE_OURS,
        **settings,
    )
    theirs = Replaying(model, [even, short], args=config, train_dataset=datasets.Dataset.from_list(ROWS))
    theirs.train()
    return theirs


@pytest.mark.parametrize(
    ("method", "settings"),
    [("GRPO", EVERYTHING), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
    ids=str,
)
def test_updates_match_trl(method, settings, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    model, folder = tiny_policy(tmp_path / "model"), tmp_path / "run"
    data = {name: value for name, value in settings.items() if name in DATA_FIELDS}
    loss = getattr(trainer.losses, method)(**{name: settings[name] for name in settings.keys() - data})
    make_run(model, folder, loss, data).train()
    sampled, rows = rollouts(folder), logged(folder)
    theirs = train_trl(method, model, settings, sampled, tmp_path / "trl")

    compared = set()
    for ours, expected in zip(rows, (row for row in theirs.state.log_history if "loss" in row), strict=True):
        ours = {name.removeprefix("metrics/"): value for name, value in ours.items()} | {"loss": ours["losses/total"]}
        if ours["completions/skipped_ratio"] > ours["completions/clipped_ratio"] * ("mask" in str(settings)) + 1e-6:
            del ours["entropy"]  # Ours is over the completions that are trained on.
        if method == "RLOO" and "mask" in str(settings):  # TRL adds the masked advantages, which have no gradient.
            lines = [line for line in sampled if line["step"] in (ours["step"], ours["step"] - 1)]
            ours["loss"] -= np.mean([line["advantage"] * line["truncated"] for line in lines])
        for name in ours.keys() & expected.keys():
            assert ours[name] == pytest.approx(expected[name], rel=1e-3, abs=2e-6), (name, ours["step"])
            compared |= {name} if ours[name] else set()
    assert {"grad_norm", "reward", "reward_std", "rewards/short/std", "completions/clipped_ratio"} <= compared
    assert ("kl" in compared) == (loss.beta > 0)
    assert ("epsilon_high" in settings) == bool({"clip_ratio/region_mean", "cispo_clip_ratio"} & compared)

    before, after = (safetensors.numpy.load_file(f"{each}/model.safetensors") for each in (model, folder / "export"))
    for name, weight in theirs.model.named_parameters():
        moved = weight.detach().numpy() - before[name]
        assert np.linalg.norm(after[name] - before[name] - moved) < 1e-3 * np.linalg.norm(moved), name


def test_a_reward_model_scores_as_in_transformers(tmp_path):
    folder = tiny_llama(tmp_path / "reward")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [row["prompt"] for row in ROWS[:3]] + ["the", "it is" * 20]
    completions = [[{"role": "assistant", "content": "blue" * n}] for n in (0, 1, 9)] + [" blue", "<|endoftext|>"]
    texts = (prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
    eos = tokenizer.eos_token  # TRL's RewardTrainer ends a plain string with it, as we do.
    texts = [
        text.removesuffix(eos) + eos if isinstance(text, str) else tokenizer.apply_chat_template(text, tokenize=False)
        for text in texts
    ]
    expected = [model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits.item() for text in texts]
    np.testing.assert_allclose(trainer.rl.ModelReward(folder)(prompts, completions), expected, atol=1e-5)


def test_the_built_in_rewards_are_those_of_trl():
    from trl import rewards

    ids = [np.random.default_rng(n).integers(0, 2, n).tolist() for n in range(12)]
    assert trainer.rl.RepetitionPenalty()(ids) == pytest.approx(rewards.get_repetition_penalty_reward()(ids))
    penalty = trainer.rl.OverlongPenalty(free_length=4, max_length=9)
    assert penalty(ids) == pytest.approx(rewards.get_soft_overlong_punishment(9, 5)(ids))
    texts = ["<think>a\n</think>b", " <think></think>", "<think><think></think>", "<think>a", "<think></think><think>"]
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    assert trainer.rl.think_format(chats) == rewards.think_format_reward(chats)
