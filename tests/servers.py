"""Asks Ollama or llama.cpp's server about some chats, in a network namespace that has only loopback.

`ask` runs this file there. It needs nothing but the standard library.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request

ISOLATED = ["unshare", "--map-root-user", "--net"]
_ADDRESS = "http://127.0.0.1:11434"


def ask(function, *arguments):
    """Returns what the function of this name returns in the namespace."""
    job = json.dumps([function, *arguments], default=str)
    result = subprocess.run([*ISOLATED, sys.executable, "-I", __file__], input=job, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def ollama_answers(folder, chats):
    """Only the temperature is set, so all else is Ollama's default or the Modelfile's."""
    answers = []
    with _ollama() as create:
        create(folder)
        for chat in chats:
            options = {"temperature": 0, "num_predict": 100, "num_thread": 1}
            reply = _post("/api/chat", model="model", messages=chat, options=options, stream=False)
            # Only this endpoint gives ids. They lack a BOS that the server adds, which the count includes.
            as_it_is = {"template": "{{ .Prompt }}", "options": options | {"num_predict": 1}, "stream": False}
            echo = _post("/api/generate", model="model", prompt=_rendered(chat, options), **as_it_is)
            answers.append(
                {
                    "count": reply["prompt_eval_count"],
                    "ids": echo["context"],
                    "text": reply["message"]["content"],
                    "thought": reply["message"].get("thinking"),
                    "stopped": reply["done_reason"] == "stop",
                }
            )
    return answers


def ollama_prompts(folders, chats):
    """For the Modelfile in each folder, the text of each chat's prompt, or None if the request fails."""
    prompts = []
    with _ollama() as create:
        for folder in folders:
            create(folder)
            prompts.append([_rendered(chat, {"num_thread": 1}) for chat in chats])
    return prompts


def llama_answers(file, chats, flags):
    answers = []
    with _serving(["llama-server", "--model", file, "--port", "11434", "--threads", "1", *flags], "/health"):
        for chat in chats:
            reply = _post("/v1/chat/completions", messages=chat, temperature=0, max_tokens=100)
            text = _post("/apply-template", messages=chat)["prompt"]
            answers.append(
                {
                    "count": reply["usage"]["prompt_tokens"],
                    "ids": _post("/tokenize", content=text, add_special=True)["tokens"],
                    "text": reply["choices"][0]["message"]["content"],
                    "stopped": reply["choices"][0]["finish_reason"] == "stop",
                }
            )
    return answers


def _rendered(chat, options):
    try:
        reply = _post("/api/chat", model="model", messages=chat, options=options, _debug_render_only=True)
    except urllib.error.HTTPError as error:
        assert b"is not in the chat template" in (message := error.read()), message
        return None
    return reply["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def _ollama():
    def create(folder):
        subprocess.run(["ollama", "create", "model"], cwd=folder, stdout=sys.stderr, check=True)

    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HOME=home, OLLAMA_MODELS=f"{home}/models", OLLAMA_HOST=_ADDRESS, OLLAMA_NO_CLOUD="1")
        with _serving(["ollama", "serve"], "/api/version"):
            yield create


@contextlib.contextmanager
def _serving(command, health):
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while not _responds(health):
                assert server.poll() is None, f"{command[0]} has ended"
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


def _responds(path):
    try:
        return urllib.request.urlopen(_ADDRESS + path).status == 200
    except urllib.error.URLError:
        return False


def _post(path, **body):
    request = urllib.request.Request(_ADDRESS + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return json.load(urllib.request.urlopen(request))


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["no_proxy"] = "127.0.0.1"
    name, *given = json.load(sys.stdin)
    print(json.dumps(globals()[name](*given)))
