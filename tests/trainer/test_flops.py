"""The operations that MFU counts, against torch's own count of a step of the stock model."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ep_moe.trainer import flops
from tests.families import tiny_family
from tests.tiny_models import tiny_config, tiny_model


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "granitemoe"])
def test_the_count_is_that_of_the_stock_models_products(family):
    model, length = tiny_model(family, attn_implementation="eager"), 9
    ids = torch.arange(length)[None]
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    routed_layers = sum(name.endswith(".experts") for name, _ in model.named_modules())
    ours = flops.ModelFlops(model)
    # Eager attention multiplies by every key, as if each token were the last.
    attention = ours.of_attention(torch.full((length,), length - 1)).item()
    count = attention + ours.of_weights(length, length, length * 3 * routed_layers)
    assert count == pytest.approx(counter.get_total_flops(), rel=1e-3)  # RoPE's angles are a product too


def test_a_window_bounds_the_keys():
    model, config = tiny_model("gpt_oss"), tiny_config("gpt_oss")
    assert config.layer_types == ["sliding_attention", "full_attention"] and config.sliding_window == 4
    assert flops.ModelFlops(model).of_attention(torch.tensor([1, 9])) == 6 * 2 * 32 * (2 + 4 + 2 + 10)


def test_layers_may_differ_in_their_heads():
    model = tiny_family("gemma4", global_head_dim=32)
    widths = [layer.self_attn.q_proj.out_features for layer in model.get_decoder().layers]
    assert len(set(widths)) == 2
    assert flops.ModelFlops(model).of_attention(torch.tensor([0])) == 6 * 2 * sum(widths)


@pytest.mark.parametrize(
    ("name", "peak"), [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12), ("NVIDIA RTX A1000", None)]
)
def test_only_a_known_card_has_a_peak(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert flops.peak_flops(torch.device("cuda")) == peak
