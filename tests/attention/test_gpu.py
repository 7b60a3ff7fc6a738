"""The layer with DeepSeek-V3's widths in bf16, where it takes the Hopper kernels."""

import pytest
import torch

from ep_moe.attention import LatentCache, MetadataBuilder, Rope
from tests.attention import layers
from tests.attention.layers import DEEPSEEK, HIDDEN, cache_for, expected_of, sequences, serve, small_mla
from tests.attention.oracles import rms
from tests.kernels.test_gpu import BF16, capture, no_host_sync
from tests.oracles import assert_near

pytestmark = pytest.mark.gpu
SERVER = {"block_size": 64, "chunks": (1, 1, 2, 3, 70, 200), "workspace_blocks": 4}


@pytest.mark.usefixtures("poisoned")
def test_a_mix_equals_the_dense_pass_and_transformers():
    layer = small_mla(**BF16, heads=16, **DEEPSEEK, rope=layers.rope_of(layers.YARN | {"mscale_all_dim": 0.3}))
    inputs = sequences([900, 1, 333, 64], **BF16)
    expected = layers.transformers_outputs(layer, inputs)
    assert_near(serve(layer, inputs, **SERVER), expected)
    assert_near(torch.cat([layer(x[None])[0] for x in inputs]), expected)
    assert (serve(layer, inputs, **SERVER, fp8=True).cpu() - expected).norm() < 2**-4 * expected.norm()


@pytest.mark.parametrize("speculative", [0, 2])
@torch.no_grad()
def test_a_captured_step_follows_new_batches_and_nothing_waits(speculative):
    layer, inputs = small_mla(**BF16, heads=16, **DEEPSEEK), sequences([640, 80, 20], **BF16)
    cache, tables = cache_for(layer, 13, 64), [range(10), [11, 10], [12]]
    limits = {"max_num_seqs": 4, "max_model_len": 640, "workspace_tokens": 256}
    builder = MetadataBuilder(13, 64, **limits, num_speculative_tokens=speculative, device="cuda")
    static = builder.build_static([], [], [], batch_size=4)
    x = torch.zeros(static.num_input_tokens, HIDDEN, **BF16)
    graph, out = capture(lambda: layer.step(x, cache, static))
    done, expected = [600, 62, 0], [expected_of(layer, each) for each in inputs]
    with no_host_sync():
        layer.step(inputs[0][:500], cache, builder.build([500], [500], tables[:1]))
        layer.step(
            torch.cat([inputs[0][500:600], inputs[1][:62]]), cache, builder.build([100, 62], done[:2], tables[:2])
        )
    for counts in ([1, 1 + speculative], [1 + speculative, 1, 1], [1], [1, 1, 1 + speculative]):
        new = [slice(before, before + count) for before, count in zip(done, counts, strict=False)]
        done[: len(counts)] = [part.stop for part in new]
        with no_host_sync():
            builder.build_static(counts, done[: len(counts)], tables[: len(counts)], batch_size=4)
            x[: sum(counts)] = torch.cat([inputs[b][part] for b, part in enumerate(new)])
            graph.replay()
        assert_near(out[: sum(counts)], torch.cat([expected[b][part] for b, part in enumerate(new)]))


def test_the_store_reaches_past_offset_2_to_the_31():
    cache, kv, weight = (
        LatentCache(65537, 64, 512, 64, **BF16),
        torch.randn(70000, 576, **BF16),
        torch.ones(512, **BF16),
    )
    slots = 65537 * 64 - 70000 + torch.arange(70000, device="cuda", dtype=torch.int32)
    cache.store(kv, slots, 0 * slots, weight, rope=Rope())
    assert_near(cache.latent.view(-1, 512)[-70000:], rms(kv[:, :512].double(), weight))
    assert torch.equal(cache.rope.view(-1, 64)[-70000:], kv[:, 512:])
