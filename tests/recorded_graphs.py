"""Stands in for CUDA graphs on the CPU: a replay repeats the recorded operators on the same tensors, with no Python.

As in a shared pool, it spoils what other graphs have computed, unless that was held when it was captured.
"""

import contextlib

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ep_moe._utils.cuda_graphs import GraphPool


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made = [], []

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **kwargs or {})
        call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
        schema = operator._schema
        if "empty" in schema.name or not any(value.alias_info for value in schema.returns):
            given = {x.untyped_storage().data_ptr() for x in _tensors(call[:2])}
            self.made += [x for x in _tensors(call[2]) if x.untyped_storage().data_ptr() not in given]
        if "empty" not in schema.name and not operator.is_view:
            self.calls.append((operator, *call))
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class RecordedPool(GraphPool):
    def __init__(self, device):
        super().__init__(device)
        self._made = []  # for each function, what its two graphs allocated

    def has_room(self):
        return True

    def is_usable(self):
        return True

    @contextlib.contextmanager
    def capturing(self):
        self._made.append([])
        self._spared = [*self._spared, self._made[-2]] if self.held else []
        yield

    def runs_on_device_alone(self, run):
        with torch.random.fork_rng([]):
            before = torch.get_rng_state()
            run()
            return torch.equal(before, torch.get_rng_state())

    def capture(self, run):
        with _Recorder() as recorder:
            result = run()
        own = self._made[-1]
        own += recorder.made
        spared = {id(made) for made in (own, *self._spared)}

        def replay():
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for tensor in (x for made in self._made if id(made) not in spared for x in made):
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
                for operator, args, kwargs, recorded in recorder.calls:
                    for old, new in zip(_tensors(recorded), _tensors(operator(*args, **kwargs)), strict=True):
                        old.copy_(new)

        return replay, result

    def view(self, tensor):
        return tensor.data
