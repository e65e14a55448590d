import contextlib
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from trainer.errors import ModelError
from trainer.hf import hub

_REPORT = """
import sys
from trainer.hf import hub
for name in sys.argv[1:]:
    name, plus, _ = name.partition("+weights")
    try:
        folder = hub.model_folder(name, weights=bool(plus))
        print(hub.commit_of(name), *sorted(path.name for path in folder.iterdir()))
    except ValueError as error:
        print(error)
"""


def report(names, **environment):
    """A line for each name, from a new process, since the hub's client reads its settings on import."""
    command = [sys.executable, "-c", _REPORT, *names]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return result.stdout.splitlines()


FIRST, SECOND = "1" * 40, "2" * 40
EXTRAS = ("LICENSE.txt", "README.md", "additional_chat_templates/tool_use.jinja", "demo.py")
INDEX = "model.safetensors.index.json"


def files_of(model, commit):
    """Each model has a template, a config, and at its first commit a vocabulary."""
    names = ["config.json", "chat_template.jinja"]
    if commit == FIRST:
        names.append("vocab.txt")
    if model == "licensed":
        names += EXTRAS
    if model == "sharded":
        names += [INDEX, "model-1.safetensors", "consolidated.safetensors", "pytorch_model.bin"]
    index = json.dumps({"weight_map": {"w": "model-1.safetensors"}})
    return {name: (index if name == INDEX else name).encode() for name in names}


class Hub(http.server.BaseHTTPRequestHandler):
    """A model's name says how it fails. As on the real hub, a gated one lists its files and gives none."""

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, model, action, revision, *file = path.split("/", 5)
        commit = {"main": SECOND, "v1": FIRST, FIRST: FIRST, SECOND: SECOND}.get(revision)
        files = files_of(model, commit)
        if model == "absent":
            self.answer(404, "RepoNotFound")
        elif model == "private":
            self.answer(401)
        elif commit is None:
            self.answer(404, "RevisionNotFound")
        elif action == "revision":
            self.answer(200, body=json.dumps({"id": f"org/{model}", "sha": commit}).encode())
        elif action == "tree":
            tree = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files.items()]
            self.answer(200, body=json.dumps(tree).encode())
        elif model == "gated":
            self.answer(403, "GatedRepo")
        elif model == "failing" and file == ["chat_template.jinja"]:
            self.answer(507)
        else:
            self.answer(200, None, commit, files[file[0]])

    do_HEAD = do_GET

    def answer(self, status, error=None, commit=None, body=b""):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def local_hub(home):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home), "no_proxy": "*"}
        server.shutdown()


def test_gated_and_missing_models_have_their_own_messages(tmp_path):
    with local_hub(tmp_path) as environment:
        gated, missing, revision = report(["org/gated", "org/absent", "org/model@v9"], **environment)
    assert "org/gated is gated" in gated
    assert "'org/absent' is neither a local folder nor a model" in missing
    assert revision == "org/model has no revision 'v9'."


def test_a_revision_can_be_pinned(tmp_path):
    with local_hub(tmp_path) as environment:
        newest, tagged, pinned = report(["org/model", "org/model@v1", f"org/model@{FIRST}"], **environment)
    assert newest == f"{SECOND} chat_template.jinja config.json"
    assert tagged == pinned == f"{FIRST} chat_template.jinja config.json vocab.txt"


def test_the_licence_and_the_extra_templates_come_too_even_if_another_program_cached_the_model(tmp_path):
    (cached := tmp_path / "hub/models--org--licensed/snapshots" / FIRST).mkdir(parents=True)
    (cached / "config.json").write_text("{}")
    with local_hub(tmp_path) as environment:
        for line in report(["org/licensed", f"org/licensed@{FIRST}"], **environment):
            assert "LICENSE.txt README.md additional_chat_templates" in line and "demo.py" not in line


def test_a_download_that_fails_halfway_is_an_error_and_leaves_no_usable_model(tmp_path):
    with local_hub(tmp_path) as environment:
        assert "can't be fetched" in report(["org/failing"], **environment)[0]
        assert "can't be fetched" in report(["org/failing"], **environment, HF_HUB_OFFLINE="1")[0]
        # Another program has cached the config alone.
        cache = tmp_path / "hub/models--org--failing"
        (cache / "snapshots" / SECOND).mkdir(parents=True, exist_ok=True)
        (cache / "snapshots" / SECOND / "config.json").write_text("{}")
        assert "can't be fetched" in report([f"org/failing@{SECOND}"], **environment)[0]


def test_weights_come_only_when_asked_for_and_only_those_that_are_read(tmp_path):
    with local_hub(tmp_path) as environment:
        small, whole = report(["org/sharded", "org/sharded+weights"], **environment)
    assert small == f"{SECOND} chat_template.jinja config.json"
    assert whole == f"{small} model-1.safetensors {INDEX}"
    assert report(["org/sharded+weights"], **environment, HF_HUB_OFFLINE="1") == [whole]


def test_a_cached_model_that_the_hub_refuses_is_used_as_it_is_and_says_so(tmp_path):
    (cached := tmp_path / "hub/models--org--private/snapshots" / FIRST).mkdir(parents=True)
    for name in ("config.json", "tokenizer_config.json", "generation_config.json"):
        (cached / name).write_text("{}")
    with local_hub(tmp_path) as environment:
        said, small, whole = report([f"org/private@{FIRST}", f"org/private@{FIRST}+weights"], **environment)
    assert said.endswith("is used as it is cached, without chat_template.jinja.")
    assert small.startswith(f"{FIRST} config.json")
    # huggingface-hub 1 passes the refusal on, and 2 falls back to its cache.
    assert "run `hf auth login`" in whole or "can't be fetched: the hub can't be asked for its weights" in whole


@pytest.mark.integration
def test_offline_a_cached_model_works_and_another_is_called_unreachable(hub_model):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    hub.model_folder(name)
    cached, other = report([name, "org/other"], HF_HUB_OFFLINE="1")
    assert {"config.json", "tokenizer.json"} <= set(cached.split())
    assert "not in the cache, and can't be fetched" in other


def test_a_mistyped_folder_gets_the_nearest_one(tmp_path):
    (tmp_path / "runs" / "export").mkdir(parents=True)
    assert hub.model_folder(tmp_path / "runs" / "export") == tmp_path / "runs" / "export"
    with pytest.raises(ModelError, match=r"no 'rnus'\. Did you mean 'runs'"):
        hub.model_folder(tmp_path / "rnus" / "export")


def test_an_adapter_leads_to_its_base_but_keeps_its_own_tokenizer(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    with pytest.raises(ModelError, match="base model of the adapter"):
        hub.model_folder(adapter)
    base.mkdir()
    assert hub.model_folder(adapter) == hub.tokenizer_folder(adapter) == base
    (adapter / "tokenizer_config.json").write_text("{}")
    assert hub.tokenizer_folder(adapter) == hub.adapter_folder(adapter) == adapter
