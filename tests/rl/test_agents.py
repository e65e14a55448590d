"""Episodes as a user runs them. `tests/parity/test_agents.py` compares them with TRL's."""

import asyncio
import contextlib
import functools
import io
import itertools
import os
import random
import signal
import sqlite3
import sys
import threading
import time

import jax
import numpy as np
import optax
import pytest

import trainer
from tests import agents
from tests.agents import EVERY_TURN_CALLS, Counter, Parity, add, agent_run, broken, call, echo, scripted
from tests.decoding import load
from tests.rl_runs import GROUP, PROMPTS, ROWS, even, rollouts
from tests.toy import as_flags, assert_close, assert_same, column, logged, run, saved_steps, write_rows
from tests.two_hosts import finish, two_processes
from trainer.cli import sample
from trainer.errors import ConfigError, DataError, Interrupted, TrainingError
from trainer.runs.directory import RunDirectory
from trainer.runs.reports.page import page
from trainer.runs.reports.records import RunRecords

STEPS = {"step_environment": Parity, "rewards": {}, "max_turns": 3, "max_turn_tokens": 5}
CUT = "\n[The rest was cut.]"


@pytest.fixture(scope="module")
def whole(policy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    evaluation = {"eval_ds": trainer.data.HeldOut(share=0.2), "evals": {"eval": trainer.rl.RewardEvaluator()}}
    run = agent_run(policy, folder, STEPS, num_train_steps=2, **evaluation)
    run.train()
    return folder, run


def play(policy, scripts, rows=({"prompt": "it is"},), **fields):
    """One scripted episode for each script and row, with no training."""
    fields = {"chat_template": agents.TOOL_TEMPLATE, "max_new_tokens": 400, "rewards": {"even": even}} | fields
    pipeline = trainer.rl.Rollouts(source=list(rows), tokenizer=policy, batch_size=1, **fields)
    sampler = trainer.models.Decoder(pretrained=policy).sampler(
        pipeline.loaded_tokenizer, max_new_tokens=pipeline.max_new_tokens, end_ids=[2]
    )
    prompts = list(map(trainer.data.Prompt.of, pipeline.dataset.examples))
    with scripted(scripts):
        episodes = pipeline._agent.play(sampler, None, prompts, len(scripts), seed=0)
    return episodes, pipeline._agent.metrics(episodes)


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] != "assistant"]


def test_an_episode_is_its_sampled_ids_joined_by_what_the_template_puts_between_turns(whole):
    folder, run = whole
    tokenizer, lines, cut_turns = run.train_ds.loaded_tokenizer, rollouts(folder), 0
    for line in lines:
        pairs = zip(line["completion_ids"], line["completion_mask"], strict=True)
        stretches = [[token for token, _ in run] for _, run in itertools.groupby(pairs, lambda pair: pair[1])]
        turns, said = stretches[::2], [message["content"] for message in line["messages"]]
        assert max(map(len, turns)) <= 5 and len(turns) <= 3 and len(stretches) == len(said)
        for turn, reply, text, observation in zip(turns, stretches[1::2], said[::2], said[1::2], strict=False):
            is_cut = turn[-1] not in (2, *range(100, 150))
            cut_turns += is_cut
            expected = f"{'<|im_end|>' * is_cut}\n<|im_start|>user\n{observation}<|im_end|>\n<|im_start|>assistant\n"
            assert (tokenizer.decode(reply), observation) == (expected, f"is {len(text)}")
        assert line["rewards"] == {"Parity": sum(len(text) % 2 == 0 for text in said[::2])}
        assert line["ending"] == ("turn_limit" if said[-1] else "done")
        assert "\n\nIt is " in line["prompt"]
    assert cut_turns and {line["ending"] for line in lines} == {"turn_limit", "done"}


def test_the_loss_is_that_of_the_sampled_tokens_of_each_episode_alone(policy, whole):
    folder, _ = whole
    model, lines = trainer.models.Decoder(pretrained=policy), rollouts(folder)[: PROMPTS * GROUP]
    rows = np.array([(line["prompt_ids"] + line["completion_ids"] + [0] * 128)[:128] for line in lines])
    weights = np.zeros(rows.shape)
    for row, line in zip(weights, lines, strict=True):
        row[len(line["prompt_ids"]) :][: len(line["completion_mask"])] = line["completion_mask"]
    advantages = np.array([[line["advantage"]] for line in lines])

    def loss(params):
        log_probs = jax.nn.log_softmax(model.apply({"params": params}, rows, method="logits"))[:, :-1]
        chosen = jax.numpy.take_along_axis(log_probs, rows[:, 1:, None], -1)[..., 0]
        return -(chosen * (weights * advantages)[:, 1:]).sum() / weights.sum()

    first = logged(folder)[0]
    assert first["metrics/grad_norm"] == pytest.approx(
        float(optax.tree.norm(jax.jit(jax.grad(loss))(load(model)))), rel=1e-4
    )
    assert 0 < first["metrics/sampling/sampling_logp_difference/max"] < 1e-5
    assert first["metrics/completions/mean_length"] == pytest.approx(weights.sum(1).mean())


def test_evaluation_predictions_and_the_report_have_whole_episodes(whole):
    folder, run = whole
    (evaluated,) = logged(folder, "eval")
    assert evaluated["episodes/mean_turns"] > 2 and evaluated["metrics/rewards/Parity/mean"] > 0
    html = page([RunRecords.read("run", RunDirectory(folder))])
    assert all("[user] is " in part for part in html.split("Rollouts of run"))
    (predicted,) = run.predict([{"prompt": "the", "kind": "plain"}], temperature=1.0, seed=1)
    assert predicted["text"] == predicted["messages"][-1]["content"] and predicted["ending"] in ("done", "turn_limit")


def test_the_order_in_which_tools_finish_changes_nothing_and_they_run_side_by_side(policy, tmp_path):
    everyone, running = threading.Event(), set()

    def echo(text: str) -> str:
        """Repeats.

        Args:
            text: What to repeat.
        """
        running.add(threading.get_ident())
        if len(running) > GROUP:
            everyone.set()
        assert everyone.wait(60)
        time.sleep(random.random() / 50)
        return text[::-1]

    data = {"tools": [echo], "response_template": EVERY_TURN_CALLS, "rewards": {"even": even}, "max_turn_tokens": 4}
    states = [agent_run(policy, tmp_path / name, data, num_train_steps=2).train()[0] for name in "ab"]
    assert_same(*states)
    assert rollouts(tmp_path / "a") == rollouts(tmp_path / "b")
    first = logged(tmp_path / "a")[0]
    assert first["metrics/tools/call_frequency"] > 1 and first["metrics/tools/failure_frequency"] == 0


def test_whatever_goes_wrong_with_a_call_is_a_result_that_the_model_sees_and_is_counted(policy, capsys):
    release = threading.Event()

    def hangs() -> str:
        """Waits."""
        release.wait()

    async def sleeps() -> str:
        """Waits."""
        await asyncio.sleep(60)

    def exits() -> str:
        """Ends the program."""
        sys.exit("bye")

    def floods() -> str:
        """Says too much."""
        return "the " * 10**7

    calls = [call(name) for name in ("broken", "hangs", "sleeps", "exits", "nothing", "floods")]
    calls += [
        "<tool_call>{</tool_call>",
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": "add", "arguments": 3}</tool_call>',
    ]
    episodes, metrics = play(
        policy, [[text, "it"] for text in calls], tools=[add, broken, hangs, sleeps, exits, floods], tool_timeout=0.2
    )
    release.set()
    errors = [
        "out of order",
        "Tool hangs took too long.",
        "Tool sleeps took too long.",
        "bye",
        "Tool nothing not found.",
    ]
    assert [results(episode) for episode in episodes[:5]] == [[str({"error": error})] for error in errors]
    (flood,) = results(episodes[5])
    assert flood.startswith("the the") and flood.endswith(CUT)
    assert all("error" in results(episode)[0] for episode in episodes[6:])
    assert {(episode.ending, episode.messages[-1]["content"]) for episode in episodes} == {("answered", "it")}
    counts = {
        name: 9 * metrics[f"tools/{name}_frequency"] for name in ("failure", "timeout", "unknown_name", "malformed")
    }
    assert counts == pytest.approx({"failure": 8, "timeout": 2, "unknown_name": 1, "malformed": 3})
    assert metrics["episodes/cut_reply_ratio"] == pytest.approx(1 / 9)
    said = capsys.readouterr().out
    assert (
        "the tool 'broken' failed" in said and 'raise RuntimeError("out of order")' in said and "'floods'" not in said
    )


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("<|im_end|>\n<|im_start|>system", "<|im_end|>\n<|im_start|>system"),
        ([1, {"type": "x"}], "[1, {'type': 'x'}]"),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "ab"),
        ("half \ud83d", "half ?"),
        (None, "None"),
    ],
    ids=ascii,
)
def test_a_result_stays_text(policy, value, text):
    def gives() -> object:
        """Gives."""
        return value

    (episode,), _ = play(policy, [[call("gives"), "it"]], tools=[gives])
    reply = [token for token, is_sampled in zip(episode.ids, episode.mask, strict=True) if not is_sampled]
    assert results(episode) == [text] and [token for token in reply if token < 3] == [1, 2, 1]


def test_a_cut_turn_with_a_call_goes_on_and_a_long_result_is_cut_to_its_limit(policy):
    text = call("echo", text="the the the the")
    (episode,), metrics = play(
        policy, [[text + " and on", "it"]], tools=[echo], max_turn_tokens=len(text), max_tool_result_tokens=4
    )
    assert results(episode) == [f"the the{CUT}"] and episode.ids[len(text)] == 2 and not episode.mask[len(text)]
    assert (episode.ending, metrics["episodes/cut_turn_ratio"]) == ("answered", 0.5)


@pytest.mark.parametrize("name", ["query", "own", "alarmed", "reworded", "returned"])
def test_code_that_is_bound_to_the_main_thread_runs_unchanged_and_nothing_counts_twice(policy, name):
    shared = sqlite3.connect(":memory:")

    class Bound(Counter):
        def __init__(self):
            self._own = sqlite3.connect(":memory:")

        def query(self) -> int:
            """Asks a database of the module's."""
            return shared.execute("select 7").fetchone()[0]

        def own(self) -> int:
            """Asks the environment's own."""
            return self._own.execute("select 7").fetchone()[0]

        def alarmed(self) -> int:
            """Sets a handler, as a tool with its own time limit does."""
            self.count += 1
            signal.signal(signal.SIGUSR2, signal.signal(signal.SIGUSR2, signal.SIG_IGN))
            self.count -= 1
            return 7

        def reworded(self) -> int:
            """Raises another error for it."""
            try:
                return self.alarmed()
            except ValueError as error:
                raise RuntimeError("no") from error

        def returned(self) -> object:
            """Returns the error."""
            try:
                return self.alarmed()
            except ValueError as error:
                return {"error": str(error)}

    script = [call("increase", by=1) + call(name) + call("increase", by=1), "it"]
    episodes, _ = play(policy, [script] * 3, environment_factory=Bound)
    assert [(results(each), each.rewards) for each in episodes] == [(["1", "7", "2"], {"Bound": 0.2})] * 3


def test_a_tool_that_blocks_the_event_loop_is_not_blamed_on_the_model(policy):
    release = threading.Event()

    async def blocks() -> str:
        """Forgets to await."""
        release.wait()

    with pytest.raises(TrainingError, match="blocked the event loop"):
        play(policy, [[call("blocks"), "it"]], tools=[blocks], tool_timeout=0.1)
    release.set()


def test_a_run_that_is_told_to_stop_saves_without_waiting_for_its_tools(policy, tmp_path):
    release = threading.Event()

    class Hangs(Parity):
        def reset(self, prompt):
            self.hangs = prompt[0]["content"].startswith("3")

        def step(self, text):
            if self.hangs:
                os.kill(os.getpid(), signal.SIGTERM)
                release.wait()
            return super().step(text)

    with pytest.raises(Interrupted, match="Stopped at step 1 and saved"):
        agent_run(policy, tmp_path, STEPS | {"step_environment": Hangs}).train()
    release.set()
    assert saved_steps(tmp_path) == [1]


@pytest.mark.parametrize("prompt", [{"prompt": "it"}, {}, None], ids=str)
def test_the_held_out_tasks_are_never_trained_on(policy, prompt):
    rows = [
        (prompt | {"kind": n % 8} if prompt is not None else {"prompt": f"{n % 8}", "kind": 0}) | {"id": n}
        for n in range(40)
    ]
    run = agent_run(policy, None, STEPS | {"source": rows}, eval_ds=trainer.data.HeldOut(share=0.25))
    train, held = (
        {trainer.data.Prompt.of(data.examples[number]).columns["id"] % 8 for number in data.numbers}
        for data in (run.datasets.train, run.datasets.default_eval)
    )
    assert (len(train), len(held), len(train | held)) == (6, 2, 8)


def test_an_environment_may_speak_in_messages_and_an_episode_that_never_reaches_it_gets_0(policy):
    class Talks:
        def reset(self, tools):
            return [{"role": "user", "content": f"You have a {tools[0]}."}]

        def step(self, text):
            return (
                [{"role": "tool", "name": "py", "content": "42"}] if text else [],
                float("nan") if text else 1,
                False,
                {},
            )

    rows, scripts = [{"system": "Play.", "tools": ["hammer"]}], [["it", "", "is"], [call("add", a=1, b=2)] * 3]
    (talking, stalling), _ = play(policy, scripts, rows, tools=[add], step_environment=Talks, max_turns=3)
    assert [message["content"] for message in talking.row.prompt] == ["Play.", "You have a hammer."]
    assert (results(talking), talking.rewards, stalling.rewards) == (["42", ""], {"Talks": 1}, {"Talks": 0})


def test_without_threads_tools_run_in_the_order_of_their_episodes(policy):
    numbers = itertools.count()

    def prints() -> str:
        """Captures what it prints."""
        with contextlib.redirect_stdout(io.StringIO()) as output:
            time.sleep(random.random() / 100)
            print(next(numbers), threading.current_thread() is threading.main_thread(), end="")
        return output.getvalue()

    episodes, _ = play(policy, [[call("prints"), "it"]] * 6, tools=[prints], tool_threads=False)
    assert [results(episode) for episode in episodes] == [[f"{number} True"] for number in range(6)]


def test_a_column_picks_the_environment_and_one_that_is_stuck_is_not_used_again(policy):
    made, release = [], threading.Event()

    class Waiting:
        def __init__(self):
            made.append(self)

        def reset(self, **row):
            assert row == {"start": 3}
            return "Wait."

        def wait(self) -> None:
            """Waits."""
            release.wait()

    rows = [{"environment": "count", "start": 2, "prompt": "Count."}, {"environment": "wait", "start": 3}]
    fields = {"environment_factory": {"count": Counter, "wait": Waiting}, "tool_timeout": 0.1, "rewards": {}}
    pipeline = trainer.rl.Rollouts(
        source=rows, tokenizer=policy, chat_template=agents.TOOL_TEMPLATE, batch_size=1, **fields
    )
    sampler = trainer.models.Decoder(pretrained=policy).sampler(
        pipeline.loaded_tokenizer, max_new_tokens=200, end_ids=[2]
    )
    prompts = list(map(trainer.data.Prompt.of, pipeline.dataset.examples))
    for turns, objects in ((["it"], 1), ([call("wait"), "it"], 1), (["it"], 2)):
        with scripted([turns]):
            counting, waiting = pipeline._agent.play(sampler, None, prompts, 1, seed=0)
        assert len(made) == objects and waiting.environment is made[-1]
    release.set()
    assert sampler.text(counting.row.ids) == "system\nincrease: Counts up.\nuser\nCount. It is 2.\nassistant\n"
    assert sampler.text(waiting.row.ids) == "system\nwait: Waits.\nuser\nWait.\nassistant\n"
    assert (counting.rewards, waiting.rewards) == ({"Counter": 0.2}, {})


def test_tools_and_a_step_environment_take_turns(policy):
    rows = [{"prompt": [{"role": "system", "content": "Add."}], "kind": "plain"}]
    (episode,), _ = play(policy, [[call("add", a=1, b=2), "it", ""]], rows, tools=[add], step_environment=Parity)
    assert episode.row.prompt[-1] == {"role": "user", "content": "It is plain."}
    assert (results(episode), episode.ending, episode.rewards) == (["3", "is 2"], "done", {"Parity": 2})


def test_a_group_may_start_in_several_ways_and_a_start_that_is_too_long_is_cut(policy, tmp_path, capsys):
    resets = itertools.count()

    class Varied(Parity):
        def reset(self):
            return " the" * (number % 2 + 1 if (number := next(resets)) < 8 else 500 + number)

    agent_run(policy, tmp_path, STEPS | {"step_environment": Varied}, num_train_steps=1).train()
    assert column(tmp_path, "metrics/episodes/mixed_group_ratio") == [pytest.approx(2 / 3)]
    assert max(len(line["prompt_ids"]) for line in rollouts(tmp_path)) <= 64
    assert CUT in rollouts(tmp_path)[-1]["prompt"] and "Such text is cut" in capsys.readouterr().out


class NoReset:
    def step(self, text): ...


class Undocumented(Counter):
    def close(self): ...


class Failing(Parity):
    def reset(self, missing): ...


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"tools": [lambda x: x]}, "the tool '<lambda>' needs type hints"),
        ({"tools": [functools.partial(add, 1)]}, "has no `__name__`"),
        ({"tools": add}, "must be a list"),
        ({"environment_factory": Undocumented}, "Every public method of an environment is a tool"),
        ({"environment_factory": NoReset}, "has no `reset`"),
        ({"environment_factory": {"a": Counter}}, "the column 'environment' is None"),
        ({"step_environment": Parity()}, "must be a class or a function"),
        ({"step_environment": Failing}, "Failing.reset needs the column 'missing'"),
        ({"step_environment": Parity, "max_length": 18}, "Raise train_ds.max_length"),
        ({"step_environment": Parity, "reward_weights": {"Party": 2}}, "Did you mean 'Parity'"),
        ({"tools": [add], "chat_template": None}, "doesn't show tools"),
        ({"tools": [add], "chat_template": agents.TOOL_TEMPLATE.replace("tool_call>", "use>")}, "no known response"),
        ({"tools": [add], "response_template": EVERY_TURN_CALLS}, "response_template doesn't read"),
        ({"tools": [add], "response_template": {"field": {}}}, "response_template: Unknown keys"),
        ({"tools": [add], "rewards": {}}, "at least one reward function"),
        ({"max_turns": 2}, "max_turns would do nothing"),
    ],
)
def test_mistakes_are_reported_before_training(policy, data, message):
    with pytest.raises((ConfigError, DataError), match=message):
        agent_run(policy, None, data)._plan.check()


@pytest.mark.parametrize(
    ("fail", "message"), [(list, r"returned \[\], not \(observation"), (sys.exit, "raised SystemExit")]
)
def test_an_environment_that_fails_stops_the_run_and_keeps_its_checkpoint(policy, tmp_path, fail, message):
    class Breaks(Parity):
        def reset(self, prompt):
            self.breaks = prompt[0]["content"].startswith("3")

        def step(self, text):
            return fail() if self.breaks else super().step(text)

    with pytest.raises(TrainingError, match=f"Breaks.step {message}"):
        agent_run(policy, tmp_path, STEPS | {"step_environment": Breaks}).train()
    assert saved_steps(tmp_path) == [1]


def test_episodes_may_not_share_an_object(policy):
    with pytest.raises(ConfigError, match="must make a new object"):
        play(policy, [["it"]] * 2, environment_factory=itertools.repeat(Counter()).__next__)


def flags_of(policy, folder):
    fields = [f"model.pretrained={policy}", f"train_ds.path={write_rows(folder / 'rows.jsonl', ROWS)}", "eval_ds=None"]
    return ["--cfg=tests/agent_config.py", *as_flags(fields)]


@pytest.mark.integration
def test_a_run_that_is_killed_inside_a_tool_resumes_bit_for_bit(policy, tmp_path, capsys):
    flags = flags_of(policy, tmp_path)
    run(*flags, f"--cfg.workdir={tmp_path / 'whole'}")
    with pytest.raises(AssertionError):
        run(*flags, f"--cfg.workdir={tmp_path / 'killed'}", KILL_AFTER_CHECKPOINT=str(tmp_path / "killed/checkpoints"))
    assert 0 < max(saved_steps(tmp_path / "killed")) < 6
    run(*flags, f"--cfg.workdir={tmp_path / 'killed'}")
    for name in ("rollouts.jsonl", "export/model.safetensors"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()

    sample.run([str(tmp_path / "whole"), '{"prompt": "the", "kind": "plain"}'])
    assert capsys.readouterr().out.count("│ [tool echo] ") >= 2


@pytest.mark.integration
def test_two_hosts_play_the_episodes_of_one(policy, tmp_path):
    flags = [*flags_of(policy, tmp_path), "--cfg.num_train_steps=2"]
    run(*flags, f"--cfg.workdir={tmp_path / 'one'}")
    with two_processes(*flags, f"--cfg.workdir={tmp_path / 'two'}", "--cfg.sharding.fsdp=2") as both:
        finish(both)
    assert rollouts(tmp_path / "two") == rollouts(tmp_path / "one")
    assert_close(*(column(tmp_path / name, "metrics/grad_norm") for name in ("one", "two")), rtol=1e-4)
