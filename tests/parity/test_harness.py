"""`HarnessEvaluator` against lm-eval's own `hf` model: each request's response, and every metric."""

import csv
import json

import numpy as np
import optax
import pytest

import trainer
from tests import harness_tasks as tasks
from tests.parity import decoders
from tests.tiny import CHAT_TEMPLATE, tiny_llama, tiny_tokenizer

lm_eval = pytest.importorskip("lm_eval")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")

LONG = "you and the user is in it, " * 6
EDGES = [
    ("it is", " blue"),
    ("it is ", "blue"),  # The space belongs to the continuation.
    ("it is \n\n", "the end"),
    ("it is bl", "ue and black"),  # A token spans the join.
    ("", "it is blue"),
    ("", "<|im_end|>it is"),  # It starts with the EOS, which then is its context.
    ("", "<|im_start|>it is"),
    ("<|im_start|>it is", " blue"),  # A BOS is not added twice.
    ("a", "b"),
    ("naïve 日本", "語 ✓"),
    (LONG, " black"),
    (LONG, " black and blue and black"),
]


@pytest.fixture(autouse=True)
def without_a_server_or_forks(monkeypatch):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def write_edge_cases(folder):
    pairs = [{"context": context, "sequel": sequel} for context, sequel in EDGES]
    scored = tasks.metrics("acc") + tasks.metrics("perplexity", aggregation="perplexity")
    fields = {"doc_to_text": "context", "doc_to_target": "sequel", "metric_list": scored}
    tasks.write_task(folder, "edges", pairs, output_type="loglikelihood", **fields)
    choices = ["blue", "blue and black", "the", "x"]
    rows = [{"question": text, "choices": choices, "answer": 1} for text in ("it is", "the user is", "?", LONG)]
    tasks.write_choices(folder, "informed", rows, metric_list=tasks.metrics("acc", "acc_mutual_info", "acc_bytes"))
    endings = [{"starts": [f"the {who} is" for who in ("user", "system")], "answer": n % 2} for n in range(3)]
    fields = {"doc_to_text": "answer", "doc_to_choice": "starts", "doc_to_target": "in it"}
    tasks.write_choices(folder, "contexts", endings, **fields)
    tasks.write_documents(folder, "documents", ["a", "it is blue", LONG, LONG * 3])
    prompts = [{"question": text, "answer": "blue"} for text in ("it is", "the user ", "<|im_start|>you", LONG)]
    tasks.write_prompts(folder, "prompts", prompts, generation_kwargs={"until": ["e", "is"], "max_gen_toks": 8})
    return ["edges", "informed", "contexts", "documents", "prompts"]


def assert_agrees(model, names, folder, *, atol=2e-4, max_length=None, **options):
    """Returns our values, and the largest difference in a log-likelihood."""
    run = trainer.Trainer(
        model=trainer.models.Decoder(pretrained=str(model)),
        train_ds=trainer.data.Text(source=[{"text": "it is blue"}], batch_size=1, max_length=16),
        train_losses={"lm": trainer.losses.CausalLM()},
        optimizer=optax.sgd(0.1),
        num_train_steps=1,
        precision="float32",
        evals={
            "harness": trainer.HarnessEvaluator(tasks=names, include_path=str(folder), max_length=max_length, **options)
        },
    )
    values = run.evaluate(0)["harness"]
    # With its cache of logits, requests that split the same tokens differently get the score of a wrong position. And
    # torch's float32 softmax over a large vocabulary is off by about 1e-5 a token, always in one direction.
    exactly = {"logits_cache": False, "softmax_dtype": "float64"}
    theirs = lm_eval.simple_evaluate(
        model="hf",
        model_args={"pretrained": str(model), "dtype": "float32", "max_length": max_length, **exactly},
        device="cpu",
        batch_size=1,
        tasks=names,
        task_manager=lm_eval.tasks.TaskManager(include_path=str(folder), include_defaults=False),
        bootstrap_iters=2,
        **options,
    )
    ours, worst = tasks.responses(run), 0.0
    assert ours.keys() == theirs["samples"].keys()
    for name, samples in theirs["samples"].items():
        samples = [sample for sample in samples if sample["filter"] == samples[0]["filter"]]
        expected = [response for sample in samples for response in sample["resps"]]
        if isinstance(expected[0][0], str):
            assert ours[name] == expected, name
        else:  # A wrong `is_greedy` differs by 1.
            np.testing.assert_allclose(np.array(ours[name]), np.array(expected), rtol=0, atol=atol, err_msg=name)
            worst = max(worst, np.abs(np.array(ours[name]) - np.array(expected)).max())
    expected = {}
    for name, results in theirs["results"].items():
        for metric, _, filter_name in (key.partition(",") for key in results if "," in key):
            value, place = results[f"{metric},{filter_name}"], f"{name}/{filter_name}".removesuffix("/none")
            if value != "N/A" and metric != "perplexity_stderr":  # That one is found by resampling.
                expected[f"metrics/{place}/{metric}"] = value
    assert {key: value for key, value in values.items() if key != "summaries/answers"} == pytest.approx(expected, 1e-4)
    return values, worst


def with_bos(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save_pretrained(folder)
    assert type(tokenizer).from_pretrained(folder).encode("a")[0] == 1


@pytest.mark.parametrize("has_bos", [False, True])
def test_the_edge_cases(has_bos, tmp_path):
    model = tiny_llama(tmp_path / "model", max_position_embeddings=32, tie_word_embeddings=False)
    if has_bos:
        with_bos(model)
    assert_agrees(model, write_edge_cases(tmp_path / "tasks"), tmp_path / "tasks")


@pytest.mark.parametrize(
    "options",
    [
        {"num_fewshot": 3, "limit": 0.5, "system_instruction": "you and the user"},
        {"num_fewshot": 2, "apply_chat_template": True, "gen_kwargs": {"max_gen_toks": 3}},
        {"num_fewshot": 2, "apply_chat_template": True, "fewshot_as_multiturn": False, "system_instruction": "it is"},
    ],
)
def test_groups_solved_examples_and_the_chat_template(options, tiny_model, tmp_path):
    tasks.write_suite(tmp_path)
    tasks.write_group(tmp_path, "all", ["colors", "begun"], weight_by_size=False)
    tasks.write_choices(tmp_path, "begun", tasks.color_questions(range(5)), gen_prefix="It is", num_fewshot=0)
    filters = [
        {"name": "word", "filter": [{"function": "regex", "regex_pattern": "(bl\\w+)"}, {"function": "take_first"}]}
    ]
    rows = [{"question": f"it is{end}", "answer": "blue"} for end in (" blue", " black", " the", " blue blue")]
    tasks.write_prompts(tmp_path, "filtered", rows, filter_list=filters, num_fewshot=0)
    values, _ = assert_agrees(tiny_model, ["all", "text", "write", "filtered"], tmp_path, **options)
    assert {"metrics/all/acc_stderr", "metrics/colors/acc", "metrics/filtered/word/exact_match"} < values.keys()


def test_a_template_that_refuses_system_messages(tmp_path):
    model, tokenizer = tiny_llama(tmp_path / "model"), tiny_tokenizer()
    refusal = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    tokenizer.chat_template = refusal + CHAT_TEMPLATE
    tokenizer.save_pretrained(model)
    tasks.write_choices(tmp_path / "tasks", "told", tasks.color_questions(range(3)), description="Name the color.")
    assert_agrees(model, ["told"], tmp_path / "tasks", apply_chat_template=True)


@pytest.mark.parametrize(
    ("case", "max_length"),
    [
        ("gpt2", 128),  # A sequence has one token more than the table has positions.
        pytest.param("phi3", 144, marks=pytest.mark.slow),  # Its rotation changes beyond 36 tokens.
        pytest.param("qwen3_5_text", 32, marks=pytest.mark.slow),  # It is recurrent.
    ],
)
def test_other_families(case, max_length, tmp_path):
    decoders.make(case, tmp_path / "model", vocab_size=320)
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    names = write_edge_cases(tmp_path / "tasks")[:-1]
    rows = [{"question": "a" + " is" * n, "choices": ["x", "xxxx"], "answer": 0} for n in range(30, 38)]
    tasks.write_choices(tmp_path / "tasks", "straddling", rows)
    assert_agrees(tmp_path / "model", [*names, "straddling"], tmp_path / "tasks", max_length=max_length)


@pytest.mark.slow
@pytest.mark.parametrize("apply_chat_template", [False, True])
def test_a_published_model_on_real_data(apply_chat_template, hub_model, shared_data, tmp_path):
    def intents(split, count):
        with open(shared_data / f"banking77/{split}.csv", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        names, random = sorted({row["category"] for row in rows}), np.random.default_rng(0)
        for row in random.choice(rows, count):
            choices = sorted({row["category"], *random.choice(names, 3).tolist()})
            worded = [choice.replace("_", " ") for choice in choices]
            yield {
                "question": f"Query: {row['text']}\nTopic:",
                "choices": worded,
                "answer": choices.index(row["category"]),
            }

    first = {"sampler": "first_n"}
    tasks.write_choices(
        tmp_path, "banking", [*intents("test", 24)], solved=[*intents("train", 3)], fewshot_config=first
    )
    plays = (shared_data / "tiny-shakespeare/test.txt").read_text()
    tasks.write_documents(tmp_path, "plays", [plays[:2500], plays[2500:3000]])
    sums = [json.loads(line) for line in (shared_data / "gsm8k/test.jsonl").read_text().splitlines()[:6]]
    settings = {"until": ["Question:"], "max_gen_toks": 32}
    fields = {"doc_to_text": "Question: {{question}}\nAnswer:", "generation_kwargs": settings, "num_fewshot": 0}
    tasks.write_prompts(tmp_path, "sums", sums, **fields)
    model = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    options = {"num_fewshot": 3, "max_length": 512, "apply_chat_template": apply_chat_template}
    values, worst = assert_agrees(model, ["banking", "plays", "sums"], tmp_path, atol=2e-3, **options)
    print(values, f"The largest difference in a log-likelihood is {worst:.1e}.")
    assert values["metrics/banking/acc_norm"] > 0.4  # Chance is a quarter.
