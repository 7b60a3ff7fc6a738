"""The layer, dense and paged, against an fp64 definition and against transformers."""

import pytest
import torch
from torch import nn

from ep_moe.attention import MLA, LatentCache, MetadataBuilder, Rope, Yarn
from tests.attention import layers
from tests.attention.layers import HIDDEN, SMALL, YARN, cache_for, expected_of, sequences, serve, small_mla
from tests.oracles import assert_all_near, assert_near, in_fp64, skip_interpreted_bf16, with_gradients

pytestmark = pytest.mark.usefixtures("poisoned")
VARIANTS = {
    "low_rank_query": {},
    "full_query_with_bias": {"q_lora_rank": None, "bias": True},
    "unrotated": {"rope": None},
    "no_rope_part": {"rope": None, "qk_rope_head_dim": 0},
}
variants = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


def _all_expected(layer, inputs):
    return torch.cat([expected_of(layer, x) for x in inputs])


@variants
def test_dense_outputs_and_gradients(device, options):
    layer, x = small_mla(device, **options), torch.stack(sequences([19, 19], device)).requires_grad_()
    leaves = {"x": x, **dict(layer.named_parameters())}
    wide = in_fp64(leaves)
    expected = with_gradients(torch.stack([expected_of(layer, each, wide) for each in wide["x"]]), wide)
    assert_all_near(with_gradients(layer(x), leaves), expected, torch.float32)


def test_a_mask_and_positions_keep_packed_sequences_apart(device):
    layer, inputs = small_mla(device), sequences([7, 12], device)
    owner = torch.tensor([[0] * 7 + [1] * 12], device=device)
    positions = torch.tensor([[*range(7), *range(10**6, 10**6 + 12)]], device=device)
    out = layer(torch.cat(inputs)[None], positions, owner[:, :, None] == owner[:, None])
    assert_near(out[0], _all_expected(layer, inputs))


@variants
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_chunks_and_decodes_equals_one_dense_pass(device, options, dtype, seed):
    layer, inputs = small_mla(device, dtype, **options), sequences([61, 1, 30, 47, 2], device, dtype)
    served = serve(layer, inputs, seed, speculative=seed)
    assert_near(served, _all_expected(layer, inputs))
    assert_near(served, torch.cat([layer(x[None])[0] for x in inputs]))


def test_a_mix_on_the_kernels(triton_device):
    layer, inputs = small_mla(triton_device, heads=2), sequences([21, 6, 13], triton_device)
    assert_near(serve(layer, inputs, chunks=(1, 2, 6), workspace_blocks=3), _all_expected(layer, inputs))


@pytest.mark.parametrize(
    "options",
    [
        {"rope": layers.rope_of(None), "bias": True},
        {"rope": layers.rope_of(YARN), "q_lora_rank": None},
        {"rope": layers.rope_of({"factor": 40.0, "original_max_position_embeddings": 64, "beta_fast": 4.0}, False)},
    ],
    ids=["plain", "yarn", "yarn_without_mscale_in_halves"],
)
def test_dense_and_paged_equal_transformers(device, options):
    layer, inputs = small_mla(device, **options), sequences([33, 5, 20], device)
    expected = layers.transformers_outputs(layer, inputs)
    assert_near(torch.cat([layer(x[None])[0] for x in inputs]), expected)
    assert_near(serve(layer, inputs), expected)


@pytest.mark.parametrize(
    ("dtype", "widths"), [(torch.float32, SMALL), (torch.bfloat16, layers.DEEPSEEK)], ids=["fp32", "bf16"]
)
@torch.no_grad()
def test_a_prefill_without_context_beside_one_with_three_chunks(any_device, dtype, widths, request):
    skip_interpreted_bf16(any_device, dtype, request)
    layer, inputs = small_mla(any_device, dtype, heads=1, **widths), sequences([3, 133], any_device, dtype)
    cache, tables = cache_for(layer, 4, 64), [[2], [3, 0, 1]]
    builder = MetadataBuilder(4, 64, max_num_seqs=2, max_model_len=192, workspace_tokens=64, device=any_device)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)  # filling the cache is not what is tested
        layer.step(inputs[1][:130], cache, builder.build([130], [130], tables[1:]))
    metadata = builder.build([3, 3], [3, 133], tables)
    assert metadata.prefill.chunked_context.seq_tot == [64, 64, 2]
    out = layer.step(torch.cat([x[-3:] for x in inputs]), cache, metadata)
    assert_near(out, torch.cat([expected_of(layer, x)[-3:] for x in inputs]))


def test_an_fp8_cache_is_close_and_rounds_alike_however_the_tokens_come(device):
    layer, inputs = small_mla(device), sequences([40, 9], device)
    served, expected = serve(layer, inputs, fp8=True), _all_expected(layer, inputs)
    assert 1e-3 < (served - expected).norm() / expected.norm() < 2**-4  # e4m3's largest relative error
    assert_near(serve(layer, inputs, chunks=[40], fp8=True), served)


def test_under_autocast(device):
    layer, inputs = small_mla(device), sequences([30, 9], device)
    with torch.autocast(device.type, torch.bfloat16):
        outputs = serve(layer, inputs, dtype=torch.bfloat16), torch.cat([layer(x[None])[0] for x in inputs])
    for out in outputs:
        assert out.dtype == torch.bfloat16
        assert_near(out, _all_expected(layer, inputs))


def test_absorbed_weights_have_their_shapes_and_follow_a_reload():
    layer = MLA(8, 256, kv_lora_rank=32, qk_nope_head_dim=64, qk_rope_head_dim=2, v_head_dim=128, rope=Rope())
    layer.absorbed_weights()
    weight = torch.randn(256, 64 + 128, 32)
    layer.kv_b_proj.load_state_dict({"weight": weight.flatten(0, 1)}, assign=True)
    w_uk_t, w_uv = layer.absorbed_weights()
    assert (w_uk_t.shape, w_uv.shape) == ((256, 64, 32), (256, 32, 128))
    assert torch.equal(torch.cat([w_uk_t, w_uv.mT], 1), weight)


@torch.no_grad()
def test_no_tokens(any_device):
    layer, x = small_mla(any_device), torch.zeros(0, HIDDEN, device=any_device)
    metadata = MetadataBuilder(2, 4, max_num_seqs=1, max_model_len=8, device=any_device).build([], [], [])
    assert layer.step(x, cache_for(layer, 2, 4), metadata).shape == (0, HIDDEN)
    assert layer(x[None]).shape == (1, 0, HIDDEN)


@torch.no_grad()
def test_both_forms_compile_into_one_graph(device):
    torch.compiler.reset()
    layer, inputs = small_mla(device), sequences([1, 9], device)
    options = {"fullgraph": True, "backend": "aot_eager"}
    assert_near(torch.compile(layer, **options)(inputs[1][None])[0], expected_of(layer, inputs[1]))
    builder, cache = MetadataBuilder(4, 4, max_num_seqs=2, max_model_len=9, device=device), cache_for(layer, 4, 4)
    layer.step(inputs[1][:5], cache, builder.build([5], [5], [[1, 2]]))
    metadata = builder.build([1, 4], [1, 9], [[0], [1, 2, 3]])
    out = torch.compile(layer.step, **options)(torch.cat([inputs[0], inputs[1][5:]]), cache, metadata)
    assert_near(out, _all_expected(layer, inputs)[[0, 6, 7, 8, 9]])


def test_step_follows_the_norms_own_eps(device):
    layer, inputs = small_mla(device), sequences([9], device)
    layer.kv_a_layernorm.eps = 0.5
    assert_near(serve(layer, inputs), layer(inputs[0][None])[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer, cache: layer.kv_b_proj.register_forward_hook(lambda *_: None), "kv_b_proj has a hook"),
        (lambda layer, cache: setattr(layer, "kv_b_proj", nn.Linear(24, 88)), "kv_b_proj has a bias"),
        (lambda layer, cache: setattr(layer, "kv_a_layernorm", nn.LayerNorm(24)), "expected an nn.RMSNorm"),
        (lambda layer, cache: setattr(cache, "latent", torch.zeros(2, 4, 1, 32)[..., :24]), "expected a contiguous"),
    ],
)
@torch.no_grad()
def test_step_refuses_what_it_would_misread(change, message):
    layer = small_mla("cpu")
    change(layer, cache := cache_for(layer, 2, 4))
    metadata = MetadataBuilder(2, 4, max_num_seqs=1, max_model_len=8).build([1], [1], [[0]])
    with pytest.raises((TypeError, ValueError), match=message):
        layer.step(torch.zeros(1, HIDDEN), cache, metadata)


def test_a_short_table_that_is_padded_with_zeros_is_refused():
    with pytest.raises(ValueError, match=r"block_tables\[0\] holds block 0 twice"):
        MetadataBuilder(4, 4, max_num_seqs=1, max_model_len=12).build([1], [9], [[2, 0, 0]])


def test_step_names_what_does_not_fit():
    layer, x = small_mla("cpu"), torch.zeros(3, HIDDEN)
    metadata, cache = (
        MetadataBuilder(2, 4, max_num_seqs=1, max_model_len=8).build([3], [3], [[1]]),
        cache_for(layer, 2, 4),
    )
    with pytest.raises(RuntimeError, match="no_grad"):
        layer.step(x, cache, metadata)
    layer.requires_grad_(False)
    for arguments, message in [
        ((x[:2], cache), "x has shape"),
        ((x, cache_for(layer, 1, 8)), r"cache.latent has shape .* expected \[2, 4, 1, 24\]"),
        ((x, LatentCache(2, 4, 24, 0)), "RoPE keys of width 0"),
        ((x, cache_for(layer, 2, 4, dtype=torch.float16)), "cache has dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.step(*arguments, metadata)
    layer.kv_b_proj = nn.Sequential(layer.kv_b_proj)
    with pytest.raises(TypeError, match="kv_b_proj is a Sequential"):
        layer.step(x, cache, metadata)
    assert cache.latent.isnan().all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLA(8, 2, **SMALL | {"qk_rope_head_dim": 3}, rope=Rope()), "qk_rope_head_dim is 3"),
        (lambda: MLA(8, 2, **SMALL | {"kv_lora_rank": 2048}, rope=None), "kv_lora_rank is 2048"),
        (lambda: MLA(8, 2, **SMALL, rope=10000.0), "expected a Rope"),
        (lambda: Rope(yarn=YARN), "expected a Yarn"),
        (lambda: Rope(0.0), "theta is 0.0"),
        (lambda: Yarn(0.5, 64), "factor is 0.5"),
        (lambda: small_mla("cpu")(torch.zeros(5, HIDDEN)), "x has shape"),
        (lambda: small_mla("cpu")(torch.zeros(1, 5, HIDDEN), mask=torch.ones(1, 5, 5)), "mask has dtype"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
