import html.parser
import json

from tests.toy import ROOT, train_config
from trainer.__main__ import main

MARKUP = '<img src=x onerror="alert(1)"></pre></title><script>'


class Parsed(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_page_compares_runs_and_markup_stays_text(tmp_path):
    for name, width in (("<b>a", 8), ("b", 5)):
        train_config(ROOT / "tests/toy_config.py", tmp_path / name, f"model.width={width}")
    (tmp_path / "b/texts.jsonl").write_text(
        json.dumps({"step": 1, "split": "eval", "name": MARKUP, "texts": [MARKUP]}) + "\n"
    )
    with (tmp_path / "b/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 10, "split": MARKUP, f"metrics/{MARKUP}": 0, "losses/total": None}) + "\n")
    assert main(["report", str(tmp_path), f"--output={tmp_path / 'page.html'}"]) == 0
    page = Parsed((tmp_path / "page.html").read_text())
    assert not {"img", "script", "b", "link"} & set(page.tags) and page.tags.count("polyline") > 2 * page.tags.count(
        "h2"
    )
    assert (
        MARKUP in page.text
        and "<b>a" in page.text
        and "model.width85" in page.text
        and "model.dropout" not in page.text
    )
