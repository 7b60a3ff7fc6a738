"""Quantised experts split over the ranks, against one per-expert loop."""

import torch.distributed as dist

from ep_moe.moe.quantized import QuantizedExperts
from ep_moe.parallel import Dispatcher
from tests.kernels.quant.cases import experts_case
from tests.oracles import assert_near, experts_loop


def _check(device):
    for placement in ([[2, 0], [1]], [[], [0, 1, 2]]):
        case, exact = experts_case(("Q8_0", "FP8"), 5 + 4 * dist.get_rank(), 32, 24, 3, 2, device)
        dispatcher = Dispatcher(3, placement=placement)
        held = (case.pop(name).select_experts(dispatcher.local_experts) for name in ("gate_up_proj", "down_proj"))
        experts = QuantizedExperts(*held, dispatcher=dispatcher)
        assert experts.num_experts == 3
        assert_near(experts(**case), experts_loop(**exact))


def test_each_rank_holds_only_its_own_experts(run_ranks):
    run_ranks(2, _check)
