"""What an Engine does before its first request, so that none waits for a compiler or a capture.

Kernels are chosen by the sizes of a step. So steps of all sizes run on a copy of the model that has one layer of each
kind, on the meta device. That takes no memory and no GPU time, and can start before most weights have been read.
"""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from ep_moe._utils.checks import check_choice
from ep_moe._utils.tensors import cdiv
from ep_moe.engine.graphs import decode_bucket
from ep_moe.engine.params import SamplingParams
from ep_moe.engine.requests import Request
from ep_moe.engine.runner import Runner, rows_at_once
from ep_moe.engine.scheduler import Chunk, Limits, Scheduler
from ep_moe.kernels.common.precompile import precompiling
from ep_moe.models.decoder import Decoder
from ep_moe.parallel.collectives import Group, all_gather_object

_PARAMS = SamplingParams()


def wants_warm_up(option: bool | None, device: torch.device) -> bool:
    check_choice("warm_up", option, (None, True, False))
    setting = os.environ.get("EP_MOE_WARM_UP", "1")
    check_choice("EP_MOE_WARM_UP", setting, ("0", "1"))
    return device.type == "cuda" and (setting == "1" if option is None else option)


def first_of_each_kind(model: Decoder) -> list[int]:
    """Of the layers. Those of a kind have the same modules, settings and shapes, and so the same kernels."""
    first: dict[str, int] = {}
    for index, layer in enumerate(model.layers):
        settings = [
            (type(module), [item for item in vars(module).items() if isinstance(item[1], int | float | str | tuple)])
            for module in layer.modules()
        ]
        tensors = [(tensor.shape, tensor.dtype) for tensor in chain(layer.parameters(), layer.buffers())]
        first.setdefault(repr((settings, tensors)), index)
    return list(first.values())


@contextmanager
def compiling(model: Decoder, limits: Limits, device: torch.device) -> Iterator[Callable[[Sequence[int]], None]]:
    """Yields a function that starts on the kernels of some layers, which must be loaded, as must all outside layers.

    At the block's end the whole model must be loaded. It compiles what is left, and waits.
    """
    started: set[int] = set()
    with precompiling(device) as submit:

        def start(layers: Sequence[int]) -> None:
            started.update(layers)
            twin = _on_meta(model, layers)
            if all(experts.down_proj.shape[0] for experts in twin.routed_experts):  # a rank may have none
                submit(lambda: _run_all_sizes(twin, limits))

        yield start
        if not started.issuperset(layers := first_of_each_kind(model)):  # they may differ in their formats
            start(layers)


def compile_all(model: Decoder, limits: Limits) -> None:
    """`compiling`, for a model that is loaded."""
    with compiling(model, limits, model.device):
        pass


def capture_all(runner: Runner, limits: Limits, group: Group) -> None:
    """On all ranks together. It leaves the KV cache and the load as they are."""
    own = limits.max_batch_size, limits.max_step_tokens
    runner.capture(min(map(max, zip(*all_gather_object(own, group), strict=True))))


def run_first_steps(runner: Runner, model: Decoder, limits: Limits, group: Group) -> None:
    """On all ranks together. It captures the graphs, and loads the kernels of the dispatch and of torch."""
    capture_all(runner, limits, group)
    most_tokens = max(all_gather_object(limits.max_step_tokens, group))
    for power in range(most_tokens.bit_length(), 0, -2):
        run_trial_prompt(runner, model, limits, min(2**power, limits.max_step_tokens, limits.max_seq_len - 1))
    runner.load.zero_()
    runner.end_call()


def run_trial_prompt(runner: Runner, model: Decoder, limits: Limits, length: int) -> None:
    """The prefill of a prompt that no user gave, in as many steps as it takes."""
    scheduler = Scheduler(limits, reuse_prefixes=False, is_recurrent=False)
    scheduler.add([new_request([position % model.config.vocab_size for position in range(length)])])
    for _ in range(cdiv(length, limits.max_step_tokens)):
        runner.launch(scheduler.schedule(), decodes=0).wait()


def new_request(tokens: list[int], **fields: Any) -> Request:
    return Request(0, _PARAMS, 0, frozenset(), tokens, len(tokens), len(tokens) + 1, **fields)


def _on_meta(model: Decoder, layers: Sequence[int]) -> Decoder:
    """With those layers alone, and with this rank's experts as if there were no others."""
    stand_ins: dict[int, Any] = {id(model.config): model.config, id(model.layers): None}
    stand_ins |= {id(experts.dispatcher): None for experts in model.routed_experts}
    stand_ins |= {id(buffer): torch.empty_like(buffer, device="meta") for buffer in model.buffers()}
    for weight in model.parameters():
        stand_ins[id(weight)] = nn.Parameter(torch.empty_like(weight, device="meta"), requires_grad=False)
    twin = copy.deepcopy(model, stand_ins)
    twin.layers = nn.ModuleList(copy.deepcopy(model.layers[index], stand_ins) for index in layers)
    twin.routed_layers = len(twin.routed_experts)
    return twin


@torch.inference_mode()
def _run_all_sizes(model: Decoder, limits: Limits) -> None:
    size, most_tokens = limits.block_size, limits.max_step_tokens
    most_requests = min(limits.max_batch_size, most_tokens)
    longest = 2 * limits.workspace_tokens + 2  # MLA reads such a context in several parts
    blocks = cdiv(longest, size) + 4 * limits.max_batch_size
    trial = replace(limits, max_seq_len=longest, num_blocks=blocks, window_pool=None)
    runner = Runner(model, trial, cuda_graphs=False)

    def step(spans: list[tuple[int, int]], decodes: int = 0) -> None:
        chunks, used = [], 0
        for slot, (start, end) in enumerate(spans):
            table = list(range(used, used := used + cdiv(end, size)))
            chunks.append(Chunk(new_request([0] * end, slot=slot, block_table=table), start, end, True))
        runner.run(chunks, decodes)

    for tokens in reversed(_sizes_up_to(most_tokens)):  # the slowest kernels to compile come first
        step([(0, tokens)])
    for start in (1, longest - 2):
        step([(start, start + 2)])
    for requests in _sizes_up_to(most_requests):
        if requests in (decode_bucket(requests), most_requests):
            step([], decodes=requests)
        if requests < limits.max_batch_size:
            step([(1, 2)] * requests + [(1, 3)])
        if requests.bit_count() == 1 or requests == most_requests:
            step([(1, 3)] * requests)
    for rows in _sizes_up_to(min(rows_at_once(model), most_tokens)):
        model.logits(model.norm.weight.new_empty(rows, model.config.hidden_size))


def _sizes_up_to(largest: int) -> list[int]:
    """Each bucket, and more at the start. No range of sizes that has kernels of its own fits between two of them."""
    sizes = {1, 2, 3, 4, 5, 6, 10, 12, 20, 28, largest}
    sizes |= {decode_bucket(size) for size in range(8, largest, 8)}
    return sorted(size for size in sizes if size <= largest)
