"""Which masks attention does without, and that all others still apply."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.masking_utils import create_causal_mask

from ep_moe import fused_parts
from ep_moe.hf.documents import keeps_documents_apart
from tests.families import tiny_family
from tests.hf.fusion.models import POSITIONS, assert_same_training, fused, own_loss, stock_and_fused, tokens
from tests.training.models import assert_match


class _Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        out = operator(*args, **kwargs or {})
        self.values = max(self.values, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_a_packed_row_makes_nothing_of_its_length_squared(device, family):
    model, length = fused(tiny_family(family).to(device)), 600
    if not keeps_documents_apart(model):
        pytest.skip("this release of transformers ignores the family's positions")
    positions = torch.cat([torch.arange(size) for size in (20, 40) * 10])[None].to(device)
    with _Largest() as largest:
        model(positions, position_ids=positions, use_cache=False).logits.sum().backward()
    assert largest.values < length * length / 4


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_padding_dropout_and_a_cache_keep_their_meaning(device, family):
    stock, model = stock_and_fused(family, device)
    mask = torch.tensor([[0] * 3 + [1] * 9, [1] * 10 + [0] * 2], device=device)
    for inputs in ({"attention_mask": mask}, {"attention_mask": torch.ones_like(mask)}, {"use_cache": True}):
        assert_same_training(stock, model, own_loss(device, **inputs))
    for cache in ("dynamic", "static"):
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
        assert model.generate(tokens(device), **options).equal(stock.generate(tokens(device), **options))
    packed = own_loss(device, position_ids=torch.tensor(POSITIONS, device=device))
    assert_same_training(*stock_and_fused(family, device, attention_dropout=0.5), packed)


def test_the_documents_survive_a_reentrant_checkpoint_wrapper_but_not_a_copy(device):
    stock, model = stock_and_fused("gpt_oss", device)
    layers = model.model.layers
    layers[1] = checkpoint_wrapper(layers[1], CheckpointImpl.REENTRANT)
    stock.model.layers[1] = checkpoint_wrapper(stock.model.layers[1], CheckpointImpl.REENTRANT)
    assert_same_training(stock, model, own_loss(device))
    layers[0].register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"attention_mask": kwargs["attention_mask"].clone()}),
        with_kwargs=True,
    )
    with pytest.raises(RuntimeError, match="fuse=False"):
        own_loss(device)(model)


def test_eager_attention_still_returns_its_weights(device):
    weights = [
        dict(enumerate(m(tokens(device), output_attentions=True).attentions))
        for m in stock_and_fused("gpt_oss", device)
    ]
    assert len(weights[0]) == 4
    assert_match(*weights)


@pytest.mark.parametrize("overlay", ["block_sequence_ids", "or_mask_function", "is_causal"])
def test_any_other_pattern_gets_its_mask(overlay):
    def mask_of(model):
        model.config.is_causal = overlay != "is_causal"
        more = {
            "block_sequence_ids": {overlay: torch.tensor([[-1, 0, 0, 0, -1, -1]])},
            "or_mask_function": {overlay: lambda row, head, query, key: key == 0},
        }
        positions = torch.tensor([[0, 1, 2, 3, 0, 1]])
        return create_causal_mask(model.config, torch.zeros(1, 6, 1), None, None, positions, **more.get(overlay, {}))

    theirs, ours = map(mask_of, stock_and_fused("qwen3_moe", "cpu"))
    assert ours is theirs is None or ours.equal(theirs)


def test_an_attention_that_the_user_chose_stays():
    model = fused(tiny_family("qwen3_moe", "eager"))
    assert model.config._attn_implementation == "eager"
    assert "attention without a mask" not in fused_parts(model)
