"""Joins the process group that torchrun has prepared."""

import os
import socket
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from ep_moe.kernels._checks import check_choice


def init_distributed(device: str | None = None, *, timeout: float = 600) -> torch.device:
    """Start the default process group, on NCCL for "cuda" and gloo for "cpu", and return this rank's device.

    Without torchrun the group has one rank. With more ranks than GPUs, ranks share the cards: the results are right,
    but the ranks take turns. A collective fails after `timeout` seconds.
    """
    check_choice("device", device, (None, "cpu", "cuda"))
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but torch finds no GPU")
    on_gpu = device != "cpu" and torch.cuda.is_available()
    chosen = _claim_gpu() if on_gpu else torch.device("cpu")
    if not dist.is_initialized():
        alone = "RANK" not in os.environ
        store, rank, world = (dist.HashStore(), 0, 1) if alone else _meet(timeout)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            timeout=timedelta(seconds=timeout),
            store=store,
            rank=rank,
            world_size=world,
            device_id=chosen if on_gpu and not alone else None,
        )
    return chosen


def _meet(timeout: float) -> tuple[dist.Store, int, int]:
    """An unused part of the launcher's store, this rank, and the number of ranks.

    torchrun keeps its store when it restarts the ranks, with the dead ones' addresses in it, and its count of restarts
    differs between nodes. So rank 0 picks a new name, and the others ask for it under keys that nobody has used.
    """
    store, rank, world = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    if rank == 0:
        store.delete_key("exception_dump")  # NCCL marks a failure here, under no prefix, and aborts ranks that see it
    ours = dist.PrefixStore("ep_moe", store)
    name = _hand_out_name(ours, world, timeout) if rank == 0 else _ask_for_name(ours, timeout)
    return dist.PrefixStore(name, ours), rank, world


def _hand_out_name(store: dist.Store, world: int, timeout: float) -> str:
    name, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + timeout
    while (present := 1 + store.add(f"took/{name}", 0)) < world:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {present} of {world} ranks started within {timeout:g} seconds")
        asked = store.add("asked", 0)
        for ticket in range(answered + 1, asked + 1):  # those of dead ranks too, which look the same
            store.set(f"answer/{ticket}", name)
        answered = asked
        time.sleep(0.01)
    return name


def _ask_for_name(store: dist.Store, timeout: float) -> str:
    try:
        name = store.get(f"answer/{store.add('asked', 1)}").decode()
    except dist.DistStoreError as error:
        raise TimeoutError(f"rank 0 did not start within {timeout:g} seconds") from error
    store.add(f"took/{name}", 1)
    return name


def _claim_gpu() -> torch.device:
    local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = torch.cuda.device_count()
    if local_ranks > gpus:
        # NCCL refuses two ranks on one card of a host, so each rank poses as a host of its own.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{local_rank}"
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        if int(os.environ["WORLD_SIZE"]) == local_ranks:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
    device = torch.device("cuda", local_rank % gpus)
    torch.cuda.set_device(device)
    return device
