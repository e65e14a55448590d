import json
import pathlib
import shutil

import pytest
from etils import epath

from tests.data.chat import templates
from tests.data.chat.helpers import chat, user
from trainer.data import Text
from trainer.data.chat.tokenizer import Tokenizer

CHATS, STRINGS = [{"messages": chat("Q", "A")}], [{"prompt": "Q", "completion": "A"}]
ENDS_WITH_ANOTHER_TOKEN = templates.PLAIN.replace("</s>", "<image>\n")
NEVER_ENDS = templates.PLAIN.replace("</s>", "")


def contents(folder):
    return {path.name: path.read_bytes() for path in pathlib.Path(folder).iterdir()}


@pytest.fixture
def source(tiny_tokenizer, tmp_path):
    """A tokenizer as older libraries saved it: the template in its config, and files that version 5 doesn't write."""
    folder = shutil.copytree(tiny_tokenizer, tmp_path / "source")
    (folder / "chat_template.jinja").unlink()
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": templates.PLAIN}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for name in ("spiece.model", "vocab.txt", "merges.txt"):
        (folder / name).write_text(name)
    return folder


def test_unchanged_files_are_copied_and_weights_are_not(source, tmp_path):
    expected = contents(source)
    (source / "model.safetensors").write_text("weights")
    Tokenizer.load(source).save(tmp_path / "export")
    assert contents(tmp_path / "export") == expected


def test_a_new_template_replaces_every_copy_of_the_old(source, tmp_path):
    (source / "chat_template.json").write_text(json.dumps({"chat_template": templates.PLAIN}))
    Tokenizer.load(source, templates.DEFAULT_SYSTEM).save(tmp_path / "export")
    before, after = contents(source), contents(tmp_path / "export")
    changed = {name for name in after if after[name] != before.get(name)}
    assert changed == {"chat_template.jinja", "chat_template.json", "tokenizer_config.json"}
    assert all(b"Be kind." in after[name] for name in changed)
    assert "Be kind." in Tokenizer.load(tmp_path / "export").render([user("a")])


def test_a_class_that_only_the_source_model_gave_is_named_beside_another(source, tmp_path):
    (source / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    (source / "config.json").write_text('{"model_type": "gpt2"}')
    Tokenizer.load(source).save(tmp_path / "own", beside_own_model=True)
    assert contents(tmp_path / "own")["tokenizer_config.json"] == contents(source)["tokenizer_config.json"]
    Text(batch_size=1, tokenizer=str(source)).export(epath.Path(tmp_path / "other"))
    assert type(Tokenizer.load(tmp_path / "other").hf) is type(Tokenizer.load(source).hf)
    assert json.loads(contents(tmp_path / "other")["generation_config.json"]) == {"eos_token_id": [1]}


@pytest.mark.parametrize(
    ("template", "rows", "expected"),
    [
        (templates.PLAIN, CHATS, [1]),
        (ENDS_WITH_ANOTHER_TOKEN, CHATS, [2]),
        (ENDS_WITH_ANOTHER_TOKEN, STRINGS, [1]),
        (ENDS_WITH_ANOTHER_TOKEN, CHATS + STRINGS, [2, 1]),
        (ENDS_WITH_ANOTHER_TOKEN + "{% if not add_generation_prompt %}</s>{% endif %}", CHATS, [1, 2]),
        (NEVER_ENDS, CHATS, [1]),
        (templates.ENDS_WITH_NEXT_MARKER, CHATS, [2]),
    ],
)
def test_the_stop_tokens_are_those_that_were_trained(sft, tmp_path, template, rows, expected):
    sft(source=rows, chat_template=template).export(epath.Path(tmp_path))
    written = contents(tmp_path).get("generation_config.json")
    assert (written and json.loads(written)["eos_token_id"]) == expected
