"""What the package reads and changes inside FSDP2, which shows nothing of its state.

`module` is a unit: a module under `fully_shard`. tests/multigpu/test_fsdp_compat.py has the canaries.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_moe._utils.torch_compat import leaves

_OnAnyRank = Callable[[list[bool]], list[bool]]


def _fsdp_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _fsdp_parameters(module: Any) -> list[Any]:
    return [parameter for group in _fsdp_groups(module) for parameter in group.fsdp_params]


def sharded_parameters(module: Any) -> list[Tensor]:
    return [parameter.sharded_param for parameter in _fsdp_parameters(module)]


def sharded_by_gathered(module: Any) -> dict[Tensor, Tensor]:
    """A module may hold gathered parameters between passes, as under `set_reshard_after_backward(False)`."""
    return {p._unsharded_param: p.sharded_param for p in _fsdp_parameters(module) if hasattr(p, "_unsharded_param")}


def overwritten_parameters(module: Any) -> list[Tensor]:
    """Those that were put in the place of one that FSDP2 holds, which it would put back."""
    places = [parameter._module_info for parameter in _fsdp_parameters(module)]
    present, gathered = [getattr(p.module, p.param_name, None) for p in places], sharded_by_gathered(module)
    return [parameter for parameter in present if type(parameter) is torch.nn.Parameter and parameter not in gathered]


def reread_dtypes(module: Any) -> None:
    """FSDP2 takes the gradients' dtype from the parameters that train in the first pass."""
    for group in _fsdp_groups(module):
        group._init_mp_dtypes()


def start_backward_at(module: Any, outputs: list[Tensor]) -> None:
    module._get_fsdp_state()._register_pre_backward_hook(outputs)


def hook_weakly(module: Any, before_backward: Callable[[], None], on_node: Callable[[Any], None]) -> None:
    """Keep the graph from owning the unit.

    The model holds its last graph for the balancing losses, and Python's collector cannot see a cycle through a graph.
    `before_backward` precedes the unit's backward pass, and `on_node` gets each autograd node that ends one.
    """
    state = module._get_fsdp_state()
    pre_backward, weak_state = state._pre_backward, weakref.ref(state)

    def begin(grad: Tensor) -> Tensor:
        before_backward()
        return pre_backward(grad)

    def begin_if_alive(grad: Tensor) -> Tensor:
        if (alive := weak_state()) is None:
            raise RuntimeError("the model was deleted before its backward pass")
        return alive._begin_backward(grad)

    def mark_inputs(group: Any, *inputs: Any) -> Any:
        marked = group.__class__._register_post_backward_hook(group, *inputs)
        nodes = (leaf.grad_fn for leaf in leaves(marked) if isinstance(leaf, Tensor))
        if node := next((node for node in nodes if getattr(node, "param_group", None) is group), None):
            on_node(node)
        return marked

    state._begin_backward, state._pre_backward = begin, begin_if_alive
    for group in _fsdp_groups(module):
        proxy = weakref.proxy(group)
        group._register_post_backward_hook = lambda *inputs, proxy=proxy: mark_inputs(proxy, *inputs)


@torch.compiler.disable
def restart_if_reduced(module: Any, args: tuple) -> None:
    """A forward pre-hook, for a unit that is recomputed a second time in one backward pass.

    FSDP2 takes it to be still in its first backward pass. Under reentrant checkpointing it would then neither reduce
    the new gradients nor give up the gathered weights.
    """
    state = module._get_fsdp_state()
    states = type(state._training_state)
    reduced = all(group._training_state is states.POST_BACKWARD for group in _fsdp_groups(module))
    if reduced and state._training_state is states.PRE_BACKWARD and _fsdp_groups(module):
        state._training_state = states.IDLE


def reduce_what_any_rank_used(module: Any, on_any_rank: _OnAnyRank) -> None:
    """FSDP2 joins the gradients that this rank has into one buffer, and takes the others' buffers to be alike."""
    for group in _fsdp_groups(module):
        group.post_backward = _Reduction(group, on_any_rank)


class _Reduction:
    def __init__(self, group: Any, on_any_rank: _OnAnyRank) -> None:
        self._group, self._on_any_rank, self._post_backward = group, on_any_rank, group.post_backward
        self._unused: set[Any] | None = None  # since the last reduction over the replicas

    def __call__(self, *unused: object) -> None:
        group = self._group
        trained = [p for p in group.fsdp_params if p.sharded_param.requires_grad and hasattr(p, "_unsharded_param")]
        if not (trained and group.reduce_grads):
            return self._post_backward()
        used = self._on_any_rank([_has_gradient(parameter) for parameter in trained])
        idle = {parameter for parameter, is_used in zip(trained, used, strict=True) if not is_used}
        # Under `set_requires_all_reduce(False)` it adds up the buffers of several passes, so they must hold everything.
        in_parts = not group.all_reduce_grads or self._unused is not None
        _give_gradients([parameter for parameter in trained if in_parts or parameter not in idle])
        if in_parts:
            before = {p for p in trained if p.sharded_param.grad is None} if self._unused is None else self._unused
            self._unused = before & idle
        self._post_backward()
        if self._unused is not None and group.all_reduce_grads:
            for parameter in self._unused:
                parameter.sharded_param.grad = None
            self._unused = None


def _has_gradient(parameter: Any) -> bool:
    return parameter._unsharded_param.grad is not None or parameter.unsharded_accumulated_grad is not None


def _give_gradients(parameters: list[Any]) -> None:
    for parameter in parameters:
        if not _has_gradient(parameter):
            parameter._unsharded_param.grad = torch.zeros_like(parameter._unsharded_param)
    # Before torch 2.16 the gradients of earlier passes are kept apart in a wider dtype, and all must have the same.
    new = [parameter for parameter in parameters if parameter.unsharded_accumulated_grad is None]
    if len(new) < len(parameters):
        for parameter in new:
            parameter.to_accumulated_grad_if_needed()
