import pytest
import torch

from ep_moe.kernels import gather, gather_scatter_inds, scatter_add
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")


def test_known_answer(any_device):
    gather_inds, scatter_inds = gather_scatter_inds(torch.tensor([[0, 1], [0, 2], [1, 3]], device=any_device))
    assert (gather_inds.tolist(), scatter_inds.tolist()) == ([0, 1, 0, 2, 1, 2], [[0, 2], [1, 4], [3, 5]])


@pytest.mark.parametrize(("tokens", "largest"), [(0, 4), (11, 3), (11, 2**40)])
def test_each_is_the_others_backward(any_device, tokens, largest):
    torch.manual_seed(0)
    assignments = torch.randint(largest, (tokens, 3), device=any_device)
    x = torch.randn(tokens, 7, device=any_device, requires_grad=True)
    rows = torch.randn(3 * tokens, 7, device=any_device, requires_grad=True)
    source = assignments.flatten().argsort(stable=True) // 3
    gather_inds, scatter_inds = gather_scatter_inds(assignments)
    assert gather_inds.tolist() == source.tolist()
    assert scatter_inds.tolist() == [(source == token).nonzero().flatten().tolist() for token in range(tokens)]

    gathered, summed = gather(x, assignments), scatter_add(rows, assignments)
    assert torch.equal(gathered, x[source])
    assert_near(summed, torch.zeros_like(x).double().index_add(0, source, rows.double()))
    assert torch.equal(torch.autograd.grad(gathered, x, rows)[0], summed)
    assert torch.equal(torch.autograd.grad(summed, rows, x)[0], gathered)


def test_a_round_trip_multiplies_by_the_number_of_assignments(any_device, dtype):
    x, assignments = (
        torch.randn(3, 7).to(any_device, dtype),
        torch.tensor([[0, 0], [5, 2], [2, 0]]).int().to(any_device),
    )
    assert torch.equal(scatter_add(gather(x, assignments), assignments), 2 * x)


def test_bad_shapes_are_named():
    assignments = torch.zeros(3, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match="expert_assignments has shape"):
        gather(torch.zeros(4, 5), assignments)
    with pytest.raises(ValueError, match=r"x has shape \[3, 5\], expected \[6, width\]"):
        scatter_add(torch.zeros(3, 5), assignments)


def test_negative_assignments_are_refused():
    with pytest.raises(ValueError, match="must not be negative"):
        gather_scatter_inds(torch.tensor([[0, -1]]))
