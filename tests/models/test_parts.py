"""A pretrained model inside a user's module."""

import dataclasses
import json

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import trainer
from tests.tiny import tiny_llama, tiny_tokenizer
from tests.toy import assert_close, assert_same, column, write_pairs
from trainer.core import trees
from trainer.errors import ConfigError
from trainer.models import Decoder

IDS = {"ids": np.arange(8).reshape(2, 4)}
TEXT = [{"text": "it is blue and black"}, {"text": "you and the user"}]
EXPERTS = {"width": 8, "depth": 1, "heads": 2, "mlp_width": 8, "num_experts": 3, "top_k": 1}


class AsField(nn.Module):
    lm: nn.Module

    @nn.compact
    def __call__(self, batch):
        scores = self.lm(batch).scores
        return trainer.models.DecoderOutput(scores.replace(log_prob=scores.log_prob + self.param("bias", nn.zeros, ())))


class InSetup(nn.Module):
    pretrained: str

    def setup(self):
        self.lm, self.unused = Decoder(pretrained=self.pretrained), Decoder(pretrained=self.pretrained)

    def __call__(self, batch):
        return self.lm.logits(batch["ids"])


class Compact(nn.Module):
    source: str
    cls: type = Decoder

    @nn.compact
    def __call__(self, batch):
        lm = self.cls(pretrained=self.source, name="lm")
        return lm.logits(batch["ids"]) if "ids" in batch else lm(batch)


class Several(nn.Module):
    models: tuple[nn.Module, ...]

    def __call__(self, batch):
        return [model(batch) for model in self.models]


def make(model, **fields):
    given = {
        "train_ds": trainer.data.Text(source=TEXT, batch_size=2, max_length=16),
        "train_losses": {"lm": trainer.losses.CausalLM()},
        "optimizer": optax.sgd(0.1),
        "num_train_steps": 2,
        "log_metrics_every": 1,
        "writers": [],
    }
    return trainer.Trainer(model=model, **given | fields)


def embedding_in(folder):
    return safetensors.numpy.load_file(f"{folder}/model.safetensors")["model.embed_tokens.weight"]


def test_weights_are_loaded_wherever_the_model_is_made(tiny_model, tmp_path):
    other = tiny_llama(tmp_path, seed=1)
    model = Several((InSetup(tiny_model), Compact(other)))
    params = trainer.TrainStep(model=model).init(IDS, skip_optimizer=True).params
    assert set(params["models_0"]) == {"lm"}
    for name, source in [("models_0", tiny_model), ("models_1", other)]:
        assert_same(params[name]["lm"]["model"]["embed_tokens"]["embedding"], embedding_in(source))
    hashes = trainer.TrainStep(model=model).bind(IDS).bound_model.weights.fingerprints()
    weights = {name: value for name, value in hashes.items() if "weights" in name}
    assert weights == {
        "initial weights (models_0.lm)": Decoder(pretrained=tiny_model).fingerprints()["initial weights"],
        "initial weights (models_1.lm)": Decoder(pretrained=other).fingerprints()["initial weights"],
    }


@pytest.mark.parametrize("transform", [nn.remat, nn.jit])
def test_a_transformed_model_is_found_each_time(transform, tiny_model):
    batch, cls = make(Decoder(pretrained=tiny_model))._plan.batch_shapes, transform(Decoder)
    for model in (Compact(tiny_model, cls), Compact(tiny_model, cls)):
        assert "initial weights (lm)" in trainer.TrainStep(model=model).bind(batch).bound_model.weights.fingerprints()


def test_binding_changes_nothing_and_traces_the_model_once():
    traces = []

    class Counting(nn.Module):
        @nn.compact
        def __call__(self, batch):
            traces.append(self.is_initializing())
            return Decoder(**EXPERTS, name="lm")(batch)

    run = make(Counting())
    run.check()
    run.init_state()
    assert traces.count(True) == 1
    assert [part.name for part in run._plan.trainstep.bound_model.parts] == ["", "lm"]
    assert len(run.trainstep.bound_model.parts) == 1 and list(run.trainstep.aux.all_losses) == ["lm"]


def test_a_head_on_the_hidden_states_of_an_untied_model(tmp_path):
    class Value(nn.Module):
        lm: Decoder

        @nn.compact
        def __call__(self, batch):
            return nn.Dense(1)(self.lm.model(batch).hidden)

    source = tiny_llama(tmp_path, tie_word_embeddings=False)
    ds = trainer.data.Text(source=TEXT, batch_size=2, max_length=16, tokenizer=source)
    params = make(Value(Decoder(pretrained=source)), train_ds=ds).init_state().params
    assert_same(params["lm"]["model"]["embed_tokens"]["embedding"], embedding_in(source))


@pytest.mark.end_to_end
def test_dpo_with_lora_trains_the_adapters_and_the_wrapper_and_exports_both(tiny_model, tmp_path):
    decoder = Decoder(pretrained=tiny_model, lora_rank=2)
    ds = trainer.data.Preference(path=write_pairs(tmp_path / "pairs.jsonl", 4), batch_size=4, tokenizer=tiny_model)
    run = make(AsField(decoder), train_ds=ds, train_losses={"dpo": trainer.losses.DPO()}, workdir=tmp_path / "run")
    state, _ = run.train()
    first, second = column(tmp_path / "run", "losses/dpo")
    assert first == pytest.approx(np.log(2), abs=1e-5) and second < first
    assert {path.rpartition(".")[2] for path in trees.flatten(state.params)} == {"bias", "lora_A", "lora_B"}
    assert_same(state.all_params["lm"]["model"]["embed_tokens"]["embedding"], embedding_in(tiny_model))
    export = tmp_path / "run/export"
    assert decoder.check_export(state.all_params["lm"], export / "lm") == 0
    assert (export / "lm/tokenizer.json").exists() and (export / "lm/adapter/adapter_config.json").exists()
    assert_same(safetensors.numpy.load_file(export / "other_weights.safetensors"), {"bias": state.params["bias"]})
    assert "initial weights (lm)" in json.loads((tmp_path / "run/config.json").read_text())["model"]


class ThroughTheStack(nn.Module):
    lm: Decoder

    def __call__(self, batch):
        hidden = self.lm.model(batch).hidden
        return trainer.models.DecoderOutput(trainer.models.LazyLogits(hidden, self.lm.lm_head.weight).score(batch))


@pytest.mark.parametrize("wrapper", [AsField, ThroughTheStack])
def test_the_experts_loss_is_applied_though_the_wrapper_drops_the_router_logits(wrapper):
    wrapped, bare = make(wrapper(Decoder(**EXPERTS))), make(Decoder(**EXPERTS))
    state, batch = wrapped.init_state(), wrapped._plan.first_batches(1)[0].arrays.sample
    ours = jax.jit(wrapped.trainstep.compute_gradients)(state, batch)
    theirs = jax.jit(bare.trainstep.compute_gradients)(state.replace(params=state.params["lm"]), batch)
    assert ours.loss_states["load_balancing"].compute() > 0
    assert_close([ours.loss_total, ours.grads["lm"]], [theirs.loss_total, theirs.grads])


def test_losses_of_the_same_name_are_told_apart():
    class Logits(nn.Module):
        lm: Decoder

        def __call__(self, batch):
            return self.lm.logits(batch["input_ids"])

    twice = Decoder(**EXPERTS)
    run = make(Several((twice, twice, Logits(Decoder(**EXPERTS)))), train_losses={})
    run.check()
    names = ["models_0/0/load_balancing", "models_0/1/load_balancing", "models_2/lm/load_balancing"]
    assert list(run._plan.trainstep.aux.all_losses) == names


def test_a_loss_that_cannot_be_computed_is_refused():
    class Own(trainer.ModelHooks, nn.Module):
        def own_losses(self):
            return {"small": trainer.losses.L2(preds="preds", targets="batch.positions")}

        def other(self, batch):
            return batch["positions"]

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return Own(name="own").other(batch) * self.param("scale", nn.zeros, ())

    with pytest.raises(ConfigError, match="own has the loss small"):
        make(Outer(), train_losses={}).check()


@pytest.mark.parametrize("by_name", [False, True])
def test_the_vocabulary_of_a_wrapped_teacher_is_checked(by_name, tiny_model, tmp_path):
    class Named(nn.Module):
        pretrained: str

        @nn.compact
        def __call__(self, batch):
            return Decoder(pretrained=self.pretrained)(batch)

    other, tokenizer = tiny_llama(tmp_path), tiny_tokenizer()
    tokenizer.add_tokens(["<other>"])
    tokenizer.save_pretrained(other)
    loss = trainer.losses.Distillation(teacher=other if by_name else Named(other))
    with pytest.raises(ConfigError, match="has another vocabulary"):
        make(Named(tiny_model), train_losses={"distill": loss}).check()


@pytest.mark.end_to_end
def test_batch_statistics_are_exported(tmp_path):
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, batch, train):
            output = Decoder(width=8, depth=1, heads=2, name="lm")(batch)
            nn.BatchNorm(use_running_average=not train, name="norm")(output.lazy_logits.hidden)
            return output

    state, _ = make(Normed(), workdir=tmp_path).train()
    statistics = state.collections["batch_stats"]["norm"]
    assert statistics["mean"].any()
    expected = {f"batch_stats.norm.{name}": values for name, values in statistics.items()}
    assert_same(safetensors.numpy.load_file(tmp_path / "export/collections.safetensors"), expected)


def test_sharding_rules_apply_inside_the_submodule_only():
    run = make(AsField(Decoder(**EXPERTS)))
    assert "lm" in run._plan.state_shapes.params
    rules = run._plan.trainstep.bound_model.weights.sharding_rules()

    def spec_of(path):
        return next((spec for pattern, spec in rules if trees.matches(path, [pattern, f"*.{pattern}"])), None)

    assert spec_of("opt_state.0.mu.lm.model.layers.self_attn.q_proj.weight") == jax.P("tp", "fsdp")
    assert spec_of("params.lm.lm_head.embedding") is not None and spec_of("params.own.q_proj.weight") is None


def test_a_step_takes_the_losses_and_rules_of_its_own_model():
    experts, batch = Decoder(**EXPERTS), make(Decoder())._plan.batch_shapes
    alone = trainer.TrainStep(model=experts)
    in_trainer = make(Decoder(), trainstep=alone, sharding=trainer.ShardingStrategy(min_size_to_shard=7)).trainstep
    for step in (alone, in_trainer, dataclasses.replace(trainer.TrainStep(model=Decoder()), model=experts)):
        bound = step.bind(batch)
        assert "load_balancing" in bound.aux.all_losses and bound.sharding.model.module is experts
    assert in_trainer.sharding.min_size_to_shard == 7 and "lm" in in_trainer.aux.all_losses


def test_a_pretrained_model_is_not_fed_bytes(tiny_model):
    with pytest.raises(ConfigError, match=r"at lm, but the data would be read as bytes\. Set tokenizer="):
        make(Compact(tiny_model)).check()


def test_a_pretrained_model_that_would_stay_random_is_refused(tiny_model):
    def initialize(key):
        return Decoder(pretrained=tiny_model, parent=None).init(key, IDS["ids"], method="logits")

    class Apart(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return self.param("lm", initialize)

    class InNnx(nnx.Module):
        def __init__(self, rngs):
            self.lm = nnx.bridge.ToNNX(Decoder(pretrained=tiny_model), rngs=rngs).lazy_init(IDS["ids"], method="logits")

        def __call__(self, batch):
            return self.lm(batch["ids"], method="logits")

    for model in (Apart(), trainer.models.Nnx(InNnx)):
        with pytest.raises(ConfigError, match="its weights would stay random"):
            trainer.TrainStep(model=model).init(IDS, skip_optimizer=True)
