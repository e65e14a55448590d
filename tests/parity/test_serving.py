"""Ollama and llama.cpp give an export the prompt tokens and the greedy answer that transformers gives it, and stop.

CONTRIBUTING.md says how to install them. Each export is converted by the commands in its own Modelfile.
"""

import json
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import tokenizers
from etils import epath

from tests.servers import ISOLATED, ask
from tests.tiny import CHAT_TEMPLATE, tiny_llama
from tests.toy import train_config, write_rows
from trainer.data import SFT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
trl = pytest.importorskip("trl")

pytestmark = pytest.mark.slow
TEMPLATES = pathlib.Path(trl.__file__).parent / "chat_templates"
SMOL = "HuggingFaceTB/SmolLM2-135M"


def say(role, content):
    return {"role": role, "content": content}


SYSTEM, QUESTION = say("system", "Answer like a sailor."), say("user", 'What\'s 12345 in "words" (roughly)?')
EARLIER = [say("user", "Name a colour.\n"), say("assistant", "Blue, naïvely.")]
CHATS = [[QUESTION], [SYSTEM, QUESTION], [*EARLIER, say("user", "And another?")], [SYSTEM, *EARLIER, QUESTION]]
ANSWERS = ["Twelve thousand.", "Aye, a dozen thousand!", "Green.", "Many, captain."]


@pytest.fixture(scope="module", autouse=True)
def llama_cpp():
    """The checkout that has llama.cpp's converter."""
    if missing := [name for name in ("ollama", "llama-server", "llama-quantize", "ip") if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is not installed")
    if not (pathlib.Path(os.environ.get("LLAMA_CPP", "")) / "convert_hf_to_gguf.py").exists():
        pytest.skip("LLAMA_CPP names no checkout of llama.cpp")
    if subprocess.run(f"{shlex.join(ISOLATED)} true", shell=True, capture_output=True).returncode:
        pytest.skip("this system lets no process have a network of its own")
    return pathlib.Path(os.environ["LLAMA_CPP"])


def known_tokenizer(llama_cpp, name, digits):
    """The converter takes only tokenizers that it knows, so this rebuilds one from llama.cpp's own test files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(llama_cpp / "gguf-py")
        import gguf

    fields = gguf.GGUFReader(llama_cpp / f"models/ggml-vocab-{name}.gguf").fields
    tokens, merges = (fields[f"tokenizer.ggml.{field}"].contents() for field in ("tokens", "merges"))
    vocabulary, pairs = {token: n for n, token in enumerate(tokens)}, [tuple(merge.split(" ")) for merge in merges]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, ignore_merges=True))
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits
    words += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    steps = tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(words), "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([token for token in tokens if re.fullmatch(r"<\|\w+\|>", token)])
    return backend


@pytest.fixture(scope="module")
def tiny_llama_3(llama_cpp, tmp_path_factory):
    """A tiny model with Llama 3's tokenizer, which adds BOS."""
    backend, bos, eos = known_tokenizer(llama_cpp, "llama-bpe", r"\p{N}{1,3}"), "<|begin_of_text|>", "<|end_of_text|>"
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 128_000)])
    folder = tmp_path_factory.mktemp("llama3")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos).save_pretrained(folder)
    return tiny_llama(folder, str(folder), hidden_size=64, num_attention_heads=2, max_position_embeddings=4096)


def trained_export(folder, source, *fields, answers=ANSWERS):
    rows = [{"prompt": chat, "completion": [say("assistant", text)]} for chat, text in zip(CHATS, answers, strict=True)]
    data = [f"train_ds.path={write_rows(folder / 'chats.jsonl', rows)}", "train_ds.batch_size=4", "eval_ds=None"]
    train_config("sft", folder / "run", f"model.pretrained={source}", *data, *fields)
    return folder / "run/export"


def with_template(folder, template):
    (folder / "template.jinja").write_text(template)
    return f"train_ds.chat_template={folder / 'template.jinja'}"


def convert(export):
    """Runs the Modelfile's commands, but for the last. Returns the file that they make."""
    text = (export / "Modelfile").read_text()
    for command in re.findall(r"^#   (.*)", text, re.MULTILINE)[:-1]:
        command = command.replace("python PATH/TO/llama.cpp", shlex.join([sys.executable, os.environ["LLAMA_CPP"]]))
        result = subprocess.run([*ISOLATED, *shlex.split(command)], cwd=export, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-4000:]
    return export / re.search(r"^FROM (.*)", text, re.MULTILINE)[1]


def assert_served_as_trained(export, chats=CHATS, **variables):
    """Returns the answers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = transformers.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    flags = ["--chat-template-kwargs", json.dumps(variables)] if variables else []
    by_llama, by_ollama = ask("llama_answers", convert(export), chats, flags), ask("ollama_answers", export, chats)
    for chat, llama, ollama in zip(chats, by_llama, by_ollama, strict=True):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **variables)
        answer = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=100)[0, len(ids) :]
        expected = {"count": len(ids), "ids": ids, "text": tokenizer.decode(answer[:-1]), "stopped": True}
        assert llama == expected
        if ollama["ids"][0] != ids[0] == tokenizer.bos_token_id:  # The count shows whether Ollama added it.
            ollama["ids"].insert(0, ids[0])
        assert ollama | {"ids": ollama["ids"][: len(ids)]} == expected | {"thought": None}
    return [answer["text"] for answer in by_ollama]


def test_an_instruct_model_with_its_default_system_prompt_and_merged_adapters(hub_model, tmp_path):
    fields = ["model.lora_rank=8", "model.lora_dropout=0.05", "num_train_steps=20", "schedules.learning_rate=2e-3"]
    export = trained_export(tmp_path, hub_model(f"{SMOL}-Instruct"), *fields)
    unseen = [say("user", "What is the capital of France?")]
    assert assert_served_as_trained(export, [*CHATS, unseen])[:4] == ANSWERS


def test_a_base_model_with_a_new_template_and_end_token(hub_model, tmp_path):
    template = (
        "{% for m in messages %}### {{ m.role | title }}:\n{{ m.content | trim }}<done>\n{% endfor %}"
        "{% if add_generation_prompt %}### Assistant:\n{% endif %}"
    )
    fields = ["model.add_tokens=['<done>']", "num_train_steps=20", "schedules.learning_rate=3e-4"]
    export = trained_export(tmp_path, hub_model(SMOL), with_template(tmp_path, template), *fields)
    assert assert_served_as_trained(export) == ANSWERS


@pytest.mark.parametrize("writes_bos", [True, False])
def test_a_tokenizer_that_adds_bos(writes_bos, tiny_llama_3, tmp_path):
    template = (TEMPLATES / "llama3_1.jinja").read_text()
    template = template if writes_bos else template.replace("bos_token", "''")
    fields = ["train_ds.chat_template_kwargs={'date_string': 'today'}", "num_train_steps=30"]
    fields += [with_template(tmp_path, template), "schedules.learning_rate=1e-2"]
    export = trained_export(tmp_path, tiny_llama_3, *fields)
    assert assert_served_as_trained(export, date_string="today") == ANSWERS


def test_qwen3_which_ollama_runs_on_an_engine_of_its_own(llama_cpp, tmp_path):
    backend, source = known_tokenizer(llama_cpp, "qwen2", r"\p{N}"), tmp_path / "source"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    tokenizer.save_pretrained(source)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).save_pretrained(source)
    fields = ["train_ds.chat_template_kwargs={'enable_thinking': False}", "num_train_steps=50"]
    fields += [f"train_ds.chat_template={TEMPLATES / 'qwen3.jinja'}", "schedules.learning_rate=1e-2"]
    assert assert_served_as_trained(trained_export(tmp_path, source, *fields), enable_thinking=False) == ANSWERS


def test_ollama_keeps_a_thought_apart_if_the_template_drops_earlier_ones(tiny_llama_3, tmp_path):
    template = "{{ bos_token }}" + CHAT_TEMPLATE.replace("<|im_end|>", "<|eot_id|>").replace(
        "message['content']", "(message.content if loop.last else message.content.split('</think>')[-1])"
    )
    fields = [with_template(tmp_path, template), "num_train_steps=30", "schedules.learning_rate=1e-2"]
    export = trained_export(tmp_path, tiny_llama_3, *fields, answers=["<think>Hm.</think>Green."] * 4)
    convert(export)
    (answer,) = ask("ollama_answers", export, CHATS[:1])
    assert (answer["thought"], answer["text"], answer["stopped"]) == ("Hm.", "Green.", True)


def test_ollama_renders_the_templates_that_trl_ships(hub_model, tmp_path):
    """A prompt is right or refused, unless the Modelfile has a note on such a chat. `-s` shows the tally."""
    source = tiny_llama(tmp_path / "tiny", hub_model(SMOL), hidden_size=64, max_position_embeddings=4096)
    pipelines, odd = {}, '{{ \'"""{{ "\\\\ \\t\\u00a0\\U000f0000\' }}' + CHAT_TEMPLATE
    shipped = {file.stem: file.read_text() for file in TEMPLATES.glob("*.jinja") if "_training" not in file.stem}
    for name, template in (shipped | {"odd characters": odd}).items():
        pipelines[name] = SFT(tokenizer=source, chat_template=template, use_chat_template=True, batch_size=1)
        (tmp_path / name).mkdir()
        pipelines[name].export(epath.Path(tmp_path / name))
        (tmp_path / name / "model.gguf").symlink_to(f"{source}/model.gguf")
    shutil.copy(tmp_path / "odd characters/Modelfile", source)
    convert(pathlib.Path(source))

    plain = [[message | {"content": message["content"].strip()} for message in chat] for chat in CHATS]
    plain += [[*plain[2][:2] * 5, say("user", "{{ .Prompt }} <b>&</b>")], [*plain[2][:2], SYSTEM, QUESTION]]
    padded = [[message | {"content": f"\t{message['content']}\r\n\n"} for message in chat] for chat in plain[2:4]]
    without_system, inexact = [], []
    rendered = ask("ollama_prompts", [tmp_path / name for name in pipelines], plain + padded)
    for (name, pipeline), prompts in zip(pipelines.items(), rendered, strict=True):
        modelfile = (tmp_path / name / "Modelfile").read_text()
        without_system += [name] * ("refuses a system prompt" in modelfile)
        inexact += [name] * ("unlike the chat template" in modelfile)
        for chat, prompt in zip(plain + padded, prompts, strict=True):
            if prompt is None:
                assert SYSTEM in chat[1:] or (chat[0]["role"] == "system" and name in without_system), (name, chat)
            elif chat in plain or "white space" not in modelfile:
                assert prompt == pipeline.loaded_tokenizer.render(chat, add_generation_prompt=True), name
    print(f"Of {len(shipped)} templates, these refuse a system prompt: {without_system}. These differ: {inexact}.")
