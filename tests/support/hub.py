"""A Hugging Face Hub on loopback, whose one dataset is a folder. Archives are its large files."""

import hashlib
import json
import socket
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from werkzeug.utils import redirect, send_file
from werkzeug.wrappers import Request, Response

from support.servers import Server

ROOT = "hf://datasets/me/set"
TOKEN = "made-up-token"


@contextmanager
def hub_server(folder):
    def describe(path):
        entry = {"path": str(path.relative_to(folder)), "type": "directory", "oid": "0", "size": 0}
        if path.is_file():
            content = path.read_bytes()
            entry.update(type="file", oid=hashlib.sha1(content).hexdigest(), size=len(content))
            if path.suffix in (".zip", ".tar"):
                entry["lfs"] = {
                    "oid": hashlib.sha256(content).hexdigest(),
                    "size": len(content),
                    "pointerSize": 1,
                }
        return entry

    @Request.application
    def application(request):
        if request.path.startswith("/cdn/"):
            return send_file(Path(folder, request.path.removeprefix("/cdn/")), request.environ, etag="cdn")
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return Response(status=401)
        action, found, below = request.path.partition("/main")
        path = Path(folder, below.strip("/"))
        if not found:
            return Response('{"id": "me/set"}')
        if not path.exists():
            return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        if action.endswith("/tree"):
            return Response(json.dumps(list(map(describe, sorted(path.iterdir())))))
        if "lfs" not in (entry := describe(path)):
            return send_file(path, request.environ, etag=entry["oid"])
        response = redirect(f"/cdn{below}")
        response.headers["X-Linked-Etag"] = f'"{entry["lfs"]["oid"]}"'
        return response

    server = Server(application)
    server.options = {"endpoint": server.url, "token": TOKEN}
    with (
        server,
        patch("socket.getaddrinfo", _only_loopback),
        patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),  # It would ask the real Hub.
    ):
        yield server


def _only_loopback(host, *arguments, resolve=socket.getaddrinfo, **options):
    assert host == "127.0.0.1", f"a request was meant for {host}"
    return resolve(host, *arguments, **options)
