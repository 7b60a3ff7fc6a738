"""Runs steps on the device without waiting for them. Sampled tokens stay there, as the next step's input.

A step of single tokens is padded to one of a few sizes. The first of each size runs eagerly, and later ones replay
its CUDA graph. Ranks agree on the size, which gives their dispatch static shapes too.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe._utils.torch_compat import foreach
from ep_moe.attention import BatchMetadata, KDAState, MetadataBuilder
from ep_moe.attention.metadata import upload
from ep_moe.engine.inputs import Inputs, inputs_of
from ep_moe.engine.limits import Limits
from ep_moe.engine.requests import Request
from ep_moe.engine.scheduler import Chunk
from ep_moe.kernels import sample_logits
from ep_moe.models.decoder import Decoder
from ep_moe.parallel import Dispatcher


class Samples(NamedTuple):
    """On their way to the host."""

    requests: list[Request]
    ids: Tensor
    logprobs: Tensor
    arrived: Any  # a CUDA event, or None

    def wait(self) -> list[tuple[Request, int, float]]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return list(zip(self.requests, self.ids.tolist(), self.logprobs.tolist(), strict=False))


class Runner:
    def __init__(self, model: Decoder, limits: Limits, *, cuda_graphs: bool) -> None:
        self._model, self._limits = model, limits
        experts = model.routed_experts[0]
        self._dispatcher: Dispatcher | None = experts.dispatcher
        blocks, block_size, seats = limits.num_blocks, limits.block_size, limits.max_batch_size
        self._caches = model.new_caches(blocks, block_size, limits.snapshot_places.stop)
        self._states = [part for cache in self._caches if isinstance(cache, KDAState) for part in vars(cache).values()]
        self._latest = model.norm.weight.new_zeros(seats + 1, dtype=torch.int64)  # by seat; the last takes padding
        # Paged like the cache, so that a reused prefix has its routing too. Padding's slot, -1, is the spare row.
        shape = blocks * block_size + 1, model.routed_layers, model.config.num_experts_per_tok
        self._routing = self._latest.new_empty(shape, dtype=torch.int16)
        self.load = self._latest.new_zeros(model.routed_layers, experts.num_experts)  # this rank's tokens, by expert
        self._load_rows = torch.arange(0, self.load.numel(), experts.num_experts, device=self.load.device)[:, None]
        self._builder = MetadataBuilder(
            blocks, block_size, max_num_seqs=seats, max_model_len=limits.max_seq_len,
            workspace_tokens=limits.workspace_tokens, device=self._latest.device,
        )  # fmt: skip
        self._buffer_of = functools.cache(functools.partial(torch.empty, dtype=torch.int32, device=self._latest.device))
        self._cuda_graphs = cuda_graphs and self._latest.is_cuda
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]] = {}

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk], decodes: int) -> Samples:
        """`decodes` is the most chunks on any rank if all are single tokens, or else 0.

        Without chunks, this rank only serves the other ranks' tokens.
        """
        self.check()
        device, seats = self._latest.device, self._limits.max_batch_size
        lengths = [chunk.end - chunk.start for chunk in chunks]
        layout = lengths, [chunk.end for chunk in chunks], [chunk.request.blocks for chunk in chunks]
        with torch.cuda.device_of(self._latest), torch.autocast(device.type, enabled=False):
            self._copy_states({chunk.request.seat: chunk.restores for chunk in chunks if chunk.restores is not None})
            if decodes:
                bucket = _bucket(decodes)
                size = min(bucket, seats)
                inputs = upload(inputs_of(chunks, size, seats), self._buffer_of)
                step = functools.partial(self._step, inputs, self._builder.build_static(*layout, batch_size=size))
                with nullcontext() if self._dispatcher is None else self._dispatcher.static_shapes(bucket):
                    results = self._replay(bucket, step) if self._cuda_graphs else step()
            else:
                inputs = upload(inputs_of(chunks, None, seats), self._buffer_of.__wrapped__)
                results = self._step(inputs, self._builder.build(*layout))
            self._copy_states({chunk.saves: chunk.request.seat for chunk in chunks if chunk.saves is not None})
            ids, logprobs = (result.to("cpu", non_blocking=True) for result in results)
            arrived = torch.cuda.current_stream().record_event() if device.type == "cuda" else None
        return Samples([chunk.request for chunk in chunks if chunk.samples], ids, logprobs, arrived)

    def check(self) -> None:
        """Raise if a dispatch has failed in a step that has ended."""
        if self._dispatcher is not None:
            self._dispatcher.check(wait=False)

    def end_call(self) -> None:
        """NCCL does not let its group be destroyed while a graph holds its collectives, so such graphs are not kept."""
        if self._dispatcher is not None and self._graphs and self._dispatcher.uses_collectives(self._latest.device):
            self._graphs.clear()

    def routing_of(self, request: Request) -> Tensor:
        """[layers, tokens, K] on the host, for a finished request that still has its blocks."""
        block_size = self._limits.block_size
        blocks = torch.tensor(request.blocks, device="cpu")
        slots = (blocks[:, None] * block_size + torch.arange(block_size, device="cpu")).flatten()
        routing = self._routing[slots[: len(request.tokens) - 1].to(self._routing.device)].cpu().transpose(0, 1)
        return torch.nn.functional.pad(routing, (0, 0, 0, 1), value=-1).contiguous()

    def _copy_states(self, sources: dict[int, int]) -> None:
        for target, source in sources.items():
            foreach("copy_", [state[target] for state in self._states], [state[source] for state in self._states])

    def _step(self, inputs: Inputs, batch: BatchMetadata) -> tuple[Tensor, Tensor]:
        tokens = inputs.tokens.where(inputs.tokens >= 0, self._latest.index_select(0, (~inputs.tokens).clamp_(min=0)))
        padding = batch.slot_mapping[:, None] < 0
        logits, routing = self._model(tokens, self._caches, batch, inputs.states, inputs.rows, padding)
        ids, logprobs = sample_logits(
            logits, inputs.top_k, inputs.top_p.view(torch.float32), temperature=inputs.temperature.view(torch.float32),
            min_p=inputs.min_p.view(torch.float32), seeds=inputs.seeds.view(torch.int64), positions=inputs.positions,
        )  # fmt: skip
        self._latest[inputs.seats] = ids
        self._routing[batch.slot_mapping] = routing.to(torch.int16)
        self._count(routing, padding)
        return ids, logprobs

    def _count(self, routing: Tensor, padding: Tensor) -> None:
        places = (routing + self._load_rows).flatten()
        self.load.view(-1).index_add_(0, places, torch.where(padding[:, None].expand_as(routing), 0, 1).flatten())

    def _replay(self, size: int, step: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        if size in self._graphs:
            graph, results = self._graphs[size]
            graph.replay()
            return results
        results, graph = step(), torch.cuda.CUDAGraph()  # compiles the kernels; a capture runs nothing
        # The graphs share their memory: each one's results are copied out before the next one runs.
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        with torch.cuda.graph(graph, pool, self._capture_stream, capture_error_mode="thread_local"):
            captured = step()
        self._graphs[size] = graph, captured
        return results

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._latest.device)


def _bucket(requests: int) -> int:
    """1, 2, 4, then steps of 8 up to 64, and of an eighth of the next power of two beyond."""
    power = next_power_of_2(requests)
    step = min(power, max(power // 8, 8))
    return cdiv(requests, step) * step
