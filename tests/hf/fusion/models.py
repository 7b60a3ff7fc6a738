"""A tiny model twice: as transformers builds it, and fused."""

import torch

from ep_moe.hf.fusion.model import fuse_model
from ep_moe.hf.routers import watch_routers
from tests.families import VOCAB, tiny_family
from tests.training.models import assert_match

POSITIONS = [[*range(7), *range(5)], [*range(11), 0]]


def fused(model):
    watch_routers(model)
    fuse_model(model)
    return model


def stock_and_fused(family, device, **settings):
    return tiny_family(family, **settings).train().to(device), fused(tiny_family(family, **settings).train().to(device))


def tokens(device):
    return torch.randint(1, VOCAB, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)


def results(model, loss_of):
    model.zero_grad()
    torch.manual_seed(0)
    (loss := loss_of(model)).backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def assert_same_training(stock, model, loss_of):
    assert_match(results(model, loss_of), results(stock, loss_of), 1e-4)


def own_loss(device, **inputs):
    return lambda model: (
        model(**{"input_ids": tokens(device), "labels": tokens(device), "use_cache": False} | inputs).loss
    )
