"""Runs the manual's notebook in a real kernel."""

import json

import pytest

from tests.tiny_bert import tiny_bert
from tests.toy import ROOT

NOTEBOOK = ROOT / "docs/classify.ipynb"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DATA = 'trainer.data.sample_path("reviews.csv")'


def run_notebook(folder, monkeypatch, model=MODEL, data=DATA):
    """Runs the notebook with this model and data, and returns the lines that its last code cell prints."""
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace(MODEL, model).replace(DATA, data)
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    return "".join(output.text for output in last.outputs if output.get("name") == "stdout").splitlines()


@pytest.mark.end_to_end
def test_it_predicts_the_labels_of_the_users_own_file(tmp_path, monkeypatch):
    rows = "".join(f"it is {n},{'odd' if n % 2 else 'even'}\n" for n in range(20))
    (tmp_path / "messages.csv").write_text(f"text,label\n{rows}")
    lines = run_notebook(tmp_path, monkeypatch, model=tiny_bert(tmp_path / "bert"), data="'messages.csv'")
    assert [line.partition(":")[0] in ("odd", "even") for line in lines] == [True] * 3, lines
    assert (tmp_path / "runs/messages/export/model.safetensors").exists()


@pytest.mark.slow
def test_the_real_model_labels_the_new_texts_correctly(hub_model, tmp_path, monkeypatch):
    lines = run_notebook(tmp_path, monkeypatch, model=hub_model(MODEL))
    assert [line.partition(":")[0] for line in lines] == ["question", "complaint", "praise"]


def test_it_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in json.loads(NOTEBOOK.read_bytes())["cells"])
