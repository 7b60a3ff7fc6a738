"""Options of the shared layers, against the transformers modules that have them."""

import torch

from ep_moe.attention import MetadataBuilder
from ep_moe.models.attention import GQA, CacheSpec, StepContext
from ep_moe.models.layers import SigmoidGatedMLP
from tests.tiny_models import tiny_model


def stock_model():
    return tiny_model("qwen2_moe", num_experts=8, moe_intermediate_size=32, shared_expert_intermediate_size=24).model


@torch.no_grad()
def test_a_shared_expert_behind_a_sigmoid_gate(triton_device):
    model = stock_model()
    block, ours = model.layers[0].mlp, SigmoidGatedMLP(model.config, 24)
    ours.gate_up_proj.weight.copy_(
        torch.cat([block.shared_expert.gate_proj.weight, block.shared_expert.up_proj.weight])
    )
    ours.down_proj.weight.copy_(block.shared_expert.down_proj.weight)
    ours.output_gate.weight.copy_(block.shared_expert_gate.weight)
    block.experts.down_proj.zero_()
    for tokens in (1, 5):  # the first takes the GEMV kernel
        x = torch.randn(tokens, 48)
        torch.testing.assert_close(ours.to(triton_device)(x.to(triton_device)).cpu(), block(x[None])[0])


@torch.no_grad()
def test_biases_on_q_k_and_v_alone():
    model = stock_model()
    stock, ours = model.layers[0].self_attn, GQA(model.config, qkv_bias=True)
    state = stock.state_dict()
    for kind in ("weight", "bias"):
        state[f"qkv_proj.{kind}"] = torch.cat([state.pop(f"{part}_proj.{kind}") for part in "qkv"])
    ours.load_state_dict(state)
    x, causal = torch.randn(1, 7, 48), torch.full((1, 1, 7, 7), -torch.inf).triu(1)
    expected = stock(x, position_embeddings=model.rotary_emb(x, torch.arange(7)[None]), attention_mask=causal)[0]
    metadata = MetadataBuilder(1, 8, max_num_seqs=1, max_model_len=8).build([7], [7], [[0]])
    out = ours.step(x[0], ours.new_cache(CacheSpec(1, 8, 0, {})), StepContext(metadata, None))
    torch.testing.assert_close(out, expected[0])
