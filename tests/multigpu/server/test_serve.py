"""`ep-moe serve` on two ranks, against the Engine's own answers and the openai client's types."""

import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ep_moe import Engine, SamplingParams
from tests.cli.commands import CHAT_TEMPLATE
from tests.engine.oracle import SCHEMA
from tests.server.serving import CHAT, ENDLESS, TEXT, Server, answer_on, assert_error, until
from tests.tiny_models import save_tiny_checkpoint

pytest.importorskip("ep_moe.server.frontend", exc_type=ModuleNotFoundError)
openai = pytest.importorskip("openai")

BODY, QUEUE, CONTEXT = 100_000, 200, 2048
SIZES = "--cache-tokens", CONTEXT, "--max-batch-size", 16, "--max-step-tokens", 128
HELLO = [{"role": "user", "content": "Héllo"}]
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}
BAD = [
    (TEXT, b"{", 400, "not JSON"),
    (TEXT, b"[]", 400, "expected a JSON object"),
    (TEXT, b"[" * 50_000, 400, "nested too deeply"),
    (TEXT, b'{"prompt": "\\ud800"}', 400, "not JSON in UTF-8"),
    (TEXT, b'{"prompt": "a", "top_p": NaN}', 400, "not JSON"),
    (TEXT, {}, 400, 'no "prompt"'),
    (TEXT, {"prompt": ["a", ""]}, 400, "empty"),
    (TEXT, {"prompt": [[1], [999]]}, 400, "the id 999"),
    (TEXT, {"prompt": [1, "a"]}, 400, "expected a string"),
    (TEXT, {"prompt": "a" * CONTEXT}, 400, "maximum context length"),
    (TEXT, {"prompt": "a", "max_tokens": CONTEXT, "stream": True}, 400, "maximum context length"),
    (TEXT, {"prompt": "a", "temperature": "hot"}, 400, "temperature"),
    (TEXT, {"prompt": "a", "temprature": 1}, 400, "no setting"),
    (TEXT, {"prompt": "a", "stream": "yes"}, 400, "true or false"),
    (TEXT, {"prompt": "a", "cache_salt": "mine"}, 400, "cannot apply"),
    (TEXT, {"prompt": "a", "stop": ["x"] * 65}, 400, "at most 64"),
    (TEXT, {"prompt": ["a", "b"], "n": 128}, 400, "split it"),
    (TEXT, {"prompt": "a", "model": "other"}, 404, "this server has 'tiny'"),
    (TEXT, {"prompt": "a" * BODY}, 413, "100,000 bytes"),
    (CHAT, {"messages": "a"}, 400, "must be a list"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "image_url"),
    (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "--response-template"),
    (CHAT, {"messages": HELLO, "stream": True, "json_schema": {"$ref": "http://127.0.0.1/a"}}, 400, "json_schema"),
    (CHAT, {"messages": HELLO, "json_schema": {"const": "a" * 70_000}}, 400, "at most 65,536"),
    ("/v1/embeddings", {}, 404, "Not Found"),
    (CHAT, None, 405, "Not Allowed"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"), chat_template=CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def engine(model):
    """On the server's kind of device: a CPU draws other tokens for a seed than a GPU does."""
    return Engine.from_pretrained(model, cache_tokens=8192)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    limits = "--max-body-bytes", BODY, "--max-queue", QUEUE, "--shutdown-timeout", 0.2
    with Server(tmp_path_factory.mktemp("logs"), 2, model, "--served-model-name", "tiny", *SIZES, *limits) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    """It checks each body against its own types."""
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True) as own:
        yield own


def close_to(values):
    return pytest.approx(values, abs=1e-3)


def test_models(client, server):
    assert [(card.id, card.max_model_len) for card in client.models.list()] == [("tiny", CONTEXT)]
    assert client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("a/b")
    assert server.ask("/health") == (200, {"status": "ok"})


def test_chat_whole_and_streamed(client, engine):
    options = {"seed": 3, "n": 3, "max_tokens": 12, "logprobs": True, "top_logprobs": 2, "frequency_penalty": 1.0}
    expected = engine.generate(["user: Héllo\nbot:"], SamplingParams(**options))
    whole = client.chat.completions.create(model="tiny", messages=HELLO, **options)
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model="tiny", messages=HELLO, **options)
    assert len({done.text for done in expected}) == 3 and len({chunk.id for chunk in [*chunks, last]}) == 1
    assert (last.choices, last.usage) == ([], whole.usage)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (17, sum(len(d.token_ids) for d in expected))
    for choice, done in zip(whole.choices, expected, strict=True):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert choice.message.content == "".join(each.delta.content or "" for each in own) == done.text
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [done.finish_reason]
        assert choice.finish_reason == done.finish_reason
        for entries in (choice.logprobs.content, [entry for each in own for entry in each.logprobs.content]):
            assert [entry.logprob for entry in entries] == close_to(done.logprobs)
            tops = [top.logprob for entry in entries for top in entry.top_logprobs]
            assert tops == close_to([value for top in done.top_logprobs for value in top.values()])


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_lists_of_prompts_with_echo(server, engine, max_tokens):
    texts, options = ["One é", "Two", "x" * 150], {"n": 2, "seed": 1, "max_tokens": max_tokens}
    expected = engine.generate(texts, SamplingParams(logprobs=True, prompt_logprobs=True, **options))
    body = options | {"echo": True, "logprobs": 1}
    choices = server.ask(TEXT, body | {"prompt": texts})[1]["choices"]
    *chunks, end = server.ask(TEXT, body | {"prompt": engine.tokenizer(texts)["input_ids"], "stream": True})[1]
    assert end == "[DONE]"
    for index, (choice, done) in enumerate(zip(choices, expected, strict=True)):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert choice["text"] == "".join(each["text"] for each in own) == texts[index // 2] + done.text
        streamed = {name: [item for each in own for item in each["logprobs"][name]] for name in choice["logprobs"]}
        assert all(streamed[name] == choice["logprobs"][name] for name in ("tokens", "text_offset"))
        for first, *rest in (choice["logprobs"]["token_logprobs"], streamed["token_logprobs"]):
            assert (first, rest) == (None, close_to(done.prompt_logprobs + done.logprobs))


@pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions
def test_default_lengths_and_stop_strings(client, engine):
    options = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
    done = client.completions.create(prompt=[1, 2, 3], logprobs=2, **options)
    (expected,) = engine.generate([[1, 2, 3]], SamplingParams(temperature=0, max_tokens=16, ignore_eos=True))
    assert (done.choices[0].text, done.usage.completion_tokens) == (expected.text, 16)
    stop = [character for character in expected.text if character.isascii()][-1]
    (choice,) = client.completions.create(prompt=[1, 2, 3], stop=stop, **options).choices
    assert (choice.text, choice.finish_reason) == (expected.text.partition(stop)[0], "stop")
    long = client.chat.completions.create(messages=[{"role": "user", "content": "a" * (CONTEXT - 15)}], **options)
    assert (long.usage.total_tokens, long.choices[0].finish_reason) == (CONTEXT, "length")


def test_response_format(client):
    pytest.importorskip("llguidance")
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    options = {"n": 2, "extra_body": {"ignore_eos": True}}  # the letter f is one of this model's end tokens
    for choice in client.chat.completions.create(
        model="tiny", messages=HELLO, response_format=wanted, **options
    ).choices:
        assert json.loads(choice.message.content) in [{"a": a, "b": b} for a in "xé" for b in (True, False)]


@pytest.mark.slow
def test_a_schema_that_would_overflow_a_usual_stack_kills_no_rank(server):
    pytest.importorskip("llguidance")
    links = {str(at): {"properties": {"a": {"$ref": f"#/$defs/{at + 1}"}}} for at in range(1100)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"1100": {}}}
    assert server.ask(TEXT, {"prompt": "a", "max_tokens": 2, "json_schema": schema})[0] == 200


def test_bad_requests(server):
    for path, body, status, words in BAD:
        assert_error(server.ask(path, body), status, words)
    assert_error(server.ask(TEXT, iter([b" " * 1000] * 101)), 413, "100,000 bytes")
    assert server.ask(TEXT, iter([b" " * 1000] * 99 + [b'{"prompt": "a", "max_tokens": 1}']))[0] == 200
    until(server.is_empty)


def test_web_pages_are_refused(server):
    assert_error(server.ask(TEXT, {"prompt": "a"}, origin="https://page.example"), 403, "web page")
    assert_error(server.ask("/v1/models", host="page.example:8000"), 403, "Host")
    assert_error(server.ask(TEXT, {"prompt": "a"}, content_type="text/plain"), 415, "application/json")
    assert [server.ask("/v1/models", host=name)[0] for name in ("localhost:1", "[::1]:2")] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_its_clients_leave(server, stream):
    connections = [server.send(TEXT, ENDLESS | {"n": QUEUE // 2, "stream": stream}) for _ in range(2)]
    until(lambda: server.metric("samples_queued") == [QUEUE] and all(server.metric("samples_running")))
    assert_error(server.ask(TEXT, {"prompt": "a"}), 429, "no room")
    for connection in connections:
        connection.close()
    until(server.is_empty, 30)  # they would take far longer


@pytest.mark.parametrize(
    ("count", "clients"), [(36, 12), pytest.param(2000, 64, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_many_clients_of_whom_a_third_leave(server, engine, count, clients):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcé ", k=rng.randint(1, 150))) for _ in range(count // 6)]
    options = [{"max_tokens": rng.randint(1, 24), "n": rng.randint(1, 2), "seed": at} for at in range(len(texts))]
    expected = engine.generate([f"user: {text}\nbot:" for text in texts], [SamplingParams(**own) for own in options])
    samples = iter(expected)
    expected = [[next(samples) for _ in range(own["n"])] for own in options]

    def request(number):
        rng = random.Random(number)
        at, stream = rng.randrange(len(texts)), rng.random() < 0.5
        body = options[at] | {"messages": [{"role": "user", "content": texts[at]}], "stream": stream}
        if number % 3 == 0:
            connection = server.send(CHAT, body | {"max_tokens": 1500, "ignore_eos": True})
            if stream and rng.random() < 0.5:
                assert connection.getresponse().readline().startswith(b"data: {")
            time.sleep(rng.choice([0, 0.01, 0.1]))
            return connection.close()
        if number % 10 == 1:
            path, body, status, words = rng.choice([*BAD, *[case for case in BAD if case[2] == 413] * 5])
            return assert_error(server.ask(path, body), status, words)
        status, answer = server.ask(CHAT, body)
        assert status == 200, answer
        assert not stream or answer.pop() == "[DONE]"
        choices = [chunk["choices"][0] for chunk in answer] if stream else answer["choices"]
        for index, done in enumerate(expected[at]):
            own = [choice for choice in choices if choice["index"] == index]
            text = "".join(choice["delta" if stream else "message"].get("content", "") for choice in own)
            assert (text, own[-1]["finish_reason"]) == (done.text, done.finish_reason)

    before = server.metric("generated_tokens_total")
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(request, range(count)))
    until(server.is_empty, 30)
    first, second = (now - then for now, then in zip(server.metric("generated_tokens_total"), before, strict=True))
    assert 1 / 4 < first / second < 4
    assert "Traceback" not in server.log


def start_endless_requests(server):
    connections = [server.send(TEXT, ENDLESS | {"n": 8, "stream": at < 2}) for at in range(4)]
    until(lambda: sum(server.metric("samples_running") + server.metric("samples_waiting")) == 32)
    return connections


def assert_all_fail(connections, status, words):
    for at, connection in enumerate(connections):
        found, body = answer_on(connection)
        assert_error((status, body[-1]) if at < 2 else (found, body), status, words)


def test_sigterm_to_any_rank_ends_all_with_an_error_for_what_outlasts_it(server):
    """The last test on this server."""
    connections = start_endless_requests(server)
    server.ranks[1].terminate()
    assert_all_fail(connections, 503, "shutting down")
    assert server.exit_codes() == [0, 0]
    assert "Traceback" not in server.log


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow_on_cpu)])
def test_a_rank_that_dies_ends_the_server(model, tmp_path, victim):
    with Server(tmp_path, 2, model, *SIZES) as server:
        connections = start_endless_requests(server)
        os.kill(server.ranks[victim].pid, signal.SIGKILL)
        assert_all_fail(connections, 500, "the server ends")
        assert server.exit_codes()[1 - victim] == 1
        until(lambda: not server.is_listening(), 30)


@pytest.mark.slow
def test_a_rank_that_hangs_ends_the_server_after_the_timeout(model, tmp_path):
    with Server(tmp_path, 2, model, *SIZES, "--timeout", 15) as server:
        connections = start_endless_requests(server)
        os.kill(server.ranks[1].pid, signal.SIGSTOP)
        assert_all_fail(connections, 500, "rank 0 failed")
        until(lambda: server.ranks[0].exitcode == 1, 60)


@pytest.mark.slow
def test_an_idle_server_sleeps_past_the_timeout_and_notices_a_death(model, tmp_path):
    def cpu_seconds():
        stats = [Path(f"/proc/{rank.pid}/stat").read_text().split() for rank in server.ranks]
        return sum(int(stat[13]) + int(stat[14]) for stat in stats) / os.sysconf("SC_CLK_TCK")

    with Server(tmp_path, 2, model, *SIZES, "--timeout", 15, "--client-timeout", 2) as server:
        assert server.ask(TEXT, {"prompt": "a"})[0] == 200
        stalled, before = server.send(TEXT, b"{", content_length="100"), cpu_seconds()
        time.sleep(20)
        assert cpu_seconds() - before < 1
        assert_error(answer_on(stalled), 408, "within 2 seconds")
        assert server.ask(TEXT, {"prompt": "a"})[0] == 200
        server.ranks[1].kill()
        assert server.exit_codes()[0] == 1
        assert "error: rank 1 has died" in server.log
