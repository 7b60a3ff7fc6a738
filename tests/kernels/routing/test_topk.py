import pytest
import torch

from ep_moe.kernels import fused_topk
from tests.oracles import assert_all_near, assert_near, in_fp64, route, with_gradients

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("experts", "top_k", "normalize"), [(1, 1, False), (12, 7, True), (288, 8, False)])
def test_choices_weights_and_gradients(any_device, score, experts, top_k, normalize):
    torch.manual_seed(0)
    case = {"logits": torch.randn(13, experts).to(any_device).requires_grad_()}
    weights, ids, indices = fused_topk(case["logits"], case["logits"], top_k, normalize, scoring_func=score)
    exact = in_fp64(case)
    expected_ids, expected = route(exact["logits"], top_k, score, normalize)
    assert ids.tolist() == expected_ids.tolist()
    assert indices.tolist() == [[slot * 13 + token for slot in range(top_k)] for token in range(13)]
    assert (weights.dtype, ids.dtype, indices.dtype) == (torch.float32, torch.int32, torch.int32)
    assert_all_near(with_gradients(weights, case), with_gradients(expected, exact), torch.float32)


def test_ties_go_to_the_lower_id(any_device, dtype):
    logits = torch.tensor([[1, 3, 1, 3, 0], [2, 2, 2, 2, 2]], dtype=dtype, device=any_device)
    weights, ids, _ = fused_topk(logits, logits, 3, False, torch.int64)
    assert (ids.tolist(), ids.dtype) == ([[1, 3, 0], [0, 1, 2]], torch.int64)
    assert_near(weights, logits.double().softmax(1).gather(1, ids), torch.float32)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_that_are_not_finite_still_get_distinct_ids(any_device, score):
    torch.manual_seed(0)
    logits = torch.randn(6, 8, device=any_device)
    logits[0], logits[1], logits[2, 5], logits[3], logits[4, 2] = torch.nan, -torch.inf, torch.inf, 1.0, torch.nan
    weights, ids, _ = fused_topk(logits, logits, 4, True, scoring_func=score)
    assert all(len(set(row) & set(range(8))) == 4 for row in ids.tolist())
    assert weights[4].isnan().any()
    alone = fused_topk(logits[5:], logits[5:], 4, True, scoring_func=score)
    assert torch.equal(weights[5:], alone[0])
    assert torch.equal(ids[5:], alone[1])


def test_no_tokens(any_device):
    logits = torch.zeros(0, 8, device=any_device)
    assert [part.shape for part in fused_topk(logits, logits, 2, True)] == [(0, 2)] * 3


def test_bad_input_is_named():
    logits = torch.zeros(3, 4)
    with pytest.raises(ValueError, match=r"topk is 5, expected 1 to 4 \(the number of experts\)"):
        fused_topk(logits, logits, 5, True)
    with pytest.raises(ValueError, match="scoring_func is 'tanh'"):
        fused_topk(logits, logits, 2, True, scoring_func="tanh")
    with pytest.raises(ValueError, match="gating_output has shape"):
        fused_topk(logits[:2], logits, 2, True)
