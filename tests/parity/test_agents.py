"""Episodes with tools against TRL, with the same scripted turns: ids, masks, messages, metrics, loss and gradients."""

import numpy as np
import pytest
import safetensors.numpy

import trainer
from tests.agents import Counter, add, agent_run, broken, call, echo, later, scripted, turn_ids
from tests.parity.trl_settings import LIKE_OURS
from tests.rl_runs import rollouts
from tests.tiny import tiny_llama
from tests.toy import logged

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")

BUDGET, GROUP, ITERATIONS = 400, 5, 2
TEMPERATURE = 0.25  # At 1, a random model's entropies are so alike that rounding decides which pass a quantile.
TOOLS = [add, echo, broken, later]
ROWS = [{"prompt": [{"role": "user", "content": f"{n} is it"}], "start": n} for n in range(4)]
ADDING, MALFORMED = call("add", a=2, b=3), '<tool_call>{"name": "add", </tool_call>'


def scripts(tokenizer, bridge_length):
    """The last two results leave exactly no room, and are one token too long."""
    filler = BUDGET - len(turn_ids(tokenizer, ADDING)) - bridge_length
    return [
        ["the blue"],
        ["and " + ADDING + call("increase", by=4), "it is"],
        [call("broken"), call("add", a=1), "black"],
        [call("subtract", a=1), "you"],
        [call("later", text="the"), "of"],
        [call("increase", by=1), call("increase", by=2), call("increase", by=3)],
        [ADDING, ADDING, MALFORMED],  # TRL ends an episode at a malformed call, so it comes where ours ends too.
        [call("echo", text="in"), "x" * BUDGET],
        ["y" * filler + ADDING, "never"],
        ["y" * (filler + 1) + ADDING, "never"],
    ]


def answer(completions, completion_ids, environments, **columns):
    return [
        len(messages) + sum(ids) % 7 / 7 + env.count
        for messages, ids, env in zip(completions, completion_ids, environments, strict=True)
    ]


def train_trl(model, template, settings, folder):
    tokenizer, seen = transformers.AutoTokenizer.from_pretrained(model), []
    tokenizer.chat_template = template

    class Scripted(trl.GRPOTrainer):
        def _generate(self, prompts, *others, **more):
            self.said = None
            return super()._generate(prompts, *others, **more)

        def _generate_single_turn(self, contexts, *others, **more):
            if self.said is None:
                self.said, jobs = [list(context) for context in contexts], range(len(contexts))
                self.turns = [iter(script) for script in self.scripts]
            else:  # A context starts with all that its episode has had so far.
                jobs = [
                    max(range(len(self.said)), key=lambda job: starts(context, self.said[job])) for context in contexts
                ]
            turns = [turn_ids(tokenizer, next(self.turns[job]))[:BUDGET] for job in jobs]
            for job, context, turn in zip(jobs, contexts, turns, strict=True):
                self.said[job] = [*context, *turn]
            return turns, None, None

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            for row in range(len(inputs)):
                is_there = batch["completion_mask"][row].bool()
                prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()]
                seen.append(
                    [
                        each.tolist()
                        for each in (prompt, batch["completion_ids"][row][is_there], batch["tool_mask"][row][is_there])
                    ]
                )
            return batch

    def starts(context, said):
        return len(said) * (context[: len(said)] == said)

    def noted(completions, **columns):
        messages.extend(completions)
        return answer(completions, **columns)

    messages, noted.__name__ = [], "answer"
    config = trl.GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=2 * GROUP,
        num_generations=GROUP,
        max_completion_length=BUDGET,
        max_tool_calling_iterations=ITERATIONS,
        temperature=TEMPERATURE,
        max_steps=2,
        shuffle_dataset=False,
        **LIKE_OURS,
        **settings,
    )
    rows = datasets.Dataset.from_list(ROWS)
    theirs = Scripted(
        model, [noted], config, rows, processing_class=tokenizer, tools=TOOLS, environment_factory=Counter
    )
    theirs.scripts = scripts(
        tokenizer, len(theirs._get_tool_suffix_ids([{"role": "tool", "name": "add", "content": "5"}]))
    )
    theirs.train()
    return theirs, seen, messages


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        ("qwen2_5", {"entropy_coef": 0.1, "top_entropy_quantile": 0.2, "beta": 0.5}),
        pytest.param("qwen2_5", {}, marks=pytest.mark.slow),
        pytest.param("qwen3", {"loss_type": "grpo", "entropy_coef": 0.1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_episodes_and_updates_match_trl(template, settings, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    model, folder = tiny_llama(tmp_path / "model", max_position_embeddings=4096), tmp_path / "run"
    template = getattr(trl.chat_template_utils, f"{template}_chat_template")
    theirs, seen, messages = train_trl(model, template, settings, tmp_path / "trl")
    data = {"source": ROWS, "batch_size": 2, "num_generations": GROUP, "rewards": {"answer": answer}}
    data |= {"chat_template": template, "max_length": 2048, "max_new_tokens": BUDGET, "microbatch_tokens": 1024}
    data |= {"tools": TOOLS, "environment_factory": Counter, "max_tool_calling_iterations": ITERATIONS}
    data["temperature"] = TEMPERATURE
    with scripted(theirs.scripts):
        agent_run(model, folder, data, trainer.losses.GRPO(**settings), num_train_steps=2).train()

    lines = rollouts(folder)
    assert [[line["prompt_ids"], line["completion_ids"], line["completion_mask"]] for line in lines] == seen
    assert [line["messages"] for line in lines] == messages
    endings = ["answered"] * 5 + ["turn_limit"] * 2 + ["token_limit"] * 2 + ["result_too_long"]
    assert [line["ending"] for line in lines] == 2 * endings

    compared = set()
    for ours, expected in zip(logged(folder), (row for row in theirs.state.log_history if "loss" in row), strict=True):
        ours = {name.removeprefix("metrics/"): value for name, value in ours.items()} | {"loss": ours["losses/total"]}
        for name in ours.keys() & expected.keys():
            assert ours[name] == pytest.approx(expected[name], rel=1e-3, abs=2e-6), (name, ours["step"])
            compared |= {name} if ours[name] else set()
    assert {"loss", "grad_norm", "rewards/Counter/mean", "tools/call_frequency", "tools/failure_frequency"} <= compared

    before, after = (safetensors.numpy.load_file(f"{each}/model.safetensors") for each in (model, folder / "export"))
    for name, weight in theirs.model.named_parameters():
        moved = weight.detach().numpy() - before[name]
        assert np.linalg.norm(after[name] - before[name] - moved) < 1e-3 * np.linalg.norm(moved), name
