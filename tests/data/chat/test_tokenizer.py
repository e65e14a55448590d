import logging
import shutil

import pytest

from tests.data.chat import templates
from tests.data.chat.helpers import chat, report, user
from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import ConfigError, DataError, ModelError


def test_bytes_are_tokens_even_where_they_spell_a_special_token(tmp_path):
    text = "é </s> <pad>\n"
    Tokenizer.load(None).save(tmp_path)
    for tokenizer in (Tokenizer.load(None), Tokenizer.load(tmp_path)):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == [byte + 3 for byte in text.encode()]
        assert tokenizer.decode(ids) == text
        assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (None, 1, 259)


def test_a_template_can_end_turns_in_bytes_too():
    assert Tokenizer.load(None).encode_rendered("a </s> ") == [100, 35, 1, 35]


def test_a_replaced_template_is_saved_and_leaves_the_original_alone(tiny_tokenizer, tmp_path):
    (tmp_path / "mine.jinja").write_text(templates.DEFAULT_SYSTEM)
    original = Tokenizer.load(tiny_tokenizer)
    replaced = Tokenizer.load(tiny_tokenizer, chat_template=str(tmp_path / "mine.jinja"))
    assert replaced is Tokenizer.load(tiny_tokenizer, chat_template=templates.DEFAULT_SYSTEM)
    replaced.save(tmp_path / "saved")
    assert Tokenizer.load(tmp_path / "saved").render([user("a")]) == "<s>[system]Be kind.</s>[user]a</s>"
    assert original.render([user("a")]) == "<s>[user]a</s>"


def test_the_fingerprint_follows_content_not_place_or_use(tiny_tokenizer, tmp_path):
    copy = Tokenizer.load(shutil.copytree(tiny_tokenizer, tmp_path / "copy"))
    copy.hf("some text", truncation=True, max_length=4)
    assert copy.fingerprint == Tokenizer.load(tiny_tokenizer).fingerprint
    edited = shutil.copytree(tiny_tokenizer, tmp_path / "edited") / "tokenizer.json"
    edited.write_text(edited.read_text().replace('"add_prefix_space": false', '"add_prefix_space": true'))
    others = [Tokenizer.load(None), Tokenizer.load(tiny_tokenizer, templates.TOOLS), Tokenizer.load(edited.parent)]
    assert len({tokenizer.fingerprint for tokenizer in [copy, *others]}) == 4


def test_long_text_gives_no_warning(tiny_tokenizer, tmp_path, caplog, monkeypatch):
    fresh = Tokenizer.load(shutil.copytree(tiny_tokenizer, tmp_path / "fresh"), templates.TAGGED)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    fresh.encode("a" * 20)
    fresh.generation_mask(chat("a", "b"))
    assert not caplog.text
    fresh.hf.encode("a" * 20)
    assert "longer than" in caplog.text


def test_the_date_in_a_template_is_fixed_and_the_user_is_told(sft):
    pipeline = sft(chat_template=" {{ strftime_now('%d %b %Y') }}" + templates.PLAIN)
    assert pipeline.loaded_tokenizer.render([user("a")]) == " 01 Jan 2025<s>[user]a</s>"
    assert "2025-01-01" in report(pipeline, messages=chat("a", "b"))


def test_content_takes_the_form_that_the_template_reads():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    only_parts = Tokenizer.load(None, "{% for part in messages[0].content %}{{ part.text }}{% endfor %}")
    only_text = Tokenizer.load(None, "{{ messages[0].content }}")
    assert only_parts.render([user("ab")]) == only_text.render([user(parts)]) == "ab"
    with pytest.raises(DataError, match="type 'image'"):
        only_text.render([user([{"type": "image"}])])


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", DataError, "roles must alternate"),
        ("{{ messages[0].content + 1 }}", DataError, "refused"),
        ("{% for m in messages %}", ConfigError, "not valid Jinja"),
        ("missing.jinja", ConfigError, "neither Jinja text nor a file"),
        (None, ConfigError, "no chat template"),
    ],
)
def test_template_faults(template, error, message):
    with pytest.raises(error, match=message):
        Tokenizer.load(None, template).render([user("a")])


def test_half_a_character_is_a_data_error(tiny_tokenizer):
    with pytest.raises(DataError, match="surrogate"):
        Tokenizer.load(tiny_tokenizer).encode("a\ud83d")


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
def test_a_model_without_tokenizer_files(tmp_path, family):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    with pytest.raises(ModelError, match="tokenizer"):
        Tokenizer.load(tmp_path)
