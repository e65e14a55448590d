"""The real huggingface_hub client against a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import pytest
from huggingface_hub import constants

from trainer.data.readers import find_files, read
from trainer.errors import DataError

MAIN, OLD = "a" * 40, "b" * 40
COMMITS = {"main": MAIN, MAIN: MAIN, "v1": OLD, OLD: OLD}
FILES = {
    MAIN: {
        "README.md": b"# Toy",
        "data/train-0.jsonl": b'{"n": 0}',
        "data/train-1.jsonl": b'{"n": 1}',
        "data/test-0.jsonl": b'{"n": 2}',
        "photos/rows.jsonl": b'{"n": 3, "image": "cat.png"}',
        "photos/cat.png": b"pixels",
    },
    OLD: {"data/train-0.jsonl": b'{"n": 9}'},
}
TOY = "hf://datasets/me/toy"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.urlparse(self.path).path
        route = re.fullmatch(r"(?:/api)?/datasets/me/toy/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not route or route[2] not in COMMITS:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound" if route else "RepoNotFound"})
        commit = COMMITS[route[2]]
        files = FILES[commit]
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if route[1] == "resolve":
            self.server.fetched.add(route[3])
            return self.reply(200, files[route[3]], {"X-Repo-Commit": commit, "ETag": f'"{hashes[route[3]]}"'})
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
        return self.reply(200, json.dumps(tree if route[1] == "tree" else {"id": "me/toy", "sha": commit}).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def records(path):
    return [record for file in find_files(path) for record in read(file)]


def test_a_glob_fetches_only_its_files_and_rows_keep_the_address(hub):
    found = records(f"{TOY}/**/train-*")
    assert [record.values["n"] for record in found] == [0, 1]
    assert found[1].origin == f"{TOY}/data/train-1.jsonl, line 1"
    assert hub.fetched == {"data/train-0.jsonl", "data/train-1.jsonl"}


def test_a_revision():
    assert [record.values for record in records(f"{TOY}@v1/data/train-0.jsonl")] == [{"n": 9}]


def test_a_folder_brings_its_images():
    (record,) = records(f"{TOY}/photos")
    assert (record.folder / record.text("image")).read_bytes() == b"pixels"


@pytest.mark.parametrize(
    ("path", "message"),
    {
        TOY: "different splits",
        f"{TOY}/data/trian-1.jsonl": "Did you mean 'data/train-1.jsonl'",
        f"{TOY}@v9/data": "no revision 'v9'",
        "hf://datasets/me/other/a.csv": "no data set me/other",
        "hf://me/toy": "should look like",
    }.items(),
)
def test_mistakes_are_told_before_any_download(hub, path, message):
    with pytest.raises(DataError, match=message):
        find_files(path)
    assert hub.fetched <= {"README.md"}


def with_configs(monkeypatch, card):
    files = {"all/train.jsonl": b'{"n": 0}\n{"n": 1}', "easy/train.jsonl": b'{"n": 0}', "README.md": card.encode()}
    monkeypatch.setitem(FILES, MAIN, files)


CARD = """---
configs:
- config_name: all
  data_dir: all
- config_name: easy
  data_files:
  - split: train
    path: easy/train*
{}---
"""


def test_of_several_configs_only_the_default_is_read(hub, monkeypatch):
    with_configs(monkeypatch, CARD.format("  default: true\n"))
    assert [record.values for record in records(TOY)] == [{"n": 0}] and "all/train.jsonl" not in hub.fetched


@pytest.mark.parametrize("card", [CARD.format(""), "# No configs are listed"])
def test_without_a_default_the_configs_are_listed(monkeypatch, card):
    with_configs(monkeypatch, card)
    with pytest.raises(DataError, match=f"all: {TOY}/all.*\n  easy: {TOY}/easy"):
        find_files(TOY)


def test_offline_the_cache_serves_all_of_a_glob_or_none(monkeypatch):
    online = find_files(f"{TOY}/data/train-*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_files(f"{TOY}/data/train-*") == online
    with pytest.raises(DataError, match="can't be downloaded"):
        find_files(f"{TOY}/data/*")
    with pytest.raises(DataError, match="isn't cached"):
        find_files("hf://datasets/me/other/a.csv")
