"""The operators under torch.compile, and the kernels under Triton's compiler."""

import json

import pytest
import torch

from ep_moe import kernels
from tests.kernels.cases import experts_case
from tests.oracles import assert_all_near, with_gradients
from tests.processes import output_of


def _by_hand(x, gate_up_proj, down_proj, ids, weights):
    scores, chosen, _ = kernels.fused_topk(x, x[:, :3], 2, True)
    rows, _, offsets, inverse, _ = kernels.moe_permute(x, None, chosen, 3)
    rows = kernels.grouped_gemm(kernels.grouped_gemm(rows, gate_up_proj, offsets)[:, :24].sin(), down_proj, offsets)
    out = torch.zeros_like(x)
    kernels.moe_unpermute(out, rows, scores * weights, inverse, offsets)
    return kernels.scatter_add(kernels.gather(out, ids), ids)


@pytest.mark.parametrize("operators", [kernels.fused_experts, _by_hand], ids=["fused", "by_hand"])
def test_operators_compile_into_one_graph(device, operators):
    torch.compiler.reset()
    case = experts_case(19, 40, 24, 3, 2, device)
    compiled = torch.compile(operators, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    expected = with_gradients(operators(**case), case)
    assert_all_near(with_gradients(compiled(**case), case), expected, torch.float32)
    with torch.no_grad():
        assert_all_near({"out": compiled(**case)}, expected, torch.float32)


@pytest.mark.timeout(600)
def test_kernels_build_for_an_h100_in_few_variants_whatever_the_token_count():
    report = json.loads(output_of("tests.kernels.build_experts"))
    assert len(report["variants"]) == 14
    assert max(report["variants"].values()) <= 10, report["variants"]
    assert report["new_in_second_sweep"] == 0
    assert report["most_shared_bytes"] <= 227 * 1024
    assert not report["serialized"]
