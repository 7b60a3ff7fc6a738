"""Every private name of torch that the package uses, with its reason. Those of FSDP2 are in fsdp_compat.py.

Names are looked up when they are called, so a release that drops one breaks only what needs it.
tests/test_torch_compat.py has the canaries.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

from ep_moe._utils.functions import home_of

# Under these names, the wrappers of torch.compile and of activation checkpointing hold their module.
WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")

# What `Tensor.to` becomes in `__torch_dispatch__`.
CAST_OPERATOR = torch.ops.aten._to_copy.default
# And what `Tensor.item` and `bool` do.
ITEM_OPERATOR = torch.ops.aten._local_scalar_dense.default

# DCP pickles these into a checkpoint's index, so the unpickler must allow them.
PRIVATE_DCP_RECORDS = {
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
}


# Tensors and dispatch


def assert_on_device(holds: Tensor, message: str) -> None:
    """`assert` would wait for the GPU."""
    torch._assert_async(holds, message)


def foreach(operation: str, *args: Any, **kwargs: Any) -> Any:
    """One launch for a list of tensors, as in torch's optimizers."""
    return getattr(torch, f"_foreach_{operation}")(*args, **kwargs)


def reshape_without_view(tensor: Tensor, shape: torch.Size) -> Tensor:
    """No copy, and yet no view to autograd."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def leaves(tree: Any) -> list[Any]:
    """torch.utils.pytree is not in every release."""
    return _pytree.tree_leaves(tree)


def map_leaves(cls: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(cls, function, tree)


def tensor_without_memory(cls: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass that has `__torch_dispatch__`, made as torch's own documentation makes them."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def without_torch_function() -> AbstractContextManager:
    """The public `Tensor.__torch_function__` would also turn every result into the subclass."""
    return torch._C.DisableTorchFunctionSubclass()


def in_func_transform() -> bool:
    """Inside `vmap`, `grad` or another of torch.func's, which has no public test."""
    return torch._C._are_functorch_transforms_active()


def in_dispatch_mode() -> bool:
    """Under fake tensors, a FLOP counter or selective checkpointing, which must see whole operators."""
    return torch._C._len_torch_dispatch_stack() > 0


def watching_operators(run: Callable[[Callable, tuple, dict[str, Any]], Any]) -> AbstractContextManager:
    """In the block, backward passes too, `run(operator, args, kwargs)` takes each operator's place."""

    class Watch(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
            return run(operator, args, kwargs or {})

    return Watch()


def in_function_mode() -> bool:
    """Under a `TorchFunctionMode`, other than that of a default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def non_owning_view(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator still gets back when the tensor goes. torch.compile's graphs do the same."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def has_pending_values(tensor: Tensor) -> bool:
    """torch can leave a negation pending, or zeros without memory, until its dispatch needs them."""
    return tensor.is_neg() or tensor._is_zerotensor()


def outside_selective_checkpoint() -> AbstractContextManager:
    """Selective checkpointing demands the same operators in both passes, so it must not see routing or dispatch."""
    watching = type(_python_dispatch._get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _python_dispatch._pop_mode_temporarily() if watching else nullcontext()


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` made it. `torch.compiler.disable` makes its wrappers in the same module."""
    return home_of(function) == "torch._dynamo.eval_frame" and not getattr(function, "_torchdynamo_disable", False)


def notes_of_trace() -> dict[str, Any]:
    """A dictionary that lasts while torch.compile traces one graph."""
    return vars(torch._guards.TracingContext.get())


# Variable-length flash attention, causal, on [T, heads, width]. The public `varlen_attn` cannot take a log-sum-exp in
# backward, which sinks need, and its keywords differ by release.


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp [heads, T]."""
    return torch.ops.aten._flash_attention_forward(
        q, k, v, starts, starts, longest, longest, 0.0, True, False, scale=scale, **_flash_window(window)
    )[:2]


def flash_attention_grad(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """From the output's gradient, q, k, v, the two results, and the other arguments of `flash_attention`."""
    *tensors, starts, longest, scale, window = arguments
    no_dropout = starts.new_empty(2, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(
        *tensors, starts, starts, longest, longest, 0.0, True, no_dropout, no_dropout, scale=scale,
        **_flash_window(window),
    )  # fmt: skip


def _flash_window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, _: Tensor, length: int, scale: float) -> tuple[Tensor, Tensor]:
    """As `flash_attention`, for documents of one `length`. SDPA, which calls it too, hides the log-sum-exp."""
    batches = (_by_head(x, length) for x in (q, k, v))
    out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(*batches, None, True, 0.0, True, scale=scale)[:2]
    return out.transpose(1, 2).flatten(0, 1), lse.transpose(0, 1).flatten(1)


def cudnn_attention_grad(*arguments: Any) -> tuple[Tensor, ...]:
    """As `flash_attention_grad`."""
    *tensors, lse, _, length, scale = arguments
    lse, no_dropout = _by_head(lse.T[..., None], length).contiguous(), lse.new_empty((), dtype=torch.int64)
    grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *(_by_head(x, length) for x in tensors), lse, no_dropout, no_dropout, None, None, None, length, length, 0.0,
        True, scale=scale,
    )  # fmt: skip
    return tuple(grad.transpose(1, 2).flatten(0, 1) for grad in grads)


def _by_head(tensor: Tensor, length: int) -> Tensor:
    return tensor.unflatten(0, (-1, length)).transpose(1, 2)


# Autograd. Its engine has no public way to say what a backward pass is doing.


def backward_id() -> int:
    """A number for the running backward pass, or -1."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_reaches(node: Any) -> bool:
    return torch._C._will_engine_execute_node(node)


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


def in_reentrant_checkpoint() -> bool:
    """Inside an autograd function's forward, which unlike `no_grad` turns forward-mode gradients off too."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_saved_tensor_hooks() -> bool:
    """As under activation checkpointing or offloading."""
    return current_saved_tensor_hooks() is not None


def current_saved_tensor_hooks() -> tuple[Callable, Callable] | None:
    """The innermost pack and unpack hooks, which are the only ones that autograd calls."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def checkpoint_takes_saved_tensors() -> bool:
    """Whether the innermost hooks are those of torch's `checkpoint`, in its forward pass or its recomputation."""
    hooks = current_saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Hooks that do nothing would also turn off autograd's check for changes in place."""
    engine, hooks = torch._C._autograd, list[Any]()
    while has_saved_tensor_hooks():
        hooks.append(engine._top_saved_tensors_default_hooks(False))
        engine._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            engine._push_saved_tensors_default_hooks(*pair)


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place, through any view."""
    return tensor._version


def next_node_number() -> int:
    """Autograd numbers its nodes in the order of their making."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    return node._sequence_nr() if (node := running_node()) else None


def running_node() -> Any:
    """The node whose backward pass this is, or None."""
    return torch._C._current_autograd_node()


# Modules


def children_of(module: nn.Module) -> dict[str, Any]:
    """`named_children` leaves out a child's second name, and `hasattr` follows wrappers into their module."""
    return module._modules


def allocate_meta_tensors(module: nn.Module, device_of: Callable[[Tensor], torch.device]) -> None:
    """The public `to_empty` would also discard the values of the tensors that have some."""
    module._apply(lambda tensor: torch.empty_like(tensor, device=device_of(tensor)) if tensor.is_meta else tensor)


def replace_conversion(module: nn.Module, function: Callable[..., nn.Module]) -> None:
    """`to`, `cuda`, `float` and their kin then call `function(convert, recurse=True)`."""
    vars(module)["_apply"] = function


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool) -> nn.Module:
    """What they do otherwise."""
    return type(module)._apply(module, convert, recurse)


def has_hooks(module: nn.Module) -> bool:
    return bool(hooks_of(module))


def hooks_of(module: nn.Module) -> list[Any]:
    """Those that a call runs."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def has_global_hooks() -> bool:
    """Those that run for every module, as from `register_module_forward_hook`."""
    return bool(nn.modules.module._has_any_global_hook())


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own tables of parameters and buffers, with the names that are None."""
    return module._parameters, module._buffers


def trainable_parameters(model: nn.Module) -> list[Tensor]:
    """With repeats. Each pass asks, and `parameters()` would spend most of its time on names."""
    found: list[Tensor] = []
    modules: list[Any] = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        found += [p for p in module._parameters.values() if p is not None and p.requires_grad]
    return found


def running_module_calls() -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """Each module that is being called, innermost first, and its call's locals. A hook would have had to come first."""
    call, frame = nn.Module._wrapped_call_impl.__code__, sys._getframe().f_back
    while frame:
        if frame.f_code is call:
            names = frame.f_locals
            yield names["self"]._modules.get("_orig_mod", names["self"]), names  # inside torch.compile's wrapper
        frame = frame.f_back


# Devices and groups


def has_cuda_context(index: int) -> bool:
    """Any public question about a card would create its context."""
    return torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined]


def timeout_of(group: Any, device: torch.device | None = None) -> float:
    """The seconds after which the group's collectives give up. torch lets us set it, but not read it."""
    return group._get_backend(device or group._device_types[0]).options._timeout.total_seconds()


def local_chunk(tensor: Any) -> Any:
    """The `offsets` and `sizes` of this rank's part of a DTensor, as DCP asks for them."""
    (chunk,) = tensor.__create_chunk_list__()
    return chunk


def dtensor_parts(tensor: Any) -> tuple[Tensor, Any]:
    """A DTensor's local tensor and its spec. `to_local` takes several times as long, and hides the spec."""
    return tensor._local_tensor, tensor._spec


def dtensor_from(local: Tensor, spec: Any) -> Tensor:
    """From a contiguous local tensor and another DTensor's spec, shared as FSDP2 shares it. `from_local` is slower."""
    return torch.distributed.tensor.DTensor(local, spec, requires_grad=False)  # type: ignore[call-arg]


def dtensor_like(tensor: Any, local: Tensor) -> Any:
    """Split as `tensor` is, in the dtype and on the device of `local`. `from_local` would move it to the mesh's."""
    spec = tensor._spec
    if local.dtype != tensor.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    return dtensor_from(local, spec)


def replace_local(tensor: Any, local: Tensor) -> None:
    """Give a DTensor other memory on the same device, as FSDP2 does when it pins a shard."""
    tensor._local_tensor = local


def symmetric_memory() -> Any:
    """torch documents this package, with `get_backend` and `rendezvous`, but has no public name for it."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory


@functools.cache  # torch's registry does not keep it alive
def group_on_store(parent: Any, members: tuple[int, ...]) -> Any:
    """Some ranks of `parent`, as a group that has a store and no collectives, which is all that `rendezvous` needs.

    `new_group` would wait for every rank of the job, or shift the names of later groups on these ranks alone.
    """
    dist, c10d, rank = torch.distributed, cast(Any, torch._C._distributed_c10d), members.index(parent.rank())
    name = f"ep_moe/{parent.group_name}/{[dist.get_global_rank(parent, member) for member in members]}"
    store = dist.PrefixStore(name, parent.get_group_store())
    group, custom = c10d.ProcessGroup(store, rank, len(members)), c10d.ProcessGroup.BackendType.CUSTOM
    # A group keeps its name and settings in its backend. This one opens no connection.
    group._register_backend(torch.device("cpu"), custom, c10d.FakeProcessGroup._create_internal(rank, len(members)))
    group._set_default_backend(custom)
    group._set_group_name(name)
    c10d._register_process_group(name, group)
    return group


def symmetric_bytes(size: int, device: torch.device) -> Tensor:
    """Its `empty` would cut them from a pool, at an offset that need not be the same on all ranks."""
    return symmetric_memory()._SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device)
