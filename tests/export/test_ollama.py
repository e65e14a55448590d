"""The Modelfile, without Ollama. tests/parity/test_serving.py gives it to the real one."""

import json
import pathlib
import random
import re
import shutil

import pytest
from etils import epath

from tests.data.chat import templates
from tests.data.chat.conftest import tiny_tokenizer  # noqa: F401  It adds BOS.
from tests.decoding import load
from tests.tiny import CHAT_TEMPLATE
from tests.toy import train_config, write_rows
from trainer.data import SFT, Preference, Prompts
from trainer.data.chat.tokenizer import Tokenizer
from trainer.export.go_template import ChatFormat
from trainer.models import Decoder, RewardModel

CHATS = [{"messages": [{"role": "user", "content": "it"}, {"role": "assistant", "content": "is"}]}]
TRIMS = templates.DEFAULT_SYSTEM.replace("m.content", "m.content | trim")
SYSTEM_IN_FIRST_QUESTION = (
    "{% for m in messages %}{% if m.role == 'system' %}[user]{{ m.content }}: {% else %}"
    "{% if loop.first or loop.previtem.role != 'system' %}[{{ m.role }}]{% endif %}{{ m.content }}</s>"
    "{% endif %}{% endfor %}[assistant]"
)
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{{ messages[0].content if messages[0].role == 'system' }}[assistant]"
)


@pytest.fixture
def modelfile(tiny_tokenizer, tmp_path):  # noqa: F811
    def written(template, **fields):
        pipeline = SFT(source=CHATS, tokenizer=tiny_tokenizer, chat_template=template, batch_size=1, **fields)
        pipeline.export(epath.Path(tmp_path))
        return (tmp_path / "Modelfile").read_text()

    return written


@pytest.mark.parametrize(
    "template", [templates.PLAIN, templates.OPENS_A_THOUGHT, templates.PARTS, TRIMS, SYSTEM_IN_FIRST_QUESTION]
)
def test_the_format_gives_the_templates_prompt_for_any_chat(template, tiny_model):
    def render(chat):
        return Tokenizer.load(tiny_model, template).render(chat, add_generation_prompt=True)

    chat_format, draw = ChatFormat.of(render), random.Random(0)
    assert not chat_format.differences
    for _ in range(30):
        roles = ["system"] * draw.randrange(2) + ["user", "assistant"] * draw.randrange(8) + ["user"]
        chat = [{"role": role, "content": "".join(draw.choices('ab \n"{', k=5))} for role in roles]
        assert chat_format.prompt(chat) == render(chat)


def test_a_modelfile_worked_by_hand(modelfile):
    text = modelfile(templates.TOOLS, chat_template_kwargs={"mood": 'a "calm"\u00a0one'})
    assert r'{{- if eq $roles "start user" }}{{ "[mood]a \"calm\"\U000000a0one[user]" }}' in text  # Ollama adds <s>.
    assert '{{- else if eq $roles "user assistant" }}{{ "</s>[assistant]" }}' in text
    assert re.findall("^(?:FROM|PARAMETER) .*", text, re.MULTILINE) == ["FROM ./model.gguf", 'PARAMETER stop "</s>"']
    assert """--chat-template-kwargs '{"mood": """ in text
    assert ".Thinking" not in text and "trimmed" not in text


def test_a_bos_that_training_lacked_is_turned_off(modelfile):
    text = modelfile(templates.PLAIN.removeprefix("<s>"))
    assert "add_bos_token=bool:false model.gguf model-no-bos.gguf" in text and "FROM ./model-no-bos.gguf" in text


def test_thoughts_are_kept_apart_if_the_template_drops_them(modelfile):
    text = modelfile(templates.DROPS_OLD_REASONING.replace("(done)", "</think>"))
    assert "<think>{{ .Thinking }}</think>" in text


def test_what_cannot_be_restated_is_said_and_not_guessed(modelfile):
    text = modelfile(templates.NUMBERS_FROM_THE_END.replace("revindex", "index"))
    assert "can't be restated" in text and all(line.startswith("#") for line in text.splitlines())
    text = modelfile(SYSTEM_LAST)
    assert "refuses a system prompt" in text and '"start system"' not in text and '"start user"' in text
    assert "white space around user" in modelfile(templates.PLAIN.replace("m.content", "m.content.lstrip()"))


def test_only_a_language_model_that_was_trained_on_chats_has_one(tiny_model, tmp_path):
    def has_one(model, task, rows):
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        task(source=rows, tokenizer=tiny_model, batch_size=1).export(epath.Path(tmp_path))
        model.export(load(model), tmp_path)
        return (tmp_path / "Modelfile").exists()

    question, answer = CHATS[0]["messages"]
    pairs = [{"prompt": [question], "chosen": [answer], "rejected": [answer | {"content": "no"}]}]
    decoder = Decoder(pretrained=tiny_model)
    assert has_one(decoder, Preference, pairs) and has_one(decoder, Prompts, [{"prompt": [question]}])
    assert not has_one(decoder, SFT, [{"prompt": "it", "completion": " is"}])
    assert not has_one(RewardModel(pretrained=tiny_model), Preference, pairs)


@pytest.mark.end_to_end
def test_a_run_exports_its_new_end_token_and_its_sources_sampling_settings(tiny_model, tmp_path, capsys):
    source = pathlib.Path(shutil.copytree(tiny_model, tmp_path / "source"))
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "do_sample": True, "top_k": 20}))
    template = CHAT_TEMPLATE.replace("<|im_end|>", "<done>").replace("['content']", "['content'].lstrip()")
    (tmp_path / "chat.jinja").write_text(template)
    fields = [f"model.pretrained={source}", "model.add_tokens=['<done>']", "num_train_steps=1", "eval_ds=None"]
    fields += [f"train_ds.path={write_rows(tmp_path / 'chats.jsonl', CHATS)}", "train_ds.batch_size=1"]
    train_config("sft", tmp_path / "run", *fields, f"train_ds.chat_template={tmp_path / 'chat.jinja'}")
    parameters = re.findall("^PARAMETER (.*)", (tmp_path / "run/export/Modelfile").read_text(), re.MULTILINE)
    assert parameters == ['stop "<done>"', 'stop "<|im_end|>"', "repeat_penalty 1.0", "top_k 20"]
    assert json.loads((tmp_path / "run/export/tokenizer_config.json").read_text())["add_bos_token"] is False
    assert "The template for Ollama is not exact" in capsys.readouterr().out
