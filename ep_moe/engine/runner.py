"""The model runner. It launches steps without waiting: sampled tokens stay on the device, as the next step's input.

A decode step is padded to one of a few batch sizes, its bucket, and replays that bucket's CUDA graph. Ranks agree on
the bucket, which gives their dispatch static shapes too. On a single GPU, a small step with prefills is padded to a
bucket of tokens, and replays a graph of the layers. A bucket that has no graph yet runs eagerly, and is then captured.

Every step samples all its requests as if they were plain. `Runner.refine` then scores prompts, and samples again for
the requests that have further options. It has no collective, so the ranks need not agree on it.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from ep_moe._utils.torch_compat import foreach
from ep_moe.attention import BatchMetadata, MetadataBuilder
from ep_moe.attention.metadata import upload
from ep_moe.engine.graphs import MAX_PREFILLS, MAX_PROMPT_BUCKET, Eagerly, StepGraph, decode_bucket, prompt_bucket
from ep_moe.engine.inputs import Inputs, inputs_of
from ep_moe.engine.logits import LogitsProcessor, score, to_device
from ep_moe.engine.memory import ReleasableMemory
from ep_moe.engine.requests import Request
from ep_moe.engine.samples import Samples, draw
from ep_moe.engine.scheduler import Chunk, Limits
from ep_moe.kernels.dense.logprobs import exact_logprobs
from ep_moe.kernels.routing.record import record_choices
from ep_moe.models.attention import GQA, CachedAttention, StepContext
from ep_moe.models.decoder import Decoder
from ep_moe.parallel import Dispatcher

_LOGITS_AT_ONCE = 2**25  # bounds the memory of `refine`: 128 MiB for each copy of them
_T = TypeVar("_T")
_Results = tuple[Tensor, Tensor, Tensor]  # the sampled ids, their log-probabilities, and all last hidden states


class Runner:
    def __init__(self, model: Decoder, limits: Limits, *, cuda_graphs: bool) -> None:
        self._model, self._limits, self._device = model, limits, model.device
        experts = model.routed_experts[0]
        self._dispatcher: Dispatcher | None = experts.dispatcher
        blocks, block_size, max_requests = limits.num_blocks, limits.block_size, limits.max_batch_size
        window_blocks = None if limits.window_pool is None else limits.window_pool.num_blocks
        self._caches = model.new_caches(blocks, block_size, limits.num_states, window_blocks)
        self._states = model.cache_tensors(self._caches, recurrent=True)
        # The latest token of each request slot. The extra entry takes what padding samples.
        self._latest = torch.zeros(max_requests + 1, dtype=torch.int64, device=self._device)
        # Paged like the KV cache, so that a cached prefix has its routing too.
        shape = blocks * block_size, model.routed_layers, model.config.num_experts_per_tok
        self._routing = self._latest.new_empty(shape, dtype=torch.int16)
        self.load = self._latest.new_zeros(model.routed_layers, experts.num_experts)  # this rank's tokens, by expert
        new_builder = functools.partial(
            MetadataBuilder, block_size=block_size, max_num_seqs=max_requests, max_model_len=limits.max_seq_len,
            workspace_tokens=limits.workspace_tokens, device=self._device,
        )  # fmt: skip
        self._builder = new_builder(blocks)
        self._window_builder = None if window_blocks is None else new_builder(window_blocks)
        self._new_buffer = functools.partial(torch.empty, dtype=torch.int32, device=self._device)
        self._static_buffer = functools.cache(self._new_buffer)  # the same memory for each size, which graphs read
        self._cuda_graphs = cuda_graphs and self._latest.is_cuda
        self._graphs: dict[int, StepGraph[_Results]] = {}
        self._prompt_graphs: dict[int, StepGraph[None]] = {}
        # Steps are padded without graphs too, so that graphs change no bit.
        self._pads_prompts = pads_prompts(model)
        self._largest_bucket = prompt_bucket(min(limits.max_step_tokens, MAX_PROMPT_BUCKET))
        # Graphs of prompts read their tokens here. In the rows they leave eager attention's input, and their result.
        self._tokens = self._new_buffer(self._largest_bucket).zero_()
        self._rows = model.norm.weight.new_zeros(self._largest_bucket, model.config.hidden_size)
        self._has_eager_attention = not all(isinstance(layer.self_attn, GQA) for layer in model.layers)
        self._processor = LogitsProcessor(max_requests)
        self._memory = ReleasableMemory(self._device)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk], decodes: int) -> Samples:
        """If all ranks only decode, `decodes` is the largest batch among them. Otherwise it is 0.

        Without chunks, this rank only runs its experts on the other ranks' tokens.
        """
        self.check()
        with torch.cuda.device_of(self._latest), torch.autocast(self._device.type, enabled=False):
            self._copy_states({chunk.request.slot: chunk.restores for chunk in chunks if chunk.restores is not None})
            results = self.run(chunks, decodes)
            self._copy_states({chunk.saves: chunk.request.slot for chunk in chunks if chunk.saves is not None})
            ids, logprobs = (result.to("cpu", non_blocking=True) for result in results[:2])
            return Samples([chunk.request for chunk in chunks if chunk.samples], ids, logprobs, self._now(), results[2])

    def run(self, chunks: list[Chunk], decodes: int) -> _Results:
        """The part of `launch` that runs the model and samples."""
        if decodes:
            return self._run_decodes(chunks, decode_bucket(decodes))
        inputs = upload(inputs_of(chunks), self._new_buffer)
        tokens, prefills = len(inputs.tokens), sum(chunk.end - chunk.start > 1 for chunk in chunks)
        if not (self._pads_prompts and tokens <= self._largest_bucket and prefills <= MAX_PREFILLS):
            return self._run_step(inputs, self._describe(chunks, MetadataBuilder.build))
        self._tokens[:tokens] = self._tokens_of(inputs)
        bucket, unpadded = prompt_bucket(tokens), None
        if self._has_eager_attention:
            unpadded = StepContext(self._describe(chunks, MetadataBuilder.build), inputs.state_slots)
        self._replay(self._prompt_graphs, bucket, self._padded_layers(chunks, bucket), unpadded)
        return self._sample(inputs, self._rows[:tokens])

    @torch.inference_mode()
    def capture(self, most_requests: int, *, only_largest: bool = False) -> None:
        """The graph of every bucket, on all ranks together. The steps that it runs hold nothing but padding."""
        if not self._cuda_graphs:
            return
        decodes = sorted({decode_bucket(requests) for requests in range(1, most_requests + 1)}, reverse=True)
        prompts = sorted({prompt_bucket(tokens) for tokens in range(1, self._largest_bucket + 1)}, reverse=True)
        count = 1 if only_largest else None
        with torch.cuda.device_of(self._latest), torch.autocast(self._device.type, enabled=False):
            # The largest come first, so that the others fit in their memory. They also run eagerly, which makes what
            # cuBLAS and the layers keep between steps. A dispatcher keeps something for each bucket.
            for bucket in prompts[:count] if self._pads_prompts else ():
                step = self._padded_layers([], bucket)
                if bucket == prompts[0]:
                    step(lambda _: None)
                self._prompt_graphs[bucket] = self._new_graph(step)
            for bucket in decodes[:count]:
                if bucket == decodes[0] or self._dispatcher is not None:
                    self._run_decodes([], bucket)
                else:
                    self._graphs[bucket] = self._new_graph(self._decodes([], bucket))

    @torch.inference_mode()
    def refine(self, chunks: list[Chunk], samples: Samples) -> None:
        """Finish the step that was just launched. The one before it must have been read: a grammar needs its tokens."""
        scored, resampled = [], []
        for chunk, end in zip(chunks, accumulate(chunk.end - chunk.start for chunk in chunks), strict=True):
            request = chunk.request
            scored += [(request, at, end - chunk.end + at, request.tokens[at + 1]) for at in chunk.scored]
            if chunk.samples and request.is_resampled:
                resampled.append((request, end - 1))
        size, exact = rows_at_once(self._model), self._model.is_exact
        with torch.cuda.device_of(self._latest), torch.autocast(self._device.type, enabled=False):
            for start in range(0, len(scored), size):
                requests, positions, *columns = map(list, zip(*scored[start : start + size], strict=True))
                rows, targets = to_device(self._device, *columns)
                scores = score(self._model.logits(samples.hidden.index_select(0, rows)), targets, requests, exact)
                samples.scored.append((requests, positions, scores.to_host()))
            for start in range(0, len(resampled), size):
                requests, own = map(list, zip(*resampled[start : start + size], strict=True))
                rows, slots = to_device(self._device, own, [request.slot for request in requests])
                logits = self._model.logits(samples.hidden.index_select(0, rows))
                scores = draw(logits, requests, self._processor, exact)
                self._latest[slots] = scores.ids
                samples.resampled.append((requests, scores.to_host()))
            samples.arrived = self._now()

    def _run_decodes(self, chunks: list[Chunk], bucket: int) -> _Results:
        step = self._decodes(chunks, bucket)
        rows = bucket * (self._model.config.num_experts_per_tok if self._model.is_exact else 1)  # of the dispatch
        with nullcontext() if self._dispatcher is None else self._dispatcher.static_shapes(rows):
            return self._replay(self._graphs, bucket, step)

    def _decodes(self, chunks: list[Chunk], bucket: int) -> Callable[[Eagerly], _Results]:
        """Put the batch where the bucket's graph reads it, and return what that graph does."""
        max_requests = self._limits.max_batch_size
        size = min(bucket, max_requests)
        inputs = upload(inputs_of(chunks, size, max_requests), self._static_buffer)
        batch = self._describe(chunks, functools.partial(MetadataBuilder.build_static, batch_size=size))
        return lambda _: self._run_step(inputs, batch)

    def _padded_layers(self, chunks: list[Chunk], bucket: int) -> Callable[[Eagerly], None]:
        """`_decodes` for a step with prefills. Only GQA's kernels find the whole batch in device memory."""
        build = functools.partial(MetadataBuilder._build_padded, tokens=bucket, max_prefills=MAX_PREFILLS)
        context, rows = StepContext(self._describe(chunks, build), self._tokens[:0]), self._rows[:bucket]

        def run(eagerly: Eagerly) -> None:
            def attend(attention: CachedAttention, x: Tensor, cache: Any) -> Tensor:
                if isinstance(attention, GQA):
                    return attention.step(x, cache, context)
                eagerly(functools.partial(_attend_in_place, attention, rows.copy_(x), cache))
                return rows

            rows.copy_(self._run_layers(self._tokens[:bucket], context, attend))

        return run

    def _describe(self, chunks: list[Chunk], how: Callable[..., BatchMetadata]) -> BatchMetadata:
        def build(builder: MetadataBuilder, seq_lens: list[int], tables: list[list[int]]) -> BatchMetadata:
            return how(builder, [chunk.end - chunk.start for chunk in chunks], seq_lens, tables)

        batch = build(self._builder, [chunk.end for chunk in chunks], [chunk.request.block_table for chunk in chunks])
        if self._window_builder is None:
            return batch
        # Keys are stored rotated, so attention can take a request to begin where its window table does.
        size, tables = self._limits.block_size, [chunk.request.window_table for chunk in chunks]
        lengths = [len(table) * size - -chunk.end % size for chunk, table in zip(chunks, tables, strict=True)]
        return replace(batch, _window=build(self._window_builder, lengths, tables))

    def _now(self) -> Any:
        return torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None

    def _run_step(self, inputs: Inputs, batch: BatchMetadata) -> _Results:
        return self._sample(inputs, self._run_layers(self._tokens_of(inputs), StepContext(batch, inputs.state_slots)))

    def _tokens_of(self, inputs: Inputs) -> Tensor:
        return inputs.tokens.where(inputs.tokens >= 0, self._latest.index_select(0, (~inputs.tokens).clamp_(min=0)))

    def _run_layers(self, tokens: Tensor, context: StepContext, attend: Any = None) -> Tensor:
        slots = context.metadata.slot_mapping
        # A decode step's padding is a few copies of one token. On one rank, masking them costs more than they do.
        is_masked = self._dispatcher is not None or context.metadata._is_padded
        hidden, routing = self._model(tokens, self._caches, context, slots[:, None] < 0 if is_masked else None, attend)
        record_choices(self._routing, self.load, routing, slots)
        return hidden

    def _sample(self, inputs: Inputs, hidden: Tensor) -> _Results:
        logits = self._model.logits(hidden.index_select(0, inputs.rows))
        ids, logprobs = inputs.sample(logits)
        if self._model.is_exact:
            logprobs = logprobs.where(logprobs.isnan(), exact_logprobs(logits, ids[:, None])[:, 0])
        self._latest[inputs.slots] = ids
        return ids, logprobs, hidden

    def _replay(
        self, graphs: dict[int, StepGraph[_T]], bucket: int, step: Callable[[Eagerly], _T], argument: Any = None
    ) -> _T:
        if bucket in graphs:
            return graphs[bucket].replay(argument)
        results = step(lambda part: part(argument))  # a capture computes nothing
        if self._cuda_graphs:
            graphs[bucket] = self._new_graph(step)
        return results

    def _new_graph(self, step: Callable[[Eagerly], _T]) -> StepGraph[_T]:
        """The graphs share their memory: each one's results are copied out before the next one runs."""
        pools = (graph.pool for graphs in (self._graphs, self._prompt_graphs) for graph in graphs.values())
        return StepGraph(step, self._capture_stream, next(pools, None))

    def release_cache(self) -> None:
        self._memory.release([*self._model.cache_tensors(self._caches, recurrent=False), *self._states, self._routing])

    def acquire_cache(self) -> bool:
        """An empty one. Returns whether it has other addresses than the graphs hold."""
        return self._memory.acquire()

    def drop_graphs(self) -> None:
        if self._cuda_graphs:
            torch.cuda.synchronize(self._device)  # a step may still replay one
        self._graphs.clear()
        self._prompt_graphs.clear()

    def check(self) -> None:
        """Raise if a dispatch has failed in a step that has ended."""
        if self._dispatcher is not None:
            self._dispatcher.check(wait=False)

    def end_call(self) -> None:
        """NCCL does not let its group be destroyed while a graph holds its collectives, so such graphs are not kept."""
        if self._dispatcher is not None and self._graphs and self._dispatcher.uses_collectives(self._device):
            self._graphs.clear()

    def routing_of(self, request: Request) -> Tensor:
        """[layers, tokens, K] on the host, for a finished request that still has its blocks."""
        block_size = self._limits.block_size
        blocks = torch.tensor(request.block_table, device="cpu")
        slots = (blocks[:, None] * block_size + torch.arange(block_size, device="cpu")).flatten()
        unseen = int(request.params.max_tokens > 0)  # the last new token
        routing = self._routing[slots[: len(request.tokens) - unseen].to(self._routing.device)].cpu().transpose(0, 1)
        return torch.nn.functional.pad(routing, (0, 0, 0, unseen), value=-1).contiguous()

    def _copy_states(self, sources: dict[int, int]) -> None:
        for target, source in sources.items():
            foreach("copy_", [state[target] for state in self._states], [state[source] for state in self._states])

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)


def pads_prompts(model: Decoder) -> bool:
    """Across ranks, a dispatch of static shapes needs room for every rank's tokens, so prefills stay eager there."""
    return model.device.type == "cuda" and model.routed_experts[0].dispatcher is None


def rows_at_once(model: Decoder) -> int:
    """Of the logits in `refine`."""
    return max(_LOGITS_AT_ONCE // model.config.vocab_size, 1)


def _attend_in_place(attention: CachedAttention, rows: Tensor, cache: Any, context: StepContext) -> None:
    """On the real tokens alone. The padding's rows keep their input."""
    real = rows[: context.metadata.num_actual_tokens]
    real.copy_(attention.step(real, cache, context))
