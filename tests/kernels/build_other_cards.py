"""Compiles operators at published models' sizes for a card that is not Hopper, with no GPU.

The arguments are the card, the dtype and the operators, by default all. Each line of the report is JSON.
"""

import json
import sys
from functools import partial
from unittest import mock

import torch

from benchmarks.compile_only import compile_only
from ep_moe import kernels
from ep_moe._utils import checks
from ep_moe.attention import KDA, KDAState, LatentCache, MetadataBuilder, Rope
from ep_moe.kernels.attention.gqa.paged import Context, gqa_decode, gqa_prefill
from ep_moe.kernels.attention.gqa.store import Preparation, store_keys
from ep_moe.kernels.attention.indexer.search import Contexts, search
from ep_moe.kernels.attention.indexer.store import store_pools
from ep_moe.kernels.attention.mla.prefill import mla_prefill
from ep_moe.kernels.comm import address, transfer
from ep_moe.kernels.comm.buffers import Peers
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.dense.hyper_connections import Mixing, read_streams, write_streams
from ep_moe.kernels.dense.norm import add_and_norm
from ep_moe.kernels.experts.gemv import gemv_experts, project
from ep_moe.parallel.placement.layer import Placement
from tests.kernels.dense.build_training import step
from tests.kernels.quant.cases import FORMATS, random_weight

integers = partial(torch.zeros, dtype=torch.int32)


def experts(empty, tokens):
    x, gate_up, down = (empty(*shape).requires_grad_() for shape in ((tokens, 1024), (4, 1024, 1024), (4, 1024, 512)))
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            weights, ids, _ = kernels.fused_topk(x, empty(tokens, 4), 2, True)
            out = kernels.fused_experts(x, gate_up, down, ids, weights.requires_grad_())
    out.backward(empty(*out.shape))


def quantized(empty, format, tokens):
    gate_up, down = (random_weight(format, 2, rows, depth)[0] for rows, depth in ((2048, 2304), (2304, 1024)))
    kernels.quantized_experts(empty(tokens, 2304), gate_up, down, integers(tokens, 1), torch.ones(tokens, 1))


def gqa(empty, width):
    cache, gain = empty(2, 2, 4, 64, width), empty(width)
    how = Preparation(gain, gain, 1e-6, None, torch.empty(width // 2, dtype=torch.float64), 1.0)
    context = Context(cache, integers(3, 5), integers(3), 0.1, None)
    queries = store_keys(cache, empty(300, 40 * width), integers(300), integers(300), how)
    gqa_prefill(queries, queries, integers(4), context)
    gqa_decode(*empty(2, 3, 32, width), context)


def mla_decode(empty, fp8=False):
    cache = LatentCache(2, 64, 512, 64, fp8=fp8, dtype=empty().dtype)
    cache.store(empty(3, 576), integers(3), integers(3), empty(512), rope=Rope())
    q, pages = empty(3, 128, 576), (cache.latent, cache.rope, integers(3, 2), integers(3))
    kernels.mla_decode(q[..., :512], q[..., 512:], *pages, 0.1, latent_scales=cache.scales)


def mla_prompt(empty, key, value):
    part = mla_prefill(empty(300, 2, key + 64), empty(300, 2, key + value), empty(300, 64), integers(3), None, 0.1)
    kernels.merge_attention(*part, *part)


def sparse(empty, heads):
    keys, k, each = empty(9, 16, 128), empty(300, 128), integers(300)
    store_pools(keys, empty(9, 2, 4, 128), k, k, each, empty(4, 128), empty(128), empty(128), 1e-6)
    contexts = Contexts(integers(40, 999), each, each, 20)
    slots = search(empty(300, heads, 128), empty(300, heads), keys, contexts, 2048, 4, True)
    kernels.sparse_mla(empty(300, 64, 512), None, empty(999, 512), None, slots, 0.1)


def kda(empty):
    dtype = empty().dtype
    layer, builder = (
        KDA(2304, 2, 128, lower_bound=None, dtype=dtype),
        MetadataBuilder(64, 2048, max_num_seqs=64, max_model_len=2048),
    )
    for lengths in ([1, 1], [1, 5, 333]):
        metadata = builder.build(lengths, lengths, [[block] for block in range(len(lengths))])
        state = KDAState(len(lengths), 2, 128, dtype=dtype)
        with torch.no_grad():
            layer.step(empty(sum(lengths), 2304), state, metadata, torch.arange(len(lengths)).int())
    kernels.kda(*empty(3, 333, 2, 128), torch.empty(333, 2, 128), torch.empty(333, 2))


def one_token(empty):
    x, ids = empty(1, 2048), integers(1, 8)
    add_and_norm(x, x, 1.0, empty(2048), 1e-6)
    streams, mixing = empty(2, 4, 4096), Mixing(torch.empty(24), torch.empty(3), 20, 1e-6)
    write_streams(streams, *read_streams(streams, torch.empty(2, 24), mixing, empty(4096), 1e-5))
    project(x, empty(5120, 2048))
    gemv_experts(x, empty(8, 1536, 2048), empty(8, 2048, 768), ids, ids.float(), Activation("silu"), None)


def sampling(empty):
    for rows in (1, 512):
        k, p = torch.ones(rows, dtype=torch.int64), torch.ones(rows)
        kernels.sample_logits(empty(rows, 151936), k, p, temperature=p, min_p=p, seeds=k, positions=k)


def dispatch(empty):
    x, ids, weights = empty(8, 7168), integers(8, 8), torch.empty(8, 8)
    destinations = address.empty_destinations(ids)
    rows, replicas = address.SenderRows(0, 8, 8, 0, 0), Placement(256, 8).replica_table(x.device)
    address.address_into(destinations, weights, ids, Peers(), rows, ids, weights, replicas)
    transfer.pack_into(x, None, Peers(), x, destinations)
    transfer.unpack_into(x, x, None, ids, None)
    transfer.collect_into(x, x, Peers(), destinations)


OPERATORS = {
    **{f"experts-{tokens}": partial(experts, tokens=tokens) for tokens in (8, 64, 4096)},
    **{
        f"{format}-{tokens}": partial(quantized, format=format, tokens=tokens)
        for format in FORMATS
        for tokens in (8, 999)
    },
    **{f"gqa-{width}": partial(gqa, width=width) for width in (64, 128, 256, 512)},
    "training": step,
    "mla-decode": mla_decode,
    "mla-decode-fp8": partial(mla_decode, fp8=True),
    "mla-prefill-128": partial(mla_prompt, key=128, value=128),
    "mla-prefill-256": partial(mla_prompt, key=192, value=256),
    **{f"sparse-{heads}": partial(sparse, heads=heads) for heads in (32, 64)},
    **{operator.__name__: operator for operator in (kda, one_token, sampling, dispatch)},
}

if __name__ == "__main__":
    card, dtype, *names = sys.argv[1:]
    for name in names or OPERATORS:
        report = {"operator": name, "error": None}
        # Nothing is computed, so no value can be checked.
        with compile_only(card) as compiled, mock.patch.object(checks, "check_values"):
            try:
                OPERATORS[name](lambda *shape: torch.empty(shape, dtype=getattr(torch, dtype)))
            except Exception as error:
                report["error"] = f"{type(error).__name__}: {error}"
        shared = sorted((kernel.metadata.shared, kernel.name) for kernel in compiled)
        print(json.dumps(report | {"shared_bytes": {name: size for size, name in shared}}), flush=True)
