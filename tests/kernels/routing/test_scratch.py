"""Preallocated scratch and workspace lanes."""

import pytest
import torch

from ep_moe.kernels import (
    MoEPermuteScratch,
    WorkspaceManager,
    current_workspace_manager,
    get_moe_permute_scratch,
    init_workspace_manager,
    moe_permute,
    moe_prepare_scatter,
    moe_unpermute,
    reset_workspace_manager,
    use_workspace_lane,
)

SIZES = {"max_num_tokens": 8, "topk": 2, "num_experts": 4, "num_local_experts": 4, "device": "cpu"}


def test_results_equal_those_without_scratch_as_batches_shrink(any_device):
    torch.manual_seed(0)
    scratch = MoEPermuteScratch(70, 61, 4, 2, any_device, 5, torch.float32)
    assert scratch.token_expert_indices.tolist() == list(range(70 * 61))
    expert_map = torch.tensor([-1, 1, -1, 0], dtype=torch.int32, device=any_device)
    for tokens in (70, 68, 2, 0):
        x, ids = torch.randn(tokens, 5, device=any_device), torch.randint(-1, 5, (tokens, 61), device=any_device)
        expected_rows, _, *expected = moe_permute(x, None, ids, 4, 2, expert_map)
        rows, _, *indices = moe_permute(x, None, ids, 4, 2, expert_map, scratch=scratch)
        assert all(map(torch.equal, indices, expected))
        assert torch.equal(rows[: expected[0][-1]], expected_rows[: expected[0][-1]])
        buffers = (scratch.permuted_hidden_states, scratch.expert_first_token_offset, scratch.inv_permuted_idx)
        for result, buffer in zip((rows, *indices), (*buffers, scratch.permuted_idx), strict=True):
            assert result.untyped_storage().data_ptr() == buffer.data_ptr()

        scratch.expert_first_token_offset.fill_(-7)
        offsets, positions = moe_prepare_scatter(ids, expert_map, scratch)
        assert torch.equal(offsets, expected[0])
        assert torch.equal(positions, expected[1].view(tokens, 61))
    assert offsets.tolist() == [0, 0, 0]


def test_rows_go_to_the_callers_buffer_first():
    x, ids, mine = torch.ones(3, 5), torch.zeros(3, 2, dtype=torch.int32), torch.zeros(6, 5)
    scratch = MoEPermuteScratch(**SIZES, hidden_size=5, hidden_dtype=torch.float32)
    assert moe_permute(x, None, ids, 4, permuted_hidden_states=mine, scratch=scratch)[0] is mine
    assert torch.equal(moe_permute(x, None, ids, 4, scratch=MoEPermuteScratch(**SIZES))[0], mine)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_num_tokens": 2}, "the number of tokens is 3, expected 0 to 2"),
        ({"topk": 3}, "topk 2, but the scratch was made for 3"),
        ({"num_experts": 5}, "num_experts 4"),
        ({"num_local_experts": 2}, "num_local_experts 4"),
        ({"hidden_size": 6}, "hidden_size 5"),
        ({"hidden_dtype": torch.float16}, "hidden_dtype torch.float32"),
        ({"device": "meta"}, "device cpu"),
        ({"hidden_dtype": None}, "both or neither"),
    ],
)
def test_a_mismatch_is_named(change, message):
    sizes = SIZES | {"hidden_size": 5, "hidden_dtype": torch.float32} | change
    with pytest.raises(ValueError, match=message):
        moe_permute(torch.ones(3, 5), None, torch.zeros(3, 2).int(), 4, scratch=MoEPermuteScratch(**sizes))


def test_a_manager_keeps_one_scratch_for_each_slot():
    assert get_moe_permute_scratch(**SIZES) is not get_moe_permute_scratch(**SIZES)
    with WorkspaceManager("cpu", num_ubatches=2, num_lanes=2) as manager:
        assert current_workspace_manager() is manager
        first = get_moe_permute_scratch(**SIZES)
        held = [get_moe_permute_scratch(**SIZES | {"topk": 1})]
        for lane, ubatch in [(0, 0), (1, 0), (0, 1), (1, 1)]:
            with use_workspace_lane(lane, ubatch=ubatch):
                held.append(get_moe_permute_scratch(**SIZES))
        assert held[1] is first is get_moe_permute_scratch(**SIZES)
        assert len({scratch.permuted_idx.data_ptr() for scratch in held}) == 5
        with use_workspace_lane(2), pytest.raises(ValueError, match="lane is 2, expected 0 to 1"):
            get_moe_permute_scratch(**SIZES)
    assert current_workspace_manager() is None


def test_a_locked_manager_allocates_nothing():
    manager = init_workspace_manager("cpu", num_lanes=2)
    try:
        scratch = get_moe_permute_scratch(**SIZES)
        manager.lock()
        assert get_moe_permute_scratch(**SIZES) is scratch
        with use_workspace_lane(1), pytest.raises(RuntimeError, match="locked"):
            get_moe_permute_scratch(**SIZES)
    finally:
        reset_workspace_manager()


def test_backward_refuses_rows_that_a_later_call_overwrote(any_device):
    scratch = MoEPermuteScratch(3, 2, 4, 4, any_device, 5, torch.float32)
    x, ids = torch.ones(3, 5, device=any_device), torch.zeros(3, 2, dtype=torch.int32, device=any_device)
    scale = torch.ones(5, device=any_device, requires_grad=True)
    rows, _, offsets, positions, _ = moe_permute(x, None, ids, 4, scratch=scratch)
    from_rows, from_x = (rows * scale).sum(), (x * scale).sum()
    moe_permute(2 * x, None, ids, 4, scratch=scratch)
    moe_unpermute(x, rows, ids.float(), positions, offsets)
    for loss in (from_rows, from_x):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
