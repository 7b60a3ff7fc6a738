"""Which modules `add_lora` adapts, and what a dense adapter computes."""

import copy
import pickle

import pytest
import torch
from torch import nn

from ep_moe import Engine, SamplingParams, add_lora, export_pretrained, load_adapters, save_adapters, token_logprobs
from tests.families import tiny_family
from tests.moe.layers import small_moe
from tests.tiny_models import tiny_model
from tests.training.adapters.oracle import IDS, adapted_paths, assert_same_logits, logits_of
from tests.training.models import (
    FIXTURES,
    Net,
    assert_equal,
    assert_match,
    fill_adapters,
    fixture_layer,
    weights_of,
)


def _kinds(model):
    """The adapted modules' paths within their layers."""
    return {path.split("layers.")[-1].split(".", 1)[1] for path in adapted_paths(model)}


def _each(outer, names):
    return {f"{outer}.{name}_proj" for name in names.split()}


ATTENTION, MLP = _each("self_attn", "q k v o"), "gate up down"


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("qwen2_moe", "all", {"mlp.experts", *ATTENTION, *_each("mlp.shared_expert", MLP)}),  # not the scalar gate
        ("qwen3_vl_moe", "all", {"mlp.experts", *ATTENTION}),  # not the vision tower
        (
            "afmoe",  # not the Linear in its router
            "all",
            {"mlp.experts", "self_attn.gate_proj", *ATTENTION, *_each("mlp", MLP), *_each("mlp.shared_experts", MLP)},
        ),
        ("qwen2_moe", ["experts", "q_proj"], {"mlp.experts", "self_attn.q_proj"}),
        ("qwen2_moe", ["self_attn", "mlp.gate"], {"mlp.gate", *ATTENTION}),
        ("minimax_m3_vl", ["language_model.layers.1.self_attn"], ATTENTION),  # not the indexer
    ],
)
def test_what_is_adapted(family, targets, expected):
    stock, model = tiny_family(family), add_lora(tiny_family(family), 2, targets=targets)
    assert _kinds(model) == expected
    assert [key for key in model.state_dict() if ".lora." not in key] == list(stock.state_dict())
    assert all(p.requires_grad == (".lora." in name) for name, p in model.named_parameters())
    assert_same_logits(model, stock)


def test_all_in_models_of_our_own_layers():
    assert adapted_paths(add_lora(Net(), 2, targets="all")) == [
        f"blocks.{layer}.moe.{name}" for layer in range(2) for name in ("experts", "shared")
    ]
    stack = nn.Sequential(nn.Linear(4, 32), Net().blocks[0], nn.Sequential(nn.Linear(32, 4)))
    assert adapted_paths(add_lora(stack, 2, targets="all")) == ["1.moe.experts", "1.moe.shared"]
    assert adapted_paths(add_lora(small_moe("cpu"), 2, targets="all")) == ["experts", "shared"]


@pytest.mark.parametrize(
    ("family", "targets", "message"),
    [
        ("qwen3_moe", "q_proj", "targets is 'q_proj', expected 'experts', 'all' or a list"),
        ("qwen3_moe", [], r"targets is \[\]"),
        ("qwen3_moe", ["q_proj", "qkv"], "'qkv', but the model has no such module"),
        ("qwen3_moe", ["up_proj"], "go by the name 'experts'"),
        ("qwen3_moe", ["embed_tokens"], "embed_tokens cannot have an adapter: it is a Embedding"),
        ("qwen3_moe", ["input_layernorm"], "holds no experts and no nn.Linear"),
        ("jamba", ["dt_proj"], "JambaMambaMixer uses its weight without calling it"),
        ("granitemoehybrid", ["out_proj"], "uses its weight without calling it"),  # but only on a GPU
        ("deepseek_v4", ["o_a_proj"], "it is a DeepseekV4GroupedLinear"),
    ],
)
def test_bad_targets_are_named_and_change_nothing(family, targets, message):
    model = tiny_family(family)
    trained = [p.requires_grad for p in model.parameters()]
    with pytest.raises(ValueError, match=message):
        add_lora(model, 2, targets=targets)
    assert [p.requires_grad for p in model.parameters()] == trained


def test_torchs_attention_does_not_call_its_projection():
    model = nn.ModuleList([nn.MultiheadAttention(32, 2), small_moe("cpu")])
    with pytest.raises(ValueError, match="MultiheadAttention uses its weight"):
        add_lora(model, 2, targets=["out_proj"])
    assert adapted_paths(add_lora(model, 2, targets="all")) == ["1.experts", "1.shared"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=["fp32", "bf16"])
def test_a_dense_adapters_output_and_gradients(device, dtype, tolerance):
    linear = fill_adapters(add_lora(small_moe(device, dtype), 4, alpha=6, targets=["shared"])).shared
    x = torch.randn(3, 5, linear.in_features, device=device, dtype=dtype, requires_grad=True)
    ours = {"x": x, "a": linear.lora.a, "b": linear.lora.b}
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in ours.items()}
    results = []
    for out, inputs in (
        (linear(x), ours),
        (exact["x"] @ (linear.weight.double() + 1.5 * exact["b"] @ exact["a"]).T, exact),
    ):
        out.square().sum().backward()
        results.append({"out": out, **{name: tensor.grad for name, tensor in inputs.items()}})
    assert (results[0]["out"].dtype, linear.lora.a.dtype) == (dtype, torch.float32)
    assert_match(*results, tolerance)


def test_a_seed_gives_the_experts_the_same_start_with_any_targets():
    starts = []
    for targets in ("experts", "all"):
        model = Net()  # seeds the generator
        starts.append({k: v for k, v in weights_of(add_lora(model, 2, targets=targets)).items() if "experts" in k})
    assert_equal(*starts)


def test_layers_with_adapters_share_one_compiled_graph():
    graphs, x = [], torch.randn(5, 32)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in fill_adapters(add_lora(Net(), 2, targets="all")).blocks:
        layer = nn.Sequential(block.norm, block.moe.shared)
        assert torch.equal(torch.compile(layer, backend=backend, fullgraph=True)(x), layer(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_adapters_of_its_own(duplicate):
    model = fill_adapters(add_lora(Net(), 2, targets="all"))
    other, expected = duplicate(model), model(IDS)["logits"]
    model.blocks[0].moe.shared.lora.b.data.zero_()
    assert torch.equal(other(IDS)["logits"], expected)
    assert not torch.equal(model(IDS)["logits"], expected)


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe"])
def test_a_merged_export(tmp_path, family):
    targets = ["layers", "lm_head", "gate" if family == "deepseek_v3" else "router"]
    model = fill_adapters(add_lora(tiny_model(family, tie_word_embeddings=family == "granitemoe"), 2, targets=targets))
    export_pretrained(model, tmp_path)
    stock = type(model).from_pretrained(tmp_path, experts_implementation="eager")
    assert_same_logits(stock, model)
    expected = logits_of(stock).log_softmax(2)[:, :-1].gather(2, IDS[:, 1:, None])[..., 0]
    assert_match({"logprobs": token_logprobs(model, IDS)}, {"logprobs": expected})


def test_the_engine_runs_them(tmp_path, device):
    tiny_model("granitemoe", tie_word_embeddings=True).save_pretrained(tmp_path)
    engine = Engine.from_pretrained(tmp_path, device=device, max_seq_len=32, cache_tokens=64)
    model = fill_adapters(add_lora(tiny_model("granitemoe", tie_word_embeddings=True), 2, targets=["layers", "router"]))
    engine.update_weights(model)
    (done,) = engine.generate(IDS[:1].tolist(), SamplingParams(temperature=0, max_tokens=1, logprobs=True))
    assert done.logprobs == pytest.approx([logits_of(model)[0, -1].log_softmax(0).max().item()], rel=1e-4)
    with pytest.raises(ValueError, match=r"lm_head\.weight has an adapter, but the Engine's model ties it"):
        engine.update_weights(add_lora(tiny_model("granitemoe", tie_word_embeddings=True), 2, targets=["lm_head"]))


@pytest.mark.parametrize("targets", ["all", ["layers.1.self_attn"]])
def test_an_adapter_file_remembers_its_targets(tmp_path, targets):
    model, file = fill_adapters(add_lora(tiny_model("qwen3_moe"), 2, targets=targets)), tmp_path / "adapters"
    save_adapters(file, model)
    assert_equal(weights_of(load_adapters(file, tiny_model("qwen3_moe"))), weights_of(model))
    for other, message in [
        (add_lora(tiny_model("qwen3_moe"), 2), "lacks|which the model does not have"),
        (tiny_model("qwen3_moe", num_hidden_layers=3), "is for 2 MoE layers, but the model has 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_adapters(file, other)


def test_version_3_opens():
    moe = fixture_layer()
    moe.shared = nn.Linear(2, 2)
    load_adapters(FIXTURES / "adapters-v3.safetensors", moe)
    assert (moe.experts.lora.down_b.flatten().tolist(), moe.shared.lora.b.tolist()) == ([*range(8)], [[5], [6]])
    assert moe.shared.lora.scale == 2
