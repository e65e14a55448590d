"""Reinforcement learning as a user runs it. `tests/parity/test_rl.py` compares the arithmetic with TRL's."""

import asyncio
import dataclasses
import json
import re
import time

import numpy as np
import pytest
import safetensors.numpy

import trainer
from tests.rl_runs import GROUP, NEW_TOKENS, PROMPTS, ROWS, make_run, rollouts, tiny_policy
from tests.tiny import tiny_llama
from tests.toy import assert_close, assert_same, column, logged, run, saved_steps, train_config, write_rows
from tests.two_hosts import finish, two_processes
from trainer.core.microbatches import each_microbatch
from trainer.errors import ConfigError, TrainingError
from trainer.rl.groups import GroupBatcher
from trainer.rl.rounds import why_idle
from trainer.runs.directory import RunDirectory
from trainer.runs.reports.page import page
from trainer.runs.reports.records import RunRecords
from trainer.sampling.settings import settings_of

TWICE = {"num_iterations": 2}
WITH_KL = trainer.losses.GRPO(beta=0.1)


@pytest.fixture(scope="module")
def whole(policy, tmp_path_factory):
    """The directory and the last state of a run with two updates for each round, which was never stopped."""
    folder = tmp_path_factory.mktemp("whole")
    return folder, make_run(policy, folder, WITH_KL, TWICE, log_metrics_every=2).train()[0]


def test_the_config_learns_and_reports(policy, tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"<b>{n}"} for n in range(40)])
    cfg = trainer.config.load("grpo_facts")
    with trainer.config.imports():
        import trainer as recorded
    cfg.train_ds.rewards = {"repeats": recorded.rl.RepetitionPenalty(ngram_size=1)}
    cfg.train_ds.reward_weights = {"repeats": -2}
    overrides = [f"model.pretrained={policy}", f"train_ds.path={path}", "train_ds.microbatch_tokens=32"]
    overrides += ["schedules.learning_rate=1e-2", "num_train_steps=20", "evals.eval.every=10"]
    cfg = trainer.config.override(cfg, [*overrides, f"workdir={tmp_path / 'run'}"])
    trainer.config.build(cfg).train(config=cfg)

    before, _, after = column(tmp_path / "run", "metrics/reward", "eval")
    assert before < 0.1 < 0.5 < after
    last, said = logged(tmp_path / "run")[-1], capsys.readouterr().out
    assert f"reward {last['metrics/reward']:.4f}  length {last['metrics/completions/mean_length']:.1f}" in said
    lines = rollouts(tmp_path / "run")
    assert [line["step"] for line in lines] == np.repeat(range(1, 21), 64).tolist()
    assert all(line["reward"] == pytest.approx(-2 * line["rewards"]["repeats"]) for line in lines)
    html = page([RunRecords.read("run", RunDirectory(tmp_path / "run"))])
    best, worst = html.split("<h3>Best")[1].split("<h3>Worst")
    assert f"<th>{max(line['reward'] for line in lines):.4g}<td>&lt;b&gt;" in best
    assert "<th>0<td>" in worst


def test_a_run_stopped_in_the_middle_of_a_round_resumes_bit_for_bit(policy, whole, tmp_path):
    make_run(policy, tmp_path, WITH_KL, TWICE, log_metrics_every=2, stop_after_steps=3).train()
    with (tmp_path / "rollouts.jsonl").open("a") as file:  # As if it had been killed two updates later.
        file.write(json.dumps(rollouts(tmp_path)[0] | {"step": 5}) + '\n{"step": 5, "spl')
    state, _ = make_run(policy, tmp_path, WITH_KL, TWICE, log_metrics_every=2).train()
    assert_same(state, whole[1])
    assert (logged(tmp_path), rollouts(tmp_path)) == (logged(whole[0]), rollouts(whole[0]))
    assert sorted({line["step"] for line in rollouts(tmp_path)}) == [1, 3, 5]


@pytest.mark.slow
def test_batching_changes_neither_the_samples_nor_the_weights(policy, whole, tmp_path):
    data = TWICE | {"microbatch_tokens": 256, "sampling_batch_size": 5}
    state, _ = make_run(policy, tmp_path, WITH_KL, data).train()
    assert rollouts(tmp_path) == rollouts(whole[0])
    assert_close(state.params, whole[1].params, atol=2e-5)


def test_a_faulty_reward_stops_the_run_and_keeps_its_checkpoint(policy, tmp_path):
    def fragile(prompts, trainer_state):
        if trainer_state.global_step and ROWS[7]["prompt"] in prompts:
            time.sleep(60)
        return [0] * len(prompts)

    built = make_run(
        policy, tmp_path, data={"rewards": {"fragile": fragile}, "reward_weights": {}, "reward_timeout": 0.3}
    )
    with pytest.raises(TrainingError, match=r"(?s)train_ds.rewards.fragile did not return.*source\[7\], with the"):
        built.train()
    assert saved_steps(tmp_path) == [2]
    # All rewards were equal, so no token was computed.
    for row in logged(tmp_path):
        assert (row["metrics/completions/skipped_ratio"], row["metrics/grad_norm"]) == (1, 0)
        assert row["metrics/entropy"] is None


@pytest.mark.parametrize(
    ("rewards", "advantages", "ended", "cause"),
    [
        ([0.5] * 4, [0] * 4, [0, 0, 0, 1], r"every reward was 0.5\..* 3 of 4 completions were cut"),
        ([np.nan] * 4, [0] * 4, [1] * 4, "every reward was None or NaN"),
        ([0, 0, 1, 1], [0] * 4, [1] * 4, "all completions of a prompt had the same reward"),
        ([0, 1, 1, 1], [-1, 1, 0, 0], [0, 0, 1, 1], "mask_truncated_completions left out"),
    ],
)
def test_a_round_without_a_gradient_has_a_cause(rewards, advantages, ended, cause):
    ended = np.array(ended, bool)
    assert re.match(cause, why_idle(np.array(rewards), np.array(advantages), ended, counted=ended))


def test_a_run_without_a_gradient_names_the_cause_and_fails(policy, tmp_path, capsys):
    data = {"rewards": {"flat": lambda prompts: [2] * len(prompts)}, "reward_weights": {}}
    make_run(policy, tmp_path, data=data, num_train_steps=3, stop_after_steps=2).train()
    for _ in range(2):
        with pytest.raises(TrainingError, match=r"no round had a gradient\. In the last, every reward was 2"):
            make_run(policy, tmp_path, data=data, num_train_steps=3).train()
    assert "step 3: the last 3 rounds had no gradient" in capsys.readouterr().out
    assert not RunDirectory(tmp_path).is_finished()


def test_a_gradient_before_a_resume_counts(policy, tmp_path):
    def early(completion_ids, trainer_state):
        return [ids[0] * (trainer_state.global_step < trainer_state.max_steps - 1) for ids in completion_ids]

    data = {"rewards": {"early": early}, "reward_weights": {}, "top_k": 0}
    for _ in range(2):
        make_run(policy, tmp_path, data=data, num_train_steps=2, stop_after_steps=1).train()
    assert [norm > 0 for norm in column(tmp_path, "metrics/grad_norm")] == [True, False]
    assert RunDirectory(tmp_path).is_finished()


def test_the_evaluator_follows_every_sampling_setting_of_training(policy):
    settings = {"max_new_tokens": 3, "temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "stop": ["."]}
    assert settings.keys() == {field.name for field in dataclasses.fields(trainer.models.SamplingSettings)}
    evals = {"same": trainer.rl.RewardEvaluator(), "greedy": trainer.rl.RewardEvaluator(temperature=0)}
    built = make_run(policy, None, data=settings, evals=evals)
    assert settings_of(built.evals["same"]) == settings
    assert settings_of(built.evals["greedy"]) == settings | {"temperature": 0}


def test_what_a_reward_logs_is_kept_with_the_metrics_and_the_rollouts(policy, tmp_path):
    def logging(completion_ids, log_metric, log_extra):
        log_metric("count", len(completion_ids))
        log_extra("first", [np.int32(ids[0]) for ids in completion_ids])
        log_extra("unknown", np.full(len(completion_ids), np.nan))
        return [ids[0] if index else None for index, ids in enumerate(completion_ids)]

    make_run(policy, tmp_path, data={"rewards": {"logging": logging}, "reward_weights": {}}, num_train_steps=1).train()
    lines = rollouts(tmp_path)
    assert column(tmp_path, "metrics/count") == [PROMPTS * GROUP]
    assert (lines[0]["reward"], lines[0]["rewards"]) == (None, {"logging": None})
    assert all(line["extra"] == {"first": line["completion_ids"][0], "unknown": None} for line in lines)


def test_checking_calls_each_reward_once_and_loads_no_weights(tmp_path):
    calls, model = [], tiny_policy(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    rewards = {"count": lambda prompts: calls.append(len(prompts)) or [0] * len(prompts)}
    evaluation = {"evals": {"eval": trainer.rl.RewardEvaluator()}, "eval_ds": trainer.data.HeldOut()}
    make_run(model, None, data={"rewards": rewards, "reward_weights": {}}, **evaluation).check()
    assert calls == [PROMPTS * GROUP]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"rewards": {}}, "at least one reward function"),
        ({"reward_weights": {"shrot": 1}}, "Did you mean 'short'"),
        ({"num_generations": 1}, "num_generations must be at least 2"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"rewards": {"short": trainer.rl.exact_match}}, "train_ds.rewards.short needs 'answer'"),
        ({"rewards": {"short": lambda: [1]}}, "short returned 1 values for 12 completions, of the data's source"),
        ({"rewards": {"short": lambda: [np.inf] * 12}}, r"short returned inf for source\[0\]"),
    ],
)
def test_mistakes_are_reported_before_training(policy, data, message):
    with pytest.raises(ConfigError, match=message):
        make_run(policy, None, data=data).check()


def test_the_wrong_loss_or_reward_model_is_refused(policy):
    with pytest.raises(ConfigError, match="needs one GRPO or RLOO"):
        make_run(policy, None, trainer.losses.CausalLM()).check()
    with pytest.raises(ConfigError, match="is no reward model"):
        make_run(policy, None, data={"rewards": {"short": policy}}).check()


def tiny_reward_model(folder):
    """The tiny Llama, with a head of one label."""
    tiny_llama(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "reward"}}
    (folder / "config.json").write_text(json.dumps(config))
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["score.weight"] = np.random.default_rng(0).normal(size=(1, config["hidden_size"])).astype(np.float32)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return str(folder)


def test_a_reward_model_gives_in_a_run_what_it_gives_alone(policy, tmp_path):
    judge = tiny_reward_model(tmp_path / "judge")
    alone = trainer.rl.ModelReward(judge)
    data = {"rewards": {"judge": judge, "alone": lambda **columns: alone(**columns)}, "reward_weights": {}}
    make_run(policy, tmp_path / "run", data=data, num_train_steps=1).train()
    in_run, wanted = ([line["rewards"][name] for line in rollouts(tmp_path / "run")] for name in ("judge", "alone"))
    assert in_run == pytest.approx(wanted, abs=1e-5) and len(set(in_run)) > PROMPTS


def test_a_group_shares_its_prompt_and_is_split_only_if_no_row_holds_it():
    options = {"groups": 2, "group_size": 8, "max_new_tokens": 10, "row_tokens": 32, "shards": 1}
    batcher = GroupBatcher(np.array([6]), **options, columns={"advantages": 0})
    sampled = [{"group": n // 8, "ids": [9] * (2 if n < 8 else 10), "columns": {"advantages": n}} for n in range(16)]
    batch = batcher([[7] * 6, [8] * 6], sampled)
    ids, advantages = (
        np.concatenate([each[name].ravel() for each in each_microbatch(batch.arrays)])
        for name in ("input_ids", "advantages")
    )
    assert ((ids == 7).sum(), (ids == 8).sum()) == (6, 4 * 6)
    assert np.bincount(advantages[ids == 9].astype(int)).tolist() == [2] * 8 + [10] * 8
    assert list(each_microbatch(batcher([], []).arrays)) == []


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "hosts"), [(["fsdp=2", "tp=2"], 1), (["dp=2", "sp=2"], 1), (["fsdp=4"], 2)], ids=str)
def test_lora_and_rloo_give_the_same_run_on_a_mesh(policy, tmp_path, mesh, hosts):
    path = write_rows(tmp_path / "rows.jsonl", ROWS)
    overrides = [f"model.pretrained={policy}", "model.lora_rank=4", f"train_ds.path={path}", "num_train_steps=4"]
    overrides += ["train_ds.rewards.f1=trainer.rl.OverlongPenalty(free_length=1, max_length=8)", "precision=float32"]
    overrides += [f"train_ds.rewards.exact=trainer.rl.ModelReward({tiny_reward_model(tmp_path / 'judge')!r})"]
    overrides += ["train_losses.policy=trainer.losses.RLOO()", "train_ds.num_iterations=2"]
    overrides += ["schedules.learning_rate=3e-3", f"train_ds.max_new_tokens={NEW_TOKENS}"]
    train_config("grpo_facts", tmp_path / "one", *overrides)
    flags = [f"--cfg.{each}" for each in (*overrides, f"workdir={tmp_path / 'four'}", *(f"sharding.{x}" for x in mesh))]
    if hosts == 1:
        run("--cfg=configs/grpo_facts.py", *flags, JAX_NUM_CPU_DEVICES="4")
    else:
        with two_processes("--cfg=configs/grpo_facts.py", *flags) as processes:
            finish(processes)
    one, four = ([line["completion_ids"] for line in rollouts(tmp_path / name)] for name in ("one", "four"))
    assert one == four
    for name in ("metrics/grad_norm", "metrics/kl", "metrics/rewards/exact/mean"):
        assert column(tmp_path / "four", name) == pytest.approx(column(tmp_path / "one", name), rel=1e-3, abs=1e-6)
    assert column(tmp_path / "one", "metrics/kl")[-1] != 0


def test_asynchronous_rewards_run_together(policy):
    barrier = asyncio.Barrier(2)

    async def meets(completion_ids, trainer_state):
        if trainer_state.max_steps > 1:  # The trial calls them one at a time.
            await barrier.wait()
        return [ids[0] for ids in completion_ids]

    data = {"rewards": {"one": meets, "other": meets}, "reward_weights": {}, "reward_timeout": 20}
    assert make_run(policy, None, data=data, num_train_steps=2).train()[0].step == 2


def test_streamed_prompts_give_the_run_of_the_table_and_resume_in_the_middle_of_a_round(policy, whole, tmp_path):
    data = TWICE | {"streaming": True, "source": None, "path": write_rows(tmp_path / "rows.jsonl", ROWS)}
    make_run(policy, tmp_path / "run", WITH_KL, data, log_metrics_every=2, stop_after_steps=3).train()
    state, _ = make_run(policy, tmp_path / "run", WITH_KL, data, log_metrics_every=2).train()
    assert rollouts(tmp_path / "run") == rollouts(whole[0])
    assert_close(state.params, whole[1].params, atol=2e-5)


def test_the_entropy_mask_and_bonus_do_not_depend_on_the_microbatches(policy, tmp_path):
    loss = trainer.losses.GRPO(entropy_coef=0.3, top_entropy_quantile=0.4)
    for tokens in (32, 256):
        make_run(policy, tmp_path / str(tokens), loss, {"microbatch_tokens": tokens}, num_train_steps=2).train()
    for name in ("losses/total", "metrics/grad_norm"):
        assert_close(column(tmp_path / "32", name), column(tmp_path / "256", name), rtol=1e-4)
    assert set(column(tmp_path / "32", "metrics/completions/skipped_ratio")) == {0}
