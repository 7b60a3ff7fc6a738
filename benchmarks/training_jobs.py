"""Training jobs for one GPU: those that `ep-moe plan` is fitted to, and those that are held out to test it.

The models have published widths and fewer layers. No model of a held-out job is in the first list.
"""

from typing import Any, NamedTuple

from ep_moe.bench.models import MODELS


class TrainingJob(NamedTuple):
    config: dict[str, Any]
    options: dict[str, Any]  # of `ep-moe train`
    documents: tuple[int, int] | None = None  # the least and the most tokens of one. By default each fills its row.
    packed: str | None = None  # the experts' format


# fmt: off
_QWEN3, _V2_LITE = MODELS["qwen3-30b-a3b"], MODELS["deepseek-v2-lite"]
_GPT_OSS, _QWEN3_5 = MODELS["gpt-oss-20b"], MODELS["qwen3.5-35b-a3b"]
_GEMMA_4 = dict(
    model_type="gemma4_text", hidden_size=2816, vocab_size=262144, num_attention_heads=16, num_key_value_heads=8,
    head_dim=256, global_head_dim=512, num_global_key_value_heads=2, attention_k_eq_v=True, sliding_window=1024,
    intermediate_size=2112, enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    hidden_size_per_layer_input=0, final_logit_softcapping=30.0,
)
_OLMOE = dict(
    model_type="olmoe", hidden_size=2048, vocab_size=50304, num_attention_heads=16, intermediate_size=1024,
    num_experts=64, num_experts_per_tok=8,
)
_GRANITE_3B = dict(
    model_type="granitemoe", hidden_size=1536, vocab_size=49155, num_attention_heads=24, num_key_value_heads=8,
    intermediate_size=512, num_local_experts=40, num_experts_per_tok=8, tie_word_embeddings=True,
    embedding_multiplier=12.0, attention_multiplier=1 / 64, residual_multiplier=0.22, logits_scaling=6.0,
    max_position_embeddings=131072,
)
_DEEPSEEK_V3 = dict(model_type="deepseek_v3", n_routed_experts=32, first_k_dense_replace=1)  # one rank in 8
_GLM_4_5_AIR = dict(model_type="glm4_moe", head_dim=128, attention_bias=True)
_LFM2 = dict(model_type="lfm2_moe", layer_types=["conv", "conv", "full_attention", "conv"] * 2)
# fmt: on

_LORA, _FULL, _SELECTIVE = {"lora_rank": 16}, {"checkpoint_activations": True}, {"selective_checkpointing": True}


def _job(
    model: Any, layers: int, shape: tuple[int, int, int], options: dict[str, Any] | None = None, **rest: Any
) -> TrainingJob:
    """`model` is a config, or a family with transformers' default sizes."""
    model = {"model_type": model} if isinstance(model, str) else model
    sizes = dict(zip(("batch_size", "micro_batch_size", "seq_len"), shape, strict=True))
    return TrainingJob(model | {"num_hidden_layers": layers}, sizes | (options or {}), **rest)


FITTED = {
    "qwen3": _job(_QWEN3, 4, (4, 4, 4096)),
    "qwen3-packed": _job(_QWEN3, 4, (2, 1, 16384), _FULL, documents=(32, 992)),
    "qwen3-lora": _job(_QWEN3, 6, (2, 2, 8192), _LORA, documents=(500, 4000)),
    "v2-lite": _job(_V2_LITE, 5, (8, 4, 4096)),
    "v2-lite-lora": _job(_V2_LITE, 6, (1, 1, 16384), _LORA | _SELECTIVE, documents=(1000, 8000)),
    "gpt-oss-20b": _job(_GPT_OSS, 2, (4, 4, 4096)),
    "gpt-oss-20b-lora": _job(_GPT_OSS, 4, (1, 1, 16384), _LORA | _FULL),
    "qwen3-nf4": _job(_QWEN3, 4, (4, 4, 4096), _LORA | _FULL, packed="nf4"),
    "qwen3-long": _job(_QWEN3, 3, (1, 1, 40960), _SELECTIVE),
    "qwen3-short": _job(_QWEN3, 4, (4, 1, 1024)),
    "qwen3-short-lora": _job(_QWEN3, 6, (4, 1, 2048), _LORA | _FULL),
    "qwen3-few-experts": _job(_QWEN3 | {"num_experts": 32}, 8, (4, 1, 1024)),
    "qwen3-bf16": _job(_QWEN3, 6, (4, 2, 4096), {"master_weights": False}),
    "qwen3-muon": _job(_QWEN3, 3, (2, 2, 4096), {"optimizer": "muon"}),
    "qwen3.5-lora": _job(_QWEN3_5, 4, (4, 4, 2048), _LORA | _FULL),
    "gemma-4-lora": _job(_GEMMA_4, 6, (2, 2, 4096), _LORA),
    "olmoe": _job(_OLMOE, 6, (8, 4, 4096)),
    "deepseek-v3-lora": _job(_DEEPSEEK_V3, 4, (2, 1, 8192), {"lora_rank": 8} | _SELECTIVE),
    "gpt-oss-120b-lora": _job(
        _GPT_OSS | {"num_local_experts": 128}, 4, (3, 3, 6144), {"lora_rank": 8} | _FULL, documents=(200, 3000),
        packed="mxfp4",
    ),
    "mixtral": _job("mixtral", 2, (12, 6, 2048), documents=(100, 1500)),
    "afmoe-lora": _job("afmoe", 8, (8, 4, 4096), _LORA | _FULL, documents=(100, 2500)),
    "lfm2": _job(_LFM2, 8, (6, 2, 8192), documents=(300, 5000)),
}  # fmt: skip

HELD_OUT = {
    "glm-4.5-air-lora": _job(_GLM_4_5_AIR, 8, (2, 2, 8192), _LORA | _FULL, documents=(300, 6000)),
    "qwen1.5-moe": _job("qwen2_moe", 4, (8, 4, 4096), documents=(100, 3000)),
    "ernie-4.5-long": _job("ernie4_5_moe", 4, (2, 1, 24576), _SELECTIVE),
    "minimax-m2-nf4": _job("minimax_m2", 6, (4, 4, 4096), {"lora_rank": 8} | _FULL, packed="nf4"),
    "glm-4.7-flash": _job("glm4_moe_lite", 7, (6, 3, 6144), {"master_weights": False}),
    "granite-3b-long": _job(_GRANITE_3B, 12, (1, 1, 32768), _FULL),
}
