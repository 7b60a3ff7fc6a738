"""The Engine: loads a model, and runs calls on it one at a time."""

import functools
import os
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep_moe._utils.checks import FLOAT_DTYPES, check_choice, check_range
from ep_moe._utils.tensors import cdiv
from ep_moe.engine.blocks import BlockPool
from ep_moe.engine.limits import Limits
from ep_moe.engine.lockstep import Highest, Lockstep, Progress, highest_of
from ep_moe.engine.memory import blocks_that_fit
from ep_moe.engine.prompts import Params, Prompts, requests_of
from ep_moe.engine.rebalance import Balancer, PlacementsOrPath, check_same_placements, first_placements
from ep_moe.engine.requests import Completion
from ep_moe.engine.runner import Runner
from ep_moe.engine.scheduler import Scheduler
from ep_moe.engine.state_snapshots import Snapshots
from ep_moe.engine.streaming import Token, tokens_of
from ep_moe.engine.weight_sync import NewWeights
from ep_moe.hf.fingerprint import check_same_model
from ep_moe.hf.hub import pin_revision
from ep_moe.hf.manifest import check_export
from ep_moe.kernels.quant.operators import check_fp8_activations
from ep_moe.models.decoder import Decoder
from ep_moe.models.families import build_model
from ep_moe.models.loading.loader import checksum, load, open_checkpoint
from ep_moe.models.loading.vocabulary import Vocabulary
from ep_moe.models.settings import longest_sequence
from ep_moe.moe.quantized import QuantizedExperts, QuantizedLinear
from ep_moe.parallel import Dispatcher, Placements, init_distributed
from ep_moe.parallel.collectives import Group, check_same, fail_together, world_group
from ep_moe.parallel.devices import device_for
from ep_moe.sharding.inference import keep_shares
from ep_moe.sharding.split import plan_splits


class Engine:
    """Batch generation, made by `from_pretrained`. Every rank of the group makes every call, with its own prompts."""

    def __init__(
        self,
        model: Decoder,
        vocabulary: Vocabulary,
        limits: Limits,
        group: Group,
        *,
        reuse_prefixes: bool,
        cuda_graphs: bool,
        rebalance_every: int | None = None,
    ) -> None:
        self._model, self._vocabulary, self._limits, self._group = model, vocabulary, limits, group
        snapshots = Snapshots(limits.snapshot_places) if model.is_recurrent else None
        self._pool = BlockPool(limits.num_blocks, limits.block_size, reuse_prefixes, snapshots)
        # gloo moves a GPU's rows through the host, which no graph can hold.
        self._runner = Runner(
            model, limits, cuda_graphs=cuda_graphs and (group is None or dist.get_backend(group) != "gloo")
        )
        self._balancer = Balancer(model, group, self._runner.load, rebalance_every)
        self._highest: Highest | None = None
        self._refusal: str | None = None  # why no call can start now
        self._mixed_weights = False

    @classmethod
    @torch.inference_mode(False)
    def from_pretrained(
        cls,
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
        fp8_activations: bool = True,
        dispatch_dtype: torch.dtype | None = None,
        placements: PlacementsOrPath | None = None,
        spare_slots: int = 0,
        rebalance_every: int | None = None,
        tokenizer: Any = None,
        revision: str | None = None,
    ) -> Self:
        """Load a folder of safetensors, a model on the Hub or a GGUF file. docs/inference.md describes the options."""
        group = _ranks(group, device)
        with fail_together(group):
            device = device_for(device, group)  # first, as a GPU that is named also takes the group's collectives
        revision = pin_revision(name_or_path, revision, group)
        with fail_together(group):
            # The cheap checks come before the weights, which may take minutes to download.
            checkpoint = open_checkpoint(name_or_path, revision)
            config, model = checkpoint.config, build_model(checkpoint.config)
            dtype = dtype or config.dtype or model.config.dtype or torch.float32
            check_choice("dtype", dtype, FLOAT_DTYPES)
            longest = longest_sequence(model.config)
            limits = Limits(max_batch_size, max_step_tokens, max_seq_len or longest, block_size, 0)
            model.new_caches(1, block_size, 1)  # on the meta device, to hear what it demands of a block
            if max_seq_len is not None:
                check_range("max_seq_len", max_seq_len, 2, longest, "the model's positions")
            if cache_tokens is not None:
                check_range("cache_tokens", cache_tokens, max_seq_len or 2, 2**30, "one sequence must fit")
            if not 0 < memory_fraction <= 1:
                raise ValueError(f"memory_fraction is {memory_fraction}, expected above 0 and at most 1")
            check_fp8_activations(fp8_activations)
            check_choice("dispatch_dtype", dispatch_dtype, (None, torch.float8_e4m3fn))
            if rebalance_every is not None:
                check_range("rebalance_every", rebalance_every, 1)
            placements = first_placements(model, 1 if group is None else group.size(), placements, spare_slots)
            vocabulary = checkpoint.vocabulary(tokenizer)
        check_same("the model", f"{config.model_type} with {len(model.layers)} layers in {dtype}", group)
        check_same("whether cache_tokens is given", cache_tokens is not None, group)
        check_same("fp8_activations", fp8_activations, group)
        check_same("dispatch_dtype", dispatch_dtype, group)
        check_same("rebalance_every", rebalance_every, group)
        check_same_placements(placements, group)
        if group is not None:
            check_same_model(checkpoint.name, revision, group)
        check_export(Path(checkpoint.name), group)
        with fail_together(group):
            if group is not None:
                dispatcher_for = functools.partial(Dispatcher, group=group, dispatch_dtype=dispatch_dtype)
                keep_shares(plan_splits(model, dispatcher_for, placements))
            load(model, checkpoint, device, dtype)
            for module in model.modules():
                if isinstance(module, (QuantizedLinear, QuantizedExperts)):
                    module.fp8_activations = fp8_activations
        blocks = (
            cdiv(cache_tokens, block_size) if cache_tokens else blocks_that_fit(model, limits, memory_fraction, group)
        )
        with fail_together(group):
            if blocks * block_size < (max_seq_len or 2):
                wanted = f"max_seq_len is {max_seq_len}" if max_seq_len else "a request needs a block"
                wanted += f" (the states of max_batch_size, {max_batch_size}, come first)" * model.is_recurrent
                raise ValueError(f"the free memory holds a cache of {blocks * block_size} tokens, but {wanted}")
            limits = replace(limits, num_blocks=blocks, max_seq_len=min(limits.max_seq_len, blocks * block_size))
            return cls(
                model,
                vocabulary,
                limits,
                group,
                reuse_prefixes=reuse_prefixes,
                cuda_graphs=cuda_graphs,
                rebalance_every=rebalance_every,
            )

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None."""
        return self._vocabulary.tokenizer

    @property
    def max_seq_len(self) -> int:
        """The most tokens in a prompt and its completion together."""
        return self._limits.max_seq_len

    @property
    def cache_tokens(self) -> int:
        return self._limits.num_blocks * self._limits.block_size

    @property
    def placements(self) -> Placements:
        """Where the experts are now."""
        return self._balancer.placements

    def expert_load(self) -> Tensor:
        """[routed layers, E] on the host: all ranks' tokens that chose each expert since the last rebalancing."""
        self._check_idle()
        return self._balancer.load()

    def rebalance(self, placements: PlacementsOrPath | None = None) -> Placements:
        """Move the experts to `placements`, by default a plan for `expert_load()`, and return where they are.

        Each rank keeps its number of slots, its cache and its CUDA graphs.
        """
        self._check_idle()
        new = self._balancer.plan() if placements is None else self._balancer.checked(placements)
        self._refusal = "an earlier rebalance failed while experts were moving"
        self._balancer.move_to(new)
        self._refusal = None
        return self.placements

    def generate(self, prompts: Prompts, params: Params = None) -> list[Completion]:
        """Continue each text or list of token ids. `params` is one for all, or a list with one for each."""
        with closing(self._steps(prompts, params)) as steps:
            done = {request.index: last for progress in steps for request, last in progress if last is not None}
        return [done[index] for index in range(len(done))]

    def stream(self, prompts: Prompts, params: Params = None) -> Generator[Token, None, None]:
        """`generate`, a token at a time, with the requests interleaved. Closing the stream drops what is left."""
        return _started(tokens_of(self._steps(prompts, params), self._vocabulary))

    def update_weights(self, model: nn.Module | Mapping[str, Tensor]) -> None:
        """Take the weights of a transformers model, split for training or not, with any adapters merged in."""
        self._check_idle()
        weights = NewWeights(self._model, model, self._group)
        self._pool.clear()  # what it holds came from the old weights
        self._mixed_weights = True
        weights.copy()
        check_same("the checksum of the new weights", checksum(self._model), self._group)
        self._mixed_weights = False

    def _steps(self, prompts: Prompts, params: Params) -> Generator[Progress, None, None]:
        """An item for each step, on all ranks at once, so the caller may run collectives in between."""
        return _started(self._run(prompts, params))

    def _run(self, prompts: Prompts, params: Params) -> Generator[Progress, None, None]:
        self._check_idle()
        with fail_together(self._group):
            if self._mixed_weights:
                raise RuntimeError("the last update_weights failed after it had changed some weights: repeat it")
            requests = requests_of(prompts, params, self._vocabulary, self.max_seq_len)
        self._highest = self._highest or highest_of(self._group, self._model.norm.weight.device)
        lockstep = Lockstep(self._runner, self._vocabulary, self._highest, self._balancer.before_step)
        scheduler = Scheduler(requests, self._pool, self._limits.max_batch_size, self._limits.max_step_tokens)
        self._refusal = "a stream is still open: read it to its end, or close it"
        try:
            try:
                yield []
                yield from lockstep.run(scheduler)
            except GeneratorExit:
                scheduler.abort()
                for _ in lockstep.run(scheduler):
                    pass
        except BaseException as error:
            self._pool.clear()  # blocks may be known for tokens that never ran
            in_step = self._group is None or isinstance(error, FloatingPointError)
            self._refusal = None if in_step else f"an earlier call left the ranks out of step: {error!r}"
            raise
        finally:
            self._runner.end_call()
        self._refusal = None

    def _check_idle(self) -> None:
        """Not together: with a stream open, the other ranks are in another collective."""
        if self._refusal is not None:
            raise RuntimeError(self._refusal)


def _started(generator: Generator[Any, None, None]) -> Any:
    """Past its first, empty item: bad input has raised, and closing it will serve the other ranks."""
    next(generator)
    return generator


def _ranks(group: Group, device: torch.device | str | None) -> Group:
    """None for a single rank."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        init_distributed(device)
    group = world_group() if group is None else group
    if group is not None and dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it passed")
    return group if group is not None and group.size() > 1 else None
