"""Our token ids and targets against the data sets that TRL's trainers prepare."""

import itertools
import json

import pytest

from trainer.data import readers
from trainer.data.example import Tally
from trainer.data.tasks.preference import Preference
from trainer.data.tasks.sft import SFT

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
transformers = pytest.importorskip("transformers")

TAGGED_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% if tone %}<|im_start|>tone\n{{ tone }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
UNTAGGED_TEMPLATE = TAGGED_TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def say(role, content):
    return {"role": role, "content": content}


def call(city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {**say("assistant", ""), "tool_calls": [{"type": "function", "function": function}]}


QUESTION, RESULT = say("user", "Is it raining in Zürich?"), say("tool", '{"rain": true}')
TOOL_COLUMNS = {
    "tools": json.dumps([{"type": "function", "function": {"name": "weather", "description": "Today's weather"}}]),
    "chat_template_kwargs": {"tone": "brief"},
}
TOOL_PAIRS = [
    {"prompt": [QUESTION], "chosen": [call("Zürich")], "rejected": [call("Oslo")]},
    {"prompt": [QUESTION], "chosen": [call("Zürich"), RESULT, say("assistant", "Yes.")], "rejected": [call("Bern")]},
    {"prompt": [QUESTION, call("Zürich"), RESULT], "chosen": [say("assistant", "Yes.")], "rejected": [call("Bern")]},
]
ODD_STRINGS = [
    {"prompt": "The sky is ", "chosen": "blue.", "rejected": " green."},
    {"prompt": "Un", "chosen": "believable<|im_end|>", "rejected": ""},
    {"prompt": "", "chosen": "Yes, it is.", "rejected": "No."},
    {"prompt": "Say it.\n", "chosen": "\n\nNaïve 🙂", "rejected": "\n\nNaïve 🙂"},
]


@pytest.fixture(scope="module")
def smollm(hub_model):
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def trl_rows(smollm, tmp_path_factory):
    def prepare(task, rows, template=None, **settings):
        tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
        tokenizer.chat_template = template or tokenizer.chat_template
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
        settings = {"max_length": None, "use_cpu": True, "bf16": False, "report_to": "none", **settings}
        trainer = getattr(trl, f"{task}Trainer")(
            model=model,
            args=getattr(trl, f"{task}Config")(output_dir=str(tmp_path_factory.mktemp("trl")), **settings),
            train_dataset=datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
            processing_class=tokenizer,
            **({"ref_model": type(model)(model.config)} if task == "DPO" else {}),
        )
        return list(trainer.train_dataset)

    return prepare


@pytest.fixture(scope="module")
def real_rows(shared_data):
    return lambda name: [record.values for record in itertools.islice(readers.read(shared_data / name), 40)]


def our_tokens(pipeline, rows):
    return [example.tokens for row in rows for example in pipeline.encode(readers.Record(row), Tally())]


@pytest.fixture(scope="module")
def our_pairs(smollm):
    def encode(rows, template=None):
        pipeline = Preference(batch_size=1, tokenizer=smollm, chat_template=template, max_length=10_000)
        return [
            [tokens["input_ids"][tokens["branch_ids"] == branch].tolist() for branch in range(3)]
            for tokens in our_tokens(pipeline, rows)
        ]

    return encode


@pytest.fixture(scope="module")
def our_sequences(smollm):
    def encode(rows, template=None, max_length=10_000, **settings):
        pipeline = SFT(batch_size=1, tokenizer=smollm, chat_template=template, max_length=max_length, **settings)
        return [(tokens["input_ids"].tolist(), tokens["labels"][1:].tolist()) for tokens in our_tokens(pipeline, rows)]

    return encode


def pairs(prepared):
    return [[row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]] for row in prepared]


def sequences(prepared):
    """The first label is never scored, whatever it is."""
    return [(row["input_ids"], row["labels"][1:]) for row in prepared]


def without_prompt(row):
    whole = {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
    return {name: value for name, value in row.items() if name != "prompt"} | whole


def from_sharegpt(row):
    def convert(message):
        return say({"human": "user", "gpt": "assistant", "system": "system"}[message["from"]], message["value"])

    sides = {side: [convert(row[side])] for side in ("chosen", "rejected")}
    return {"prompt": [convert(message) for message in row["conversations"]], **sides}


def test_plain_pairs(trl_rows, our_pairs, real_rows):
    rows = real_rows("hh-rlhf-helpful/test-explicit.jsonl.gz") + real_rows("ultrafeedback/test.jsonl") + ODD_STRINGS
    rows = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in rows]
    assert our_pairs(rows) == pairs(trl_rows("DPO", rows))


def test_plain_pairs_without_a_prompt(trl_rows, our_pairs, real_rows):
    """TRL's prompt runs on into the words that both answers start with. Ours stops at the turn marker."""
    rows = real_rows("hh-rlhf-helpful/test.jsonl.gz")
    explicit = real_rows("hh-rlhf-helpful/test-explicit.jsonl.gz")
    starts_alike = [row["chosen"][:1] == row["rejected"][:1] for row in explicit]
    assert set(starts_alike) == {True, False}
    for ours, theirs, alike in zip(our_pairs(rows), pairs(trl_rows("DPO", rows)), starts_alike, strict=True):
        assert [ours[0] + side for side in ours[1:]] == [theirs[0] + side for side in theirs[1:]]
        assert ours == theirs or alike
    marked = [
        {"prompt": f"\n\n{row['prompt']}\n\nAssistant:", **{side: " " + row[side] for side in ("chosen", "rejected")}}
        for row in explicit
    ]
    assert our_pairs(rows) == pairs(trl_rows("DPO", marked))


def test_chat_pairs(trl_rows, our_pairs, real_rows):
    sharegpt = real_rows("llama-factory-dpo-demo/test.json")[:20]
    rows = [from_sharegpt(row) for row in sharegpt]
    assert our_pairs(sharegpt) == our_pairs(rows) == pairs(trl_rows("DPO", rows))
    rows = [without_prompt(row) for row in rows]
    assert our_pairs(rows) == pairs(trl_rows("DPO", rows))


@pytest.mark.parametrize("layout", [dict, without_prompt])
def test_tool_call_pairs(trl_rows, our_pairs, layout):
    rows = [layout(row | TOOL_COLUMNS) for row in TOOL_PAIRS]
    assert our_pairs(rows, UNTAGGED_TEMPLATE) == pairs(trl_rows("DPO", rows, UNTAGGED_TEMPLATE))


def test_plain_completions(trl_rows, our_sequences, real_rows):
    rows = real_rows("ultrafeedback/test.jsonl") + ODD_STRINGS
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    assert our_sequences(rows) == sequences(trl_rows("SFT", rows))


@pytest.mark.parametrize("max_length", [10_000, 96])
def test_instructions(trl_rows, our_sequences, real_rows, max_length):
    dolly = real_rows("dolly/test.jsonl")
    questions = [row["instruction"] + ("\n\n" + row["context"] if row["context"] else "") for row in dolly]
    rows = [
        {"prompt": [say("user", question)], "completion": [say("assistant", row["response"])]}
        for question, row in zip(questions, dolly, strict=True)
    ]
    limits = {"max_length": max_length, "truncation_mode": "keep_start"}
    assert our_sequences(dolly, **limits) == sequences(trl_rows("SFT", rows, **limits))


def test_every_assistant_turn_with_and_without_tags(trl_rows, our_sequences, real_rows):
    chats = [from_sharegpt(row) for row in real_rows("llama-factory-dpo-demo/test.json")[:12]] + TOOL_PAIRS
    rows = [{"messages": row["prompt"] + row["chosen"], **TOOL_COLUMNS} for row in chats]
    expected = sequences(trl_rows("SFT", rows, TAGGED_TEMPLATE, assistant_only_loss=True))
    assert our_sequences(rows, TAGGED_TEMPLATE) == expected
    assert our_sequences(rows, UNTAGGED_TEMPLATE) == expected
