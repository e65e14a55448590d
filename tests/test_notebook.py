"""Runs the manual's notebooks in a real kernel."""

import json
import re

import pytest

from tests.tiny_bert import tiny_bert
from tests.toy import ROOT, write_rows

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DATA = 'trainer.data.sample_path("reviews.csv")'
RATE = "peak = 2e-4"


def run_notebook(name, folder, monkeypatch, replacements):
    """Runs a notebook with some of its text replaced, and returns what each of its code cells prints."""
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    notebook = nbformat.read(ROOT / "docs" / name, as_version=4)
    for cell in notebook.cells:
        for old, new in replacements.items():
            cell.source = cell.source.replace(old, new)
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return ["".join(output.text for output in cell.outputs if output.get("name") == "stdout") for cell in cells]


def classify(folder, monkeypatch, replacements):
    """The labels and probabilities that the classifier's notebook ends with."""
    *_, printed = run_notebook("classify.ipynb", folder, monkeypatch, replacements)
    predictions = re.findall(r"^(\w+): .* \(probability (.*)\)$", printed, re.MULTILINE)
    return [label for label, _ in predictions], [float(probability) for _, probability in predictions]


@pytest.mark.integration
def test_it_learns_the_labels_of_the_users_own_file(tmp_path, monkeypatch):
    texts = {
        "sales": "Do you sell this in {}?",
        "repairs": "It broke after {} days.",
        "thanks": "Best {} I have owned.",
    }
    words = ["red", "blue", "one", "two", "six", "lamp", "kettle", "tent", "ten", "pan", "green", "desk"]
    rows = "".join(f"{text.format(word)},{label}\n" for word in words * 3 for label, text in texts.items())
    (tmp_path / "messages.csv").write_text(f"text,label\n{rows}")
    # A model with random weights needs a higher rate than a pretrained one.
    replacements = {MODEL: tiny_bert(tmp_path / "bert"), DATA: "'messages.csv'", RATE: "peak = 1e-2"}
    labels, probabilities = classify(tmp_path, monkeypatch, replacements)
    assert labels == ["sales", "repairs", "thanks"]
    assert min(probabilities) > 0.8  # An untrained head gives about a third.
    assert (tmp_path / "runs/messages/export/model.safetensors").exists()


@pytest.mark.slow
def test_the_real_model_labels_the_new_texts_correctly(hub_model, tmp_path, monkeypatch):
    labels, _ = classify(tmp_path, monkeypatch, {MODEL: hub_model(MODEL)})
    assert labels == ["question", "complaint", "praise"]


@pytest.mark.integration
def test_the_notebook_for_colab_finds_the_package_and_teaches_an_answer(tiny_model, tmp_path, monkeypatch):
    chats = write_rows(tmp_path / "chats.jsonl", [{"instruction": f"say {n}", "output": "blue"} for n in range(40)])
    replacements = {
        'source = ""': f"source = {ROOT.as_uri()!r}",
        "--quiet": "--dry-run --no-deps --ignore-installed",
        "HuggingFaceTB/SmolLM2-360M-Instruct": tiny_model,
        'trainer.data.sample_path("instructions.jsonl")': repr(chats),
        # A model with random weights needs a higher rate and more updates than a pretrained one.
        "peak = 5e-4": "peak = 1e-2",
        "num_epochs = 2": "num_epochs = 20",
    }
    installing, _, training, answer = run_notebook("colab.ipynb", tmp_path, monkeypatch, replacements)
    assert "Would install trainer-" in installing and "The training loss went from" in training
    assert answer.startswith("blue")
    assert (tmp_path / "runs/chat/export/adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("docs/*.ipynb")), ids=lambda path: path.stem)
def test_it_is_stored_without_outputs(notebook):
    assert not any(cell.get("outputs") for cell in json.loads(notebook.read_bytes())["cells"])
