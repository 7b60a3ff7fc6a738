"""How `ep-moe bench` finds, checks and reports peers. Small modules stand in for the libraries."""

import json
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from ep_moe.bench import measure, peers
from tests.cli.bench.test_experts import run  # noqa: F401

SHAPE = ["--shape", "64,32,4,2"]


@pytest.fixture
def install(monkeypatch):
    """No peer is installed but those given, as `install("package.module", name=value)`."""
    for peer in peers.PEERS.values():
        if peer.package != "torch":
            monkeypatch.setitem(sys.modules, peer.package, None)

    def install(path, **contents):
        for depth in range(1, path.count(".") + 2):
            name = ".".join(path.split(".")[:depth])
            if sys.modules.get(name) is None:
                monkeypatch.setitem(sys.modules, name, ModuleType(name))
                sys.modules[name].__spec__ = ModuleSpec(name, None)
        vars(sys.modules[path]).update(contents)

    yield install
    for name in peers.PEERS:
        sys.modules.pop(f"{peers.__name__}._{name}", None)


def dense_experts(x, gate, up, down, ids, weights):
    """Every expert on every token."""
    outputs = (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT
    return torch.einsum(
        "eth,te->th", outputs, x.new_zeros(len(x), len(down)).scatter(1, ids.long(), weights.to(x.dtype))
    )


def like_vllm(x, gate_up, down, weights, ids):
    return dense_experts(x, *gate_up.chunk(2, 1), down, ids, weights)


def peers_in(path):
    return [result["peers"] for result in json.loads(path.read_text())["results"]]


def test_installed_peers_are_timed_on_their_jobs_and_the_absent_are_named(run, install, tmp_path):  # noqa: F811
    install("vllm.model_executor.layers.fused_moe", fused_experts=like_vllm)
    workloads = ["--workload", "train-8", "--workload", "forward-3"]
    result = run("experts", *SHAPE, *workloads, "--peer", "all", "--json", tmp_path / "out.json")
    assert "not installed: sonicmoe, liger, triton_kernels\n" in result.stdout
    train, decode = peers_in(tmp_path / "out.json")
    assert (train, list(decode)) == ({}, ["vllm"])
    assert [line.split()[-1] for line in result.stdout.splitlines()[-3:]] == ["vllm", "-", f"{decode['vllm']:.1f}"]


def test_a_peer_with_interleaved_weights_has_its_gradients_checked(run, install, monkeypatch, tmp_path):  # noqa: F811
    def like_sonicmoe(x, weights, tokens, ids, gate_up, _, down, *rest, **options):
        gate_up, down = gate_up.permute(2, 0, 1), down.permute(2, 0, 1)
        ids, weights = ids.view(len(x), -1), weights.view(len(x), -1)
        return dense_experts(x, gate_up[:, ::2], gate_up[:, 1::2], spoil(down), ids, weights), None

    install("sonicmoe", moe_general_routing_inputs=like_sonicmoe)
    install("sonicmoe.enums", ActivationType=type("ActivationType", (), {"SWIGLU": None}))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: type("Stream", (), {"cuda_stream": 0}))
    outcomes = []
    for spoil in (lambda down: down, lambda down: 2 * down - down.detach()):  # noqa: B007
        run("experts", *SHAPE, "--workload", "train-8", "--peer", "sonicmoe", "--json", tmp_path / "out.json")
        outcomes.append(peers_in(tmp_path / "out.json")[0]["sonicmoe"])
    assert outcomes[0] > 0
    assert outcomes[1].startswith("WrongResultError")


@pytest.mark.parametrize(
    ("contents", "reason"), [({}, "ImportError"), ({"fused_experts": lambda x, *rest: x + 1}, "WrongResultError")]
)
def test_a_broken_or_wrong_peer_is_named_and_ours_is_still_timed(run, install, tmp_path, contents, reason):  # noqa: F811
    install("vllm.model_executor.layers.fused_moe", **contents)
    result = run("experts", *SHAPE, "--workload", "forward-3", "--peer", "vllm", "--json", tmp_path / "out.json")
    assert result.exit_code == 0
    assert result.stdout.split()[-1] == "failed"
    assert f"vllm was not timed: {reason}" in result.stderr
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["us"] > 0


@pytest.mark.parametrize(
    ("command", "name", "message"),
    [
        ("experts", "vllm", "vllm is not installed"),
        ("mla", "vllm", "expected flashinfer, flashmla, cudnn or all"),
        ("sparse", "x", "expected flashmla or all"),
        ("kda", "x", "expected fla or all"),
        ("sampling", "x", "expected flashinfer or all"),
    ],
)
def test_a_peer_that_cannot_be_timed_is_refused(run, install, command, name, message):  # noqa: F811
    result = run(command, "--peer", name)
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.replace("│", " ").split())


def test_a_peer_that_fails_while_it_is_timed_does_not_lose_the_others(monkeypatch):
    monkeypatch.setattr(measure, "microseconds", lambda call: call())
    theirs = {"tires": iter([20]).__next__, "lasts": lambda: 30, "absent": "a reason"}
    assert peers.time_beside([lambda: 10], theirs) == (
        [10],
        {"tires": "StopIteration: ", "lasts": 30, "absent": "a reason"},
    )


def test_turns_cancel_a_card_that_slows_steadily(monkeypatch):
    heat = iter(range(100))
    monkeypatch.setattr(measure, "microseconds", lambda call: call() + next(heat))
    assert measure.in_turns([lambda: 10, lambda: 20, lambda: 30]) == [13.5, 23.5, 33.5]


def test_a_sustained_time_does_not_depend_on_where_in_the_clocks_swing_it_starts(monkeypatch):
    now = 0.0

    def call():  # 100 a second, in 8 ms each and then in 20 ms each
        nonlocal now
        now += 0.008 if now % 1 < 2 / 3 else 0.02

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = list

        def record(self):
            self.at = now

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: now))
    cuda = SimpleNamespace(Event=Event, synchronize=list)
    monkeypatch.setattr(measure, "torch", SimpleNamespace(cuda=cuda, empty=lambda *_, **__: torch.empty(1), uint8=None))
    for start in (0.0, 0.3, 0.7):
        now = start
        assert measure.sustained_microseconds(call) == pytest.approx(10_000, rel=0.02)


@pytest.mark.gpu
def test_a_graph_keeps_the_inputs_that_only_its_call_holds():
    replay = measure.graphed(torch.ones(2**24, device="cuda").neg)
    overwriting = torch.zeros(2**24, device="cuda")
    assert torch.equal(replay(), overwriting - 1)
