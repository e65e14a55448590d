"""LoRA on a base model whose chat tokens were never trained."""

import pathlib
import shutil

import numpy as np
import optax
import pytest
import safetensors.numpy

import trainer
from tests.models.test_parts import AsField
from tests.tiny import CHAT_TEMPLATE, tiny_llama
from tests.toy import as_flags, write_rows
from trainer import main
from trainer.errors import ConfigError
from trainer.hf import hub
from trainer.models import Decoder

START, END, OTHER = 1, 2, 0
CHATS = [{"messages": [{"role": "user", "content": "is it"}, {"role": "assistant", "content": "blue"}]}] * 2


def base_model(folder, equal=(START, END, OTHER), table="model.embed_tokens.weight", **config):
    """A model in which these tokens have nearly the same row. Like many base models, it has no chat template."""
    file = pathlib.Path(tiny_llama(folder, **config), "model.safetensors")
    tensors = safetensors.numpy.load_file(file)
    tensors[table][list(equal)] = tensors[table][OTHER] + np.random.default_rng(0).normal(0, 1e-3, (len(equal), 32))
    safetensors.numpy.save_file(tensors, file)
    (folder / "chat_template.jinja").unlink()
    return str(folder)


def chats(source):
    return trainer.data.SFT(source=CHATS, tokenizer=source, chat_template=CHAT_TEMPLATE, batch_size=2, max_length=32)


@pytest.mark.parametrize(
    ("equal", "table", "expected"),
    [
        ((START, END, OTHER), "model.embed_tokens.weight", (START, END)),
        ((END, OTHER), "lm_head.weight", (END,)),
        ((START, OTHER), "lm_head.weight", None),  # It can stop, and never has to write the start of a turn.
    ],
)
def test_the_templates_equal_rows_are_chosen(equal, table, expected, tmp_path):
    source = base_model(tmp_path, equal, table, tie_word_embeddings=False)
    assert Decoder(pretrained=source, lora_rank=2).for_pipeline(chats(source)).lora_token_ids == expected


def test_no_rows_are_chosen_for_plain_text_or_against_the_field(tmp_path):
    model = Decoder(pretrained=(source := base_model(tmp_path)), lora_rank=2)
    assert model.for_pipeline(trainer.data.Text(path="unread.txt", tokenizer=source, batch_size=1)) is model
    assert model.clone(lora_token_ids=[]).for_pipeline(chats(source)).added_tokens().ids == ()
    with pytest.raises(ConfigError, match=r"lora_token_ids=\[1, 2\]"):  # As it is inside a user's module.
        model.check_pipeline(chats(source))
    with pytest.raises(ConfigError, match="lora_token_ids holds 999"):
        model.clone(lora_token_ids=[999]).added_tokens()


@pytest.fixture
def cached_weights(tmp_path, monkeypatch):
    """Puts a base model on a stand-in for the hub. Returns the file that its weights get when they are downloaded."""
    base_model(on_hub := tmp_path / "hub")
    (on_hub / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    cache = shutil.copytree(on_hub, tmp_path / "cache", ignore=shutil.ignore_patterns("*.safetensors"))

    def snapshot(name, weights):
        if weights and not (cache / "model.safetensors").exists():
            shutil.copy(on_hub / "model.safetensors", cache)
        return cache

    monkeypatch.setattr(hub, "_snapshot", snapshot)
    return cache / "model.safetensors"


@pytest.mark.end_to_end
def test_a_check_downloads_no_weights_and_every_launch_trains_the_same_rows(cached_weights, tmp_path, capsys):
    data = [f"train_ds.path={write_rows(tmp_path / 'chats.jsonl', CHATS)}", "train_ds.batch_size=2", "eval_ds=None"]
    fields = ["model.pretrained=org/base", "model.lora_rank=2", "num_train_steps=2", f"workdir={tmp_path / 'run'}"]
    flags = ["--cfg=sft", *as_flags([*fields, *data])]
    assert main.main([*flags, "--check"]) == 0
    assert not cached_weights.exists()
    assert "weights are not on this machine" in capsys.readouterr().out

    assert main.main([*flags, "--cfg.stop_after_steps=1"]) == 0
    cached_weights.unlink()  # The run goes on on another machine.
    assert main.main(flags) == 0
    adapter = hub.read_json(tmp_path / "run/export/adapter/adapter_config.json")
    assert adapter["trainable_token_indices"] == {"model.embed_tokens": [START, END]}


def test_inside_a_users_module_the_rows_are_asked_for_once_the_weights_have_come(cached_weights):
    run = trainer.Trainer(
        model=AsField(Decoder(pretrained="org/base", lora_rank=2)),
        train_ds=chats("org/base"),
        train_losses={"lm": trainer.losses.CausalLM()},
        optimizer=optax.sgd(0.1),
        num_train_steps=1,
    )
    run.check()
    assert not cached_weights.exists()
    with pytest.raises(ConfigError, match=r"lora_token_ids=\[1, 2\]"):
        run.train()


@pytest.mark.end_to_end
def test_it_learns_to_stop(tmp_path):
    source = base_model(tmp_path / "base")
    run = trainer.Trainer(
        model=Decoder(pretrained=source, lora_rank=4),
        train_ds=chats(source),
        train_losses={"lm": trainer.losses.CausalLM()},
        optimizer=optax.adam(0.05),
        num_train_steps=30,
        workdir=tmp_path / "run",
        writers=[],
    )
    state, _ = run.train()
    tokenizer = run.train_ds.loaded_tokenizer
    prompt = tokenizer.encode_rendered(tokenizer.render(CHATS[0]["messages"][:1], add_generation_prompt=True))
    ids = np.array([prompt + tokenizer.encode_rendered("blue")])
    logits = run.model.apply({"params": state.all_params}, ids, method="logits")[0, -1]
    assert logits.argmax() == END and logits[END] > max(logits[START], logits[OTHER]) + 3
    adapter = hub.read_json(tmp_path / "run/export/adapter/adapter_config.json")
    assert adapter["trainable_token_indices"] == {"model.embed_tokens": [START, END]}
