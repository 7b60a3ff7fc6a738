"""Fused norms, RoPE, MLPs and routers give the stock model's results, and whatever differs from them runs as it is."""

import copy
import sys

import peft
import pytest
import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ep_moe import fused_parts
from ep_moe.hf.compat import enable_activation_checkpointing
from tests.families import VOCAB, tiny_family
from tests.hf.fusion.models import POSITIONS, assert_same_training, fused, own_loss, results, stock_and_fused, tokens
from tests.marks import slow_on_cpu

WHOLE = {"attention without a mask": 1, "loss": 1, "residual with RMSNorm": 4}
PARTS = {
    "qwen3_moe": WHOLE | {"RoPE with the norms of q and k": 4, "RMSNorm": 17, "router": 4},
    "gpt_oss": WHOLE | {"RoPE": 4, "RMSNorm": 9, "router": 4},
    "granitemoe": WHOLE | {"RoPE": 4, "RMSNorm": 9, "router": 4},
    "deepseek_v3": WHOLE | {"RMSNorm": 17, "gated MLP": 4, "router": 3},
    "glm4_moe": WHOLE | {"RoPE": 4, "RMSNorm": 9, "gated MLP": 4, "router": 3},
}


@pytest.mark.parametrize("family", PARTS)
def test_what_is_fused_in_the_main_families(device, family):
    stock, model = stock_and_fused(family, device)
    assert fused_parts(model) == PARTS[family]
    assert list(model.state_dict()) == list(stock.state_dict())
    assert_same_training(stock, model, own_loss(device))
    assert_same_training(stock, model, own_loss(device, position_ids=torch.tensor(POSITIONS, device=device)))


def test_on_the_kernels(triton_device):
    stock, model = stock_and_fused("qwen2_moe", triton_device, num_hidden_layers=1, layer_types=["full_attention"])
    assert_same_training(stock, model, own_loss(triton_device))


def _wrapped(function, change):
    def forward(self, *args, **kwargs):
        return change(function(self, *args, **kwargs))

    forward.__module__ = function.__module__
    return forward


def _detached_half(x):
    return (x + x.detach()) / 2


@pytest.mark.parametrize("change", [lambda x: 1.01 * x, _detached_half], ids=["value", "gradient"])
@pytest.mark.parametrize(
    ("name", "part"),
    [("RMSNorm", "RMSNorm"), ("MLP", "gated MLP"), ("TopKRouter", "router"), ("DecoderLayer", "residual with RMSNorm")],
)
def test_a_module_that_computes_something_else_runs_as_it_is(monkeypatch, name, part, change):
    settings = {"mlp_only_layers": [0]}
    cls = getattr(sys.modules[type(tiny_family("qwen3_moe")).__module__], f"Qwen3Moe{name}")
    earlier = fused(tiny_family("qwen3_moe", **settings).train())
    assert part in fused_parts(earlier)
    in_place = (lambda out: (out[0], change(out[1]), out[2])) if part == "router" else change
    monkeypatch.setattr(cls, "forward", _wrapped(cls.forward, in_place))
    stock, model = stock_and_fused("qwen3_moe", "cpu", **settings)
    assert part not in fused_parts(model)
    assert_same_training(stock, model, own_loss("cpu"))
    if part != "router":  # a tracked router keeps the forward that it had
        assert_same_training(stock, earlier, own_loss("cpu"))


def test_another_rope_runs_as_it_is_also_if_it_comes_later(monkeypatch):
    stock, model = stock_and_fused("qwen3_moe", "cpu")
    family = sys.modules[type(stock).__module__]
    rope = family.apply_rotary_pos_emb
    monkeypatch.setattr(family, "apply_rotary_pos_emb", lambda q, k, cos, sin: rope(q, k, cos, -sin))
    assert_same_training(stock, model, own_loss("cpu"))
    assert not any("RoPE" in part for part in fused_parts(fused(tiny_family("qwen3_moe"))))


def test_hooks_and_settings_that_come_later_count(device):
    models = stock_and_fused("qwen3_moe", device, mlp_only_layers=[0])
    for model in models:
        first, second = model.model.layers[:2]
        for module in (first.self_attn.q_norm, first.post_attention_layernorm, first.mlp.act_fn):
            module.register_forward_hook(lambda module, args, out: 2 * out)
        second.self_attn.k_norm.variance_epsilon = second.input_layernorm.variance_epsilon = 0.5
        second.mlp.gate.top_k, second.mlp.gate.norm_topk_prob = 3, not second.mlp.gate.norm_topk_prob
    assert_same_training(*models, own_loss(device))


def test_a_hook_on_all_modules_sees_every_norm(device):
    def doubled(module, args, out):
        return 2 * out if "Norm" in type(module).__name__ else out

    models = stock_and_fused("qwen3_moe", device)
    with torch.nn.modules.module.register_module_forward_hook(doubled):
        assert_same_training(*models, own_loss(device))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "gpt_oss"])
def test_a_loaded_model_keeps_our_forwards_between_training_and_evaluation(tmp_path, family):
    (built := tiny_family(family)).save_pretrained(tmp_path)
    model = fused(type(built).from_pretrained(tmp_path))

    def forwards():
        return {name: vars(module).get("forward") for name, module in model.named_modules()}

    before = forwards()
    model.train().eval()
    assert forwards() == before


def test_a_copy_uses_its_own_weights(device):
    stock, model = stock_and_fused("qwen3_moe", device)
    twice = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same_training(stock, twice, own_loss(device))


def test_with_pefts_adapters_on_the_projections_and_the_head(device):
    def adapted(model):
        torch.manual_seed(0)
        targets = ["q_proj", "gate_proj", "down_proj", "lm_head"]
        names = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in targets]
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=names, init_lora_weights=False))

    assert_same_training(*map(adapted, stock_and_fused("glm4_moe", device)), own_loss(device))


def _selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": _selective}],
    ids=["reentrant", "plain", "selective"],
)
def test_under_activation_checkpointing(device, options):
    stock, model = stock_and_fused("qwen3_moe", device)
    enable_activation_checkpointing(model, **options)
    assert_same_training(stock, model, own_loss(device, position_ids=torch.tensor(POSITIONS, device=device)))


@pytest.mark.parametrize("whole", [slow_on_cpu(True), False], ids=["model", "layers"])
def test_under_torch_compile(device, whole):
    torch.compiler.reset()
    stock, model = stock_and_fused("granitemoe", device, num_hidden_layers=2)
    for module in [model] if whole else model.model.layers:
        module.compile(backend="aot_eager")
    assert_same_training(stock, model, own_loss(device))
    assert_same_training(stock, model, own_loss(device, position_ids=torch.tensor(POSITIONS, device=device)))
    assert model(tokens(device), labels=tokens(device)).logits.computed is None


def test_one_compilation_serves_all_layers(device):
    torch.compiler.reset()
    model, graphs, counts = stock_and_fused("qwen3_moe", device)[1], [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.mlp.experts.forward = lambda x, ids, weights: x  # transformers' loop would compile for each expert's load
        layer.register_forward_hook(torch.compiler.disable(lambda *unused: counts.append(len(graphs))))
        layer.compile(backend=backend)
    own_loss(device)(model)
    assert counts[0] > 0 and counts == counts[:1] * 4


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
@pytest.mark.slow_on_cpu
def test_in_16_bits_the_error_is_no_larger_than_stocks(device, family, autocast):
    # Every token takes all experts, or a near-tie that rounding flips would decide the comparison.
    stock, model = stock_and_fused(family, device, num_experts_per_tok=8)
    # Either error swings from one batch to the next, so they are compared over many.
    batches = torch.randint(1, VOCAB, (12, 2, 12), generator=torch.Generator().manual_seed(0)).to(device)
    positions = torch.tensor(POSITIONS, device=device)
    losses = [own_loss(device, input_ids=ids, labels=ids, position_ids=positions) for ids in batches]
    rounded = copy.deepcopy(stock).bfloat16().float()
    exact = [results(rounded, loss_of) for loss_of in losses]

    def error(model):
        model, squares = model.bfloat16().float() if autocast else model.bfloat16(), 0
        for loss_of, expected in zip(losses, exact, strict=True):
            found = results(model, torch.autocast(device.type, torch.bfloat16, enabled=autocast)(loss_of))
            squares += sum((found[name] - expected[name]).square().sum() for name in expected)
        return squares.sqrt()

    assert error(model) <= 1.1 * error(stock)


@pytest.mark.slow_on_cpu
def test_200_steps_in_bf16_follow_stocks_loss_curve(device):
    positions = torch.cat([torch.arange(length) for length in (50, 23, 55)]).expand(8, -1).to(device)

    def curve(model):
        masters = [parameter.detach().clone() for parameter in model.parameters()]
        optimizer, generator, losses = torch.optim.AdamW(masters, 2e-3), torch.Generator().manual_seed(0), []
        for _ in range(200):
            ids = (torch.randint(1, 4, (8, 128), generator=generator).cumsum(1) % 96).to(device)  # a random walk
            losses.append(model.bfloat16()(ids, labels=ids, position_ids=positions).loss)
            for master, gradient in zip(masters, torch.autograd.grad(losses[-1], [*model.parameters()]), strict=True):
                master.grad = gradient.float()
            optimizer.step()
            for parameter, master in zip(model.parameters(), masters, strict=True):
                parameter.data.copy_(master)
        return torch.stack(losses).detach().view(20, 10).mean(1)

    theirs, ours = map(curve, stock_and_fused("qwen3_moe", device, num_hidden_layers=2, use_cache=False))
    assert theirs[-1] < theirs[0] / 3
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0)
