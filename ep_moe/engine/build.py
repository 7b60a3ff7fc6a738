"""`Engine.from_pretrained`: it checks the options, loads this rank's weights, and sizes the KV cache."""

import functools
import os
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ep_moe._utils.checks import FLOAT_DTYPES, check_choice, check_range
from ep_moe._utils.tensors import aligned_parts, cdiv
from ep_moe.engine.cache_sizes import cache_bytes, divide_cache
from ep_moe.engine.rebalance import PlacementsOrPath, check_same_placements, first_placements
from ep_moe.engine.runner import Runner, pads_prompts
from ep_moe.engine.scheduler import Limits
from ep_moe.engine.warm_up import compiling, first_of_each_kind, run_trial_prompt, wants_warm_up
from ep_moe.engine.weights.store import Weights
from ep_moe.engine.window_blocks import WindowPool
from ep_moe.hf.hub import pin_revision
from ep_moe.hf.integrity import check_export, check_same_model
from ep_moe.kernels.quant.operators import check_fp8_activations
from ep_moe.models.decoder import Decoder
from ep_moe.models.exact import make_exact
from ep_moe.models.families import build_model
from ep_moe.models.loading.loader import load, open_checkpoint
from ep_moe.models.loading.vocabulary import Vocabulary
from ep_moe.models.settings import longest_sequence
from ep_moe.parallel import Dispatcher, init_distributed
from ep_moe.parallel.collectives import Group, all_gather_object, check_same, fail_together, rank_and_size, world_group
from ep_moe.parallel.devices import device_for
from ep_moe.parallel.nodes import check_node_size
from ep_moe.sharding.inference import keep_local_experts
from ep_moe.sharding.split import plan_splits

if TYPE_CHECKING:
    from ep_moe.engine.engine import Engine

_HOST_BYTES = 2 * 2**30  # the KV cache on the CPU: free host memory is shared, and a container may not be allowed it


class Origin(ABC):
    """Where an Engine's first weights come from."""

    shares = False  # as in `Weights`

    @abstractmethod
    def config(self) -> Any: ...

    @abstractmethod
    def vocabulary(self, tokenizer: Any) -> Vocabulary: ...

    @abstractmethod
    def load(self, weights: Weights, limits: Limits, group: Group, warm_up: bool) -> bool:
        """Fill the model, on all ranks together. Returns whether its kernels were compiled meanwhile."""

    def bytes_to_come(self) -> int:
        """What others may yet allocate on this device, and then hold beside the KV cache."""
        return 0


class _SavedModel(Origin):
    def __init__(self, name_or_path: str | os.PathLike, revision: str | None, group: Group) -> None:
        self._revision = pin_revision(name_or_path, revision, group)
        with fail_together(group):
            self._checkpoint = open_checkpoint(name_or_path, self._revision)

    def config(self) -> Any:
        return self._checkpoint.config

    def vocabulary(self, tokenizer: Any) -> Vocabulary:
        return self._checkpoint.vocabulary(tokenizer)

    def load(self, weights: Weights, limits: Limits, group: Group, warm_up: bool) -> bool:
        model, checkpoint, device = weights.model, self._checkpoint, weights.device
        if group is not None:
            check_same_model(checkpoint.name, self._revision, group)
        check_export(Path(checkpoint.name), group)
        arguments = model, checkpoint, device, weights.dtype, weights.fp8_activations
        with fail_together(group):
            if warm_up:
                with compiling(model, limits, device) as start:
                    first = first_of_each_kind(model)
                    load(*arguments, first, functools.partial(start, first))
            else:
                load(*arguments)
        return warm_up


@torch.inference_mode(False)
def from_pretrained(
    cls: type["Engine"],
    name_or_path: str | os.PathLike,
    *,
    group: dist.ProcessGroup | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    max_batch_size: int = 64,
    max_seq_len: int | None = None,
    max_step_tokens: int = 8192,
    cache_tokens: int | None = None,
    memory_fraction: float = 0.85,
    block_size: int = 64,
    reuse_prefixes: bool = True,
    cuda_graphs: bool = True,
    warm_up: bool | None = None,
    exact: bool = False,
    fp8_activations: bool = True,
    dispatch_dtype: torch.dtype | None = None,
    node_size: int | None = None,
    placements: PlacementsOrPath | None = None,
    spare_slots: int = 0,
    rebalance_every: int | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
) -> "Engine":
    """Load a folder of safetensors, a model on the Hub or a GGUF file."""
    group = expert_group(group, device)
    with fail_together(group):
        device = device_for(device, group)  # first, since a GPU given by number also takes the collectives
    origin = name_or_path if isinstance(name_or_path, Origin) else _SavedModel(name_or_path, revision, group)
    with fail_together(group):
        # The cheap checks come before the weights, which may take minutes to download.
        model = build_model(config := origin.config())
        dtype = dtype or config.dtype or model.config.dtype or torch.float32
        check_choice("dtype", dtype, FLOAT_DTYPES)
        longest = longest_sequence(model.config)
        limits = Limits(max_batch_size, max_step_tokens, max_seq_len or longest, block_size, 0)
        model.new_caches(1, block_size, 1)  # on the meta device: a layer may refuse this block_size
        if max_seq_len is not None:
            check_range("max_seq_len", max_seq_len, 2, longest, "the model's positions")
        if cache_tokens is not None:
            check_range("cache_tokens", cache_tokens, max_seq_len or 2, 2**30, "one sequence must fit")
        if not 0 < memory_fraction <= 1:
            raise ValueError(f"memory_fraction is {memory_fraction}, expected above 0 and at most 1")
        check_fp8_activations(fp8_activations)
        warm_up = wants_warm_up(warm_up, device)
        check_choice("dispatch_dtype", dispatch_dtype, (None, torch.float8_e4m3fn))
        check_node_size(node_size, group)
        check_choice("exact", exact, (False, True))
        if exact:
            make_exact(model)
            if dispatch_dtype is not None:
                raise ValueError("dispatch_dtype rounds the tokens, which exact mode does not allow")
        if rebalance_every is not None:
            check_range("rebalance_every", rebalance_every, 1)
        placements = first_placements(model, 1 if group is None else group.size(), placements, spare_slots)
        vocabulary = origin.vocabulary(tokenizer)
    check_same("the model", f"{config.model_type} with {len(model.layers)} layers in {dtype}", group)
    check_same("whether cache_tokens is given", cache_tokens is not None, group)
    check_same("fp8_activations", fp8_activations, group)
    check_same("exact", exact, group)
    check_same("warm_up", warm_up, group)
    if warm_up:  # the ranks then capture together
        check_same("cuda_graphs", cuda_graphs, group)
    check_same("dispatch_dtype", dispatch_dtype, group)
    check_same("node_size", node_size, group)
    check_same("rebalance_every", rebalance_every, group)
    check_same_placements(placements, group)
    with fail_together(group):
        if group is not None:
            dispatcher_for = functools.partial(
                Dispatcher, group=group, dispatch_dtype=dispatch_dtype, node_size=node_size
            )
            keep_local_experts(plan_splits(model, dispatcher_for, placements))
    experts_move = rebalance_every is not None and group is not None
    weights = Weights(
        model, device, dtype, fp8_activations=fp8_activations, shares=origin.shares, experts_move=experts_move
    )
    is_compiled = origin.load(weights, limits, group, warm_up)
    budget = None if cache_tokens else cache_budget(model, limits, memory_fraction, group, cuda_graphs)
    if budget is not None and device.type == "cuda":  # they may have come already, so they take at most half
        budget -= min(origin.bytes_to_come(), budget // 2)
    with fail_together(group):
        blocks, window_pool = divide_cache(model, limits, budget, cache_tokens, max_seq_len or 0)
        if blocks * block_size < (max_seq_len or 2):
            wanted = f"max_seq_len is {max_seq_len}" if max_seq_len else "a request needs a block"
            wanted += f" (the states of max_batch_size, {max_batch_size}, come first)" * model.is_recurrent
            raise ValueError(f"the free memory holds a cache of {blocks * block_size} tokens, but {wanted}")
        longest = min(limits.max_seq_len, blocks * block_size)
        limits = replace(limits, num_blocks=blocks, max_seq_len=longest, window_pool=window_pool)
    return cls(
        model, vocabulary, limits, group, reuse_prefixes=reuse_prefixes, cuda_graphs=cuda_graphs,
        rebalance_every=rebalance_every, warm_up=warm_up, is_compiled=is_compiled, weights=weights,
    )  # fmt: skip


def expert_group(group: Group, device: torch.device | str | None) -> Group:
    """None for a single rank."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        init_distributed(device)
    _, size = rank_and_size(group)
    return (group or world_group()) if size > 1 else None


def cache_budget(model: Decoder, limits: Limits, fraction: float, group: Group, cuda_graphs: bool) -> int:
    """The bytes for blocks: `fraction` of the memory that a full step and the graphs leave free, less the states."""
    device = model.device
    budget: float = _HOST_BYTES
    _, state_bytes = cache_bytes(model, limits.block_size)
    if device.type == "cuda":
        with torch.cuda.device(device):
            graph_bytes = _graph_bytes(model, limits) if cuda_graphs else 0
            torch.cuda.empty_cache()
        _run_full_steps(model, limits)  # torch's allocator keeps what they needed
        card = str(torch.cuda.get_device_properties(device).uuid)
        ranks_on_card = all_gather_object(card, group).count(card)
        free = torch.cuda.mem_get_info(device)[0] / ranks_on_card - graph_bytes
        budget = fraction * free - limits.num_states * state_bytes
        all_gather_object(None, group)  # all have measured before any allocates
    return max(int(budget), 0)


def _graph_bytes(model: Decoder, limits: Limits) -> int:
    """The graphs share their memory, so the largest decide: a full batch's logits, and the layers of a prompt."""
    vocabulary = model.config.vocab_size
    needed = 4 * limits.max_batch_size * vocabulary * len(aligned_parts(vocabulary))  # two parts are joined in a copy
    if pads_prompts(model):
        trial = replace(limits, max_batch_size=1, num_blocks=1)
        runner = Runner(model, trial, cuda_graphs=True)
        before = _held_bytes()
        runner.capture(1, only_largest=True)
        needed += max(_held_bytes() - before, 0)
    return 2 * needed  # the other buckets do not fit its blocks exactly, and CUDA keeps each graph's launches


def _held_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _run_full_steps(model: Decoder, limits: Limits) -> None:
    """The profiling run: two chunks of one prompt, so that the second also reads cached tokens."""
    length = 2 * limits.max_step_tokens
    trial = replace(limits, max_batch_size=1, max_seq_len=length, num_blocks=cdiv(length, limits.block_size))
    pool = WindowPool(model.window, limits.block_size, limits.max_step_tokens)
    if model.window and pool.needed_by(1) < trial.num_blocks:
        trial = replace(trial, window_pool=pool._replace(num_blocks=pool.needed_by(1)))
    run_trial_prompt(Runner(model, trial, cuda_graphs=False), model, trial, length)
