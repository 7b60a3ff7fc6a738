"""KDA where only a GPU can show it: bf16 at the models' width, graphs, host syncs and very large launches."""

from functools import partial

import pytest
import torch

from ep_moe.kernels import kda
from tests.attention.kda_layers import Server, definition, prompts, small_kda
from tests.kernels.attention.kda_cases import assert_follows_recurrence, kda_case, recurrence, tokens_of
from tests.kernels.test_gpu import BF16, capture, no_host_sync
from tests.oracles import assert_near
from tests.processes import run_processes

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.bfloat16, 128), (torch.bfloat16, 256), (torch.bfloat16, 64), (torch.float32, 128)]
)
def test_long_sequences_are_right_and_repeat_bit_for_bit(dtype, width):
    case = kda_case([700, 1, 0, 64, 129], "cuda", dtype, heads=4, key_dim=width, value_dim=width)
    with no_host_sync():
        results = kda(**case)
    assert_follows_recurrence(case, *results)
    assert all(map(torch.equal, results, kda(**case)))


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    ("dtype", "lower_bound"), [(torch.bfloat16, -5.0), (torch.bfloat16, None), (torch.float32, None)]
)
def test_a_captured_step_follows_new_batches_and_nothing_waits(dtype, lower_bound):
    layer = small_kda("cuda", dtype, heads=4, width=128, hidden=600, lower_bound=lower_bound)
    server = Server(layer, prompts([400, 80, 9], "cuda", dtype, hidden=600), slots=[4, 0, 2])
    x, slots = torch.zeros(4, 600, device="cuda", dtype=dtype), torch.full((4,), -1, device="cuda", dtype=torch.int32)
    static = server.builder.build_static([], [], [], batch_size=4)
    graph, out = capture(lambda: layer.step(x, server.state, static, slots))
    for counts in ({0: 257}, {1: 1, 0: 130}, {0: 1, 1: 66}):
        arguments = server.batch(counts)
        with no_host_sync():
            result = layer.step(*arguments)
        server.record(counts, result)
    for requests in ([0, 1], [2, 1, 0], [2], [1, 2, 0]):
        counts = dict.fromkeys(requests, 1)
        new_x, _, _, new_slots = server.batch(counts, rows=4, static=True)
        x.copy_(new_x), slots.copy_(new_slots)
        graph.replay()
        server.record(counts, out)
    server.assert_follows_definition()


def test_a_captured_operator_follows_new_boundaries():
    case = kda_case([100, 30, 70], **BF16, heads=4, key_dim=128, value_dim=128)
    graph, results = capture(lambda: kda(**case))
    for name, tensor in kda_case([1, 199, 0], **BF16, heads=4, key_dim=128, value_dim=128, seed=1).items():
        case[name].copy_(tensor)
    graph.replay()
    assert_follows_recurrence(case, *results)


def _decode_with(starts):
    kda(**kda_case([1, 1, 1], "cuda") | {"cu_seqlens": torch.tensor(starts, dtype=torch.int32, device="cuda")})
    torch.cuda.synchronize()


@pytest.mark.parametrize("starts", [[1, 1, 2, 3], [0, 1, 2, 2], [0, 2, 1, 3]])
def test_a_decode_with_bad_boundaries_ends_with_their_name(starts):
    (result,) = run_processes([partial(_decode_with, starts)], as_ranks=False)
    assert result.returncode
    assert "cu_seqlens must rise from 0" in result.stderr + result.stdout


@pytest.mark.parametrize("length", [1, 2])
def test_more_programs_than_a_second_grid_axis_holds(length):
    case = kda_case([length] * 2049, **BF16, heads=32)
    out, final = kda(**case)
    by_step = {name: each.unflatten(0, (-1, length)).transpose(0, 1) for name, each in tokens_of(case, 0, None).items()}
    expected = recurrence(**by_step, state=case["state"])
    assert_near(out, expected[0].transpose(0, 1).flatten(0, 1))
    assert_near(final, expected[1], torch.bfloat16)


@pytest.mark.parametrize("tokens", [64, 65])
def test_whole_sequences_on_both_sides_of_the_joint_projection(tokens):
    layer = small_kda(**BF16, heads=4, width=128, hidden=600)
    (x,) = prompts([tokens], **BF16, hidden=600)
    assert_near(layer(x[None])[0], definition(layer, x)[0])


def test_slots_past_offset_2_to_the_31():
    layer = small_kda(**BF16, heads=4, width=128, hidden=600)
    server = Server(layer, prompts([70], **BF16, hidden=600), slots=[2**15 + 1])
    server.step({0: 69})
    server.step({0: 1})
    server.assert_follows_definition()


def test_tokens_past_offset_2_to_the_31():
    case, tokens = kda_case([70], **BF16, heads=4, key_dim=128, value_dim=128), 2**22 + 200
    inputs = {name: each.new_zeros(tokens, *each.shape[1:]) for name, each in tokens_of(case, 0, 70).items()}
    for name, tensor in inputs.items():
        tensor[-70:] = case[name]
    starts = torch.tensor([*range(0, tokens - 70, 2**16), tokens - 70, tokens], device="cuda")
    out, final = kda(**inputs, state=case["state"].expand(len(starts) - 1, -1, -1, -1), cu_seqlens=starts)
    assert_follows_recurrence(case, out[-70:], final[-1:])
