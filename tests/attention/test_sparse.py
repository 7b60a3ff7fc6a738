"""`SparseMLA` and its `Indexer` against transformers' GLM-5.3-Flash and DeepSeek-V3.2."""

import pytest
import torch

from ep_moe.attention import IndexedCache, Indexer, MetadataBuilder, Rope, SparseMLA
from tests.attention.layers import HIDDEN, SMALL, cache_for, sequences, serve
from tests.attention.sparse_layers import Stack, small_sparse, stale_cache, transformers_outputs
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")
FAMILIES = ["glm", "deepseek"]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def builder_for(device="cpu", **options):
    return MetadataBuilder(8, 8, max_num_seqs=4, max_model_len=32, device=device, **options)


@pytest.mark.parametrize(
    ("family", "options", "speculative"),
    [
        ("glm", {}, 0),
        ("glm", {"pool_size": 2, "select_tail": False}, 0),
        ("glm", {"pool_size": 1}, 0),
        ("deepseek", {"top_k": 4}, 0),
        ("deepseek", {}, 2),
    ],
)
def test_any_chunking_equals_transformers(device, family, options, speculative):
    layers = [small_sparse(family, device, **options)]
    layers += [small_sparse(family, device, shared=True)] if family == "glm" else []
    inputs = sequences([70, 1, 32], device)
    expected = transformers_outputs(layers, inputs)
    if not layers[0].indexer.select_tail:  # with nothing to attend to, transformers attends to everything
        expected[[0, 70, 71]] = 0
    for seed, block_size in enumerate([4] if options else [4, 16]):
        assert_near(serve(Stack(*layers), inputs, seed, block_size, speculative=speculative), expected)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_interpreted_kernels_equal_transformers(triton_device, family):
    layer, inputs = small_sparse(family, triton_device, top_k=4), sequences([11, 2], triton_device)
    out = serve(Stack(layer), inputs, chunks=(1, 5), speculative=0)
    assert_near(out, transformers_outputs([layer], inputs))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shared_prefix_is_only_read_and_padded_decodes_write_nothing(device, family):
    layer, builder = small_sparse(family, device), builder_for(device)
    cache, (first, second) = stale_cache(layer, 8, 8), sequences([19, 27], device)
    second[:16] = first[:16]
    expected = transformers_outputs([layer], [second])
    layer.step(first, cache, builder.build([19], [19], [[0, 5, 2]]))
    tensors = [tensor for tensor in vars(cache).values() if isinstance(tensor, torch.Tensor)]
    before, table = [tensor[[0, 5, 7]] for tensor in tensors], [[0, 5, 2, 1]]
    outputs = [layer.step(second[16:22], cache, builder.build([6], [22], table))[0]]
    for length in range(23, 28):
        x = torch.cat([second[length - 1 : length], second.new_full((2, HIDDEN), torch.nan)])
        out, selection = layer.step(x, cache, builder.build_static([1], [length], table, batch_size=3))
        assert (selection[1:] == -1).all()
        assert (out[1:] == 0).all()
        outputs.append(out[:1])
    assert_near(torch.cat(outputs), expected[16:])
    torch.testing.assert_close([tensor[[0, 5, 7]] for tensor in tensors], before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_empty_batch_and_a_state_of_parameters_alone(any_device, family):
    layer = small_sparse(family, any_device)
    out, selection = layer.step(
        *sequences([0], any_device), layer.new_cache(8, 8), builder_for(any_device).build([], [], [])
    )
    assert (out.shape, selection.shape) == ((0, HIDDEN), (0, 11 if family == "glm" else 8))
    assert not list(layer.buffers())
    assert not any(isinstance(value, torch.Tensor) for part in layer.modules() for value in vars(part).values())


def test_a_step_refuses_what_it_would_misread():
    layer, (x,), metadata = small_sparse("glm", "cpu"), sequences([2], "cpu"), builder_for().build([2], [2], [[0]])
    with pytest.raises(TypeError, match="expected an IndexedCache"):
        layer.step(x, cache_for(layer, 8, 8), metadata)
    with pytest.raises(ValueError, match="pools of 2, expected 4"):
        layer.step(x, IndexedCache(8, 8, 24, 0, 24, 2), metadata)
    with pytest.raises(ValueError, match="selection is None"):
        small_sparse("glm", "cpu", shared=True).step(x, layer.new_cache(8, 8), metadata)
    with pytest.raises(ValueError, match="speculative"):
        layer.step(x, layer.new_cache(8, 8), builder_for(num_speculative_tokens=1).build([2], [2], [[0]]))
    with pytest.raises(ValueError, match="block_size is 6"):
        layer.new_cache(8, 6)
    with pytest.raises(NotImplementedError, match="call step"):
        layer(x[None])
    with pytest.raises(ValueError, match="indexer has hidden_size"):
        SparseMLA(HIDDEN, 2, q_lora_rank=5, indexer=layer.indexer, rope=None, **SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool_size": 3}, "top_k is 8"),
        ({"rope": Rope()}, "rope_dim is 0"),
        ({"rope_dim": 4}, "rope_dim is 4"),
        ({"rope": Rope(), "rope_dim": 4, "pool_size": 2}, "pool_size is 2"),
    ],
)
def test_an_indexer_refuses_bad_sizes(options, message):
    with pytest.raises(ValueError, match=message):
        Indexer(8, 8, num_heads=2, head_dim=8, top_k=8, **options)
