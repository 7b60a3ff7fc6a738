"""`ep-moe serve` on one rank: who may ask, and what keeps it from starting."""

import socket
import sys
import time

import pytest

from tests.cli.commands import ep_moe_call
from tests.processes import run_processes
from tests.server.serving import ENDLESS, TEXT, Server, answer_on, assert_error, until
from tests.tiny_models import save_tiny_checkpoint

pytest.importorskip("ep_moe.server.frontend", exc_type=ModuleNotFoundError)

KEY = "not-a-real-key"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"))


def test_a_key_guards_all_but_health_and_sigterm_lets_requests_end(model, tmp_path):
    with Server(tmp_path, 1, model, "--cache-tokens", 4096, "--shutdown-timeout", 100, EP_MOE_API_KEY=KEY) as server:
        for wrong in ("", KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer é"):
            for path, body in ((TEXT, {"prompt": "a"}), ("/v1/models", None), ("/metrics", None)):
                assert_error(server.ask(path, body, authorization=wrong), 401, "API key")
        assert server.ask("/health", authorization="")[0] == 200
        assert server.ask("/v1/models", host="proxy.example", origin="https://page.example")[0] == 200

        running = server.send(TEXT, ENDLESS | {"max_tokens": 60})
        until(lambda: sum(server.metric("generated_tokens_total")))
        server.ranks[0].terminate()
        assert answer_on(running)[1]["usage"]["completion_tokens"] == 60
        assert server.exit_codes() == [0]
        assert KEY not in server.log and "Traceback" not in server.log


def without_sockets():
    """Whatever the guard does, this test opens no port."""
    socket.create_server = None


def without_uvicorn():
    del sys.modules["ep_moe.server.frontend"]
    sys.modules["uvicorn"] = None


def test_what_keeps_it_from_starting(model, tmp_path, monkeypatch):
    monkeypatch.delenv("EP_MOE_API_KEY", raising=False)
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "template").write_text('{"fields": {}}')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = [
            ("set EP_MOE_API_KEY", without_sockets, model, "--host", "0.0.0.0"),
            ("not be empty", None, model, "--api-key-file", tmp_path / "empty"),
            ("cannot read --api-key-file", None, model, "--api-key-file", KEY),
            ("cannot use the response template", None, model, "--response-template", tmp_path / "template"),
            ("already in use", None, model, "--port", taken.getsockname()[1]),
            ("ep-moe[serve]", without_uvicorn, model),
            ("has no config.json", None, tmp_path, "--port", 0),
        ]
        calls = [ep_moe_call("serve", *arguments, prepare=prepare) for _, prepare, *arguments in cases]
        results = [run_processes([call], as_ranks=False)[0] for call in calls]
    for (words, *_), result in zip(cases, results, strict=True):
        assert result.returncode == 1 and words in result.stderr, result.stderr
        assert result.stderr.count("\n") == 1 and KEY not in result.stderr, result.stderr


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped_and_holds_up_nobody(model, tmp_path):
    with Server(tmp_path, 1, model, "--cache-tokens", 2**16, "--client-timeout", 5) as server:
        stalled = server.send(TEXT, ENDLESS | {"n": 16, "logprobs": 20, "stream": True})  # 20 MB
        until(lambda: sum(server.metric("generated_tokens_total")))
        while 'status="499"' not in server.ask("/metrics")[1]:
            assert server.ask(TEXT, {"prompt": "b", "max_tokens": 2})[0] == 200
            time.sleep(0.1)
        until(server.is_empty)
        stalled.close()
