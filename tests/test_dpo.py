"""configs/dpo.py from end to end, on a tiny model."""

import dataclasses
import json
import math
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest

import trainer
from tests.fixtures.models import write_models
from tests.tiny import tiny_llama
from tests.toy import ROOT, assert_close, assert_same, column, logged, tiny_dpo, train_config, write_rows
from trainer import config
from trainer.core import trees
from trainer.errors import ConfigError
from trainer.system import devices

pytestmark = pytest.mark.end_to_end
COMPARED = ("losses/total", "metrics/grad_norm", "metrics/logps/chosen")


@pytest.fixture(scope="module")
def fields(tiny_model, tmp_path_factory):
    return [*tiny_dpo(tiny_model, tmp_path_factory.mktemp("data")), "num_train_steps=6"]


@pytest.fixture(scope="module")
def plain(fields, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("plain")
    return workdir, train_config("dpo", workdir, *fields)[1]


def test_it_starts_at_ln_2_learns_and_records_itself(plain):
    first, (last,) = logged(plain[0])[0], logged(plain[0], "eval")
    assert_close([first["losses/dpo"], first["metrics/rewards/chosen"]], [math.log(2), 0])
    assert last["metrics/rewards/accuracy"] == 1 and last["losses/dpo"] < 0.6
    record = json.loads((plain[0] / "config.json").read_text())
    assert record["finished"] and record["datasets"]["train"]["examples"] == 12 and record["versions"]["jax"]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_the_first_step_is_ln_2_in_half_precision_too(precision, fields, tmp_path):
    train_config("dpo", tmp_path, *fields, f"precision={precision}", "stop_after_steps=1")
    assert_close(column(tmp_path, "losses/dpo"), [math.log(2)])


def test_microbatch_and_evaluation_batch_sizes_change_nothing(fields, plain, tmp_path):
    train_config("dpo", tmp_path, *fields, "train_ds.microbatch_tokens=512", "eval_ds.batch_size=7")
    for name in COMPARED:
        assert_close(column(tmp_path, name), column(plain[0], name), rtol=1e-4)
    assert_close(logged(tmp_path, "eval")[0]["losses/dpo"], logged(plain[0], "eval")[0]["losses/dpo"], rtol=1e-4)


def test_only_reached_pairs_are_scored_and_damaged_scores_are_made_again(fields, plain, tmp_path, capsys):
    fields = [*fields, "stop_after_steps=2"]
    train_config("dpo", tmp_path, *fields)
    assert "Scoring 6 pairs" in capsys.readouterr().out
    (file,) = tmp_path.glob("reference/*/*.npz")
    file.write_bytes(file.read_bytes()[:-90])
    _, state = train_config("dpo", tmp_path, *fields, "stop_after_steps=None")
    assert "reference scores is damaged" in capsys.readouterr().out
    assert_same(state, plain[1])
    assert logged(tmp_path, None) == logged(plain[0], None)


def test_weights_that_changed_under_a_run_are_not_taken_as_its_reference(tiny_model, tmp_path):
    fields = [*tiny_dpo(shutil.copytree(tiny_model, tmp_path / "model"), tmp_path), "num_train_steps=6"]
    train_config("dpo", tmp_path / "run", *fields, "stop_after_steps=1")
    tiny_llama(tmp_path / "model", seed=1)
    run = config.build(config.override(config.load("dpo"), [*fields, f"workdir={tmp_path / 'run'}"]))
    with pytest.raises(ConfigError, match="different experiment:\n  the initial weights"):
        run.train()
    with pytest.raises(ConfigError, match="the run needs them again"):
        run.train(allow_changes=True)


def test_the_pairs_ahead_are_scored_after_a_change_of_batch_size(fields, tmp_path):
    train_config("dpo", tmp_path, *fields, "stop_after_steps=2")
    changes = [f"workdir={tmp_path}", "train_ds.batch_size=1", "stop_after_steps=2"]
    state, _ = config.build(config.override(config.load("dpo"), [*fields, *changes])).train(allow_changes=True)
    assert (state.step, state.guard.skipped) == (4, 0)


def test_another_checkpoint_as_the_reference_equals_its_scores_as_columns(tiny_model, tmp_path, capsys):
    other, row = tiny_llama(tmp_path / "other", seed=1), {"prompt": "it is", "chosen": " blue", "rejected": " black"}
    fields = [f"train_ds.path={write_rows(tmp_path / 'a.jsonl', [row])}", "train_ds.batch_size=1", "eval_ds=None"]
    train_config("dpo", tmp_path / "a", *fields, f"model.pretrained={other}", "train_losses.dpo.reference_free=True")
    assert "Scoring" not in capsys.readouterr().out
    row |= {f"reference_{s}_log_probs": logged(tmp_path / "a")[0][f"metrics/logps/{s}"] for s in ("chosen", "rejected")}
    fields.append(f"model.pretrained={tiny_model}")
    train_config("dpo", tmp_path / "b", *fields, f"train_ds.reference_model={other}")
    train_config("dpo", tmp_path / "c", *fields, f"train_ds.path={write_rows(tmp_path / 'c.jsonl', [row])}")
    assert_close(column(tmp_path / "b", "losses/dpo"), column(tmp_path / "c", "losses/dpo"))
    assert abs(column(tmp_path / "b", "losses/dpo")[0] - math.log(2)) > 1e-3


def test_nothing_compiles_after_the_first_update_log_save_and_evaluation(fields, tmp_path):
    compiled, counts = [], {}

    class Counting(trainer.Callback):
        def on_step(self, step, state, aux):
            counts[step] = len(compiled)

    def listen(event, seconds, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    cfg = config.override(config.load("dpo"), [*fields, "num_train_steps=20", "evals.eval.every=2"])
    cfg.workdir, cfg.callbacks, cfg.checkpointer.save_interval_steps = str(tmp_path), [Counting()], 2
    jax.monitoring.register_event_duration_secs_listener(listen)
    config.build(cfg).train()
    jax.monitoring.unregister_event_duration_listener(listen)
    assert counts[20] == counts[3] > 0


class Logits(nn.Module):
    """Our decoder as a user's model that knows nothing of packing."""

    pretrained: str
    ids: trainer.Key = "batch.concatenated_input_ids"
    mask: trainer.Key = "batch.concatenated_attention_mask"

    @nn.compact
    def __call__(self, ids, mask):
        return trainer.models.Decoder(pretrained=self.pretrained, name="decoder").logits(ids, mask)


@pytest.mark.parametrize("loss_type", ["sigmoid", "aot"])
def test_the_padded_path_agrees_with_the_packed_one_in_value_and_gradient(loss_type, fields, tiny_model):
    packed = config.build(config.override(config.load("dpo"), [*fields, f"train_losses.dpo.loss_type={loss_type}"]))
    data = trainer.data.PaddedPreference(path=packed.train_ds.path, batch_size=3, microbatch_tokens=64)
    padded = trainer.Trainer(
        model=Logits(tiny_model), train_ds=data, optimizer=packed.optimizer, train_losses=packed.train_losses
    )
    state, results = packed.init_state(), []
    for run, params in [(packed, state.params), (padded, {"decoder": state.params})]:
        dataset = run.train_ds.dataset
        dataset.columns["reference_log_probs"] = -(np.arange(24, dtype=np.float32).reshape(12, 2) ** 1.2)
        context = jax.jit(run.trainstep.compute_gradients)(
            state.replace(params=params), dataset.collator(1)([0, 5, 7]).arrays
        )
        results.append((context.loss_total, jax.tree.leaves(context.grads)))
    assert_close(*results, rtol=1e-4)


def test_lora_saves_frozen_weights_once_and_reloads_them_if_they_are_damaged(fields, tmp_path, capsys):
    fields = [*fields, "model.lora_rank=2", "model.frozen_dtype=bfloat16"]
    _, whole = train_config("dpo", tmp_path / "whole", *fields)
    assert all("lora_" in path for path in trees.flatten(whole.params))
    assert (tmp_path / "whole/export/adapter/tokenizer.json").exists()
    train_config("dpo", tmp_path / "run", *fields, "stop_after_steps=3")
    assert "frozen." not in (tmp_path / "run/checkpoints/3/manifest/metadata").read_text()
    shutil.rmtree(tmp_path / "run/checkpoints/frozen/state")
    assert_same(train_config("dpo", tmp_path / "run", *fields)[1], whole)
    assert "frozen is damaged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "precision", "held"),
    [("llama-bfloat16", "bfloat16", "bfloat16"), ("llama", "bfloat16", "float32"), ("llama-bfloat16", None, "float32")],
)
def test_frozen_weights_are_held_in_the_compute_type_if_that_loses_nothing(source, precision, held, fields, tmp_path):
    write_models(tmp_path)
    changes = [f"model.pretrained={tmp_path / source}", "model.lora_rank=2", f"precision={precision}"]
    state = trainer.config.build(trainer.config.override(trainer.config.load("dpo"), fields + changes)).init_state()
    dtypes = {path: leaf.dtype.name for path, leaf in trees.flatten(state.all_params).items()}
    assert {dtype for path, dtype in dtypes.items() if "lora_" not in path} == {held}
    assert {dtype for path, dtype in dtypes.items() if "lora_" in path} == {"float32"}


def test_in_float32_an_accelerator_holds_frozen_weights_narrow_with_the_same_results(fields, tmp_path):
    write_models(tmp_path)
    fields = [*fields, f"model.pretrained={tmp_path / 'llama-bfloat16'}", "model.lora_rank=2"]
    _, wide = train_config("dpo", tmp_path / "wide", *fields)
    with devices.planning_for(dataclasses.replace(devices.current(), widens_in_memory=False)):
        _, narrow = train_config("dpo", tmp_path / "run", *fields, "stop_after_steps=2")
    held = trees.flatten(narrow.all_params)
    assert {leaf.dtype.name for path, leaf in held.items() if "lora_" not in path} == {"bfloat16"}
    _, resumed = train_config("dpo", tmp_path / "run", *fields)  # On a CPU, which holds them in float32.
    assert_close(resumed.params, wide.params)
    assert_close(*(column(tmp_path / name, "losses/total") for name in ("run", "wide")))


def test_sam_is_plain_dpo_at_radius_0_and_not_otherwise(fields, plain, tmp_path):
    for rho in (0.0, 0.5):
        train_config(ROOT / "experiments/sam/dpo_sam.py", tmp_path / str(rho), *fields, f"trainstep.rho={rho}")
    assert_close(column(tmp_path / "0.0", "losses/dpo"), column(plain[0], "losses/dpo"))
    assert abs(column(tmp_path / "0.5", "losses/dpo")[-1] - column(plain[0], "losses/dpo")[-1]) > 1e-3


def test_a_moving_reference_is_the_fixed_one_at_rate_0_and_the_policy_at_rate_1(fields, plain, tmp_path):
    for rate in (0.0, 1.0):
        file = ROOT / "experiments/moving_reference/dpo_moving.py"
        train_config(file, tmp_path / str(rate), *fields, f"trainstep.rate={rate}")
    assert_close(column(tmp_path / "0.0", "losses/dpo"), column(plain[0], "losses/dpo"))
    assert_close(column(tmp_path / "1.0", "losses/dpo"), [math.log(2)] * 6)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("hh-rlhf-helpful/test.jsonl.gz", 200),
        ("hh-rlhf-helpful/test-explicit.jsonl.gz", 200),
        ("ultrafeedback/test.jsonl", 200),
        ("llms-from-scratch-preference/test.json", 165),
        ("llama-factory-dpo-demo/test.json", 50),
    ],
)
def test_the_real_preference_sets_are_read_as_they_are(name, count, shared_data, hub_model):
    tokenizer = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    dataset = trainer.data.Preference(path=str(shared_data / name), tokenizer=tokenizer, batch_size=8).dataset
    assert len(dataset) == count
    batches = [dataset.collator(1)(numbers) for numbers in dataset.once()]
    assert sum(batch.tokens for batch in batches) / sum(batch.positions for batch in batches) > 0.85
