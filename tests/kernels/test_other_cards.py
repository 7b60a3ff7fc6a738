"""On cards that the tests cannot run on, kernels compile and fit the shared memory, or are refused by name."""

import json
import runpy
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from benchmarks.compile_only import CARDS, compile_only
from ep_moe.attention import LatentCache
from ep_moe.kernels import mla_decode
from ep_moe.kernels.common import runtime
from tests.processes import run_processes


def _build(*arguments):
    sys.argv[1:] = arguments
    runpy.run_module("tests.kernels.build_other_cards", run_name="__main__")


def _assert_fit(card, dtype, *operators):
    (result,) = run_processes([partial(_build, card, dtype, *operators)], as_ranks=False, timeout=1800)
    assert result.returncode == 0, result.stderr
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert reports
    for report in reports:
        if (card, report["operator"]) == ("A100", "mla-decode-fp8"):
            assert report["error"].startswith("ValueError: an FP8 cache needs")
        else:
            assert report["error"] is None, report
            assert max(report["shared_bytes"].values()) <= CARDS[card].gpu.shared_kib * 1024, report


def test_decode_fits_an_mi300():
    _assert_fit("MI300", "bfloat16", "experts-8", "mla-decode")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("card", "dtype"),
    # fp32 takes the same tiles on every card, so the two with the least shared memory stand for the rest.
    [*((card, "bfloat16") for card in ("A100", "L40S", "B200", "MI300")), ("L40S", "float32"), ("MI300", "float32")],
)
def test_every_operator_fits(card, dtype):
    _assert_fit(card, dtype)


def test_an_a100_refuses_an_fp8_cache():
    q, cache = torch.zeros(1, 2, 16), LatentCache(1, 16, 16, 0, fp8=True)
    table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    with compile_only("A100"):
        LatentCache(1, 16, 16, 0)
        with pytest.raises(ValueError, match=r"an FP8 cache needs compute capability 8\.9"):
            LatentCache(1, 16, 16, 0, fp8=True)
        with pytest.raises(ValueError, match=r"an FP8 cache needs compute capability 8\.9"):
            mla_decode(q, None, cache.latent, None, table, lengths, 0.1, latent_scales=cache.scales)


@pytest.mark.parametrize(
    ("card", "hip", "major", "minor", "shared_bytes"),
    [
        ("A100", None, 8, 0, 166912),
        ("L40S", None, 8, 9, 101376),
        ("H100", None, 9, 0, 232448),
        ("B200", None, 10, 0, 232448),
        ("MI300", "7", 9, 4, 0),
    ],
)
def test_a_card_is_known_by_its_properties(monkeypatch, card, hip, major, minor, shared_bytes):
    expected = CARDS[card].gpu
    properties = SimpleNamespace(
        major=major,
        minor=minor,
        multi_processor_count=expected.multiprocessors,
        shared_memory_per_block_optin=shared_bytes,
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert runtime.Backend.gpu_of.__wrapped__(torch.device("cuda", 0)) == expected


def test_a_kernel_that_does_not_fit_names_the_card(monkeypatch):
    kernel = mock.MagicMock(__name__="_wide_kernel")
    kernel.run.side_effect = triton.OutOfResources(81920, 65536, "shared memory")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "MI300X")
    with pytest.raises(ValueError, match=r"too large for the MI300X: _wide_kernel needs 81920 .* at most 65536"):
        runtime.launch(kernel, 1, torch.zeros(1))
