"""What holds for every launch. Tests that compile do so in a new process, where kernels are not interpreted."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import ep_moe
from tests.processes import output_of


@pytest.mark.timeout(300)
def test_the_hopper_kernels_are_imported_on_first_use_even_under_torch_compile():
    # Not `output_of`, whose process is forked from one that has imported much already.
    report = json.loads(subprocess.check_output([sys.executable, "-m", "tests.kernels.common.build_first_use"]))
    assert report["after_import"] == []
    # Triton imports its own Gluon package when it launches any kernel.
    assert "ep_moe.kernels.common.gluon" not in report["after_portable"]
    assert "ep_moe.kernels.common.gluon" in report["after_hopper"]
    hopper_kernels = {"activation_kernel", "linear_kernel", "activation_grad_kernel", "weight_grad_kernel"}
    hopper_kernels |= {"_hopper_decode_kernel", "_hopper_prefill_kernel", "_fp8_kernel"}
    assert hopper_kernels <= set(report["hopper_launches"])
    assert hopper_kernels.isdisjoint(report["portable_launches"])


@pytest.mark.timeout(300)
def test_tritons_default_for_fp_fusion_changes_no_kernel():
    report = json.loads(output_of("tests.kernels.common.build_fp_fusion"))
    assert report["ours"]["0"] == report["ours"]["1"]
    assert all(fused for _, fused in report["ours"]["0"])
    # A launch that leaves it to the default does change, so the comparison can fail.
    assert report["bare"]["0"] != report["bare"]["1"]


def test_no_launch_bypasses_the_backend():
    """Triton's own forms are `kernel[grid](...)` and `kernel.run(..., grid=grid)`."""
    root, found = Path(ep_moe.__file__).parent, set()
    for path in (root / "kernels").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call):
                indexed = isinstance(node.func, ast.Subscript) and "kernel" in ast.unparse(node.func.value)
                if indexed or any(keyword.arg == "grid" for keyword in node.keywords):
                    found.add(path.relative_to(root).as_posix())
    assert found == {"kernels/common/runtime.py", "kernels/common/precompile.py"}  # the backends
