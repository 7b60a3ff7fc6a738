"""Whole transformers models with `experts_implementation="ep_moe"`."""

import pytest
import torch
import transformers

from ep_moe.hf.experts import experts_forward, is_experts
from ep_moe.integrations import transformers as integration
from ep_moe.moe import expert_parallel
from tests.hf.experts_classes import assert_same
from tests.tiny_models import FAMILIES, VOCAB, save_tiny_checkpoint, tiny_model

# ibm-granite/granite-3.1-1b-a400m-instruct
GRANITE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1500000.0},
    "tie_word_embeddings": True,
}


@pytest.fixture
def kernel_calls(monkeypatch):
    """The names of the operators that ran: transformers' own experts would pass every comparison here."""
    calls = []
    for name in ("fused_experts", "unfused_experts"):

        def counted(*args, _name=name, _operator=getattr(expert_parallel, name), **kwargs):  # noqa: B008
            calls.append(_name)
            return _operator(*args, **kwargs)

        monkeypatch.setattr(expert_parallel, name, counted)
    return calls


def tokens(device, length=9):
    return torch.randint(VOCAB, (2, length), generator=torch.Generator().manual_seed(0)).to(device)


def logits_and_gradients(model, ids):
    out = model(ids, labels=ids)
    out.loss.backward()
    return {"logits": out.logits, **{name: parameter.grad for name, parameter in model.named_parameters()}}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_eager(family, device, kernel_calls):
    expected = logits_and_gradients(tiny_model(family).to(device), tokens(device))
    assert_same(logits_and_gradients(tiny_model(family, "ep_moe").to(device), tokens(device)), expected)
    assert kernel_calls == ["unfused_experts" if family == "mixtral" else "fused_experts"] * 2


def test_from_pretrained_and_generate(tmp_path, device, kernel_calls):
    integration.register()  # a second time
    save_tiny_checkpoint(tmp_path)
    outputs = {}
    for name in ("eager", "ep_moe"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=name).to(device)
        outputs[name] = model.generate(tokens(device), max_new_tokens=6, eos_token_id=None).tolist()
    assert outputs["ep_moe"] == outputs["eager"]
    assert len(kernel_calls) == 2 * 6  # layers times steps


def test_a_whole_model_compiles_into_one_graph(device):
    compiled = torch.compile(tiny_model("granitemoe", "ep_moe").to(device), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        actual, expected = (model(tokens(device)).logits for model in (compiled, tiny_model("granitemoe").to(device)))
    assert_same({"logits": actual}, {"logits": expected})


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


@torch.no_grad()
def check_granite(settings, device, kernel_calls):
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(**settings)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        ).eval()
    ids = tokens(device, length=128)
    layers = [module for module in model.modules() if is_experts(module)]

    # Among thousands of routing choices some are ties to within rounding, so both runs use the same ones.
    recorded = {}
    hooks = [layer.register_forward_pre_hook(recorded.__setitem__) for layer in layers]
    expected = model(ids).logits
    for hook in hooks:
        hook.remove()
    hooks = [layer.register_forward_pre_hook(lambda m, args: (args[0], *recorded[m][1:])) for layer in layers]
    model.set_experts_implementation("ep_moe")
    assert relative_error(model(ids).logits, expected) < 1e-5
    assert kernel_calls == ["fused_experts"] * config.num_hidden_layers
    for hook in hooks:
        hook.remove()

    # bf16 routes differently, so compare layer by layer with fp32 on the same rounded values: prefill, then decode.
    model.set_experts_implementation("eager")
    for layer in layers:
        hidden, chosen, weights = recorded[layer]
        hidden = hidden.bfloat16()
        expected = layer.bfloat16().float()(hidden.float(), chosen, weights)
        layer.bfloat16()
        for count in (len(hidden), 2):
            out = experts_forward(layer, hidden[:count], chosen[:count], weights[:count])
            assert relative_error(out, expected[:count]) < 1e-2


@pytest.mark.gpu
def test_granite_at_full_size_matches_transformers(kernel_calls):
    check_granite(GRANITE, torch.device("cuda"), kernel_calls)


def test_a_shallow_granite_matches_transformers_on_the_cpu(kernel_calls):
    shallow = {"num_hidden_layers": 2, "vocab_size": VOCAB, "intermediate_size": 64}
    check_granite(GRANITE | shallow, torch.device("cpu"), kernel_calls)
