"""What only a GPU can show of sparse attention: the Hopper path, bf16, graphs, repeatability and long contexts."""

import pytest
import torch

from ep_moe.attention import MetadataBuilder
from ep_moe.kernels import sparse_mla, update_pools
from tests.attention import sparse_oracles as oracles
from tests.attention.layers import DEEPSEEK, HIDDEN, sequences
from tests.attention.oracles import FP8, assert_attention
from tests.attention.sparse_layers import small_sparse, stale_cache, transformers_outputs
from tests.kernels.attention.test_indexer import assert_scores, assert_selection
from tests.kernels.test_gpu import BF16, capture, no_host_sync
from tests.oracles import assert_near

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned")]
INDEXERS = {"glm": {"num_heads": 32, "head_dim": 128}, "deepseek": {"num_heads": 64, "head_dim": 128}}


@pytest.mark.parametrize(("heads", "rope_dim", "block_size"), [(128, 64, 64), (64, 0, None), (5, 64, 16)])
def test_attention_at_full_widths_repeats_bit_for_bit(heads, rope_dim, block_size):
    for tokens, selected in ((1, 2051), (7, 2048), (300, 2051), (500, 65)):
        case = oracles.sparse_case(tokens, selected, heads, 512, rope_dim, block_size, **BF16)
        with no_host_sync():
            first, *others = [sparse_mla(**case) for _ in range(20)]
        assert_attention(first, oracles.sparse(**case))
        assert all(torch.equal(out, first[0]) and torch.equal(lse, first[1]) for out, lse in others)


def test_attention_on_the_portable_kernel(change_gpu):
    change_gpu(has_tma=False)
    case = oracles.sparse_case(40, 700, 64, 512, 64, 64, **BF16)
    assert_attention(sparse_mla(**case), oracles.sparse(**case))


def test_attention_over_fp8_latents():
    case = oracles.sparse_case(40, 700, 64, 512, 64, 64, **BF16)
    latents = (64 * case["latent_cache"]).to(FP8)
    scales = 2.0 ** torch.randint(-8, -4, latents.shape[:2], device="cuda")
    expected = oracles.sparse(**case | {"latent_cache": latents.float() * scales[..., None, None]})
    assert_attention(sparse_mla(**case | {"latent_cache": latents}, latent_scales=scales), expected)


def test_attention_past_offset_2_to_the_31_and_the_limit_of_a_grid_axis():
    case = oracles.sparse_case(3, 70, 64, 512, 0, None, **BF16)
    expected, skipped, copies = oracles.sparse(**case), 2**22, 21850
    cache = torch.cat([case["latent_cache"].new_zeros(1).expand(skipped, 512), case["latent_cache"]])
    slots = (case["slots"] + skipped * (case["slots"] >= 0)).int().repeat(copies, 1)
    out, lse = sparse_mla(case["q_latent"].repeat(copies, 1, 1), None, cache, None, slots, case["scale"])
    assert_attention((out[-3:], lse[-3:]), expected)


@pytest.mark.parametrize(("heads", "pool"), [(32, 4), (64, 1)])
@pytest.mark.parametrize("requests", [None, [0, 0, 0, 0, 0, 1, 2, 3, 3]], ids=["decodes", "mixed"])
def test_scores_at_full_widths(heads, pool, requests):
    lengths = [131068, 131069, 131070, 131071, 131072, 0, 3, 255, 256]
    assert_scores(oracles.scores_case(lengths, requests, heads, 128, pool, 64 // pool, **BF16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_largest_indexer(dtype):
    assert_scores(oracles.scores_case([9000, 64, 700], [0, 1, 1], 128, 256, 64, 2, "cuda", dtype))
    k, gates = torch.randn(2, 128, 256, device="cuda", dtype=dtype)
    keys, weights = k.new_empty(1, 2, 256), (torch.randn_like(k[:64]), *torch.randn_like(k[:2]))
    update_pools(keys, k.new_empty(1, 2, 64, 256), k, gates, torch.arange(128, device="cuda"), *weights)
    assert_near(keys[0], oracles.pooled(k, gates, *weights))


@pytest.mark.parametrize(("width", "k"), [(32768, 512), (131072, 2048), (20001, 8192)])
def test_selection_from_long_rows(width, k):
    assert_selection(width, k, "cuda")


def test_pools_do_not_depend_on_the_chunking():
    k, gates, slots = *torch.randn(2, 4096, 128, **BF16), torch.arange(4096, device="cuda", dtype=torch.int32)
    weights, results = (torch.randn(4, 128, **BF16), *torch.randn(2, 128, **BF16)), []
    for chunk in (4096, 7, 129):
        keys, tail = k.new_empty(64, 16, 128), k.new_empty(64, 2, 4, 128)
        for part in slots.split(chunk):
            update_pools(keys, tail, k[part], gates[part], part.clone(), *weights)
        results.append(keys.view(-1, 128))
    assert_near(results[0], oracles.pooled(k, gates, *weights))
    assert all(torch.equal(keys, results[0]) for keys in results)


@pytest.mark.parametrize("family", INDEXERS)
@torch.no_grad()
def test_a_captured_step_follows_new_batches_and_nothing_waits(family):
    layer = small_sparse(family, **BF16, heads=16, widths=DEEPSEEK, **INDEXERS[family], top_k=32)
    inputs, cache, tables = sequences([300, 80, 20], **BF16), stale_cache(layer, 8, 64), [range(5), [6, 5], [7]]
    builder = MetadataBuilder(8, 64, max_num_seqs=4, max_model_len=131072, device="cuda")
    static, x = builder.build_static([], [], [], batch_size=4), torch.zeros(4, HIDDEN, **BF16)
    graph, (out, selection) = capture(lambda: layer.step(x, cache, static))
    with no_host_sync():
        first, _ = layer.step(inputs[0][:279], cache, builder.build([279], [279], tables[:1]))
        packed = torch.cat([inputs[0][279:280], inputs[1][:60]])
        mixed, _ = layer.step(packed, cache, builder.build([1, 60], [280, 60], tables[:2]))
    outputs = [[first, mixed[:1]], [mixed[1:]], []]
    for step in range(20):
        lengths = [281 + step, 61 + step, 1 + step]
        with no_host_sync():
            builder.build_static([1, 1, 1], lengths, tables, batch_size=4)
            x[:3] = torch.stack([each[length - 1] for each, length in zip(inputs, lengths, strict=True)])
            graph.replay()
        eager = layer.step(x, cache, static)
        assert torch.equal(eager[0], out)
        assert torch.equal(eager[1], selection)
        for pieces, row in zip(outputs, out.clone().split(1), strict=False):
            pieces.append(row)
    # In bf16 a near-tie swaps a pool for some tokens, which then differ by far more than rounding.
    actual = torch.cat([piece for pieces in outputs for piece in pieces]).cpu()
    expected = transformers_outputs([layer], inputs)
    agrees = (actual - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)
    assert agrees.float().mean() > 0.75
    assert agrees[:32].all()
    assert agrees[-20:].all()


@pytest.mark.parametrize("family", INDEXERS)
@torch.no_grad()
def test_memory_stays_bounded_at_128k_tokens(family):
    layer = small_sparse(family, **BF16, heads=4, widths=DEEPSEEK, **INDEXERS[family], top_k=2048)
    cache, x = stale_cache(layer, 2048, 64), torch.randn(131072, HIDDEN, **BF16)
    builder = MetadataBuilder(2048, 64, max_num_seqs=1, max_model_len=131072, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for end in range(4096, 131073, 4096):
        out, selection = layer.step(x[end - 4096 : end], cache, builder.build([4096], [end], [range(2048)]))
    # The last chunk's scores alone would take 512 MiB in pools of 4, and 2 GiB without.
    assert torch.cuda.max_memory_allocated() - before < 400 * 2**20
    assert out.isfinite().all()
    chosen = selection[:, :2048]
    assert (chosen[:, 0] >= 0).all()
    assert (chosen.diff() > 0).all()
    assert (chosen[:, -1] <= torch.arange(131072 - 4096, 131072, device="cuda")).all()
