"""Small MLA layers, transformers' layer with the same weights, and a server's loop around them."""

import random

import torch
from torch import nn

from ep_moe.attention import MLA, LatentCache, MetadataBuilder, Rope, Yarn, reorder_batch
from tests.attention import oracles

SMALL = {"kv_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
DEEPSEEK = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
HIDDEN = 40
YARN = {"factor": 40.0, "original_max_position_embeddings": 64, "mscale": 0.7, "mscale_all_dim": 1.3}


def small_mla(device, dtype=torch.float32, heads=4, **options):
    torch.manual_seed(0)
    layer = MLA(HIDDEN, heads, **SMALL | {"rope": Rope(), "q_lora_rank": 20} | options)
    for parameter in layer.parameters():  # large enough that attention is far from uniform
        if parameter.ndim == 1:
            nn.init.normal_(parameter, 1, 0.2)
        else:
            nn.init.normal_(parameter, 0, parameter.shape[1] ** -0.5)
    return layer.to(device, dtype)


def sequences(lengths, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(length, HIDDEN, generator=generator).to(device, dtype) for length in lengths]


def expected_of(layer, x, parameters=None):
    parameters = parameters or {name: tensor.double() for name, tensor in layer.state_dict().items()}
    return oracles.mla(x.double(), parameters, layer.num_heads, layer.qk_nope_head_dim, layer.rope and layer.rope.theta)


def cache_for(layer, num_blocks, block_size, **options):
    """Full of NaN, as a block that another request has given back may be."""
    weight = layer.o_proj.weight
    options = {"device": weight.device, "dtype": weight.dtype} | options
    cache = LatentCache(num_blocks, block_size, layer.kv_lora_rank, layer.qk_rope_head_dim, **options)
    for tensor in (cache.latent, cache.rope, cache.scales):
        if tensor is not None:
            tensor.fill_(torch.nan)
    return cache


def rope_of(yarn, interleaved=True):
    return Rope(500.0, yarn and Yarn(**yarn), interleaved)


@torch.no_grad()
def transformers_outputs(layer, inputs):
    """DeepSeek-V3's attention with this layer's weights, on the CPU in fp32."""
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    yarn = {name: value for name, value in vars(layer.rope.yarn).items() if value} if layer.rope.yarn else {}
    config = deepseek.DeepseekV3Config(
        hidden_size=HIDDEN,
        num_attention_heads=layer.num_heads,
        num_key_value_heads=layer.num_heads,
        attention_bias=layer.o_proj.bias is not None,
        max_position_embeddings=2560,
        rope_interleave=layer.rope.interleaved,
        rope_parameters={"rope_type": "yarn" if yarn else "default", "rope_theta": layer.rope.theta, **yarn},
        attn_implementation="eager",
        **{name: getattr(layer, name) for name in (*SMALL, "q_lora_rank")},
    )
    theirs, rotary = deepseek.DeepseekV3Attention(config, 0), deepseek.DeepseekV3RotaryEmbedding(config)
    theirs.load_state_dict(layer.state_dict())

    def run(x):
        mask = torch.full((len(x), len(x)), -torch.inf).triu(1)
        return theirs(x[None], rotary(x, torch.arange(len(x))[None]), mask[None, None])[0][0]

    return torch.cat([run(x.cpu().float()) for x in inputs])


@torch.no_grad()
def serve(
    layer, inputs, seed=0, block_size=4, chunks=(1, 1, 2, 3, 9, 20), speculative=2, workspace_blocks=6, **options
):
    """Feed each sequence in random pieces, in mixed and padded batches. Return all outputs, concatenated."""
    rng, width = random.Random(seed), -(-max(map(len, inputs)) // block_size)
    blocks = rng.sample(range(len(inputs) * width), len(inputs) * width)
    cache = cache_for(layer, len(blocks), block_size, **options)
    builder = MetadataBuilder(
        len(blocks), block_size, max_num_seqs=len(inputs), max_model_len=width * block_size,
        num_speculative_tokens=speculative, workspace_tokens=workspace_blocks * block_size, device=inputs[0].device,
    )  # fmt: skip
    done, outputs = [0] * len(inputs), [[] for _ in inputs]
    while batch := [(b, min(rng.choice(chunks), len(x) - done[b])) for b, x in enumerate(inputs) if done[b] < len(x)]:

        def swap(i, j, batch=batch):
            batch[i], batch[j] = batch[j], batch[i]

        reorder_batch([count for _, count in batch], swap, builder.decode_threshold)
        counts, padding = [count for _, count in batch], inputs[0].new_full((rng.randrange(3), HIDDEN), torch.nan)
        x = torch.cat([*(inputs[b][done[b] : done[b] + count] for b, count in batch), padding])
        lengths, tables = [done[b] + count for b, count in batch], [blocks[b * width :][:width] for b, _ in batch]
        out = layer.step(x, cache, builder.build(counts, lengths, tables, num_input_tokens=len(x)))
        for (b, count), piece in zip(batch, out[: sum(counts)].split(counts), strict=True):
            outputs[b].append(piece)
            done[b] += count
    return torch.cat([piece for pieces in outputs for piece in pieces])
