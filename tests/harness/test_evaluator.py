"""lm-eval's tasks in a run, as a user would add them. `tests/parity/test_harness.py` compares the numbers."""

import json
import logging
import math
import random
import sys
from unittest import mock

import datasets
import jax
import numpy as np
import pytest

import trainer
from tests import harness_tasks as tasks
from tests.on_devices import on_devices
from tests.tiny_vlm import noise, tiny_vlm
from tests.toy import as_flags, logged, tiny_dpo, train_config, write_rows
from tests.two_hosts import finish, two_processes
from trainer import __main__ as commands
from trainer import config, main
from trainer.errors import TrainingError
from trainer.harness.evaluator import _Harness
from trainer.harness.tasks import lm_evals_globals, load_tasks
from trainer.train.runner import StepRunner

pytestmark = pytest.mark.end_to_end


def harness(*names, **fields):
    """The override that adds the evaluator."""
    fields = "".join(f", {name}={value!r}" for name, value in fields.items())
    return f"evals.harness=trainer.HarnessEvaluator(tasks={list(map(str, names))}{fields})"


def learning_colors(folder, model):
    """Overrides for `sft`, on rows like the questions of the suite."""
    rows = [{"prompt": f"{n} is {tasks.COLORS[n % 2]}", "completion": f" {tasks.COLORS[n % 2]}"} for n in range(80)]
    data = [f"train_ds.path={write_rows(folder / 'colors.jsonl', rows)}", "train_ds.microbatch_tokens=32"]
    return [f"model.pretrained={model}", *data, "eval_ds=None", "model.lora_rank=8", "schedules.learning_rate=0.02"]


def built(name, *overrides):
    return config.build(config.override(config.load(name), overrides))


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return tasks.write_suite(tmp_path_factory.mktemp("suite"))


@pytest.fixture(scope="module")
def before_training(tiny_model, suite, tmp_path_factory):
    return built("sft", *learning_colors(tmp_path_factory.mktemp("data"), tiny_model), harness(suite)).evaluate(0)


def numbers(values):
    return {name: value for name, value in values.items() if name.startswith("metrics/")}


@pytest.fixture(scope="module")
def trained(tiny_model, suite, tmp_path_factory):
    """A run's directory, how often it loaded a data set, and how many programs each evaluation compiled."""
    folder, events, compiled = tmp_path_factory.mktemp("trained"), [], []

    def note(event, *_, **__):
        events.append(event)

    def counting(*arguments, evaluate=_Harness.run):
        events.clear()
        values = evaluate(*arguments)
        compiled.append(events.count("/jax/core/compile/jaxpr_to_mlir_module_duration"))
        return values

    fields = [*learning_colors(folder, tiny_model), harness(suite, every=20, at_start=True), "num_train_steps=60"]
    fields += ["checkpointer.best_metric=harness/metrics/low/acc_norm", "ema_decay=0.5", f"workdir={folder / 'run'}"]
    jax.monitoring.register_event_duration_secs_listener(note)
    loading = mock.patch("datasets.load_dataset", wraps=datasets.load_dataset)
    with loading as load, mock.patch.object(_Harness, "run", counting):
        assert main.main(["--cfg=sft", *as_flags(fields)]) == 0
    jax.monitoring.unregister_event_duration_listener(note)
    return folder / "run", load.call_count, compiled


def test_the_metrics_follow_the_live_weights_and_choose_the_best_step(trained, before_training):
    directory = trained[0]
    rows = logged(directory, "harness")
    assert [row["step"] for row in rows] == [0, 20, 40, 60]
    assert numbers(rows[0]) == pytest.approx(numbers(before_training["harness"]))
    assert rows[0]["metrics/colors/acc"] < 1 and rows[0]["metrics/write/exact_match"] == 0
    assert (rows[-1]["metrics/colors/acc"], rows[-1]["metrics/write/exact_match"]) == (1, 1)
    best = next(row["step"] for row in rows if row["metrics/low/acc_norm"] == 1)
    assert (directory / "checkpoints" / str(best)).is_dir()
    texts = json.loads((directory / "texts.jsonl").read_text().splitlines()[-1])["texts"]
    assert texts[:2] == ["90 is blue\n→  blue", "91 is black\n→  black"]


def test_a_run_loads_each_task_once_and_compiles_for_its_first_evaluation_only(trained):
    _, loads, compiled = trained
    assert loads == 4 and compiled[0] > 0 and compiled[1:] == [0, 0, 0]


def test_the_eval_command_adds_tasks_to_a_finished_run(trained, suite, tmp_path):
    """`make test` runs this where torch is not installed."""
    directory, output = trained[0], tmp_path / "out.json"
    other = harness(f"{suite}/high.yaml", f"{suite}/write.yaml", limit=2).replace("evals.harness", "evals.other")
    assert commands.main(["eval", str(directory), "--step=last", f"--cfg.{other}", f"--output={output}"]) == 0
    values = json.loads(output.read_text())
    assert values["other"]["metrics/high/acc"] == values["other"]["metrics/write/exact_match"] == 1
    assert numbers(values["harness"]) == pytest.approx(numbers(logged(directory, "harness")[-1]))


def test_the_eval_command_scores_a_model_without_a_run(before_training, tiny_model, suite, tmp_path):
    output = tmp_path / "out.json"
    assert commands.main(["eval", tiny_model, f"--cfg.{harness(f'{suite}/text.yaml')}", f"--output={output}"]) == 0
    values = json.loads(output.read_text())["harness"]
    assert len(values) == 3 and values == pytest.approx({key: before_training["harness"][key] for key in values}, 1e-5)


@pytest.mark.parametrize(("variables", "shown"), [(None, ""), ({"mood": "glad"}, "glad")])
def test_the_chat_template_is_that_of_training(variables, shown, tiny_model, suite):
    template = "{{ mood }}{% for message in messages %}[{{ message['content'] }}]{% endfor %}"
    chats = trainer.data.SFT(
        source=[], batch_size=1, tokenizer=tiny_model, chat_template=template, chat_template_kwargs=variables
    )
    evaluator = trainer.HarnessEvaluator(tasks=f"{suite}/low.yaml", apply_chat_template=True, train_ds=chats)
    assert evaluator.data().dataset.examples[0].args == (f"{shown}[90 is blue]", "blue")


def test_the_report_shows_the_metrics(trained, tmp_path):
    assert commands.main(["report", str(trained[0]), f"--output={tmp_path / 'report.html'}"]) == 0
    assert "colors/acc" in (tmp_path / "report.html").read_text()


def test_a_question_and_shared_examples_are_computed_once(tiny_model, tmp_path, monkeypatch):
    """The tokenizer has a token for each of these letters, and for " is"."""
    solved = [{"question": letter * 30, "choices": ["x"], "answer": 0} for letter in "VW"]
    rows = [{"question": f"{letter * 20} is", "choices": ["J", "KK", "LLL"], "answer": 0} for letter in "ABCD"]
    delimiters = {"target_delimiter": "", "fewshot_delimiter": "\n", "fewshot_config": {"sampler": "first_n"}}
    task = tasks.write_choices(tmp_path, "letters", rows, solved=solved, **delimiters)
    computed, apply = [], StepRunner.apply

    def counting(self, microbatch, key):
        computed.extend(microbatch["input_ids"][microbatch["segment_ids"] != 0])
        return apply(self, microbatch, key)

    monkeypatch.setattr(StepRunner, "apply", counting)
    run = built("sft", *learning_colors(tmp_path, tiny_model)[:2], "eval_ds=None", harness(task, num_fewshot=2))
    run.evaluate(0)
    text = run.train_ds.loaded_tokenizer.decode(computed)
    assert [text.count(letter) for letter in "VWABCD"] == [30, 30, 20, 20, 20, 20]
    # Each token of a choice is scored at one position. Request by request, it would be 4 × (3 × 84 + 6) = 1,032.
    assert len(computed) == 2 * 32 + 4 * (20 + 1 + 2 + 3) == 168


@pytest.mark.parametrize("method", ["dpo", "grpo", "distill"])
def test_other_methods_get_the_same_values(method, before_training, tiny_model, suite, tmp_path):
    fields = [*tiny_dpo(tiny_model, tmp_path), "eval_ds=None"]
    if method == "grpo":
        fields = [f"model.pretrained={tiny_model}", "eval_ds=None", "train_ds.max_new_tokens=4"]
    if method == "distill":
        fields = [*learning_colors(tmp_path, tiny_model), f"train_losses.distill.teacher={tiny_model}"]
    values = built(method, *fields, harness(f"{suite}/text.yaml")).evaluate(0)["harness"]
    assert len(values) == 3 and values == pytest.approx({key: before_training["harness"][key] for key in values}, 1e-5)


@pytest.mark.slow
def test_a_vision_language_model_is_asked_about_text(suite, tmp_path):
    noise(0).save(tmp_path / "0.png")
    rows = write_rows(tmp_path / "rows.jsonl", [{"image": "0.png", "prompt": "it?", "completion": "it"}])
    model = f"model.pretrained={tiny_vlm(tmp_path / 'vlm')}"
    seeing = built("vlm_sft", model, f"train_ds.path={rows}", "eval_ds=None", harness(suite)).evaluate(0)["harness"]
    assert seeing["metrics/text/bits_per_byte"] > 1 and "metrics/write/exact_match" in seeing


def test_a_model_of_bytes_gets_no_end_token_after_a_question(tmp_path):
    rows = [{"context": context, "sequel": sequel} for context, sequel in [("a", "bc"), ("a", "b"), ("ab", "c")]]
    fields = {"doc_to_text": "context", "doc_to_target": "sequel", "output_type": "loglikelihood"}
    run = built("lm", "model.depth=1", "eval_ds=None", harness(tasks.write_task(tmp_path, "bytes", rows, **fields)))
    run.evaluate(0)
    both, first, second = (log_likelihood for ((log_likelihood, _),) in tasks.responses(run)["bytes"])
    assert both == pytest.approx(first + second, 1e-5)


def evaluate_at_start(*overrides):
    return numbers(built("sft", *overrides).evaluate(0)["harness"])


def test_a_mesh_gives_what_one_device_does(before_training, tiny_model, suite, tmp_path):
    fields = [*learning_colors(tmp_path, tiny_model), harness(suite), "sharding.fsdp=2", "sharding.tp=2"]
    assert on_devices(4, evaluate_at_start, *fields) == pytest.approx(numbers(before_training["harness"]), 1e-4)


@pytest.mark.slow
def test_two_hosts_give_what_one_device_does(before_training, tiny_model, suite, tmp_path):
    fields = [*learning_colors(tmp_path, tiny_model), harness(suite, at_start=True), "sharding.fsdp=4"]
    with two_processes("--cfg=sft", *as_flags([*fields, f"workdir={tmp_path}/run", "num_train_steps=1"])) as processes:
        finish(processes)
    first, last = logged(tmp_path / "run", "harness")
    assert numbers(first) == pytest.approx(numbers(before_training["harness"]), 1e-4) != numbers(last)


RANDOM_METRIC = """
import logging, random
import numpy as np

def score(doc, responses):
    logging.basicConfig(level=logging.DEBUG)
    return {"acc": random.random() + np.random.random()}
"""


def with_function(task, field, code):
    """Gives a task's field the Python function `score`."""
    with open(task.removesuffix("yaml") + "py", "w") as module, open(task, "a") as file:
        module.write(code)
        file.write(f"{field}: !function {module.name.rpartition('/')[2].removesuffix('.py')}.score\n")
    return task


def test_evaluations_repeat_and_leave_the_global_state_alone(tiny_model, tmp_path, monkeypatch):
    drawn = with_function(
        tasks.write_choices(tmp_path, "drawn", tasks.color_questions([1, 2])), "process_results", RANDOM_METRIC
    )
    settings = {"until": [], "max_gen_toks": 6, "do_sample": True, "temperature": 1.0, "top_p": 0.95}
    sampled = tasks.write_prompts(
        tmp_path, "sampled", [{"question": "it", "answer": ""}], generation_kwargs=settings, repeats=3
    )
    run = built("sft", *learning_colors(tmp_path, tiny_model), harness(drawn, sampled))
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(datasets.load, "get_session", lambda: pytest.fail("a local task called a server"))

    def global_state():
        return random.getstate(), np.random.get_state()[1].tolist(), logging.root.level, list(logging.root.handlers)

    before, first = global_state(), run.evaluate(0)
    assert global_state() == before
    random.seed(1), np.random.seed(1)
    assert run.evaluate(0) == first
    assert len(set(tasks.responses(run)["sampled"][0])) == 3


@pytest.mark.slow
def test_a_resumed_run_sets_the_results_of_other_questions_aside(tiny_model, suite, tmp_path):
    fields = [*learning_colors(tmp_path, tiny_model), "num_train_steps=2", "stop_after_steps=1"]
    for limit in (2, 3):
        train_config("sft", tmp_path / "run", *fields, harness(f"{suite}/low.yaml", limit=limit, every=1))
    rows = [(row["step"], row["metrics/low/acc"]) for row in logged(tmp_path / "run", "harness")]
    assert [step for step, _ in rows] == [1, 2] and all(math.isclose(acc * 3, round(acc * 3)) for _, acc in rows)


def test_weights_that_are_not_finite_get_no_accuracy(tiny_model, suite, tmp_path):
    run = built("sft", *learning_colors(tmp_path, tiny_model), harness(f"{suite}/low.yaml"))
    state = run.init_state()
    state = state.replace(params=jax.tree.map(lambda weight: weight * np.nan, state.params))
    with pytest.raises(TrainingError, match="not finite"):
        run._plan.evaluations["harness"].run(state, run.datasets.evals["harness"], lambda: None)


def test_a_perplexity_too_large_for_a_float_is_infinite(tiny_model, tmp_path):
    task = tasks.write_documents(tmp_path, "unspaced", ["日本語" * 30])
    values = evaluate_at_start(*learning_colors(tmp_path, tiny_model), harness(task))
    assert values["metrics/unspaced/word_perplexity"] == math.inf > values["metrics/unspaced/byte_perplexity"]


@pytest.fixture
def refusal(tiny_model, tmp_path, monkeypatch, capsys):
    """Launches a run that must fail before its first step, and returns the message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trainer.train.plan.Plan.step", lambda *inputs: None)  # Tracing it takes a second each time.

    def launch(*overrides, name="sft"):
        fields = learning_colors(tmp_path, tiny_model) if name == "sft" else []
        assert main.main([f"--cfg={name}", *as_flags([*fields, "workdir=run", *overrides])]) == 2
        assert not (tmp_path / "run/metrics.jsonl").exists()
        return capsys.readouterr().err

    return launch


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        ({"unsafe_code": True}, {}, "evals.harness: the task bad executes code that the model writes"),
        ({"doc_to_image": "question"}, {}, "the task bad has images"),
        ({"doc_to_text": "{{querstion}}"}, {}, "'querstion' is undefined"),
        (
            {"doc_to_choice": ["blue", "blue " * 9]},
            {"max_length": 8},
            "bad, document 0: the continuation has 10 tokens",
        ),
        ({"output_type": "generate_until"}, {"max_length": 8}, "max_gen_toks=256 leaves no room"),
        ({"output_type": "generate_until"}, {"gen_kwargs": {"num_beams": 4}}, "num_beams=4 is not implemented"),
        ({}, {"num_fewshot": 9}, "the task bad raised ValueError"),
        ({}, {"limit": 0}, "limit must be above 0"),
        ({}, {"include_path": "absent"}, "there is no folder absent"),
    ],
)
def test_a_task_that_cannot_be_run_is_refused(task, fields, message, refusal):
    assert message in refusal(
        harness(tasks.write_choices("tasks", "bad", tasks.color_questions([1, 2]), **task), **fields)
    )


@pytest.mark.parametrize("in_a_group", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_unknown_name_is_answered_with_the_nearest_of_lm_evals(in_a_group, refusal, tmp_path):
    entry = tasks.write_group(tmp_path, "mine", ["helaswag"]) if in_a_group else "helaswag"
    assert "lm-eval has no task or group 'helaswag'. Did you mean 'hellaswag'?" in refusal(harness(entry))


def test_other_mistakes_are_found_before_the_first_step(refusal, suite, tmp_path):
    assert "absent.yaml doesn't exist" in refusal(harness("absent.yaml"))
    best = "checkpointer.best_metric=harness/metrics/color/acc"
    assert "Did you mean 'metrics/colors/acc'" in refusal(harness(f"{suite}/colors.yaml", every=1), best)
    assert "has no chat template" in refusal(harness(suite, apply_chat_template=True), name="lm")
    failing = tasks.write_choices("tasks", "failing", tasks.color_questions([1, 2]))
    with_function(failing, "process_results", "def score(doc, responses): 1 / 0")
    assert "a metric or a filter of failing raised ZeroDivisionError" in refusal(harness(failing))
    (tmp_path / "tasks/broken.yaml").write_text("task: broken\n  doc_to_text: [")
    assert "lm-eval can't read" in refusal(harness("tasks"))
    assert "line 2" in refusal(harness("tasks/broken.yaml"))


def test_a_model_that_predicts_no_tokens_is_refused(refusal, tiny_model, suite, tmp_path):
    message = refusal(*tiny_dpo(tiny_model, tmp_path), harness(f"{suite}/low.yaml"), name="reward")
    assert "need a Decoder or a VisionLanguageModel, and the model is a RewardModel" in message


def test_without_the_extra_it_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "pip install 'trainer[harness]'" in refusal(harness("arc_easy"))


def test_a_task_that_executes_code_runs_if_that_is_confirmed(tiny_model, tmp_path):
    task = tasks.write_choices(tmp_path, "unsafe", tasks.color_questions([1, 2]), unsafe_code=True)
    fields = [*learning_colors(tmp_path, tiny_model), harness(task, confirm_run_unsafe_code=True)]
    assert "metrics/unsafe/acc" in evaluate_at_start(*fields)


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        (["{}"], ["colors", "high", "low", "text", "write"]),
        (["{}/colors.yaml"], ["colors", "high", "low"]),
        (["{}/low.yaml", "write"], ["low", "write"]),
        pytest.param(["{}/low.yaml", "t[e]xt"], ["low", "text"], marks=pytest.mark.slow),
    ],
)
def test_tasks_are_found_by_folder_file_pattern_and_name(entries, names, suite):
    with lm_evals_globals():
        found, groups = load_tasks([entry.format(suite) for entry in entries], [suite] * (len(entries) > 1))
    assert sorted([*found, *groups]) == names
