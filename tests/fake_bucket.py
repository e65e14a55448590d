"""A stand-in for Google Cloud Storage: the part of its JSON API that gcsfs and tensorstore use, in memory.

`python -m tests.fake_bucket SCRIPT` serves it on loopback while a shell script runs. Start it in a network namespace of
its own, so that no client can reach anything else.
"""

import email
import fcntl
import http.server
import itertools
import json
import os
import re
import socket
import struct
import subprocess
import sys
import threading
import urllib.parse

OBJECTS, UPLOADS, GENERATIONS, LOCK = {}, {}, itertools.count(1), threading.Lock()


def described(name):
    data, generation = OBJECTS[name]
    times = dict.fromkeys(["updated", "timeCreated"], "2026-01-01T00:00:00.000Z")
    return {
        "kind": "storage#object",
        "bucket": "bucket",
        "name": name,
        "size": str(len(data)),
        "generation": str(generation),
        **times,
    }


def stored(name, data):
    OBJECTS[name] = data, next(GENERATIONS)
    return described(name)


def listing(prefix="", delimiter="", **_):
    names = sorted(name for name in OBJECTS if name.startswith(prefix))
    below = [name for name in names if delimiter and delimiter in name[len(prefix) :]]
    folders = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in below})
    return {"kind": "storage#objects", "items": [described(n) for n in names if n not in below], "prefixes": folders}


class Handler(http.server.BaseHTTPRequestHandler):
    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with LOCK:
            status, content, headers = self.answer(url.path, dict(urllib.parse.parse_qsl(url.query)), body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def log_message(self, *_):
        pass

    def answer(self, path, query, body):
        source, _, target = path.partition("/o/")[2].partition("/rewriteTo/b/bucket/o/")
        name = query.get("name") or urllib.parse.unquote(source)
        generation = str(OBJECTS.get(name, (b"", 0))[1])
        if (source or path.startswith("/download")) and name not in OBJECTS:
            return 404, {"error": {"code": 404, "message": "Not Found"}}, {}
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"code": 412, "message": "Precondition Failed"}}, {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if path.startswith("/upload"):
            return self.upload(name, query, body)
        if path.startswith("/batch"):
            return self.delete_many(body)
        if target:
            return 200, {"done": True, "resource": stored(urllib.parse.unquote(target), OBJECTS[name][0])}, {}
        if self.command == "DELETE":
            del OBJECTS[name]
            return 204, b"", {}
        if query.get("alt") == "media":
            return self.download(*OBJECTS[name])
        if name:
            return 200, described(name), {}
        return (
            200,
            listing(**query) if path.rstrip("/").endswith("/o") else {"kind": "storage#bucket", "name": "bucket"},
            {},
        )

    def download(self, data, generation):
        headers = {"x-goog-generation": generation}
        if not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))) or not data:
            return 200, data, headers
        start = int(wanted[1]) if wanted[1] else max(0, len(data) - int(wanted[2]))
        part = data[start : int(wanted[2]) + 1 if wanted[1] and wanted[2] else None]
        return 206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}

    def upload(self, name, query, body):
        if "upload_id" in query:
            name, so_far = UPLOADS[query["upload_id"]]
            so_far += body
            if self.headers.get("Content-Range", "").endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(so_far) - 1}"}
            return 200, stored(name, bytes(so_far)), {}
        if query["uploadType"] == "resumable":
            UPLOADS[number := str(len(UPLOADS))] = name or json.loads(body)["name"], bytearray()
            return 200, {}, {"Location": f"http://{self.headers['Host']}/upload?upload_id={number}"}
        if query["uploadType"] == "multipart":
            message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
            metadata, body = (part.get_payload(decode=True) for part in message.get_payload())
            name = json.loads(metadata)["name"]
        return 200, stored(name, body), {}

    def delete_many(self, body):
        names = map(urllib.parse.unquote, re.findall(r"DELETE \S+/o/([^\s?]+)", body.decode()))
        statuses = ["204 No Content" if OBJECTS.pop(name, None) else "404 Not Found" for name in names]
        parts = "".join(
            f"--x\r\nContent-Type: application/http\r\n\r\nHTTP/1.1 {status}\r\n\r\n" for status in statuses
        )
        return 200, f"{parts}--x--".encode(), {"Content-Type": "multipart/mixed; boundary=x"}


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "not in a namespace"
    with socket.socket() as probe:
        fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: a new loopback starts down.
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    clients = {"STORAGE_EMULATOR_HOST": address, "TENSORSTORE_GCS_HTTP_URL": address, "no_proxy": "127.0.0.1"}
    # These keep the clients from looking for credentials or a metadata server.
    clients |= {"FSSPEC_GCS_TOKEN": "anon", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none", "NO_GCE_CHECK": "true"}
    clients |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "GCE_METADATA_HOST": address.removeprefix("http://")}
    status = subprocess.run(sys.argv[1], shell=True, env=os.environ | clients).returncode
    for name, (data, _) in OBJECTS.items():  # For the test to look at.
        if not name.endswith("/"):
            os.makedirs(os.path.dirname(f"bucket/{name}"), exist_ok=True)
            with open(f"bucket/{name}", "wb") as file:
                file.write(data)
    sys.exit(status)
