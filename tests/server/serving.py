"""Runs `ep-moe serve` on loopback, and talks to it as bare as a client can."""

import contextlib
import http.client
import json
import os
import re
import socket
import time
from pathlib import Path

import pytest

from tests.cli.commands import ep_moe_call
from tests.processes import CONTEXT, TIMEOUT, _call, free_port

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}


class Server:
    """The ranks have no launcher, so nothing but the server itself ends them."""

    def __init__(self, logs, ranks, *arguments, prepare=None, **environment):
        call, port = ep_moe_call("serve", *arguments, "--port", 0, prepare=prepare), free_port()
        self._log, self.ranks, self.key = Path(logs, "server.log"), [], environment.get("EP_MOE_API_KEY")
        self._log.write_text("")
        environment = {name: value for name, value in os.environ.items() if name != "EP_MOE_API_KEY"} | environment
        for rank in range(ranks):
            place = (rank, ranks, port) if ranks > 1 else None
            self.ranks.append(CONTEXT.Process(target=_call, args=(call, place, environment, [self._log] * 2)))
            self.ranks[-1].start()

    def __enter__(self):
        try:
            until(lambda: " with a context of" in self.log or not all(rank.is_alive() for rank in self.ranks), 900)
            serving = re.search(r"at (http://127.0.0.1:(\d+)/v1)", self.log)
            assert serving, self.log
        except BaseException:
            self.__exit__()
            raise
        self.url, self.port = serving[1], int(serving[2])
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.kill()
            rank.join()

    @property
    def log(self):
        return self._log.read_text()

    def exit_codes(self):
        until(lambda: not any(rank.is_alive() for rank in self.ranks), 60)
        return [rank.exitcode for rank in self.ranks]

    def send(self, path, body=None, **headers):
        """The connection. A body that is an iterator goes in chunks."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        usual = {"content-type": "application/json"} | ({"authorization": f"Bearer {self.key}"} if self.key else {})
        headers = usual | {name.replace("_", "-"): value for name, value in headers.items()}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        return answer_on(self.send(path, body, **headers))

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def metric(self, name):
        """Its value for each label."""
        return [float(value) for value in re.findall(rf"^ep_moe_{name}(?:{{.*}})? (.*)", self.ask("/metrics")[1], re.M)]

    def is_empty(self):
        samples = sum(sum(self.metric(f"samples_{state}")) for state in ("queued", "running", "waiting"))
        return not samples and self.metric("kv_blocks_free") == self.metric("kv_blocks")


def answer_on(connection):
    """The status, and the body: JSON, a stream's events, or text."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        text, kind = response.read().decode(), response.headers["content-type"]
    if kind == "text/event-stream":
        events = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
        return response.status, [event if event == "[DONE]" else json.loads(event) for event in events]
    return response.status, json.loads(text) if kind == "application/json" else text


def assert_error(answer, status, words):
    assert answer[0] == status, answer
    assert set(answer[1]["error"]) == {"message", "type", "param", "code"}
    assert words in answer[1]["error"]["message"]


def until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"still waiting after {seconds} s")
        time.sleep(0.02)
