"""Every private name of torch that the package uses, each with its reason."""

from contextlib import AbstractContextManager, nullcontext

from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily


def outside_selective_checkpoint() -> AbstractContextManager:
    """Selective checkpointing demands the same operators in both passes, so it must not see routing or dispatch."""
    watching = type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _pop_mode_temporarily() if watching else nullcontext()
