"""Canaries: each private name of torch still does what we rely on. On a new release, these fail first and say which.

Those of groups and DTensors are in tests/multigpu/test_torch_compat.py.
"""

import importlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from ep_moe._utils import torch_compat as compat


def during_backward(ask, **options):
    answers, x = [], torch.ones(1, requires_grad=True)
    y = x * 2
    y.register_hook(lambda _: answers.append(ask()))
    y.sum().backward(**options)
    return answers[0]


def test_wrapped_names():
    wrapped = torch.compile(checkpoint_wrapper(nn.ReLU()), backend="eager")
    assert tuple(list(dict(wrapped.named_modules()))[-1].split(".")) == compat.WRAPPED_NAMES


def test_dcp_has_its_private_records():
    assert all(hasattr(importlib.import_module(module), name) for module, name in compat.PRIVATE_DCP_RECORDS)


def test_assert_on_device():
    compat.assert_on_device(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="our message"):
        compat.assert_on_device(torch.tensor(False), "our message")


def test_a_subclass_without_memory():
    class Refusing(torch.Tensor):
        __torch_function__ = __torch_dispatch__ = classmethod(lambda *args, **kwargs: pytest.fail("it was called"))

    tensor = compat.tensor_without_memory(Refusing, (2**40, 3), torch.float16, torch.device("cpu"))
    with compat.without_torch_function():
        assert (tensor.shape, tensor.dtype) == ((2**40, 3), torch.float16)
    assert compat.map_leaves(Refusing, lambda _: 1, {"a": (tensor, 2)}) == {"a": (1, 2)}


def test_cast_operator():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    seen, x = [], torch.ones(1)
    with Watch():
        x.half()
    assert seen == [compat.CAST_OPERATOR]


def test_watching_operators_sees_an_item_and_a_backward_pass():
    def run(operator, args, kwargs):
        seen.append(operator)
        return operator(*args, **kwargs)

    seen, loss = [], torch.ones((), requires_grad=True).sin()
    with compat.watching_operators(run):
        assert loss
        loss.backward()
    assert {compat.ITEM_OPERATOR, torch.ops.aten.cos.default} <= set(seen)


def test_flash_attention_takes_our_arguments():
    """tests/kernels/attention/test_documents.py checks its results on a GPU."""
    x, starts = (
        torch.empty(5, 2, 8, dtype=torch.float16, device="meta"),
        torch.empty(3, dtype=torch.int32, device="meta"),
    )
    results = compat.flash_attention(x, x, x, starts, 3, 0.1, 2)
    gradients = compat.flash_attention_grad(x, x, x, x, *results, starts, 3, 0.1, 2)
    assert [tensor.shape for tensor in (results[0], *gradients)] == [x.shape] * 4


def test_cudnn_attention_takes_our_arguments():
    """tests/kernels/attention/test_documents.py checks its results on a GPU."""
    x = torch.empty(6, 2, 8, dtype=torch.float16, device="meta")
    out, lse = compat.cudnn_attention(x, x, x, None, 3, 0.1)
    gradients = compat.cudnn_attention_grad(x, x, x, x, out, lse, None, 3, 0.1)
    assert [tensor.shape for tensor in (lse, out, *gradients)] == [(2, 6), *[x.shape] * 4]


def test_has_global_hooks():
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert compat.has_global_hooks()
    assert not compat.has_global_hooks()


def test_foreach():
    tensors = [torch.zeros(2), torch.zeros(1)]
    compat.foreach("copy_", tensors, [torch.tensor([3.0, 4.0]), torch.ones(1)])
    compat.foreach("mul_", tensors, torch.tensor(2.0))
    assert [norm.item() for norm in compat.foreach("norm", tensors, 2, dtype=torch.float64)] == [10, 2]


def test_reshape_without_view():
    x = torch.ones(4, requires_grad=True) * 2
    out = compat.reshape_without_view(x, (2, 2))
    assert (out.shape, out.data_ptr(), out._base) == ((2, 2), x.data_ptr(), None)


def test_leaves():
    assert compat.leaves(({"a": 1, "b": [2]}, 3)) == [1, 2, 3]


def test_in_func_transform():
    assert not compat.in_func_transform()
    assert torch.vmap(lambda x: x + compat.in_func_transform())(torch.zeros(1)).item() == 1


def test_version_of():
    x = torch.ones(2)
    before = compat.version_of(alias := x.detach())
    x[:1].add_(1)
    assert compat.version_of(alias) == before + 1


def test_in_dispatch_mode():
    assert not compat.in_dispatch_mode()
    with FlopCounterMode(display=False):
        assert compat.in_dispatch_mode()


def test_has_pending_values():
    tensors = torch.ones(1), torch.ones(1, dtype=torch.cfloat).conj().imag, torch._efficientzerotensor(1)
    assert [compat.has_pending_values(tensor) for tensor in tensors] == [False, True, True]


def test_outside_selective_checkpoint():
    seen = set()

    def policy(ctx, operator, *args, **kwargs):
        seen.add(operator)
        return CheckpointPolicy.PREFER_RECOMPUTE

    def layer(x):
        with compat.outside_selective_checkpoint():
            x.detach().cos()
        return x.exp()

    x = torch.ones(1, requires_grad=True)
    checkpoint(layer, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy))
    assert torch.ops.aten.exp.default in seen
    assert torch.ops.aten.cos.default not in seen


def test_notes_of_trace():
    @torch.compiler.assume_constant_result
    def count():
        notes = compat.notes_of_trace()
        notes["canary"] = notes.get("canary", 0) + 1
        return notes["canary"]

    for function in (lambda x: x + count() + count(), lambda x: count() + x + count()):  # each graph starts anew
        assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(1)).item() == 3


def test_backward_id_and_in_backward():
    assert (compat.backward_id(), compat.in_backward(), during_backward(compat.in_backward)) == (-1, False, True)
    assert during_backward(compat.backward_id) != during_backward(compat.backward_id)


def test_after_backward():
    seen, x = [], torch.ones(1, requires_grad=True)
    y = x * 2
    y.register_hook(lambda _: compat.after_backward(lambda: seen.append(x.grad.item())))
    y.sum().backward()
    assert seen == [2]


def test_backward_reaches():
    seen, x = [], torch.ones(1, requires_grad=True)
    used, unused = x * 2, x * 3
    loss = used.sum()
    loss.register_hook(lambda _: seen.extend(compat.backward_reaches(t.grad_fn) for t in (used, unused)))
    loss.backward()
    assert seen == [True, False]


@pytest.mark.parametrize("retain", [False, True])
def test_backward_retains_graph(retain):
    assert during_backward(compat.backward_retains_graph, retain_graph=retain) is retain


def test_in_reentrant_checkpoint():
    seen = []

    def layer(x):
        seen.append(compat.in_reentrant_checkpoint())
        return x * 2

    x = torch.ones(1, requires_grad=True)
    for function in (layer, torch.no_grad()(layer), torch.inference_mode()(layer)):
        function(x)
    checkpoint(layer, x, use_reentrant=True)
    assert seen == [False, False, False, True]


def test_next_node_number_and_running_node_number():
    assert compat.running_node_number() is None
    before = compat.next_node_number()
    assert before <= during_backward(compat.running_node_number) < compat.next_node_number()


def test_allocate_meta_tensors():
    layer = nn.Linear(2, 2, device="meta")
    layer.register_buffer("kept", torch.arange(3.0))
    compat.allocate_meta_tensors(layer, lambda _: torch.device("cpu"))
    assert layer.weight.device.type == "cpu" and isinstance(layer.weight, nn.Parameter)
    assert layer.kept.tolist() == [0, 1, 2]


def test_children_of():
    child = nn.ReLU()
    assert list(compat.children_of(nn.Sequential(child, child))) == ["0", "1"]


@pytest.mark.parametrize(
    "register",
    [
        "register_forward_hook",
        "register_forward_pre_hook",
        "register_full_backward_hook",
        "register_full_backward_pre_hook",
    ],
)
def test_has_hooks(register):
    module = nn.ReLU()
    assert not compat.has_hooks(module)
    getattr(module, register)(print)
    assert compat.has_hooks(module)


def test_own_tensors():
    parameters, buffers = compat.own_tensors(nn.BatchNorm1d(2, affine=False))
    assert parameters == {"weight": None, "bias": None}
    assert "running_mean" in buffers


def test_trainable_parameters():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1))
    model[2].requires_grad_(False)
    assert set(compat.trainable_parameters(model)) == {p for p in model.parameters() if p.requires_grad}


def test_running_module_calls():
    class Inner(nn.Module):
        def forward(self, x):
            return [(module, names.setdefault("canary", x)) for module, names in compat.running_module_calls()]

    class Outer(nn.Sequential):
        def forward(self, x):
            return self[0](1), self[0](2)

    model = Outer(inner := Inner())
    # What is noted in a call's locals lasts as long as that call.
    assert model(0) == ([(inner, 1), (model, 1)], [(inner, 2), (model, 1)])


@pytest.mark.gpu
def test_has_cuda_context():
    torch.zeros(1, device="cuda:0")
    assert compat.has_cuda_context(0)


def test_symmetric_memory():
    assert all(callable(getattr(compat.symmetric_memory(), name)) for name in ("get_backend", "rendezvous"))


@pytest.mark.gpu
def test_symmetric_bytes():
    buffer = compat.symmetric_bytes(512, torch.device("cuda:0"))
    assert (buffer.shape, buffer.dtype, buffer.storage_offset()) == ((512,), torch.uint8, 0)


def test_in_function_mode():
    with torch.device("cpu"):
        assert not compat.in_function_mode()
        with torch.overrides.BaseTorchFunctionMode():
            assert compat.in_function_mode()


def test_is_compiled():
    def function(x):
        return x

    wrapped = function, torch.compiler.disable(function), torch.compile(function, backend="eager")
    assert list(map(compat.is_compiled, wrapped)) == [False, False, True]


def test_non_owning_view(device):
    tensor = torch.arange(12.0, device=device).view(3, 4).T[1:]
    view = compat.non_owning_view(tensor)
    assert view.equal(tensor) and (view.data_ptr(), view.stride()) == (tensor.data_ptr(), tensor.stride())
    assert view.untyped_storage() is not tensor.untyped_storage()


def test_without_saved_tensor_hooks():
    packed, x = [], torch.ones(1, requires_grad=True)
    outer, inner = (torch.autograd.graph.saved_tensors_hooks(lambda _, n=n: packed.append(n), id) for n in (1, 2))
    with outer, inner:
        with compat.without_saved_tensor_hooks():
            assert not compat.has_saved_tensor_hooks()
            x.sin()
        assert compat.has_saved_tensor_hooks()
        x.sin()
    assert packed == [2]


def test_checkpoint_takes_saved_tensors():
    def layer(x):
        answers.append(compat.checkpoint_takes_saved_tensors())
        with torch.autograd.graph.save_on_cpu():
            answers.append(compat.checkpoint_takes_saved_tensors())
        return x.sin()

    answers = [compat.checkpoint_takes_saved_tensors()]
    checkpoint(layer, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    assert answers == [False, True, False, True, False]


def test_hooks_of():
    module, hooks = nn.ReLU(), [lambda *_: None for _ in range(4)]
    assert compat.hooks_of(module) == []
    module.register_forward_pre_hook(hooks[0])
    module.register_forward_hook(hooks[1])
    module.register_full_backward_pre_hook(hooks[2])
    module.register_full_backward_hook(hooks[3])
    assert compat.hooks_of(module) == hooks


def test_to_asks_for_our_conversion():
    module = nn.Linear(1, 1)
    ours = mock.Mock(wraps=lambda convert, recurse=True: compat.convert_tensors(module, convert, recurse))
    compat.replace_conversion(module, ours)
    assert module.to(torch.float64) is module and module.weight.dtype == torch.float64
    ours.assert_called_once()


def test_current_saved_tensor_hooks():
    hooks = (lambda tensor: tensor), (lambda saved: saved)
    assert compat.current_saved_tensor_hooks() is None
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert compat.current_saved_tensor_hooks() == hooks


def test_running_node():
    assert compat.running_node() is None
    assert during_backward(compat.running_node).metadata == {}
