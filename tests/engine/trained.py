"""Models that are being trained, and stock models with their adapters merged by hand, to compare an Engine with."""

import copy
from dataclasses import replace

import torch
from torch.distributed.tensor import DTensor

import ep_moe
from ep_moe import Engine
from tests.models.tiny import CRAMPED, GREEDY, assert_greedy, model_of, prompts_of

SHORT = replace(GREEDY, max_tokens=3)
_FACTORS = {"weight": "", "gate_up_proj": "gate_up_", "down_proj": "down_"}


def engine_for(model, **options):
    return Engine.from_model(model, **CRAMPED | options)


def assert_runs_as(engine, stock, seed=0):
    prompts = prompts_of(2, seed)
    assert_greedy(stock, prompts, engine.generate(prompts, SHORT), SHORT.max_tokens)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


@torch.no_grad()
def train(model, seed=1):
    """New values for all that trains, the same in any layout."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        new = whole(parameter) + 0.1 * torch.randn(parameter.shape, generator=generator)
        if isinstance(parameter, DTensor):
            new = torch.distributed.tensor.distribute_tensor(new, parameter.device_mesh, parameter.placements)
        parameter.copy_(new)
    return model


def with_lora(family, device, rank=2, targets="all", **overrides):
    return train(ep_moe.add_lora(model_of(family, **overrides), rank, alpha=3, targets=targets)).to(device)


@torch.no_grad()
def merged(model, base, scale=1.5):
    """A copy of the stock model `base`, with the plain weights of `model` and our adapters."""
    stock, state = copy.deepcopy(base), {name: whole(tensor) for name, tensor in model.state_dict().items()}
    for name, tensor in stock.state_dict().items():
        path, _, kind = name.rpartition(".")
        if state[name].is_floating_point():
            tensor.copy_(state[name])
        if kind in _FACTORS and (stem := f"{path}.lora.{_FACTORS[kind]}") + "a" in state:
            update = scale * state[f"{stem}b"] @ state[f"{stem}a"]
            tensor += update.mT if getattr(stock.get_submodule(path), "is_transposed", False) else update
    return stock


def own_tensors(engine, model):
    """The names of the Engine's tensors that are in none of the model's memory."""
    theirs = {local(tensor).untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    ours = [*engine._model.named_parameters(), *engine._model.named_buffers()]
    return [name for name, tensor in ours if tensor.untyped_storage().data_ptr() not in theirs]


def shares_experts(engine, model):
    return not [name for name in own_tensors(engine, model) if ".experts." in name and ".lora." not in name]


def addresses(engine):
    return [tensor.data_ptr() for tensor in (*engine._model.parameters(), *engine._model.buffers())]


def snapshot(model):
    return {name: local(tensor).clone() for name, tensor in model.state_dict().items()}


def assert_unchanged(model, before):
    torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)


def one_at_a_time(state):
    """As a sender that gathers each tensor into a buffer, and overwrites it afterwards."""
    for name, tensor in state.items():
        yield name, (buffer := tensor.detach().clone())
        buffer.fill_(torch.nan)


def by_expert(state):
    """Under the names of the published checkpoints."""
    for name, tensor in state.items():
        path, _, kind = name.rpartition(".")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(kind)
        if parts is None:
            yield name, tensor
            continue
        for expert, matrix in enumerate(tensor):
            names = [f"{path}.{expert}.{part}.weight" for part in parts]
            yield from zip(names, matrix.chunk(len(parts)), strict=True)
