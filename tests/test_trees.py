"""Whole runs on trees against the same runs with no sharing. `tests/parity/test_families.py` has the outside check."""

import dataclasses
import functools

import cloudpickle
import flax.linen as nn
import jax
import optax
import pytest

import trainer
from tests.on_devices import on_devices
from tests.rl_runs import ROWS, make_run, tiny_policy
from tests.tiny import tiny_llama
from tests.tiny_gemma3 import tiny_gemma3
from tests.tiny_vlm import noise, tiny_vlm
from tests.toy import assert_close, assert_same
from trainer import data, losses, models
from trainer.core.microbatches import each_microbatch
from trainer.data.sharing import Sharing
from trainer.errors import ConfigError

SYSTEMS = ("You answer in the color of the sky.", "You answer in the color of the sea.")
PROMPTS = [
    [
        {"role": "system", "content": SYSTEMS[n % 3 // 2]},
        {"role": "user", "content": f"It is {n % 5}" + " it" * (n % 4)},
    ]
    for n in range(12)
]
ANSWERS = [[{"role": "assistant", "content": text}] for text in ("blue", "blue and blue", "black")]
CHATS = [{"prompt": prompt, "completion": ANSWERS[n % 3]} for n, prompt in enumerate(PROMPTS)]
PAIRS = [{"prompt": prompt, "chosen": ANSWERS[n % 2], "rejected": ANSWERS[2]} for n, prompt in enumerate(PROMPTS)]
# Like Qwen3's, it shows the last answer differently from the earlier ones.
REWRITING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if loop.last and m.role == 'assistant' %}Hm. {% endif %}{{ m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
LONG_CHATS = [
    {"messages": [*prompt, *(ANSWERS[0] + prompt[1:]) * (n % 4), *ANSWERS[1]]} for n, prompt in enumerate(PROMPTS)
]


class Unaware(trainer.TrainStep):
    """A user's step that says nothing of trees."""


def make(model, pipeline, loss, **changes):
    fields = {"optimizer": optax.sgd(0.02), "num_train_steps": 2, "log_metrics_every": 1, "writers": []}
    return trainer.Trainer(model=model, train_ds=pipeline, train_losses={"loss": loss}, **fields | changes)


def of(pipeline, rows, **fields):
    """Each update needs more than one row, and all rows have one width."""
    return pipeline(source=rows, **{"batch_size": 6, "microbatch_tokens": 160} | fields)


def trained(run):
    """The logged values, the last weights, and the tokens that were computed."""
    state, _ = run.train()
    values = [
        {name: value for name, value in row.items() if name.startswith(("loss", "metrics"))} for row in run.history()
    ]
    return values, jax.device_get(state.params), sum(row.get("perf/computed_tokens", 0) for row in run.history())


def assert_only_the_work_changes(run, most=0.8):
    *ours, computed = trained(run)
    *unshared, every = trained(dataclasses.replace(run, trainstep=Unaware()))
    assert_close(ours, unshared, rtol=1e-4, atol=2e-5)
    assert computed < most * every


def with_images(rows):
    images = [noise(0), noise(1)]

    def marked(prompt):
        return [
            prompt[0],
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt[1]["content"]}]},
        ]

    return [row | {"prompt": marked(row["prompt"]), "images": [images[n % 2]]} for n, row in enumerate(rows)]


def distillation(model, folder):
    loss = losses.Distillation(teacher=tiny_llama(folder / "teacher", seed=1))
    pipeline = of(trainer.rl.OnPolicy, CHATS, sampled_share=0.5, max_new_tokens=4)
    return make(models.Decoder(pretrained=model), pipeline, loss)


def grpo(model, folder):
    rows = [row | {"prompt": [PROMPTS[0][0], *row["prompt"]]} for row in ROWS]
    settings = {"source": rows, "num_iterations": 2, "microbatch_tokens": 160}
    return make_run(
        tiny_policy(folder), None, losses.GRPO(beta=0.1), settings, num_train_steps=2, optimizer=optax.sgd(0.02)
    )


RUNS = {
    "sft with experts": lambda model, folder: make(
        models.Decoder(width=16, depth=1, heads=2, num_experts=4, aux_loss_scale=100),
        of(data.SFT, CHATS, tokenizer=model),
        losses.CausalLM(config=losses.LossConfig(loss_normalizing_factor="AVERAGE_PER_SEQUENCE")),
    ),
    "dpo with an evaluator": lambda model, folder: make(
        models.Decoder(pretrained=model), of(data.Preference, PAIRS), losses.DPO(), eval_ds=data.HeldOut(source=PAIRS)
    ),
    "dpo with lora on a stream": lambda model, folder: make(
        models.Decoder(pretrained=model, lora_rank=2),
        of(data.Preference, PAIRS, streaming=True, max_length=80),
        losses.DPO(),
    ),
    "kto": lambda model, folder: make(models.Decoder(pretrained=model), of(data.Unpaired, PAIRS), losses.KTO()),
    "rewards": lambda model, folder: make(
        models.RewardModel(pretrained=model), of(data.Preference, PAIRS), losses.BradleyTerry()
    ),
    "distillation": distillation,
    "grpo": grpo,
    "smolvlm": lambda model, folder: make(
        models.VisionLanguageModel(pretrained=tiny_vlm(folder), freeze_vision=False),
        of(data.VisionSFT, with_images(CHATS), microbatch_tokens=256),
        losses.CausalLM(),
    ),
    "gemma3": lambda model, folder: make(
        models.VisionLanguageModel(pretrained=tiny_gemma3(folder)),
        of(data.VisionSFT, with_images(CHATS), microbatch_tokens=256),
        losses.CausalLM(),
    ),
}
QUICKEST = ("sft with experts", "rewards")  # Each run is compiled twice, so `make integration` has the others.


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICKEST else pytest.mark.integration) for name in RUNS]
)
def test_trees_change_the_work_and_not_the_numbers(name, tiny_model, tmp_path):
    assert_only_the_work_changes(RUNS[name](tiny_model, tmp_path))


def on_a_mesh(model, **mesh):
    sharding = trainer.ShardingStrategy(**mesh, min_size_to_shard=64)
    return trained(make(models.Decoder(pretrained=model), of(data.SFT, CHATS), losses.CausalLM(), sharding=sharding))


@pytest.mark.end_to_end
def test_a_mesh_repeats_paths_and_gives_the_same_numbers(tiny_model):
    *expected, least = on_a_mesh(tiny_model)
    *found, computed = on_devices(8, functools.partial(on_a_mesh, dp=2, fsdp=2, sp=2), tiny_model)
    assert_close(found, expected, rtol=1e-4, atol=2e-5)
    assert computed > least


@pytest.mark.end_to_end
def test_a_chat_that_is_rewritten_is_one_example_with_the_loss_of_its_turns_and_resumes(tiny_model, tmp_path):
    def run(**fields):
        pipeline = data.SFT(source=LONG_CHATS, chat_template=REWRITING, **fields)
        return make(models.Decoder(pretrained=tiny_model), pipeline, losses.CausalLM())

    whole, apart = run(batch_size=12), run(batch_size=30, turns_as_examples=True)
    assert (len(whole.datasets.train), len(apart.datasets.train)) == (12, 30)
    *ours, computed = trained(whole)
    *turn_by_turn, every = trained(dataclasses.replace(apart, trainstep=Unaware()))
    assert_close(ours, turn_by_turn, rtol=1e-4, atol=2e-5)
    assert computed < 0.5 * every

    dataclasses.replace(whole, workdir=tmp_path, stop_after_steps=1).train()
    assert_same(trained(dataclasses.replace(whole, workdir=tmp_path))[:2], tuple(ours))


def test_a_reward_model_predicts_the_same_for_rows_together_and_alone(tiny_model):
    run = RUNS["rewards"](tiny_model, None)
    state = run.init_state()
    assert_close(run.predict(PAIRS, step=state), [run.predict([row], step=state)[0] for row in PAIRS], atol=2e-5)


class Mine(losses.CausalLM):
    pass


class MineOnTrees(losses.CausalLM):
    takes_trees = True


class OwnRows(data.SFT):
    def pack(self, rows, width, slots, like):
        return super().pack(rows, width, slots, like)


class OwnColumns(data.SFT):
    def prepare(self, dataset, blocks, model):
        return super().prepare(dataset, blocks, model)


class OwnExamples(data.SFT):
    def tokenize(self, row, tally):
        return super().tokenize(row, tally)


class OwnDecoder(models.Decoder):
    pass


@pytest.mark.parametrize(
    ("changes", "obstacle"),
    [
        ({"train_losses": {"mine": Mine()}}, "train_losses.mine"),
        ({"train_losses": {"mine": MineOnTrees()}}, None),
        ({"train_metrics": {"mean": trainer.metrics.Mean(values="batch.positions")}}, "train_metrics.mean"),
        ({"train_metrics": {"norm": trainer.metrics.TreeNorm(tree="grads")}}, None),
        ({"trainstep": Unaware()}, "trainstep"),
        ({"model": OwnDecoder(width=16, depth=1, heads=2)}, "model"),
        ({"frozen_models": {"other": trainer.FrozenModel(model=OwnDecoder(depth=1))}}, "frozen_models.other"),
        ({"train_ds": OwnRows}, "train_ds"),
        ({"train_ds": OwnColumns}, "train_ds"),
        ({"train_ds": OwnExamples}, None),
    ],
)
def test_whatever_has_not_said_that_it_takes_trees_gets_whole_examples(changes, obstacle, tiny_model, capsys):
    pipeline = of(changes.get("train_ds", data.SFT), CHATS, tokenizer=tiny_model)
    run = make(models.Decoder(width=16, depth=1, heads=2), pipeline, losses.CausalLM())
    run = dataclasses.replace(run, **changes | {"train_ds": pipeline})
    run._plan.describe()
    (batch,) = run._plan.first_batches(1)
    said, microbatch = capsys.readouterr().out, next(each_microbatch(batch.arrays))
    if obstacle:
        assert f"since {obstacle} doesn't say" in said and batch.computed_tokens == batch.tokens
        assert not {"reach", "uses"} & microbatch.keys()
    else:
        assert f"{batch.computed_tokens:,} are computed" in said and batch.computed_tokens < batch.tokens


def test_turns_stay_examples_of_their_own_for_model_columns_and_a_users_code(tiny_model):
    fields = {"source": LONG_CHATS, "tokenizer": tiny_model, "chat_template": REWRITING, "batch_size": 1}
    columns = {"score": data.ModelColumn(read=lambda preds, batch: preds)}
    pipelines = data.SFT(**fields), data.SFT(**fields, model_columns=columns), OwnExamples(**fields)
    assert [len(pipeline.dataset) for pipeline in pipelines] == [12, 30, 30]


def test_workers_can_be_sent_what_makes_trees_of_images(tmp_path):
    pipeline = of(data.VisionSFT, with_images(CHATS), processor=tiny_vlm(tmp_path), microbatch_tokens=256)
    dataset = dataclasses.replace(pipeline.dataset, sharing=Sharing(None))
    collate, numbers = dataset.collator(1), dataset.updates()[0]
    assert_same(cloudpickle.loads(cloudpickle.dumps(collate))(numbers).arrays, collate(numbers).arrays)


def test_a_subclass_of_load_balancing_gets_only_the_inputs_that_it_knows():
    assert "batch" in losses.LoadBalancing(top_k=1).keys()  # noqa: SIM118
    assert type("Own", (losses.LoadBalancing,), {})(top_k=1).keys().keys() == {"router_logits", "mask"}


class Wrapper(nn.Module):
    """Returns plain logits, from a decoder inside it."""

    takes_trees = True
    pretrained: str

    @nn.compact
    def __call__(self, batch):
        return models.Decoder(pretrained=self.pretrained, name="lm")(batch).lazy_logits.compute()


@pytest.mark.end_to_end
def test_a_users_model_can_take_trees_unless_it_hides_a_length_switch(tiny_model, tmp_path):
    assert_only_the_work_changes(make(Wrapper(tiny_model), of(data.SFT, CHATS), losses.CausalLM()))
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 48}
    longrope = tiny_llama(tmp_path, rope_scaling={"rope_type": "longrope", "factor": 2.0, **factors})
    with pytest.raises(ConfigError, match="lm changes beyond a length of 48 tokens"):
        make(Wrapper(longrope), of(data.SFT, CHATS), losses.CausalLM()).check()
