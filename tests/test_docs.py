"""Runs the manual's blocks, each page's in order, with tiny models in place of the hub's and two updates to a run.

A block that starts with `# NAME.py` or `# NAME.yaml` is saved as that file. One that starts with `cfg.` is a part of a
config.
"""

import dataclasses
import re
import shlex
import subprocess
import sys

import jax
import optax
import pytest

import trainer
from tests.tiny_bert import tiny_bert
from tests.tiny_t5 import tiny_t5
from tests.tiny_vit import tiny_vit
from tests.tiny_vlm import noise, tiny_vlm
from tests.toy import ROOT, run, write_pairs, write_rows
from trainer import __main__ as commands
from trainer import config, main
from trainer.hf import hub

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("experiments/**/*.md")),
]
BLOCK = re.compile(r"^```(python|yaml|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def newcomers_folder(tiny_model, tmp_path, monkeypatch):
    models = {
        "bert": tiny_bert(tmp_path / "bert"),
        "VLM": tiny_vlm(tmp_path / "vlm"),
        "t5": tiny_t5(tmp_path / "t5"),
        "": tiny_model,
    }
    models = {"dinov2": tiny_vit(tmp_path / "dinov2"), "vit-": tiny_vit(tmp_path / "vit", "vit"), **models}
    models = {"MiniLM": models["bert"], **models}
    monkeypatch.setattr(
        hub, "_snapshot", lambda name, weights: tmp_path / next(m for k, m in models.items() if k in name)
    )
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for n in range(4):
        noise(n).save(f"photos/{n}.png")
        (tmp_path / f"photos/{n}.txt").write_text(f"picture {n}")
        (pets := tmp_path / "pets" / ("cat", "dog")[n % 2]).mkdir(parents=True, exist_ok=True)
        noise(n).save(pets / f"{n}.png")
    write_pairs(tmp_path / "pairs.jsonl")
    write_rows(tmp_path / "chats.jsonl", [{"instruction": f"say {n}", "output": "it is"} for n in range(4)])
    write_rows(
        tmp_path / "questions.jsonl",
        [{"image": f"photos/{n}.png", "prompt": "it?", "completion": "it"} for n in range(4)],
    )
    write_rows(
        tmp_path / "feedback.jsonl",
        [{"prompt": f"{n} is", "completion": " blue" if n % 2 else " black", "label": n % 2} for n in range(12)],
    )
    (tmp_path / "gsm8k").mkdir()
    write_rows(
        tmp_path / "gsm8k/train.jsonl",
        [{"question": f"{n} and {n}?", "answer": f"it is twice {n}\n#### {2 * n}"} for n in range(12)],
    )
    (tmp_path / "corpus").mkdir()
    for part in range(2):
        write_rows(tmp_path / f"corpus/{part}.jsonl", [{"text": f"it is {n} of {part}"} for n in range(40)])
    (tmp_path / "book.txt").write_text(" ".join(map(str, range(300))))
    (tmp_path / "sts.csv").write_text("sentence1,sentence2,score\nit is,it is,5\nit is,in a box,1\n")
    (tmp_path / "emotions.tsv").write_text("".join(f"it is {n}\t{n % 2},2\tid{n}\n" for n in range(8)))
    return tmp_path


def run_python(code, names, folder):
    if file := re.match(r"# (\w+\.(?:py|yaml))\n", code):
        (folder / file[1]).write_text(code)
    elif code.startswith("cfg."):
        source = (
            f"from trainer import config\nwith config.imports():\n    import trainer\ncfg = config.load('dpo')\n{code}"
        )
        exec(source, part := {})
        config.check(part["cfg"])
    else:
        exec(code, names)


def run_command(words):
    match words:
        case ["make", *targets]:  # CI makes them for real.
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
        case ["pip", "install", "."]:  # See test_install.py.
            pass
        case ["python", "-m", "trainer.main", *flags] if any(flag.startswith("--devices") for flag in flags):
            flags = [flag for flag in flags if not flag.startswith("--chip")]  # See planning/test_chips.py.
            run(*flags, f"--cfg.model.pretrained={hub.model_folder('any')}", cwd=".")
        case ["python", "-m", "trainer.main", *flags]:
            assert main.main([*flags, "--cfg.num_train_steps=2"]) == 0
        case ["python", "-m", "trainer", command, *flags]:
            short = ["--cfg.num_train_steps=2", "--cfg.model.depth=1"] if command == "sweep" else []
            assert commands.main([command, *flags, *short]) == 0
        case _:
            pytest.fail(f"no test runs {words}")


@pytest.mark.integration
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_the_blocks_run(page, newcomers_folder, request):
    if page.stem == "hub":
        card = "---\nconfigs: [{config_name: en}]\n---\n"
        splits = dict.fromkeys(
            ["train.jsonl", "dev.jsonl", "test.jsonl"], (newcomers_folder / "chats.jsonl").read_text()
        )
        stand_in = request.getfixturevalue("stand_in_hub")
        stand_in.add("datasets/me/chats", {"README.md": card, **splits})
        stand_in.log_in()
    names = {"trainer": trainer, "jax": jax, "optax": optax, "dataclasses": dataclasses, "__name__": __name__}
    for language, code in BLOCK.findall(page.read_text()):
        if language != "sh":
            run_python(code, names, newcomers_folder)
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            run_command(shlex.split(line, comments=True))


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.stem)
def test_no_command_is_in_a_block_that_does_not_run(page):
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        assert language in ("python", "sh") or "--cfg" not in code, code


def test_the_pages_that_the_code_names_exist():
    for folder in ("trainer", "configs", "experiments", "scripts"):
        for file in (ROOT / folder).rglob("*.py"):
            for page in re.findall(r"\bdocs/[\w-]+\.md", file.read_text()):
                assert (ROOT / page).exists(), f"{file} names {page}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        assert (file := page.parent / target if target else page).exists(), target
        assert not heading or f"# {heading.replace('-', ' ')}\n" in file.read_text().lower().replace("-", " "), heading
