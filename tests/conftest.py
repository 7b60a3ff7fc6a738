"""Tests run on a GPU where there is one. Elsewhere the kernels run in Triton's interpreter."""

import atexit
import contextlib
import functools
import gc
import importlib
import os
from pathlib import Path

import pytest
import torch

from tests.stand_in_hub import StandInHub, connect

HAS_GPU = torch.cuda.is_available()
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report to the Hub
os.environ["EP_MOE_WARM_UP"] = "0"  # or each tiny Engine would compile kernels for steps that it never runs

# Triton reads the variable as each kernel is defined. Later it only selects between kernel and reference.
os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
importlib.import_module("ep_moe")
importlib.import_module("triton.experimental.gluon")  # refuses to load later, unless the variable is as it is now
del os.environ["TRITON_INTERPRET"]
if not HAS_GPU:
    importlib.import_module("tests.interpreter").speed_up()

torch.set_num_threads(1)
if not HAS_GPU and hasattr(os, "SCHED_BATCH"):
    # With more ranks than cores, gloo's thread wakes, preempts the holder of a lock, and spins on it for a time slice.
    # Under this policy, which the ranks inherit, a thread that wakes preempts no other.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
# New processes import this checkout, wherever pytest was started.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_on_cpu") and not HAS_GPU:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the imports made
    atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
    if not HAS_GPU:  # on a card, garbage holds memory that other processes need
        gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _free_gpu_memory():
    """Ranks and commands that later tests start share the card with this process."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a family's tiny checkpoint in tests/models/tiny.py."""
    return functools.partial(importlib.import_module("tests.models.tiny").saved, tmp_path_factory.mktemp("families"))


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A stand-in for the Hugging Face Hub, which this process then uses, with an empty cache."""
    server = StandInHub(tmp_path_factory.mktemp("hub-cache"))
    connect(server.url, server.cache, monkeypatch.setattr)
    yield server
    server.stop()


@pytest.fixture
def device():
    """Where a user would run: kernels on a GPU, or references on the CPU."""
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture
def triton_device(device, monkeypatch):
    """Where the Triton kernels run."""
    if not HAS_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return device


@pytest.fixture(params=["reference", "kernel"])
def any_device(request):
    """Runs the test on the references, and again on the kernels."""
    return torch.device("cpu") if request.param == "reference" else request.getfixturevalue("triton_device")


@pytest.fixture
def poisoned():
    """Fresh buffers hold NaN, or the largest integer, so that reading unwritten memory shows."""

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.dtype in (torch.int32, torch.int64):
                return tensor.fill_(torch.iinfo(tensor.dtype).max)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return allocate_poisoned

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
        patch.setattr(torch, "empty_like", poisoning(torch.empty_like))
        yield
    # Dynamo lists torch's functions once. If it did so meanwhile, a later test could not compile the real ones.
    rules = importlib.import_module("torch._dynamo.trace_rules")
    if torch.empty_like not in rules.get_torch_obj_rule_map():
        rules.clear_lru_cache()
