"""A Hugging Face hub on loopback, for the real clients. It has data sets and models, tokens, gates and LFS uploads."""

import base64
import contextlib
import dataclasses
import hashlib
import http.server
import json
import posixpath
import re
import socket
import threading
import urllib.parse

import pytest

WRITE_TOKEN, READ_TOKEN = "hf_MayWriteForMe", "hf_MayOnlyRead"
_ROUTE = re.compile(r"/(?:api/)?(?:(datasets)/|models/)?([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/([^/]+)(?:/(.*))?)?)?")


@dataclasses.dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = dataclasses.field(default_factory=dict)
    refs: dict = dataclasses.field(default_factory=dict)

    @property
    def files(self):
        return self.commits[self.refs["main"]]

    def commit(self, files):
        sha = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[sha], self.refs["main"] = files, sha
        return sha


class Refusal(Exception):
    """Its arguments are the status and the hub's name for the error."""


class Hub(http.server.ThreadingHTTPServer):
    """`repos` are named `OWNER/NAME` or `datasets/OWNER/NAME`. The tokens are those of the owner `me`."""

    def __init__(self, patch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self._patch = f"http://127.0.0.1:{self.server_port}", patch
        self.repos, self.blobs, self.requests, self.fetched = {}, {}, [], set()
        self.takes_uploads = True

    def add(self, name, files, *, tag=None, **settings):
        """Commits these files in the place of all others, and returns the commit."""
        repo = self.repos.setdefault(name, Repo(**settings))
        sha = repo.commit({path: each.encode() if isinstance(each, str) else each for path, each in files.items()})
        repo.refs[tag or "main"] = sha
        return sha

    def log_in(self, token=WRITE_TOKEN):
        self._patch.setenv("HF_TOKEN", token)

    def go_offline(self):
        self._patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        self._patch.setattr("datasets.config.HF_HUB_OFFLINE", True)


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        url = urllib.parse.urlparse(self.path)
        self.query = url.query
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.requests.append(f"{self.command} {url.path}")
        status, headers, self.extra_headers = 200, {}, {}
        try:
            content = self.route(url.path)
        except Refusal as refusal:
            status, code = refusal.args
            content, headers = {"error": code, "url": self.server.url + "/me/existing"}, {"X-Error-Code": code}
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers, **self.extra_headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        pass

    def route(self, path):
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path == "/api/validate-yaml":
            return {}
        if path.startswith("/blobs/"):
            if not self.server.takes_uploads:
                raise Refusal(400, "NoRoom")
            self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return {}
        if not (match := _ROUTE.fullmatch(path)):
            raise Refusal(404, "NotFound")
        kind, name, action, revision, inner = (urllib.parse.unquote(part or "") for part in match.groups())
        repo, is_known = self.server.repos.get(posixpath.join(kind, name)), self.token in (READ_TOKEN, WRITE_TOKEN)
        if repo is None or (repo.private and not is_known):
            raise Refusal(404 if is_known else 401, "RepoNotFound")
        if repo.gated and not is_known and action in ("resolve", "auth-check"):
            raise Refusal(401, "GatedRepo")
        if action in ("preupload", "commit", "info") or revision == "write":
            self.check_may_write(name)
        if action == "auth-check":
            return {}
        if action == "info":
            return {"objects": [self.upload_action(each) for each in json.loads(self.body)["objects"]]}
        if (sha := repo.refs.get(revision or "main", revision)) not in repo.commits:
            raise Refusal(404, "RevisionNotFound")
        self.extra_headers["X-Repo-Commit"] = sha
        return self.at_commit(name, repo, sha, action, inner)

    def at_commit(self, name, repo, sha, action, inner):
        from huggingface_hub import RepoCard

        files = repo.commits[sha]
        match action:
            case "" | "revision":
                card = RepoCard(files["README.md"].decode()).data.to_dict() if "README.md" in files else None
                siblings = [{"rfilename": path} for path in files]
                return {"id": name, "sha": sha, "private": repo.private, "siblings": siblings, "cardData": card}
            case "resolve" if inner in files:
                self.server.fetched.add(inner)
                self.extra_headers["ETag"] = f'"{hashlib.sha1(files[inner]).hexdigest()}"'
                return files[inner]
            case "tree" if not inner or any(path.startswith(f"{inner}/") for path in files):
                is_deep = "recursive=true" in self.query.lower()
                below = [entry for entry in entries(files) if not inner or entry["path"].startswith(f"{inner}/")]
                return [entry for entry in below if is_deep or posixpath.dirname(entry["path"]) == inner]
            case "paths-info":
                wanted = urllib.parse.parse_qs(self.body.decode())["paths"]
                return [entry for entry in entries(files) if entry["path"] in wanted]
            case "preupload":
                paths = [file["path"] for file in json.loads(self.body)["files"]]
                modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
                return {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
            case "commit":
                new = repo.commit(self.committed(dict(files)))
                return {"commitOid": new, "commitUrl": f"{self.server.url}/{name}/commit/{new}"}
        raise Refusal(404, "EntryNotFound")

    def check_may_write(self, name):
        if self.token != WRITE_TOKEN or not name.startswith("me/"):
            raise Refusal(403 if self.token in (READ_TOKEN, WRITE_TOKEN) else 401, "NoRights")

    def create(self, asked):
        self.check_may_write(name := f"{asked['organization']}/{asked['name']}")
        if name in self.server.repos:
            raise Refusal(409, "Exists")
        self.server.add(name, {".gitattributes": ""}, private=asked.get("visibility") == "private")
        return {"url": f"{self.server.url}/{name}"}

    def upload_action(self, blob):
        return blob | {"actions": {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}}

    def committed(self, files):
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            match line["key"]:
                case "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    files[value["path"]] = self.server.blobs[value["oid"]]
                case "deletedFile":
                    del files[value["path"]]
        return files


def entries(files):
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    return [
        *({"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(folders)),
        *(
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in sorted(files.items())
        ),
    ]


@contextlib.contextmanager
def serving(home):
    """Points the clients at a new hub. Any other host is refused, and fails the test even if a client ignores that."""
    import datasets.config
    import huggingface_hub
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch, Hub(patch) as hub:
        switches = ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET")
        places = {"HF_HUB_CACHE": home / "hub", "HF_TOKEN_PATH": home / "token"}
        environment = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "TRAINER_CACHE": home / "trainer", "no_proxy": "*"}
        for name, value in {**environment, **places, **dict.fromkeys(switches, 1), "HF_HUB_OFFLINE": 0}.items():
            patch.setenv(name, str(value))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            patch.delenv(name, raising=False)
        # In this process the libraries have read the environment already.
        for name, value in {
            **{name: str(path) for name, path in places.items()},
            **dict.fromkeys(switches, True),
        }.items():
            patch.setattr(constants, name, value)
        for module, names in (
            (constants, ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT")),
            (datasets.config, ("HUB_DATASETS_URL", "HF_ENDPOINT")),
        ):
            for name in names:
                patch.setattr(module, name, getattr(module, name).replace(getattr(module, names[-1]), hub.url))
            patch.setattr(module, "HF_HUB_OFFLINE", False)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        huggingface_hub.close_session()

        strangers, look_up = [], socket.getaddrinfo

        def only_the_stand_in(host, port, *arguments, **options):
            if (host, port) != hub.server_address:
                strangers.append((host, port))
                raise socket.gaierror(f"{host} is not the stand-in")
            return look_up(host, port, *arguments, **options)

        patch.setattr(socket, "getaddrinfo", only_the_stand_in)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            huggingface_hub.close_session()
        assert not strangers
