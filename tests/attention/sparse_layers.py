"""Sparse layers of both families, transformers' layers with the same weights, and a stack that `serve` can drive."""

import torch
from torch import nn

from ep_moe.attention import Indexer, SparseMLA
from tests.attention.layers import HIDDEN, SMALL, YARN, rope_of

Q_RANK = 20


def small_sparse(family, device, dtype=torch.float32, heads=4, widths=SMALL, shared=False, **indexer_options):
    """Built on the meta device, as a loader would. With few indexer heads, ties at 0 would decide the selection."""
    options = {"num_heads": 16, "head_dim": 24, "top_k": 8}
    if family == "glm":
        options["pool_size"], own = 4, {"qk_rope_head_dim": 0, "rope": None, "eps": 1e-5}
    else:
        options |= {"rope": rope_of(YARN, interleaved=False), "rope_dim": widths["qk_rope_head_dim"]}
        own = {"rope": rope_of(YARN)}
    with torch.device("meta"):
        indexer = None if shared else Indexer(HIDDEN, Q_RANK, **options | indexer_options)
        layer = SparseMLA(HIDDEN, heads, q_lora_rank=Q_RANK, indexer=indexer, **widths | own)
    torch.manual_seed(shared)
    for parameter in layer.to_empty(device="cpu").parameters():
        nn.init.normal_(parameter, *((1, 0.2) if parameter.ndim == 1 else (0, parameter.shape[1] ** -0.5)))
    return layer.to(device, dtype)


def stale_cache(layer, num_blocks, block_size, **options):
    """Full of NaN, as a block that another request has given back may be."""
    cache = layer.new_cache(num_blocks, block_size, **options)
    for tensor in vars(cache).values():
        if isinstance(tensor, torch.Tensor):
            tensor.fill_(torch.nan)
    return cache


class Stack:
    """Layers that take the same input and hand their selection on, with their outputs side by side."""

    def __init__(self, *layers):
        self.layers, self.caches = layers, None

    def __getattr__(self, name):
        return getattr(self.layers[0], name)

    def step(self, x, like, metadata):
        self.caches = self.caches or [stale_cache(layer, *like.latent.shape[:2]) for layer in self.layers]
        outputs, selection = [], None
        for layer, cache in zip(self.layers, self.caches, strict=True):
            out, selection = layer.step(x, cache, metadata, selection)
            outputs.append(out)
        return torch.cat(outputs, 1)


def _their_model(layers):
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
    from transformers.models.glm5_next import modeling_glm5_next as glm

    first, indexer, count = layers[0], layers[0].indexer, len(layers)
    options = {name: getattr(first, name) for name in (*SMALL, "q_lora_rank", "hidden_size")} | {
        "num_attention_heads": first.num_heads, "num_key_value_heads": first.num_heads, "num_hidden_layers": count,
        "index_n_heads": indexer.num_heads, "index_head_dim": indexer.head_dim, "index_topk": indexer.top_k,
        "vocab_size": 8, "intermediate_size": 8, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None,
        "attn_implementation": "eager",
    }  # fmt: skip
    if first.rope is not None:
        rope = {"rope_type": "yarn", "rope_theta": first.rope.theta, **vars(first.rope.yarn)}
        config = deepseek.DeepseekV32Config(
            **options, first_k_dense_replace=count, max_position_embeddings=2560, rope_parameters=rope
        )
        return deepseek.DeepseekV32Model(config)
    config = glm.Glm5NextTextConfig(
        **options, rms_norm_eps=first.eps, layer_types=["deepseek_sparse_attention"] * count,
        mlp_layer_types=["dense"] * count, indexer_types=["full" if layer.indexer else "shared" for layer in layers],
        index_kpool=indexer.pool_size, index_kpool_always_select_tail=indexer.select_tail,
    )  # fmt: skip
    return glm.Glm5NextTextModel(config)


@torch.no_grad()
def transformers_outputs(layers, inputs):
    """What a `Stack` should give, on the CPU in fp32. A whole model makes the masks, which differ between versions."""
    model, outputs = _their_model(layers).eval(), []
    for theirs, ours in zip(model.layers, layers, strict=True):
        theirs.self_attn.load_state_dict(ours.state_dict())
        theirs.input_layernorm.register_forward_hook(lambda *_: x[None].cpu().float())
        theirs.self_attn.register_forward_hook(lambda module, arguments, out: outputs[-1].append(out[0][0]))
    for x in inputs:
        outputs.append([])
        model(torch.zeros(1, len(x), dtype=torch.int64), use_cache=False)
    return torch.cat([torch.cat(each, 1) for each in outputs])
