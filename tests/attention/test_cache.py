"""What `LatentCache.store` writes, and what it leaves alone."""

import pytest
import torch

from ep_moe.attention import LatentCache, Rope
from tests.attention.oracles import rms, turned
from tests.kernels.conftest import dtype  # noqa: F401
from tests.oracles import assert_near


def _inputs(tokens, rank, rope_dim, device, dtype):  # noqa: F811
    torch.manual_seed(0)
    return torch.randn(rank + rope_dim, tokens).T.to(device, dtype), torch.randn(rank).to(device, dtype)


@pytest.mark.parametrize("interleaved", [True, False])
def test_it_normalises_rotates_and_skips_padding(any_device, dtype, interleaved):  # noqa: F811
    cache, (kv, weight) = LatentCache(3, 4, 20, 6, device=any_device, dtype=dtype), _inputs(4, 20, 6, any_device, dtype)
    slots, positions = torch.tensor([[9, -1, 0, 3], [0, 5, 1, 160000]], device=any_device)
    q = torch.randn(4, 35, 10, device=any_device, dtype=dtype)
    expected_q = torch.cat([q[..., :4], turned(q[..., 4:], positions, 100.0, interleaved)], 2)
    cache.store(kv, slots, positions, weight, rope=Rope(100.0, interleaved=interleaved), eps=0.1, q_rope=q[..., 4:])
    stored = torch.cat([cache.latent, cache.rope], 3).flatten(0, 2)
    expected = [rms(kv[:, :20].double(), weight, 0.1), turned(kv[:, None, 20:], positions, 100.0, interleaved)[:, 0]]
    assert_near(stored[[9, 0, 3]], torch.cat(expected, 1)[[0, 2, 3]])
    assert stored.any(1).sum() == 3
    assert_near(q, expected_q)


def test_two_latents_at_position_1_of_a_compact_cache(any_device):
    cache, (kv, weight) = LatentCache(1, 4, 512, 0, device=any_device), _inputs(2, 512, 0, any_device, torch.float32)
    rows, positions = cache.latent.view(4, 512).fill_(7), torch.arange(1, 3, device=any_device)
    cache.store(kv, positions, positions, weight, rope=None)
    assert_near(rows[1:3], rms(kv.double(), weight))
    assert (rows[[0, 3]] == 7).all()
    assert cache.rope is None


def test_fp8_scales_fit_each_token(device):
    cache, (kv, weight) = LatentCache(1, 3, 64, 8, fp8=True, device=device), _inputs(3, 64, 8, device, torch.float32)
    kv[1], slots = 0, torch.arange(3, device=device)
    cache.store(kv, slots, slots, 1e4 * weight, rope=None)
    codes, expected = cache.latent.view(3, 64).double(), rms(kv[:, :64].double(), 1e4 * weight)
    assert codes.abs().amax(1).tolist() == [448, 0, 448]
    # Half a step of e4m3: 2⁻⁴ of the value, or 2⁻¹⁰ among the subnormals.
    torch.testing.assert_close(codes, expected / cache.scales.T, rtol=2**-4, atol=2**-10)
    assert torch.equal(cache.rope.view(3, 8), kv[:, 64:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv": torch.zeros(2, 8)}, "kv has shape"),
        ({"slots": torch.tensor([0, 4])}, "slots must be -1 to 3"),
        ({"positions": torch.zeros(2)}, "positions has dtype"),
        ({"norm_weight": torch.ones(10)}, "norm_weight has shape"),
        ({"q_rope": torch.zeros(2, 1, 2).expand(2, 3, 2)}, "q_rope is expanded"),
        ({"q_rope": torch.zeros(2, 3, 2, requires_grad=True)}, "no backward"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    good = {
        "kv": torch.ones(2, 10),
        "slots": torch.arange(2),
        "positions": torch.arange(2),
        "norm_weight": torch.ones(8),
    }
    with pytest.raises((ValueError, RuntimeError), match=message):
        LatentCache(1, 4, 8, 2).store(**good | change, rope=Rope())
