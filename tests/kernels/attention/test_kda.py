"""The `kda` operator against its recurrence in fp64."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from ep_moe.kernels import kda
from tests.kernels.attention.kda_cases import (
    assert_follows_recurrence,
    kda_case,
    on_reference_and_kernel,
    recurrence,
    tokens_of,
)
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")


def test_packed_sequences_of_odd_widths(any_device, dtype):
    case = kda_case([70 if dtype.itemsize == 2 else 9, 0, 1], any_device, dtype, key_dim=20, value_dim=24)
    before = case["state"].clone()
    assert_follows_recurrence(case, *kda(**case))
    assert torch.equal(case["state"], before)


def test_wide_heads_take_several_tiles(triton_device, half):
    case = kda_case([65], triton_device, half, heads=1, key_dim=128, value_dim=128)
    assert_follows_recurrence(case, *kda(**case))


@pytest.mark.parametrize("lengths", [[1, 1, 1], [0, 3, 0], [0], []])
def test_decodes_and_empty_batches(any_device, lengths):
    case = kda_case(lengths, any_device, heads=1, key_dim=20, value_dim=40)
    out, final = kda(**case)
    assert (out.shape, final.shape) == (case["v"].shape, case["state"].shape)
    assert_follows_recurrence(case, out, final)


@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_the_default_is_one_sequence_from_zeros_and_strides_are_free(any_device, tokens):
    case = kda_case([tokens], any_device, heads=1)
    case["state"].zero_()
    strided = {name: torch.stack([each, each], -1)[..., 0] for name, each in tokens_of(case, 0, tokens).items()}
    assert_follows_recurrence(case, *kda(**strided))


@pytest.mark.parametrize(("decay", "narrow"), [("bound", True), ("spikes", True), ("spikes", False), ("none", True)])
def test_any_strength_of_decay(triton_device, half, narrow, decay):
    case = kda_case([64 if narrow else 34], triton_device, half if narrow else torch.float32, heads=1)
    g = case["g"]
    if decay == "bound":  # exp(-Σg) overflows after 18 tokens
        g.fill_(-5)
    elif decay == "spikes":  # beside one of these, a difference of running sums would lose the slow decays
        g[3, :, ::2], g[20, :, ::3], g[33, :, 1::4], g[5::7, :, 5] = -1e6, -torch.inf, -3e38, -90
    else:  # and keys so alike that every token undoes the one before
        g.zero_()
        case["k"] = F.normalize(case["k"].float() + case["k"][:1].float(), dim=2).to(case["k"].dtype)
        case["beta"].fill_(1)
    assert_follows_recurrence(case, *kda(**case))


def test_a_nan_in_the_decay_is_not_taken_for_a_strong_decay(triton_device, half):
    case = kda_case([5], triton_device, half, heads=1)
    case["g"][2, 0, 3] = torch.nan
    assert kda(**case)[0][2:].isnan().all()


@pytest.mark.parametrize("any_device", on_reference_and_kernel(()), indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_the_state_carries_over_any_split(any_device, dtype):
    case = kda_case([70], any_device, dtype, heads=1)
    state, parts = case["state"], []
    for start, end in pairwise([0, 1, 3, 67, 70]):
        out, state = kda(**tokens_of(case, start, end), state=state)
        parts.append(out)
    assert_follows_recurrence(case, torch.cat(parts), state)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_nothing_leaks_between_packed_sequences(any_device, dtype):
    case = kda_case([3, 0, 65, 1], any_device, dtype, heads=1)
    out, final = kda(**case)
    assert_follows_recurrence(case, out, final)
    assert torch.equal(final[1], case["state"][1])
    for sequence, start, end in [(0, 0, 3), (3, 68, 69)]:
        alone = kda(**tokens_of(case, start, end), state=case["state"][sequence, None])
        assert torch.equal(alone[0], out[start:end])
        assert torch.equal(alone[1][0], final[sequence])
    for tensor in (*tokens_of(case, 0, 3).values(), *tokens_of(case, 68, 69).values(), case["state"][::3]):
        tensor.fill_(torch.nan)
    changed = kda(**case)
    assert changed[0][:3].isnan().all()
    assert torch.equal(changed[0][3:68], out[3:68])
    assert torch.equal(changed[1][1:3], final[1:3])


def test_the_reference_computes_in_fp64_and_ignores_autocast():
    case = kda_case([9, 4], "cpu", torch.float64)
    assert_follows_recurrence(case, *kda(**case))
    case = kda_case([9], "cpu")
    with torch.autocast("cpu"):
        results = kda(**case)
    assert_follows_recurrence(case, *results)


def test_backward_raises():
    case = kda_case([3], "cpu")
    case["v"].requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        kda(**case)[0].sum().backward()


@pytest.mark.slow_on_cpu
def test_the_operator_compiles_into_one_graph():
    case = kda_case([5], "cpu")
    out, _ = torch.compile(kda, fullgraph=True, backend="eager")(**case)
    assert_near(out, recurrence(**tokens_of(case, 0, 5), state=case["state"][0])[0])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q[None], "q has shape"),
        ("k", lambda k: k.half(), "k has dtype"),
        ("v", lambda v: v[1:], "v has shape"),
        ("v", lambda v: v.repeat(1, 1, 17), "the width of v is 272, expected 1 to 256"),
        ("g", lambda g: g[..., 0], "g has shape"),
        ("beta", lambda beta: beta.int(), "beta has dtype"),
        ("state", lambda state: state[1:], r"state has shape \[1, 2, 16, 16\], expected \[2, 2, 16, 16\]"),
        ("state", lambda state: state.bfloat16(), "state has dtype"),
        ("state", lambda state: state.to("meta"), "state has device"),
        ("cu_seqlens", lambda starts: starts.float(), "cu_seqlens has dtype"),
    ],
)
def test_a_bad_argument_is_named(name, spoil, message):
    case = kda_case([3, 4], "cpu")
    with pytest.raises(ValueError, match=message):
        kda(**case | {name: spoil(case[name])})


@pytest.mark.parametrize("starts", [[1, 3, 7], [0, 3, 6], [0, 3, 8], [0, 9, 7], [0, -1, 7], [0, 2**32 + 3, 7]])
def test_boundaries_must_cover_the_tokens_in_order(any_device, starts):
    if any_device.type == "cuda":
        pytest.skip("a device-side assertion would end the process")
    with pytest.raises(ValueError, match="cu_seqlens must rise from 0 to 7"):
        kda(**kda_case([3, 4], "cpu") | {"cu_seqlens": torch.tensor(starts)})


def _build(*options):
    # In a process of its own, where the kernels are not interpreted.
    command = [sys.executable, "-m", "tests.kernels.attention.build_kda", *options]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3]))


@pytest.mark.slow_on_cpu
def test_token_counts_never_recompile():
    variants = _build("--count-only")["variants"]
    # The layer has projections of two widths, and gives the chunks fp16 keys and the scan slots.
    twice = {"_project_kernel", "_chunk_kernel", "_scan_kernel"}
    assert variants == {name: 1 + (name in twice) for name in variants}
    assert len(variants) == 9


@pytest.mark.slow_on_cpu
def test_kernels_build_for_an_h100():
    assert 0 < _build()["most_shared_bytes"] <= 227 * 1024
