"""Published models' shapes with random weights, for the Engine, and transformers' model on the same weights."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor

from ep_moe.bench import measure
from ep_moe.engine import Completion
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.kernels.quant.encoders import encode_mxfp4
from ep_moe.models.decoder import Decoder
from ep_moe.models.families import build_model
from ep_moe.models.loading.loader import allocate
from ep_moe.models.loading.weight_map import WeightSlice, match
from ep_moe.moe.quantized import QuantizedExperts
from ep_moe.training.replay import replay_routing

# fmt: off
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096,
         "mscale": 0.707, "mscale_all_dim": 0.707}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": dict(
        model_type="qwen3_moe", num_hidden_layers=48, hidden_size=2048, vocab_size=151936, num_attention_heads=32,
        num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
        norm_topk_prob=True, max_position_embeddings=40960, rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    ),
    "deepseek-v2-lite": dict(
        model_type="deepseek_v2", num_hidden_layers=27, hidden_size=2048, vocab_size=102400, num_attention_heads=16,
        q_lora_rank=None, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
        first_k_dense_replace=1, intermediate_size=10944, n_routed_experts=64, n_shared_experts=2,
        num_experts_per_tok=6, moe_intermediate_size=1408, max_position_embeddings=163840, rope_parameters=_YARN,
    ),
    "gpt-oss-20b": dict(
        model_type="gpt_oss", num_hidden_layers=24, hidden_size=2880, vocab_size=201088, num_attention_heads=64,
        num_key_value_heads=8, head_dim=64, num_local_experts=32, num_experts_per_tok=4, intermediate_size=2880,
        sliding_window=128,
    ),
    "qwen3.5-35b-a3b": dict(
        model_type="qwen3_5_moe_text", num_hidden_layers=40, hidden_size=2048, vocab_size=248320,
        num_attention_heads=16, num_key_value_heads=2, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=32,
        num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    ),
}
# fmt: on

# A state that lasts, and an output that does not drown the tokens, as in a trained model.
_DELTA_NET = {"dt_bias": -4.0, "norm.weight": 0.25}
LOGPROB_TOLERANCE = 0.1  # of the mean difference: rounding gives a fraction of it, and a wrong model about 4


def random_model(name: str, device: torch.device, **overrides: Any) -> Decoder:
    """Each matrix keeps the scale of its input, so that tokens stay apart and spread over the experts.

    gpt-oss's experts are in MXFP4, as published.
    """
    config = transformers.AutoConfig.for_model(**MODELS[name] | overrides, eos_token_id=None)
    model = build_model(config)
    generator = torch.Generator(device).manual_seed(0)
    for key in model.state_dict():
        weight = allocate(model, key, device, torch.bfloat16)
        if key.endswith("bias") or weight.ndim == 1:
            is_zero = key.endswith("bias") or config.model_type == "qwen3_5_moe_text"  # its norms are zero-centred
            weight.fill_(_DELTA_NET.get(key.partition("self_attn.")[2], not is_zero))
        else:
            weight.normal_(0, 1 if "embed" in key else weight.shape[-1] ** -0.5, generator=generator)
    for layer in model.layers if config.model_type == "gpt_oss" else ():
        layer.mlp.experts = _in_mxfp4(layer.mlp.experts)
    return model


def _in_mxfp4(experts: Any) -> QuantizedExperts:
    matrices = (QuantizedWeight.stack(list(map(encode_mxfp4, m))) for m in (experts.gate_up_proj, experts.down_proj))
    return QuantizedExperts(
        *matrices, activation=experts.activation, limit=experts.limit, gate_up_bias=experts.gate_up_proj_bias,
        down_bias=experts.down_proj_bias,
    )  # fmt: skip


def stock_model(model: Decoder) -> Any:
    """transformers' model on the same memory, as a second copy would not fit. Packed weights are widened."""
    config = copy.deepcopy(model.config)  # continuous batching changes its attention, for good if it fails
    with torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    shapes = {name: tensor.shape for name, tensor in stock.state_dict().items()}
    pieces = match(build_model(model.config), "transformers' model", shapes)
    stock.load_state_dict({name: _as_stock(model, piece) for name, piece in pieces.items()}, assign=True)
    stock.model.rotary_emb = type(stock.model.rotary_emb)(model.config).to(stock.device)
    return stock.eval()


def _as_stock(model: Decoder, piece: WeightSlice) -> Tensor:
    path, _, kind = piece.target.rpartition(".")
    weight = getattr(model.get_submodule(path), kind)
    weight = weight.dequantize(torch.bfloat16) if isinstance(weight, QuantizedWeight) else weight
    if piece.interleaved:
        weight = weight.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return weight.mT.contiguous() if piece.transposed else weight if piece.slots else weight[piece.rows]


@torch.no_grad()
def checked_logprobs(stock: Any, done: Completion) -> float:
    """Against transformers' on the same tokens, with the same experts: near-ties would flip them."""
    assert done.routing is not None
    tokens, new = torch.tensor([done.prompt_token_ids + done.token_ids], device=stock.device), len(done.token_ids)
    with replay_routing(stock, done.routing[:, None]):
        logits = stock(tokens, logits_to_keep=new + 1).logits[0, :-1]
    expected = logits.float().log_softmax(1)[range(new), done.token_ids].cpu()
    error = (torch.tensor(done.logprobs) - expected).abs().mean().item()
    if not error <= LOGPROB_TOLERANCE:
        raise measure.WrongResultError(f"log-probabilities are {error} from transformers', over {LOGPROB_TOLERANCE}")
    return error
