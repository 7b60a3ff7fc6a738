"""The KDA layer against known answers, its definition in fp64, and transformers."""

import pytest
import torch
from torch import nn

from ep_moe.attention import KDA, KDAState, MetadataBuilder
from tests.attention.kda_layers import HIDDEN, Server, definition, prompts, small_kda
from tests.kernels.attention.kda_cases import on_reference_and_kernel
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")


def _serving(device, **projected):
    """Two heads of 128 whose projections give the rows of `projected`, and whose other weights do nothing."""
    layer = small_kda(device, heads=2, width=128, hidden=256)
    for name, parameter in layer.named_parameters():
        parameter.zero_()
        if name.endswith("_a_proj.weight"):
            parameter.copy_(torch.eye(128, 256))
        elif (rows := projected.get(name.removeprefix("forget_gate.")[0])) is not None and "_proj" in name:
            parameter[:, : len(rows)] = rows.T
    layer.conv1d.weight[..., 3], layer.o_norm.weight[:], layer.o_proj.weight[:] = 1, 1, torch.eye(256)
    return lambda: Server(layer, [torch.eye(len(projected["q"]), 256, device=device)])


def test_the_known_answer_for_ones(any_device):
    server = _serving(any_device, q=torch.ones(1, 256), k=torch.ones(1, 256), v=torch.ones(1, 256))()
    server.step({0: 1})
    assert (server.results(0)[0] - 0.4976221).abs().max() < 2e-5


@pytest.mark.parametrize("any_device", on_reference_and_kernel(()), indirect=True)
def test_the_known_answer_for_17_tokens(any_device):
    t, c = torch.arange(17.0)[:, None], torch.arange(256)
    new_server = _serving(
        any_device,
        q=0.1 + 0.002 * (c % 17) + 0.03 * t,
        k=-0.08 + 0.001 * (c % 23) + 0.02 * t,
        v=0.05 - 0.0015 * (c % 13) + 0.04 * t,
        f=-0.2 + 0.003 * (c % 11) + 0 * t,
        g=0.15 - 0.002 * (c % 7) + 0 * t,
        b=-0.25 + 0.2 * t + 0.1 * torch.arange(2),
    )
    prefill, decode = new_server(), new_server()
    prefill.step({0: 17})
    for _ in range(17):
        decode.step({0: 1})
    outputs = prefill.results(0)[0].cpu(), decode.results(0)[0].cpu()
    assert (outputs[0] - outputs[1]).abs().max() < 5e-5
    for y in outputs:
        assert y[[0, 16, 16], [0, 0, 255]].tolist() == pytest.approx([-0.1619065, 0.5441507, 0.5311176], abs=5e-5)


@pytest.mark.parametrize(
    ("any_device", "lower_bound"), on_reference_and_kernel((-5.0,), (None,)), indirect=["any_device"]
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_both_states_carry_over_any_split(any_device, lower_bound, dtype):
    server = Server(small_kda(any_device, dtype, heads=1, lower_bound=lower_bound), prompts([70], any_device, dtype))
    for count in (1, 2, 64, 3):
        server.step({0: count})
    server.assert_follows_definition()


@pytest.mark.parametrize(
    ("any_device", "narrow", "heads", "conv_size"),
    [("kernel", True, 1, 3), *on_reference_and_kernel((False, 2, 2), (True, 2, 3), (True, 2, 4), (True, 2, 7))],
    indirect=["any_device"],
)
def test_mixed_and_padded_batches_in_dirty_slots(any_device, narrow, heads, conv_size):
    dtype = (torch.bfloat16 if any_device.type == "cuda" else torch.float16) if narrow else torch.float32
    layer = small_kda(any_device, dtype, heads, width=20, conv_size=conv_size, lower_bound=None if narrow else -2.0)
    server = Server(layer, prompts([19, 5, 4], any_device, dtype), slots=[3, 0, 2])
    server.step({1: 1, 0: 17, 2: 2}, rows=22)
    server.step({2: 1, 0: 1, 1: 3})
    server.step({0: 1, 1: 1}, rows=3, static=True)
    server.assert_follows_definition()


def test_the_unbounded_gate_at_its_extremes(any_device):
    layer = small_kda(any_device, heads=1, lower_bound=None)
    layer.forget_gate.A_log.fill_(12)  # where softplus is 1e-7, the state still loses 2% a token
    layer.forget_gate.dt_bias.view(4, 4)[:] = torch.tensor([-16.0, -200, 25, 1e4])
    server = Server(layer, prompts([16], any_device))
    server.step({0: 15})
    server.step({0: 1})
    server.assert_follows_definition()


@pytest.mark.parametrize("any_device", on_reference_and_kernel(()), indirect=True)
def test_a_request_does_not_feel_its_batch_mates(any_device):
    layer, results = small_kda(any_device, heads=1), []
    for poison in (False, True):
        server = Server(layer, prompts([4, 19, 3], any_device))
        if poison:
            server.inputs[0].fill_(torch.nan), server.inputs[2].fill_(torch.inf)
        server.step({0: 3, 1: 18, 2: 2})
        server.step({0: 1, 1: 1, 2: 1})
        results.append(server.results(1))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("any_device", "slot"), [("reference", 3), ("kernel", 3), *on_reference_and_kernel((-1,))], indirect=["any_device"]
)
def test_a_slot_out_of_range_is_loud_and_writes_nothing(any_device, request, slot):
    server = Server(small_kda(any_device, heads=1), prompts([1, 2], any_device))
    x, state, metadata, slots = server.batch({0: 1, 1: 2})
    state.recurrent.fill_(1), state.conv.fill_(1), slots.fill_(slot)
    if "reference" in request.node.name:
        with pytest.raises(ValueError, match=f"state_slots holds {slot}, expected 0 to 2"):
            server.layer.step(x, state, metadata, slots)
    else:
        assert server.layer.step(x, state, metadata, slots).isnan().all()
    assert (state.recurrent == 1).all()
    assert (state.conv == 1).all()


@pytest.mark.parametrize("family", ["glm5_next", "kimi_linear"])
@torch.no_grad()
def test_transformers_layers_share_the_names_and_the_results(device, family):
    sizes = {"hidden_size": HIDDEN, "linear_num_heads": 2, "linear_head_dim": 16, "rms_norm_eps": 1e-3}
    if family == "glm5_next":
        from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextConfig, Glm5NextTextLinearAttention

        theirs = Glm5NextTextLinearAttention(Glm5NextTextConfig(**sizes), 0)
    else:
        from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearConfig, KimiLinearDeltaAttention

        theirs = KimiLinearDeltaAttention(KimiLinearConfig(**sizes, num_attention_heads=2, num_key_value_heads=2), 0)
    layer = small_kda(device, lower_bound=-5.0 if family == "glm5_next" else None, eps=1e-3)
    theirs.load_state_dict(layer.state_dict())
    x = torch.stack(prompts([70, 70], device))
    expected, server = theirs.eval()(x.cpu()), Server(layer, list(x))
    for counts in ({0: 1, 1: 66}, {1: 1, 0: 69}, {1: 3}):
        server.step(counts)
    # transformers subtracts running sums of g in fp32, and so is the less exact of the two.
    for out in (layer(x), torch.stack([server.results(request)[0] for request in (0, 1)])):
        assert (out.cpu() - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("any_device", on_reference_and_kernel(()), indirect=True)
def test_whole_sequences_and_empty_batches(any_device):
    layer, x = small_kda(any_device, heads=1), torch.stack(prompts([1, 1], any_device))
    assert_near(layer(x), torch.stack([definition(layer, each)[0] for each in x]))
    assert layer(x[:, :0]).shape == (2, 0, HIDDEN)
    server = Server(layer, list(x))
    empty = server.builder.build([], [], [])
    assert layer.step(x[0, :0], server.state, empty, empty.seq_lens).shape == (0, HIDDEN)


def test_a_projection_that_is_more_than_its_weight_is_called():
    layer, (x,) = small_kda(dtype=torch.float16), prompts([3], dtype=torch.float16)
    assert layer(x[None]).any()
    hook = layer.v_proj.register_forward_hook(lambda module, inputs, out: 0 * out)
    assert not layer(x[None]).any()
    hook.remove()
    layer.v_proj = nn.Sequential(layer.v_proj, nn.Threshold(1e4, 0))
    assert not layer(x[None]).any()


@pytest.mark.slow_on_cpu
def test_a_step_compiles_into_one_graph():
    server = Server(small_kda(), prompts([1, 5]))
    step = torch.compile(server.layer.step, fullgraph=True, backend="eager")
    server.record({0: 1, 1: 5}, step(*server.batch({0: 1, 1: 5})))
    server.assert_follows_definition()


def test_the_layer_holds_its_parameters_and_nothing_else():
    layer = KDA(HIDDEN, 2, 16, lower_bound=-5, device="meta", dtype=torch.bfloat16)
    assert not list(layer.buffers())
    assert not any(isinstance(value, torch.Tensor) for module in layer.modules() for value in vars(module).values())
    wide = {name for name, parameter in layer.named_parameters() if parameter.dtype == torch.float32}
    assert wide == {"conv1d.weight", "forget_gate.dt_bias", "forget_gate.A_log"}


def test_what_a_step_would_misread_is_refused():
    server = Server(small_kda(), prompts([2, 2]))
    layer, (x, state, metadata, slots) = server.layer, server.batch({0: 2, 1: 2})
    speculative = MetadataBuilder(2, 8, max_num_seqs=2, max_model_len=8, num_speculative_tokens=1)
    for message, arguments in {
        "x has shape": (x[1:], state, metadata, slots),
        "state.recurrent has shape": (x, KDAState(2, 1, 32), metadata, slots),
        "state.conv has shape": (x, KDAState(2, 2, 16, conv_size=3), metadata, slots),
        "state has dtype": (x, KDAState(2, 2, 16, dtype=torch.float16), metadata, slots),
        "state has device": (x, KDAState(2, 2, 16, device="meta"), metadata, slots),
        "4 tokens for 2 decodes": (x, state, speculative.build([2, 2], [2, 2], [[0], [1]]), slots),
        "state_slots has shape": (x, state, metadata, slots[1:]),
        "state_slots has dtype": (x, state, metadata, slots.float()),
        "each at most once": (x, state, metadata, 0 * slots),
    }.items():
        with pytest.raises(ValueError, match=message):
            layer.step(*arguments)
    with pytest.raises(RuntimeError, match="no backward"):
        layer.requires_grad_().step(x, state, metadata, slots)
    for name, value in [("head_dim", 257), ("conv_size", 9), ("lower_bound", 5.0), ("num_heads", 0)]:
        with pytest.raises(ValueError, match=f"{name} is {value}"):
            KDA(**{"hidden_size": 8, "num_heads": 1, "head_dim": 8, "lower_bound": None, name: value})
