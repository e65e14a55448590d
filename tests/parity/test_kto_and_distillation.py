"""Six float32 updates of KTO and of distillation against TRL, on the same examples in the same order."""

import numpy as np
import optax
import pytest
import safetensors.numpy

import trainer
from tests.parity.trl_settings import LIKE_OURS
from tests.rl_runs import rollouts, tiny_policy
from tests.tiny import tiny_llama
from tests.toy import logged

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")

pytestmark = pytest.mark.slow
STEPS, BATCH, RATE = 6, 4, LIKE_OURS["learning_rate"]
PROMPTS = [[{"role": "user", "content": f"{n} is" + " it" * (n % 4)}] for n in range(12)]
ANSWERS = [[{"role": "assistant", "content": "blue" + " and black" * (n % 3)}] for n in range(12)]


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def trl_settings(folder):
    return LIKE_OURS | {"output_dir": str(folder / "trl"), "per_device_train_batch_size": BATCH, "max_steps": STEPS}


def train_ours(model, folder, pipeline, rows, loss, **fields):
    """Rows of 64 tokens make several microbatches of each update, which TRL computes in one piece."""
    trainer.Trainer(
        workdir=folder / "run",
        model=trainer.models.Decoder(pretrained=model),
        train_ds=pipeline(source=rows, batch_size=BATCH, shuffle=False, microbatch_tokens=64, **fields),
        train_losses={"loss": loss},
        optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adam(RATE)),
        precision="float32",
        num_train_steps=STEPS,
        log_metrics_every=1,
        writers=[],
    ).train()


def compare(theirs, model, folder):
    """Compares every value that both log, and the weights. Returns the names of those that were not always 0."""
    compared = set()
    history = [row for row in theirs.state.log_history if "loss" in row]
    for ours, expected in zip(logged(folder / "run"), history, strict=True):
        ours = {name.removeprefix("metrics/"): value for name, value in ours.items()} | {"loss": ours["losses/total"]}
        for name in ours.keys() & expected.keys() - {"step", "epoch"}:
            assert ours[name] == pytest.approx(expected[name], rel=1e-3, abs=2e-5), (name, ours["step"])
            compared |= {name} if abs(ours[name]) > 1e-3 else set()
    before, after = (safetensors.numpy.load_file(f"{at}/model.safetensors") for at in (model, folder / "run/export"))
    for name, weight in theirs.model.named_parameters():
        moved = weight.detach().numpy() - before[name]
        assert np.linalg.norm(after[name] - before[name] - moved) < 1e-3 * np.linalg.norm(moved), name
    return compared


@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_kto_matches_trl(loss_type, tmp_path):
    model, settings = tiny_llama(tmp_path / "model"), {"loss_type": loss_type, "beta": 0.3, "undesirable_weight": 1.7}
    rows = [{"prompt": PROMPTS[n], "completion": ANSWERS[n], "label": n % 4 != 1} for n in range(12)]
    args = trl.KTOConfig(**trl_settings(tmp_path), **settings)
    theirs = trl.KTOTrainer(model, args=args, train_dataset=datasets.Dataset.from_list(rows))
    theirs.train()
    shuffled = [{name: row[name] for name in rows[0]} for row in theirs.train_dataset]
    train_ours(model, tmp_path, trainer.data.Unpaired, shuffled, trainer.losses.KTO(**settings))
    compared = compare(theirs, model, tmp_path)
    assert {"loss", "grad_norm", "rewards/chosen", "rewards/rejected", "logps/chosen"} <= compared
    assert ("kl" in compared) == (loss_type == "kto")


@pytest.mark.parametrize(("beta", "temperature"), [(0.3, 0.8), (0.0, 1.0), (1.0, 1.0)])
def test_distillation_on_samples_matches_trl(beta, temperature, tmp_path):
    model, teacher = tiny_policy(tmp_path / "model"), tiny_llama(tmp_path / "teacher", seed=1, hidden_size=48)
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    loss = trainer.losses.Distillation(teacher=teacher, beta=beta, temperature=temperature)
    train_ours(model, tmp_path, trainer.rl.OnPolicy, rows, loss, max_new_tokens=6, temperature=temperature)

    class Replaying(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *others, **more):
            lines = [line for line in rollouts(tmp_path / "run") if line["step"] == self.state.global_step + 1]
            assert prompt_ids == [line["prompt_ids"] for line in lines]
            return [line["completion_ids"] for line in lines]

    settings = {"beta": beta, "temperature": temperature, "max_completion_length": 6, "shuffle_dataset": False}
    args = trl.DistillationConfig(**trl_settings(tmp_path), **settings)
    theirs = Replaying(model, teacher, args=args, train_dataset=datasets.Dataset.from_list(rows))
    theirs.train()
    assert {"loss", "grad_norm", "completions/mean_length"} <= compare(theirs, model, tmp_path)


def test_distillation_on_the_data_matches_gkd(tmp_path):
    from trl.experimental import gkd

    model, teacher = tiny_llama(tmp_path / "model"), tiny_llama(tmp_path / "teacher", seed=1, hidden_size=48)
    rows = [{"messages": prompt + answer} for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]
    train_ours(model, tmp_path, trainer.data.SFT, rows, trainer.losses.Distillation(teacher=teacher))
    args = gkd.GKDConfig(**trl_settings(tmp_path), lmbda=0.0, beta=0.5, train_sampling_strategy="sequential")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    data = datasets.Dataset.from_list(rows)
    theirs = gkd.GKDTrainer(model, teacher, args=args, train_dataset=data, processing_class=tokenizer)
    theirs.train()
    assert {"loss", "grad_norm"} <= compare(theirs, model, tmp_path)
