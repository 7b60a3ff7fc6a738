import pytest
import torch

from ep_moe import Router
from tests.oracles import assert_all_near, assert_near, in_fp64, route, with_gradients


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize": False, "scale": 2.5},
        {"score": "sigmoid", "selection_bias": True, "scale": 2.5},
        {"score": "sigmoid", "selection_bias": True, "num_groups": 6, "top_groups": 2},
        {"num_groups": 3, "top_groups": 1, "normalize": False},
        {"num_groups": 18, "top_groups": 5},
    ],
    ids=str,
)
def test_choices_and_gradients(any_device, options):
    torch.manual_seed(0)
    router = Router(24, 18, 5, device=any_device, **options)
    if router.bias is not None:
        router.bias.normal_(-1, 0.2)  # negative merits must still beat the groups that are left out
    case = {"x": torch.randn(37, 24).to(any_device).requires_grad_(), "weight": router.weight}
    ids, weights, logits = router(case["x"])
    exact = in_fp64(case)
    exact_logits = exact["x"] @ exact["weight"].T
    options = {name: value for name, value in options.items() if name != "selection_bias"}
    expected_ids, expected = route(exact_logits, 5, bias=router.bias, **options)
    assert torch.equal(ids, expected_ids)
    assert_near(logits, exact_logits)
    assert_all_near(with_gradients(weights, case), with_gradients(expected, exact), torch.float32)


def test_one_voter_for_each_group_routes_as_deepseek_v2(any_device):
    from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Config, DeepseekV2TopkRouter

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "n_routed_experts": 18, "num_experts_per_tok": 5, "n_group": 6, "topk_group": 2}
    stock = DeepseekV2TopkRouter(
        DeepseekV2Config(topk_method="group_limited_greedy", routed_scaling_factor=16.0, **sizes)
    )
    torch.nn.init.normal_(stock.weight, std=0.2)
    x = torch.randn(37, 32)
    _, weights, ids = stock(x)
    weights, order = weights.sort(descending=True)

    def routing(group_voters):
        router = Router(32, 18, 5, normalize=False, scale=16, num_groups=6, top_groups=2, group_voters=group_voters)
        router.load_state_dict(stock.state_dict())
        return router.to(any_device)(x.to(any_device))

    assert torch.equal(routing(1).ids.cpu(), ids.gather(1, order))
    assert_near(routing(1).weights.cpu(), weights.double())
    assert not torch.equal(routing(2).ids, routing(1).ids)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_logits_are_never_rounded_to_16_bits(device, weight_dtype):
    torch.manual_seed(0)
    router = Router(24, 18, 5, device=device, dtype=weight_dtype)
    x = torch.randn(2, 7, 24, device=device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        routing = router(x)
    assert routing.ids.shape == routing.weights.shape == (2, 7, 5)
    assert routing.logits.dtype == routing.weights.dtype == torch.float32
    assert_near(routing.logits, x.double() @ router.weight.double().T)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_grouped_choices_are_distinct_for_any_input(any_device, score):
    router = Router(1, 12, 4, score=score, num_groups=3, top_groups=2, selection_bias=True, device=any_device)
    ids = router(torch.tensor([[torch.nan], [torch.inf], [-torch.inf], [0.0]], device=any_device)).ids
    assert all(len(set(row) & set(range(12))) == 4 for row in ids.tolist())


def test_the_bias_is_a_buffer_that_stays_fp32(device):
    router = Router(4, 3, 1, selection_bias=True)
    router.bias.fill_(1.0001)
    router.to(device, torch.bfloat16)
    assert router.weight.dtype == torch.bfloat16
    assert torch.equal(router.state_dict()["bias"], torch.full((3,), 1.0001, device=device))
    assert [name for name, _ in router.named_parameters()] == ["weight"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 9}, r"top_k is 9, expected 1 to 8 \(num_experts\)"),
        ({"top_k": 0}, "top_k is 0"),
        ({"score": "relu"}, "score is 'relu'"),
        ({"num_groups": 3}, "num_groups is 3, expected a divisor"),
        ({"num_groups": 2, "top_groups": 3}, "top_groups is 3"),
        ({"num_groups": 8}, r"top_k is 2, expected 1 to 1 \(the experts in top_groups\)"),
        ({"group_voters": 3}, "group_voters is 3, expected 1 to 2"),
        ({"scale": torch.nan}, "scale is nan"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Router(**{"hidden_size": 4, "num_experts": 8, "top_k": 2} | options)


def test_the_bias_stays_fp32_when_a_checkpoint_is_assigned():
    router = Router(8, 4, 2, selection_bias=True)
    router.load_state_dict({"weight": torch.ones(4, 8).bfloat16(), "bias": torch.ones(4).bfloat16()}, assign=True)
    assert (router.bias.dtype, router.bias.tolist()) == (torch.float32, [1] * 4)
