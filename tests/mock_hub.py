"""A Hugging Face hub on loopback, which serves folders and can be made to stall."""

import contextlib
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self.url = cache, f"http://127.0.0.1:{self.server_port}"
        self.commits, self.newest = {}, {}
        #: Every request's kind, and the files that were sent.
        self.asked, self.sent = [], []
        #: The kinds of request that get no answer: revision, tree, head, or body (after its first half).
        self.stalls = ()
        self.pause_per_block = 0
        #: As on a mirror: a commit that is named as the newest, though it cannot be listed.
        self.announced = None
        self.closing = threading.Event()

    def publish(self, repo, files):
        """`files` is a folder, or names to bytes."""
        if isinstance(files, Path):
            files = {str(f.relative_to(files)): f.read_bytes() for f in files.rglob("*") if f.is_file()}
        self.newest[repo] = commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = files

    def handle_error(self, *_):
        """A client that gives up is what is being tested."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        api = parts[:2] == ["api", "models"] and len(parts) > 4
        kind = parts[4] if api else {"HEAD": "head", "GET": "body"}[self.command]
        repo = "/".join(parts[2:4] if api else parts[:2])
        hub.asked.append(kind)
        if kind in hub.stalls and kind != "body":
            hub.closing.wait()
        elif repo not in hub.newest:
            self._head(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif kind == "revision":
            newest = hub.announced or hub.newest[repo]
            self._json({"id": repo, "sha": parts[5] if parts[5] in hub.commits else newest})
        elif kind == "tree" and parts[5] == hub.announced:
            self._head(404, b"", {})
        elif kind == "tree":
            files = hub.commits[hub.newest[repo] if parts[5] == "main" else parts[5]].items()
            self._json([{"type": "file", "path": n, "size": len(d), "oid": _oid(d)} for n, d in files])
        else:
            self._file(hub.newest[repo] if parts[3] == "main" else parts[3], "/".join(parts[4:]))

    do_HEAD = do_GET

    def _file(self, commit, name):
        hub, data = self.server, self.server.commits[commit][name]
        self._head(200, data, {"X-Repo-Commit": commit, "ETag": f'"{_oid(data)}"'})
        if self.command == "HEAD":
            return
        if "body" in hub.stalls:
            self.wfile.write(data[: len(data) // 2])
            hub.closing.wait()
            return
        hub.sent.append(name)
        for start in range(0, len(data), 1 << 16):
            time.sleep(hub.pause_per_block)
            self.wfile.write(data[start : start + (1 << 16)])

    def _json(self, value):
        self._head(200, body := json.dumps(value).encode(), {})
        self.wfile.write(body)

    def _head(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def mock_hub(cache):
    """This process and its children use it, with `cache` in place of the user's."""
    with Hub(cache) as hub, pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HUB_OFFLINE", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
            patch.delenv(name, raising=False)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        serving = threading.Thread(target=hub.serve_forever, args=(0.02,))
        serving.start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
            serving.join()
