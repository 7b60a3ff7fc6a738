"""Knows which of the base model's tensors may have changed since `add_lora`, so that they are saved with adapters."""

from collections.abc import Container, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe._utils.modules import owner_of, plain_name
from ep_moe.hf.files import checksum
from ep_moe.hf.origin import resized_embeddings
from ep_moe.hf.routers import selection_biases
from ep_moe.moe.module_state import own_state, state_of
from ep_moe.sharding.state import deepspeed_masters
from ep_moe.training.optimizer_checks import register_once

_stepped = WeakIdKeyDictionary()  # parameters that were stepped since `add_lora`, even if frozen again


def watch_changes(model: nn.Module) -> None:
    register_once(register_optimizer_step_post_hook, _note_step)
    for parameter in model.parameters():
        _stepped.pop(parameter, None)
    for name, tensor in _without_optimizer(model):
        owner, attribute = owner_of(model, name)
        own_state(owner).before_lora[attribute] = _checksum(tensor)


def changed_names(model: nn.Module, *, all_buffers: bool) -> set[str]:
    """Also the adapters that train. Without `all_buffers`, only the buffers and selection biases with new values."""
    names = {name for name, p in model.named_parameters() if p.requires_grad or p in _stepped or p in deepspeed_masters}
    replaced = resized_embeddings(model) | _loaded(model)
    names |= {name for name, parameter in model.named_parameters() if parameter in replaced}
    for name, tensor in _without_optimizer(model):
        owner, attribute = owner_of(model, name)
        if all_buffers or own_state(owner).before_lora.get(attribute) != _checksum(tensor):
            names.add(name)
    return set(map(plain_name, names))


def note_loaded(model: nn.Module, names: Container[str]) -> None:
    """On the modules, because `parallelize` and a copy of the model have new parameters."""
    for name, _ in model.named_parameters(remove_duplicate=False):
        if plain_name(name) in names:
            owner, attribute = owner_of(model, name)
            own_state(owner).loaded.add(attribute)


def check_replaces_loaded(source: str, model: nn.Module, names: Container[str]) -> None:
    """Adapters that lack a weight were trained on the base model's, which is gone once others have replaced it."""
    named = {plain_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}
    stale = _loaded(model) - {parameter for name, parameter in named.items() if name in names}
    if found := [name for name, parameter in named.items() if parameter in stale]:
        raise ValueError(
            f"{source} lacks {found[0]}, which adapters that were loaded earlier replaced: load it into a fresh model"
        )


def _loaded(model: nn.Module) -> set[Tensor]:
    return {p for m in model.modules() for name, p in m.named_parameters(recurse=False) if name in state_of(m).loaded}


def _without_optimizer(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors that change without an optimizer. Every rank holds them whole."""
    biases = set(selection_biases(model).values())
    yield from model.named_buffers()
    yield from ((name, parameter) for name, parameter in model.named_parameters() if parameter in biases)


def _checksum(tensor: Tensor) -> int | None:
    return None if tensor.is_meta else checksum({"": tensor.detach().cpu()})


def _note_step(optimizer: Optimizer, *unused: object) -> None:
    _stepped.update([(p, None) for group in optimizer.param_groups for p in group["params"] if p.grad is not None])
