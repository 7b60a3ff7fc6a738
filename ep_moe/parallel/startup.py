"""Joins the process group that a launcher has prepared, on the right GPU."""

import json
import os
import socket
import time
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ep_moe.parallel.devices import device_for, keep_gpu, parse_device

_DEFAULT_TIMEOUT = 600


def init_distributed(device: torch.device | str | None = None, *, timeout: float | None = None) -> torch.device:
    """Start the default process group, on NCCL for "cuda" and gloo for "cpu", and return this rank's device.

    Without a launcher the group has one rank. A GPU chosen by number, or by `torch.cuda.set_device`, is kept. Ranks may
    share a card: the results are right, but they take turns. A collective fails after `timeout` seconds (600).
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout is {timeout}, expected a positive number of seconds")
    device = parse_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    on_gpu = device.type == "cuda"
    if dist.group.WORLD is not None:
        if timeout is not None:
            dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
        device = device_for(device, dist.group.WORLD)
        if on_gpu:
            torch.cuda.set_device(device)
        return device

    timeout, alone = timeout or _DEFAULT_TIMEOUT, "RANK" not in os.environ
    store, rank, world = (dist.HashStore(), 0, 1) if alone else _rendezvous(timeout)
    if on_gpu:
        device = keep_gpu(_claim_gpu(device.index, store, rank, world))
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        timeout=timedelta(seconds=timeout),
        store=store,
        rank=rank,
        world_size=world,
        # A device_id starts NCCL at once, which a lone rank may never need. Without it, torch 2.15 takes card 0.
        device_id=device if on_gpu and (device.index or not alone) else None,
    )
    return device


def _rendezvous(timeout: float) -> tuple[dist.Store, int, int]:
    """An unused part of the launcher's store, this rank, and the number of ranks.

    torchrun keeps its store when it restarts the ranks, with the dead ones' addresses in it, and its count of restarts
    differs between nodes. So rank 0 picks a new name, and the others ask for it under keys that nobody has used.
    """
    try:
        store, rank, world = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    except dist.DistStoreError as error:  # without torchrun, rank 0 serves the store and waits here
        raise TimeoutError(f"not all ranks started within {timeout:g} seconds: {error}") from error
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
        for ticket in range(answered + 1, asked + 1):  # requests of dead ranks too, which cannot be told apart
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


def _claim_gpu(index: int | None, store: dist.Store, rank: int, world: int) -> torch.device:
    def gather(name: str, value: object) -> list[Any]:
        store.set(f"{name}/{rank}", json.dumps(value))
        return [json.loads(theirs) for theirs in store.multi_get([f"{name}/{other}" for other in range(world)])]

    host, current = socket.gethostname(), torch.cuda.current_device()
    hosts, currents = zip(*gather("host", (host, current)), strict=True)
    neighbours = [other for other in range(world) if hosts[other] == host]
    if index is None:
        # Device 0 may be a choice or the default. It is a choice if the program moved other ranks of this host.
        has_chosen = any(currents[other] for other in neighbours)
        local_rank = int(os.environ.get("LOCAL_RANK", neighbours.index(rank)))
        index = current if has_chosen else local_rank % torch.cuda.device_count()
    # Compare UUIDs and not numbers: Slurm and Ray show each rank its own card as device 0.
    cards = gather("card", str(torch.cuda.get_device_properties(index).uuid))
    if len({cards[other] for other in neighbours}) < len(neighbours):
        # NCCL refuses two ranks on one card of a host, so each rank poses as a host of its own.
        os.environ["NCCL_HOSTID"] = f"{host}-{rank}"
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        if len(neighbours) == world:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
    return torch.device("cuda", index)
