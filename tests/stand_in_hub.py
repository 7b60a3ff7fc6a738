"""A Hub on loopback that serves folders as the commits of a model or data set, `NAME`. Use the `hub` fixture."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

NAME = "stand-in/model"


class StandInHub(ThreadingHTTPServer):
    """`push` a folder, then load `NAME`. Another process calls `connect(hub.url, hub.cache)` first."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", str(cache)
        self.commits, self.head = {}, None
        self.requests = []  # (revision, file name) of each request for a file
        self.token = None  # makes the model private
        self.failing = {}  # file name: the HTTP status that it gets
        self.after_download = lambda filename: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, folder):
        """Make the folder's files the newest commit of the main branch, and return its hash."""
        self.head = hashlib.sha1(f"{self.url} {len(self.commits)}".encode()).hexdigest()
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        self.commits[self.head] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        return self.head

    def stop(self):
        self.shutdown()
        self.server_close()


def connect(url, cache, set_attribute=setattr):
    """Point this process at a stand-in. huggingface_hub reads the environment only once, as it is imported."""
    from huggingface_hub import constants, hf_api
    from huggingface_hub.utils import _http

    set_attribute(constants, "ENDPOINT", url)
    set_attribute(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    set_attribute(constants, "HF_HUB_CACHE", cache)
    set_attribute(constants, "HF_HUB_OFFLINE", False)
    set_attribute(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    set_attribute(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    set_attribute(hf_api.api, "endpoint", url)
    from transformers.utils import hub

    if hasattr(hub, "hf_api"):
        set_attribute(hub.hf_api(), "endpoint", url)
    # Its retries would wait for half a minute.
    set_attribute(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None}))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        kind = "(?:/api/models|/api/datasets|/datasets)?"
        found = re.fullmatch(rf"{kind}/{NAME}(?:/(resolve|revision|tree)/([^/]+)(?:/(.+))?)?", path)
        if not found or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        verb, revision, filename = found.groups()
        commit = hub.head if revision in (None, "main") else revision
        if (files := hub.commits.get(commit)) is None:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if verb != "resolve" and not filename:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._send(200, {}, json.dumps(listed if verb == "tree" else info).encode())
        hub.requests.append((revision, filename))
        if filename in hub.failing:
            return self._send(hub.failing[filename], {})
        if filename not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.after_download(filename)  # before the client can ask for the next file
        etag = hashlib.sha256(files[filename]).hexdigest()
        self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[filename])

    do_HEAD = do_GET

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *unused):
        pass
