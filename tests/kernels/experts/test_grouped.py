import itertools

import pytest
import torch

from ep_moe.kernels import grouped_gemm
from tests.oracles import assert_all_near, in_fp64, with_gradients

pytestmark = pytest.mark.usefixtures("poisoned")


def operands(rows, n, k, offsets, device, dtype):
    torch.manual_seed(0)
    shapes = {"x": (rows, k), "weight": (len(offsets) - 1, n, k), "bias": (len(offsets) - 1, n)}
    case = {name: torch.randn(shape).to(device, dtype).requires_grad_() for name, shape in shapes.items()}
    return case | {"offsets": torch.tensor(offsets, device=device)}


def loop(x, weight, offsets, bias):
    ends = offsets.tolist()
    groups = [x[a:b] @ weight[e].T + bias[e] for e, (a, b) in enumerate(itertools.pairwise(ends))]
    return torch.nn.functional.pad(torch.cat(groups), (0, 0, ends[0], len(x) - ends[-1]))


def check(case):
    exact = in_fp64(case)
    expected = with_gradients(loop(**exact), exact)
    assert_all_near(with_gradients(grouped_gemm(**case), case), expected, case["x"].dtype)


@pytest.mark.parametrize("offsets", [[0, 5, 5, 16], [3, 4, 20, 32], [0, 0, 0, 0]], ids=str)
def test_rows_that_no_expert_owns_are_never_read(any_device, dtype, offsets):
    case = operands(32, 33, 17, offsets, any_device, dtype)
    with torch.no_grad():
        case["x"][: offsets[0]] = case["x"][offsets[-1] :] = torch.nan
    for _ in range(2):
        check(case)


def test_nan_in_the_gradient_of_such_rows_is_never_read(any_device):
    case = operands(32, 33, 17, [0, 5, 5, 16], any_device, torch.float32)
    d_out = torch.ones(32, 33, device=any_device)
    d_out[16:] = torch.nan
    grouped_gemm(**case).backward(d_out)
    assert all(case[name].grad.isfinite().all() for name in ("x", "weight", "bias"))


@pytest.mark.parametrize("transposed", [False, True])
def test_large_tiles(triton_device, gpu_path, half, transposed):
    case = operands(600, 264, 136, [0, 129, 129, 130, 530], triton_device, half)
    with torch.no_grad():
        case["x"][530:] = torch.nan
    if transposed:
        case["weight"] = case["weight"].detach().mT.contiguous().mT.requires_grad_()
    check(case)


def test_no_rows(any_device):
    check(operands(0, 33, 17, [0, 0, 0], any_device, torch.float32))


def test_int32_offsets(any_device):
    case = operands(32, 33, 17, [0, 5, 5, 32], any_device, torch.float32)
    check(case | {"offsets": case["offsets"].int()})


@pytest.mark.parametrize("offsets", [[0, 9, 5], [0, 5, 33], [-1, 5, 9]], ids=str)
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(ValueError, match="offsets must"):
        grouped_gemm(**operands(32, 4, 4, offsets, "cpu", torch.float32))


def test_bad_shapes_are_named():
    case = operands(32, 5, 4, [0, 5, 9], "cpu", torch.float32)
    with pytest.raises(ValueError, match=r"offsets has shape \[2\], expected \[3\]"):
        grouped_gemm(**case | {"offsets": case["offsets"][1:]})
    with pytest.raises(ValueError, match=r"weight has shape \[2, 4, 5\], expected \[experts, N, 4\]"):
        grouped_gemm(**case | {"weight": case["weight"].mT})
