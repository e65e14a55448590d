"""Runs the manual's notebook in a real kernel."""

import json
import re

import pytest

from tests.tiny_bert import tiny_bert
from tests.toy import ROOT

NOTEBOOK = ROOT / "docs/classify.ipynb"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DATA = 'trainer.data.sample_path("reviews.csv")'
RATE = "peak = 2e-4"


def run_notebook(folder, monkeypatch, replacements):
    """Runs the notebook with some of its text replaced, and returns the labels and probabilities that it prints."""
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    for cell in notebook.cells:
        for old, new in replacements.items():
            cell.source = cell.source.replace(old, new)
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    printed = "".join(output.text for output in last.outputs if output.get("name") == "stdout")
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
    labels, probabilities = run_notebook(tmp_path, monkeypatch, replacements)
    assert labels == ["sales", "repairs", "thanks"]
    assert min(probabilities) > 0.8  # An untrained head gives about a third.
    assert (tmp_path / "runs/messages/export/model.safetensors").exists()


@pytest.mark.slow
def test_the_real_model_labels_the_new_texts_correctly(hub_model, tmp_path, monkeypatch):
    labels, _ = run_notebook(tmp_path, monkeypatch, {MODEL: hub_model(MODEL)})
    assert labels == ["question", "complaint", "praise"]


def test_it_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in json.loads(NOTEBOOK.read_bytes())["cells"])
