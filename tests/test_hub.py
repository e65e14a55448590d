import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from trainer import hub
from trainer.errors import ModelError

_REPORT = """
import sys
from trainer import hub
for name in sys.argv[1:]:
    try:
        print(*sorted(path.name for path in hub.model_folder(name).iterdir()))
    except ValueError as error:
        print(error)
"""


def report(names, **environment):
    """A line for each name, from a new process, since the hub's client reads its settings on import."""
    command = [sys.executable, "-c", _REPORT, *names]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return result.stdout.splitlines()


class RefusingHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def test_gated_and_missing_models_have_their_own_messages(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        gated, missing = report(["org/gated", "org/absent"], HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path), no_proxy="*")
        server.shutdown()
    assert "org/gated is gated" in gated
    assert "'org/absent' is neither a local folder nor a model" in missing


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
