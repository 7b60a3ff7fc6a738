"""Sizes the cache."""

from dataclasses import replace

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.attention import KDAState
from ep_moe.engine.blocks import BlockPool
from ep_moe.engine.limits import Limits
from ep_moe.engine.requests import Request, SamplingParams
from ep_moe.engine.runner import Runner
from ep_moe.engine.scheduler import Scheduler
from ep_moe.models.decoder import Decoder
from ep_moe.parallel.collectives import Group, all_gather_object

_HOST_BYTES = 2 * 2**30  # the host's free memory is everybody's, and a container may not be allowed it


def blocks_that_fit(model: Decoder, limits: Limits, fraction: float, group: Group) -> int:
    """Those in `fraction` of the memory that a full step leaves free, and no more than a full batch could use."""
    device = model.norm.weight.device
    budget: float = _HOST_BYTES
    block_bytes, state_bytes = cache_bytes(model, limits.block_size)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
        _run_full_steps(model, limits)  # torch's allocator keeps what they needed
        card = str(torch.cuda.get_device_properties(device).uuid)
        sharers = all_gather_object(card, group).count(card)
        budget = fraction * torch.cuda.mem_get_info(device)[0] / sharers - limits.snapshot_places.stop * state_bytes
        all_gather_object(None, group)  # all have measured before any allocates
    routing_bytes = 2 * model.routed_layers * model.config.num_experts_per_tok
    fitting = max(int(budget), 0) // (block_bytes + limits.block_size * routing_bytes)
    return min(fitting, limits.max_batch_size * cdiv(limits.max_seq_len, limits.block_size), 2**30 // limits.block_size)


def cache_bytes(model: Decoder, block_size: int) -> tuple[int, int]:
    """Of one block, and of one request's recurrent state."""
    sizes = [0, 0]
    for cache in model.new_caches(1, block_size, 1):
        parts = [cache] if isinstance(cache, Tensor) else vars(cache).values()
        sizes[isinstance(cache, KDAState)] += sum(part.nbytes for part in parts if isinstance(part, Tensor))
    return sizes[0], sizes[1]


def _run_full_steps(model: Decoder, limits: Limits) -> None:
    """Two steps of one prompt: the second has a context to read too."""
    length = 2 * limits.max_step_tokens
    trial = replace(limits, max_batch_size=1, max_seq_len=length, num_blocks=cdiv(length, limits.block_size))
    tokens = [position % model.config.vocab_size for position in range(length)]
    request = Request(0, SamplingParams(), 0, frozenset(), tokens, length, length + 1)
    scheduler = Scheduler([request], BlockPool(trial.num_blocks, trial.block_size, False), 1, trial.max_step_tokens)
    runner = Runner(model, trial, cuda_graphs=False)
    for _ in range(2):
        runner.launch(scheduler.next_step(), decodes=0).wait()
