import base64
import html.parser
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.toy import ROOT, arrays, make_trainer, train_config
from trainer import config
from trainer.__main__ import main
from trainer.runs.directory import RunDirectory
from trainer.runs.reports import page as report_page
from trainer.runs.reports.charts import Chart

MARKUP = '<img src=x onerror="alert(1)"></pre></title><script>'


class Parsed(html.parser.HTMLParser):
    """Has the page's tags, its text, the addresses of its images, and the cells of each table."""

    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.text, self.images, self.tables = source, [], "", [], []
        self._in_table = False
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "img":
            self.images.append(dict(attributes)["src"])
        elif tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self._in_table = True

    def handle_endtag(self, tag):
        self._in_table &= tag != "table"

    def handle_data(self, data):
        self.text += data
        if self._in_table:
            self.tables[-1][-1][-1] += data.strip()

    def column(self, heading, table=0):
        headings, *rows = self.tables[table]
        return [row[headings.index(heading)] for row in rows]


def report(folder, *flags):
    assert main(["report", str(folder), f"--output={folder / 'page.html'}", *flags]) == 0
    return Parsed((folder / "page.html").read_text())


def write_run(folder, values, *overrides, steps=10, texts=(), **record):
    """The records of a run that has logged these values at its last step, without training it."""
    folder.mkdir()
    cfg = config.to_json(config.override(config.load(ROOT / "tests/toy_config.py"), overrides))
    RunDirectory(folder).write_record({"config": cfg, "total_steps": steps, "datasets": {}, "finished": True} | record)
    rows = [{"step": n + 1, "split": "train", "losses/total": np.sin(n)} for n in range(steps)]
    for name, lines in {"metrics": [*rows, {"step": steps, "split": "eval", **values}], "texts": texts}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_the_page_compares_runs_and_markup_stays_text(tmp_path):
    for name, width in (("<b>a", 8), ("b", 5)):
        train_config(ROOT / "tests/toy_config.py", tmp_path / name, f"model.width={width}")
    table = {"caption": MARKUP, "rows": [MARKUP], "columns": [MARKUP], "counts": [[3]]}
    summaries = [{"texts": [MARKUP]}, {"name": "t", "table": table}, {"name": "p", "pictures": ["http://a/b.png"]}]
    lines = [json.dumps({"step": 1, "split": "eval", "name": MARKUP} | each) + "\n" for each in summaries]
    (tmp_path / "b/texts.jsonl").write_text("".join(lines))
    with (tmp_path / "b/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 10, "split": MARKUP, f"metrics/{MARKUP}": 0, "losses/total": None}) + "\n")
    write_run(tmp_path / "c", {}, f"train_losses.fit.preds={MARKUP!r}")
    page = report(tmp_path)
    assert not {"img", "script", "b", "link"} & set(page.tags) and 'onerror="' not in page.source
    assert MARKUP in page.text and MARKUP in page.column("train_losses.fit.preds")
    widths = dict(zip(page.column("run"), page.column("model.width"), strict=True))
    assert (widths["<b>a"], widths["b"]) == ("8", "5") and "model.dropout" not in page.text


def test_fifty_long_runs_are_ranked_in_a_small_page(tmp_path):
    losses = np.random.default_rng(0).permutation(50) + 1
    for n, loss in enumerate(losses.tolist()):
        values = {"losses/total": loss, "losses/fit": loss, **{f"metrics/m{k}": n for k in range(12)}}
        write_run(tmp_path / f"run{n}", values, f"seed={n % 2}", f"model.width={n // 2}", steps=1000)
    page = report(tmp_path)
    assert page.column("run") == [f"run{n}" for n in losses.argsort()]
    assert page.column("#") == page.column("eval/losses/total") == [str(n) for n in range(1, 51)]
    assert page.column("model.width") == [str(n // 2) for n in losses.argsort()]

    *rankings, _ = page.tables
    headings = [heading for table in rankings for heading in table[0]]
    assert "eval/metrics/m11" in headings and "eval/losses/fit" not in headings
    assert max(len(table[0]) for table in rankings) == 11 and len(page.source) < 400_000
    assert page.column("mean", -1) == [f"{mean:.4g}" for mean in sorted(losses.reshape(25, 2).mean(1))]
    assert len(re.findall(r"<input [^>]* checked>", page.source)) == 6


def test_the_metric_is_the_runs_own_or_the_users(tmp_path, capsys):
    best = ["checkpointer=trainer.checkpoints.Checkpointer(best_metric='eval/metrics/score', best_mode='max')"]
    write_run(tmp_path / "a", {"losses/total": 1, "metrics/score": 1, "metrics/x": 2}, *best)
    write_run(tmp_path / "b", {"losses/total": None, "metrics/score": 2, "metrics/x": 2}, *best, total_steps=30)
    write_run(tmp_path / "c", {"losses/total": 0.5}, *best)
    page = report(tmp_path)
    assert page.column("run") == ["b", "a", "c"] and page.column("#") == ["1", "2", ""]
    assert page.column("at step") == ["10 of 30", "10", "10"] and "different sets" not in page.text
    by_loss = report(tmp_path, "--metric=eval/losses/total")
    assert by_loss.column("eval/losses/total") == ["0.5", "1", "not finite"]
    assert report(tmp_path, "--metric=eval/metrics/x", "--mode=min").column("#") == ["1", "1", ""]

    for flag, message in {"eval/metrics/x": "Set --mode", "eval/metrics/scor": "eval/metrics/score"}.items():
        assert main(["report", str(tmp_path), f"--metric={flag}"]) == 2
        assert message in capsys.readouterr().err


def test_it_says_when_runs_were_evaluated_on_different_examples(tmp_path):
    for name in "ab":
        write_run(tmp_path / name, {"losses/total": 1}, evaluation_data={"eval": name})
    assert "evaluated on 2 different sets of examples" in report(tmp_path).text


def test_image_summaries_show_the_last_step_and_the_first(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (20, 5, 7, 3), np.uint8)
    make_trainer(
        workdir=tmp_path,
        train_ds=trainer.data.InMemory(data=arrays() | {"image": images}, batch_size=4, shuffle=False),
        train_summaries={"inputs": trainer.summaries.Images(images="batch.image", count=2)},
        log_summaries_every=1,
        num_train_steps=3,
    ).train()
    shown = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in report(tmp_path).images]
    np.testing.assert_array_equal(shown, images[[8, 9, 0, 1]])


def test_the_best_runs_get_the_room_for_summaries(tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "_SAMPLE_BYTES", 2500)
    for loss in (3, 1, 2):
        urls = {step: f"data:image/png;base64,{loss}{step}{'A' * 1000}" for step in (0, 5, 9)}
        texts = [{"step": step, "split": "eval", "name": "x", "pictures": [url]} for step, url in urls.items()]
        write_run(tmp_path / f"run{loss}", {"losses/total": loss}, texts=texts)
    page = report(tmp_path)
    assert [url.partition(",")[2][:2] for url in page.images] == ["19", "29"]
    assert "4 summaries and rollouts are left out" in page.text


@pytest.mark.parametrize(("runs", "top", "cut"), [(4, "1e+06", 0), (5, "2", 1)])
def test_one_run_that_diverges_does_not_flatten_many_others(runs, top, cut):
    curves = {run: np.array([[0, 2.0], [10, 1.0]]) for run in range(runs - 1)}
    chart = Chart.of(curves | {runs - 1: np.array([[0, 2.0], [10, 1e6]])})
    assert (chart.values[min(chart.values)], chart.cut) == (top, cut)
