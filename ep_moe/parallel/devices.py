"""Which GPU is this rank's. torch's current device does not say: each new thread starts on `cuda:0`."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist

from ep_moe._utils.checks import check_choice
from ep_moe._utils.torch_compat import has_cuda_context

_kept: torch.device | None = None


def own_gpu() -> torch.device:
    """The GPU of this rank's collectives, the same in every thread."""
    if bound := _bound_gpu():
        return bound
    current = torch.cuda.current_device()
    alone = not dist.is_initialized() or dist.get_world_size() == 1  # then nothing ties it to one card
    if _kept is not None and not (alone and current):
        return _kept
    return torch.device("cuda", current) if alone else keep_gpu(torch.device("cuda", current or _gpu_in_use()))


def keep_gpu(gpu: torch.device) -> torch.device:
    """Make `gpu` this rank's."""
    global _kept
    if (bound := _bound_gpu()) and bound != gpu:
        raise ValueError(f"device is {gpu}, but this rank's process group was started on {bound}")
    _kept = gpu
    return gpu


def on_own_gpu(group: dist.ProcessGroup) -> AbstractContextManager:
    """For object collectives, which NCCL runs on the current device."""
    return torch.cuda.device(own_gpu()) if "nccl" in dist.get_backend(group) else nullcontext()


def parse_device(given: torch.device | str) -> torch.device:
    """Raise unless it names the CPU, or a GPU that this process sees."""
    check_choice("device", str(given).partition(":")[0], ("cpu", "cuda"))
    device = torch.device(given)
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError(f"device is '{given}', but torch finds no GPU")
    if (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise ValueError(f"device is '{given}', but the last GPU that this process sees is cuda:{gpus - 1}")
    return device


def device_for(given: torch.device | str | None, group: dist.ProcessGroup | None) -> torch.device:
    """Where this rank computes. A GPU that is `given` by number also takes the group's collectives."""
    if given is None:
        given = "cuda" if torch.cuda.is_available() and (group is None or dist.get_backend(group) != "gloo") else "cpu"
    if (device := parse_device(given)).type == "cpu":
        return device
    if device.index is None:
        current = torch.cuda.current_device()
        return torch.device("cuda", current) if current and group is None else own_gpu()
    return device if group is None else keep_gpu(device)


def _bound_gpu() -> torch.device | None:
    bound = dist.group.WORLD.bound_device_id if dist.group.WORLD else None
    return bound if bound and bound.type == "cuda" else None


def _gpu_in_use() -> int:
    """Device 0 may be current by choice or by default. `set_device` and tensors leave a CUDA context, which tells."""
    gpus = torch.cuda.device_count()
    used = list(filter(has_cuda_context, range(gpus)))
    usual = int(os.environ.get("LOCAL_RANK", dist.get_rank())) % gpus
    return usual if usual in used or not used else used[-1]
