"""The kernels under Triton's compiler."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.compile_only import H100_SHARED_BYTES
from tests.kernels.quant.cases import FORMATS

EVERY_TILE = [f"{format}:{tokens}" for format in FORMATS for tokens in (1, 64, 500, "few", "many")]
EVERY_TILE += ["FP8:one"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "cases",
    [["Q4_K:1", "FP8:1000", "Q4_K:few", "NF4:500"], pytest.param(EVERY_TILE, marks=pytest.mark.slow)],
    ids=["each_kernel", "each_tile"],
)
def test_kernels_build_for_an_h100_in_few_variants_whatever_the_token_count(cases):
    # In a process of its own, where the kernels are not interpreted.
    command = [sys.executable, "-m", "tests.kernels.quant.build_quant", *cases]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3]))
    assert report["variants"]["_weight_only_kernel"] <= 2 * 3 * 3  # formats, tiles, and products
    assert (report["variants"]["_fp8_kernel"], report["variants"]["_quantize_kernel"]) == (3, 1)
    assert report["new_in_second_sweep"] == 0
    names = {"_weight_only_kernel", "_fp8_kernel", "few_rows_kernel", "linear_kernel"}
    names |= {"_many_rows_kernel", "_weighted_sum_kernel"} if cases is EVERY_TILE else set()
    assert {kernel["name"] for kernel in report["built"]} == names
    assert all(kernel["mma"] or kernel["name"] == "_weighted_sum_kernel" for kernel in report["built"])
    assert all(kernel["shared_bytes"] <= H100_SHARED_BYTES for kernel in report["built"])
