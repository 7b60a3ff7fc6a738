"""The balancing losses, load counts, bias updates and capacity, in one process."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ep_moe
from ep_moe import Experts, MoE, Router, aux_loss, expert_load, router_z_loss, update_balance
from ep_moe.hf.compat import enable_activation_checkpointing
from tests.moe.layers import random_tokens, small_moe
from tests.oracles import assert_near, experts_loop, route
from tests.tiny_models import FAMILIES, tiny_model
from tests.training.models import assert_match, batch, gradients_of


def logit_layer(device, experts=4, top_k=2, **routing):
    """Its input is its router's logits."""
    torch.manual_seed(0)
    moe = MoE(Router(experts, experts, top_k, **routing), Experts(experts, 16, experts)).to(device)
    nn.init.eye_(moe.router.weight)
    return moe


def balance_oracle(logits, ids, score="softmax"):
    scores = logits.double().softmax(1) if score == "softmax" else logits.double().sigmoid()
    probabilities = (scores / scores.sum(1, keepdim=True)).mean(0)
    return len(probabilities) * sum((ids == e).double().mean() * p for e, p in enumerate(probabilities))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_losses_and_their_gradients(device, score):
    moe, x = small_moe(device, score=score), random_tokens(9, device)
    weight = moe.router.weight.detach().double().requires_grad_()
    logits = x.double() @ weight.T
    expected = [balance_oracle(logits, route(logits, 2, score)[0], score), (logits.exp().sum(1).log() ** 2).mean()]
    for loss_of, exact in zip((aux_loss, router_z_loss), expected, strict=True):
        moe(x)
        assert loss_of(moe).item() == pytest.approx(exact.item(), rel=1e-6)
        (actual,) = torch.autograd.grad(loss_of(moe), moe.router.weight)
        assert_match({"grad": actual}, {"grad": torch.autograd.grad(exact, weight, retain_graph=True)[0]})


def test_perfect_balance_gives_one_and_collapse_gives_the_number_of_experts(device):
    layers = nn.ModuleList(logit_layer(device, top_k=1) for _ in range(2))
    layers[0](torch.eye(4, device=device))
    assert aux_loss(layers).item() == pytest.approx(1)
    layers[1](torch.tensor([[99.0, 0, 0, 0]] * 3, device=device))
    assert aux_loss(layers).item() == pytest.approx((1 + 4) / 2)


def _statistics(moe, x, mask=None):
    moe(x, mask)
    losses = aux_loss(moe), router_z_loss(moe)
    return *losses, expert_load(moe), torch.autograd.grad(sum(losses), moe.router.weight)[0]


def test_padding_counts_for_nothing(device):
    real = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).to(device)
    padded = torch.cat([real, torch.tensor([[9.0, 8, 0, 0]] * 10, device=device)])
    mask = torch.arange(16, device=device) < 6
    torch.testing.assert_close(_statistics(logit_layer(device), padded, mask), _statistics(logit_layer(device), real))
    for x, nothing in ((padded, mask & False), (padded[:0], None)):
        assert not any(result.any() for result in _statistics(logit_layer(device), x, nothing))


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models_with_padding(family):
    model, ids = ep_moe.track_routing(tiny_model(family).train()), batch(0)
    seen = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            router = model.get_submodule(
                name.removesuffix("experts") + ("gate" if "mlp" in name and family != "gpt_oss" else "router")
            )
            module.register_forward_pre_hook(lambda _, args, router=router: seen.append((router, *args[:2])))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    score = "sigmoid" if family == "deepseek_v3" else "softmax"
    (model.model if family == "mixtral" else model)(ids, mask)  # an inner model's mask counts too
    real = mask.flatten().bool()
    layers = [(nn.functional.linear(x, r.weight, getattr(r, "bias", None))[real], k[real]) for r, x, k in seen]
    assert aux_loss(model).item() == pytest.approx(
        sum(balance_oracle(*pair, score) for pair in layers).item() / 2, rel=1e-6
    )
    assert expert_load(model).tolist() == [ids.flatten().bincount(minlength=8).tolist() for _, ids in layers]


@pytest.mark.parametrize("loss_scale", [1, 1024])
def test_the_loss_scales_with_accumulation(device, loss_scale):
    once, four_times, x = small_moe(device), small_moe(device), random_tokens(8, device)
    (once(x).square().mean() + 0.01 * aux_loss(once)).backward()
    for _ in range(4):
        (loss_scale * (four_times(x).square().mean() + 0.01 * aux_loss(four_times)) / 4).backward()
    assert_near(four_times.router.weight.grad / loss_scale, once.router.weight.grad)


def _save_products(context, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if "mm" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, _save_products)
WRAPPERS = {
    "checkpoint": lambda moe: functools.partial(checkpoint, moe, use_reentrant=False),
    "selective": lambda moe: functools.partial(checkpoint, moe, use_reentrant=False, context_fn=SELECTIVE),
    "compiled": lambda moe: torch.compile(moe, backend="aot_eager", fullgraph=True),
    "checkpoint of compiled": lambda moe: WRAPPERS["checkpoint"](WRAPPERS["compiled"](moe)),
    "compiled checkpoint": lambda moe: torch.compile(WRAPPERS["checkpoint"](moe), backend="aot_eager"),
    "reentrant": lambda moe: functools.partial(checkpoint, moe, use_reentrant=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_recomputation_changes_neither_the_loss_nor_the_counts(device, wrapper):
    plain, wrapped = (small_moe(device, experts=4, selection_bias=True) for _ in range(2))
    x = random_tokens(8, device)
    (0 * plain(x).sum() + aux_loss(plain)).backward()
    out = WRAPPERS[wrapper](wrapped)(x)
    if wrapper == "reentrant":
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            aux_loss(wrapped)
        out.sum().backward()
    else:
        (0 * out.sum() + aux_loss(wrapped)).backward()
        assert plain.router.weight.grad.any()
        assert_match(gradients_of(wrapped), gradients_of(plain))
    assert expert_load(wrapped).sum() == 16
    for moe in (plain, wrapped):
        update_balance(moe)
    assert torch.equal(wrapped.router.bias, plain.router.bias)


def test_a_bias_moves_against_its_load_and_evaluation_is_not_counted(device):
    moe = logit_layer(device, top_k=1, selection_bias=True).bfloat16()
    moe.router.bias += 100
    tokens = torch.eye(4, device=device, dtype=torch.bfloat16)
    moe(tokens[[0, 0, 0, 0, 0, 1, 1, 2]])
    moe.eval()(tokens[[3] * 50])
    assert expert_load(moe).tolist() == [[5, 2, 1, 0]]
    update_balance(moe, rate=0.125)
    assert moe.router.bias.tolist() == [99.875, 100, 100.125, 100.125]
    assert not expert_load(moe).any()


def test_the_bias_of_a_transformers_model(tmp_path):
    model = ep_moe.track_routing(tiny_model("deepseek_v3").bfloat16().train())
    model(batch(0))
    load = expert_load(model).double()
    update_balance(model)
    ep_moe.save_checkpoint(tmp_path, model)
    ep_moe.load_checkpoint(tmp_path, model := tiny_model("deepseek_v3").bfloat16())
    biases = torch.stack([layer.mlp.gate.e_score_correction_bias for layer in model.model.layers[1:]])
    assert torch.equal(biases, 1e-3 * (load.mean(1, keepdim=True) - load).sign().float())


def _busiest_over_mean(method):
    """Inputs share a large component, so a fresh router sends most of them to the same experts."""
    torch.manual_seed(0)
    moe = MoE(Router(16, 8, 2, selection_bias=True), Experts(16, 16, 8))
    optimizer = torch.optim.Adam(moe.parameters())
    common, mapping = 1.5 * torch.randn(16), torch.randn(16, 16) / 4
    for left in torch.linspace(1, 0, 200).tolist():
        optimizer.param_groups[0]["lr"] = 1e-2 * left
        x = torch.randn(256, 16) + common
        loss = (moe(x) - x @ mapping).square().mean()
        optimizer.zero_grad()
        (loss + (0.5 * aux_loss(moe) if method == "loss" else 0)).backward()
        optimizer.step()
        update_balance(moe, 1e-2 * left if method == "bias" else 0)
    moe(torch.randn(8192, 16) + common)
    return expert_load(moe).max() / expert_load(moe).float().mean()


@pytest.mark.parametrize(("method", "low", "high"), [("neither", 2.5, 4), ("loss", 1, 1.3), ("bias", 1, 1.3)])
def test_each_method_balances_a_skewed_task(method, low, high):
    assert low <= _busiest_over_mean(method) <= high


@pytest.mark.parametrize("factor", [0.5, 1.0, 1.2])
def test_capacity_drops_the_last_tokens_and_reports_them(device, factor):
    moe, x = ep_moe.set_capacity(small_moe(device, shared=False), factor), random_tokens(24, device)
    mask = torch.arange(24, device=device) >= 4
    ids, weights = route(x.double() @ moe.router.weight.double().T, 2)
    ids[:4], demand = -1, ids[4:].flatten().bincount(minlength=8)
    dropless = experts_loop(x.double(), *(p.double() for p in moe.experts.parameters()), ids, weights)
    for expert in range(8):
        ids.view(-1)[(ids.flatten() == expert).nonzero()[math.ceil(factor * 5) :]] = -1
    out = checkpoint(moe, x, mask, use_reentrant=False)
    out.sum().backward()
    assert_near(out, experts_loop(x.double(), *(p.double() for p in moe.experts.parameters()), ids, weights))
    assert ep_moe.dropped_tokens(moe).tolist() == [(ids[4:] < 0).sum()] != [0]
    assert expert_load(moe).tolist() == [demand.tolist()]
    assert_near(moe.eval()(x, mask), dropless)


@pytest.mark.parametrize("options", [{}, {"context_fn": SELECTIVE}], ids=["full", "selective"])
def test_capacity_in_a_transformers_model_that_recomputes(options):
    plain, recomputing = (ep_moe.set_capacity(tiny_model("qwen3_moe").train(), 1.0) for _ in range(2))
    enable_activation_checkpointing(recomputing, use_reentrant=False, **options)
    ids, mask = batch(0), torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]])
    for model in (plain, recomputing):
        model(ids, attention_mask=mask, labels=ids).loss.backward()
    assert_match(gradients_of(recomputing), gradients_of(plain))
    assert ep_moe.dropped_tokens(recomputing).tolist() == (expert_load(plain) - 3).clamp(min=0).sum(1).tolist()


def test_a_model_can_be_copied_after_a_forward_pass():
    model = ep_moe.track_routing(tiny_model("granitemoe").train())
    model(batch(0))
    copied = copy.deepcopy(model)
    copied(batch(0), torch.tensor([[1, 0, 0, 0, 0]] * 2))
    assert (expert_load(model).sum(), expert_load(copied).sum()) == (60, 72)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: aux_loss(small_moe("cpu")), RuntimeError, "has not run yet"),
        (lambda: expert_load(tiny_model("mixtral")), ValueError, "parallelize or track_routing"),
        (lambda: update_balance(small_moe("cpu")), ValueError, "selection_bias=True"),
        (lambda: update_balance(small_moe("cpu"), math.nan), ValueError, "rate is nan"),
        (lambda: ep_moe.set_capacity(small_moe("cpu"), 0), ValueError, "factor is 0"),
        (lambda: ep_moe.clip_grad_norm_([], -1), ValueError, "max_norm is -1"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


class _Twice(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.first, self.second = logit_layer(device), logit_layer(device)

    def forward(self, inputs, second=True):
        return [self.first(inputs[0]), self.first(inputs[1]), *([self.second(inputs[2])] if second else [])]


@pytest.mark.parametrize("compiled", ["nothing", "the model", "a function", "wrapped layers", "layers in place"])
def test_the_losses_hold_each_call_of_the_last_pass_and_no_other(device, compiled):
    torch.compiler.reset()
    model, generator = copy.deepcopy(_Twice(device)), torch.Generator().manual_seed(0)
    run, options = model, {"backend": "aot_eager", "fullgraph": True}
    if compiled == "the model":
        run = torch.compile(model, **options)
    elif compiled == "a function":
        run = torch.compile(lambda *args: model(*args), **options)
    elif compiled == "wrapped layers":
        model.first, model.second = (torch.compile(layer, **options) for layer in model.children())
    elif compiled == "layers in place":
        model.first.compile(**options), model.second.compile(**options)
    for second in (True, True, compiled == "a function"):
        for inputs in 3 * torch.randn(2, 3, 6, 4, generator=generator).to(device):
            run(inputs, second)
        calls = [balance_oracle(logits, logits.topk(2).indices) for logits in inputs[: 2 + second]]
        assert aux_loss(model).item() == pytest.approx(sum(calls).item() / len(calls), rel=1e-6)
    if compiled not in ("the model", "a function"):
        assert aux_loss(model.first).item() == pytest.approx(calls[1].item(), rel=1e-6)


@pytest.mark.parametrize("graph_break", [False, True])
def test_a_compiled_model_may_ask_for_its_own_loss(device, graph_break):
    class Own(_Twice):
        def forward(self, inputs):
            self.first(inputs[0])
            if graph_break:
                torch._dynamo.graph_break()
            self.first(inputs[1])
            return aux_loss(self)

    torch.compiler.reset()
    model = torch.compile(Own(device), backend="aot_eager", fullgraph=not graph_break)
    for inputs in 3 * torch.randn(3, 2, 6, 4, generator=torch.Generator().manual_seed(0)).to(device):
        expected = sum(balance_oracle(logits, logits.topk(2).indices) for logits in inputs).item() / 2
        assert model(inputs).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_score_is_found_with_fresh_weights_in_16_bits(score, top_k):
    model = tiny_model("cohere2_moe", num_experts=8, head_dim=16, expert_selection_fn=score, num_experts_per_tok=top_k)
    gates, seen = [layer.mlp.gate for layer in model.bfloat16().model.layers], []
    weights = [gate.weight.detach().clone() for gate in gates]
    for gate in gates:
        gate.register_forward_hook(lambda _, args, out: seen.append(balance_oracle(out[0], out[2], score)))
        nn.init.zeros_(gate.weight)
    ep_moe.track_routing(model)(batch(0))
    for gate, weight in zip(gates, weights, strict=True):
        gate.weight.data = weight
    model(batch(0))
    assert aux_loss(model).item() == pytest.approx(sum(seen[2:]).item() / 2, rel=1e-6)


def test_an_unknown_score_is_an_error():
    class SquaringRouter(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits, *logits.square().topk(2)

    model = tiny_model("mixtral")
    model.model.layers[1].mlp.gate = SquaringRouter(48, 8)
    ep_moe.track_routing(model)(batch(0))
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.gate \(SquaringRouter\) follow neither"):
        aux_loss(model)


def test_an_optimizer_built_before_add_lora_raises():
    model = small_moe("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    ep_moe.add_lora(model, 2)
    with pytest.raises(RuntimeError, match="build it after add_lora"):
        optimizer.step()
    optimizer.add_param_group({"params": list(model.experts.lora.parameters())})
    optimizer.step()
