"""Offers our kernels to transformers as `experts_implementation="ep_moe"`, and our dispatch as `ep_implementation`."""

from importlib.util import find_spec
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ep_moe.hf.experts import experts_forward
from ep_moe.parallel import Dispatcher

__all__ = ["register"]

_dispatchers: WeakValueDictionary[tuple, Dispatcher] = WeakValueDictionary()  # layers share one, and so its buffers


def register() -> None:
    """Enable both names in transformers, as far as its version has them. Calling it again changes nothing."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("ep_moe", experts_forward)
    if find_spec("transformers.distributed.expert_parallel"):
        from transformers.distributed.expert_parallel import EPImplementationInterface

        EPImplementationInterface.register("ep_moe", _ExpertParallel)


class _ExpertParallel:
    """An `EPImplementation`. transformers has split the experts, and gives the module its local weights for a call."""

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        if tp_mesh.size() > 1:
            raise ValueError(
                f'tp_size is {tp_mesh.size()}, but ep_implementation="ep_moe" needs each rank\'s own batch'
            )
        key = experts.num_experts * ep_mesh.size(), ep_mesh.get_group()
        experts.dispatcher = _dispatchers.setdefault(key, Dispatcher(*key))
        self._experts = experts

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return experts_forward(self._experts, hidden_states, top_k_index, top_k_weights)
