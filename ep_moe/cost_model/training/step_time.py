"""The time of a step on the busiest rank. Times are µs.

A layer's kernels run one after another. The host launches them meanwhile, and FSDP2 and offload move the next layer's
weights, so each direction of a pass takes the longest of the three. A dispatch and attention's all-to-all hide nothing.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

from ep_moe.cost_model.kernel_times import PACK_GB_PER_S
from ep_moe.cost_model.training.job import Job
from ep_moe.cost_model.training.memory import rank_state, replayed_fraction
from ep_moe.cost_model.training.meter import Work
from ep_moe.cost_model.training.model import Experts, Layer, Model
from ep_moe.cost_model.training.padding import as_run
from ep_moe.cost_model.training.rates import H100, Rates
from ep_moe.cost_model.training.routing import load_of
from ep_moe.cost_model.training.tracing import Attention

_TILE = 128  # rows of an expert's GEMM, and keys of attention. On average half of the last one is empty.
_ATTENTION_BACKWARD = 2.5  # times forward's products
_HOST_ACROSS_RANKS = 1500  # for a layer's FSDP2 units and its dispatch, in each direction. Assumed.
_EXPOSED = 0.2  # of the weights' transfers, at least: they start late, and take SMs and bandwidth. Assumed.
_SHARPNESS = 6  # of the maximum: the host and the GPU each stall a little when they are about as fast


class StepTime(NamedTuple):
    matrices: float = 0  # of the dense layers and the head
    attention: float = 0
    experts: float = 0
    loss: float = 0
    other: float = 0  # norms, RoPE, casts and the like
    update: float = 0  # clipping and the optimizer
    dispatch: float = 0  # and combine, and attention's all-to-all
    weights: float = 0  # the wait for them and for their gradients, between ranks or to the host
    host: float = 0  # the wait for it

    @property
    def total(self) -> float:
        return sum(self)


def step_time(model: Model, job: Job, rates: Rates = H100) -> StepTime:
    return _Rank(model, job, rates).step()


def _times(**parts: float) -> Any:
    return Counter(parts)


def _scaled(times: Any, factor: float) -> Any:
    return Counter({part: us * factor for part, us in times.items()})


def _longer(first: float, second: float) -> float:
    return (first**_SHARPNESS + second**_SHARPNESS) ** (1 / _SHARPNESS)


class _Rank:
    def __init__(self, model: Model, job: Job, rates: Rates) -> None:
        self._replayed = replayed_fraction(model, job)
        job, self._real = as_run(model, job)
        self._model, self._job, self._rates, self._load = model, job, rates, load_of(model, job)
        self._trains, self._masters = not job.workload.lora_rank, job.workload.has_master_weights
        self._recomputes = job.layout.checkpointing != "none"

    def step(self) -> StepTime:
        model, job, rates = self._model, self._job, self._rates
        forward, backward, hosts = _times(), self._head(), [rates.model + rates.trainer] * 2
        for layer in model.kinds:
            count = sum(each is layer for each in model.layers)
            for index, total in enumerate((forward, backward)):
                times = self._layer(layer, backward=bool(index))
                moving, kernels = self._weights_us(layer, bool(index)), sum(times.values()) - times["dispatch"]
                total += _scaled(times + _times(weights=max(moving - kernels, _EXPOSED * moving)), count)
                hosts[index] += count * self._host_us(layer, bool(index))
        # The loss waits for the forward pass. Its own kernels then give the host a start on the backward pass.
        one = forward + backward + _times(host=rates.each_pass, weights=self._outside_us())
        for times, host in zip((forward, backward), hosts, strict=True):
            one["host"] += _longer(sum(times.values()), host) - sum(times.values())
        return StepTime(**_scaled(one, job.passes) + self._update())

    def _bytes_us(self, size: float, gb_per_s: float) -> float:
        return size / (gb_per_s * 1e3)

    def _work(self, work: Work, weights: float) -> Any:
        """A product of few tokens is bound by reading its `weights`."""
        rates, tokens = self._rates, self._job.tokens
        products = tokens * (work.flops / rates.matrices + work.wide_flops / rates.wide_matrices) / 1e6
        moving = tokens * (work.bytes / rates.memory + work.strided_bytes / rates.strided) / 1e3
        matrices = math.hypot(products, self._bytes_us(2 * weights, rates.memory))
        return _times(matrices=matrices, other=moving + work.calls * rates.kernel)

    def _layer(self, layer: Layer, backward: bool) -> Any:
        trace, dense, mode = layer.trace, layer.dense.base, self._job.layout.checkpointing
        again = backward and self._recomputes
        times = self._work(trace.backward, dense * (1 + self._trains)) if backward else self._work(trace.forward, dense)
        if again:
            times += self._work(trace.recomputed, dense)
        repeats = 1 + (backward and mode == "full")  # selective checkpointing keeps what attention and ranks give
        if trace.attention:
            times["attention"] += self._attention_us(trace.attention) * (backward * (_ATTENTION_BACKWARD - 1) + repeats)
            resends = backward and mode != "selective"  # attention's output, also after a full recomputation
            times["dispatch"] += self._heads_us(trace.attention) * (1 + again + resends / 2)
        if experts := layer.experts:
            times["experts"] += self._experts_us(experts, backward, again, trace.ends_in_experts)
            times["dispatch"] += self._dispatch_us(experts) * (repeats + backward * self._job.resends / 2)
            times["dispatch"] += self._loan_us(experts, backward, again)
        held = experts.parameters.base / self._job.layout.ep_size if experts else 0
        gathered = experts.sharded(self._job) / self._job.layout.ep_size if experts else 0
        if backward and self._trains:  # backward waits for the all-reduce of what FSDP2 has not taken
            size = 2 * (2 + 2 * self._masters) * (held - gathered)
            times["dispatch"] += self._collective_us(size, self._job.shards, self._job.layout.ep_size)
        if self._masters and not self._job.layout.offload:  # 4 bytes in and 2 out, or the reverse
            casts = dense + held + (held - gathered) * again
            times["other"] += self._bytes_us(6 * casts, self._rates.casts)
        if self._job.with_fsdp:  # it copies what it has gathered, and what it reduces
            times["other"] += self._bytes_us(4 * (dense + gathered), self._rates.memory)
        if backward and self._job.replays(layer.graph_tokens):  # gradients are copied out of the graph
            size = (2 + 2 * self._masters) * layer.parameters if self._trains else 4 * layer.adapters
            times["other"] += self._bytes_us(2 * size * self._replayed, self._rates.memory)
        return times

    def _attention_us(self, attention: Attention) -> float:
        """Forward. A kernel computes whole tiles, and under a mask all of them."""
        work = self._job.workload
        length = work.packed_length or work.seq_len
        window = min(attention.window or length, length)
        keys = window * (1 - window / (2 * length)) + _TILE / 2 * (1 + (window < length))
        if attention.kernel == "masked":
            keys = length
        value_width = attention.key_width if attention.kernel == "flash" else attention.value_width
        flops = 2 * self._job.tokens * attention.heads * keys * (attention.key_width + value_width)
        # Softmax costs each score the same, however narrow the head.
        narrow = 0.75 + 0.25 * max(128 / attention.key_width, 1)
        moved = self._job.tokens * attention.heads * attention.key_width * 8
        return flops * narrow / (getattr(self._rates, attention.kernel) * 1e6) + self._bytes_us(
            moved, self._rates.queries
        )

    def _experts_us(self, experts: Experts, backward: bool, again: bool, is_last: bool) -> float:
        job, rates, pairs = self._job, self._rates, self._load.pairs
        held, first = experts.number // job.layout.ep_size + self._load.spare_slots, experts.hidden * experts.first_rows
        forwards = (first / experts.weights if is_last else 1) * again if backward else 1
        passes = forwards + backward * (1 + self._trains)
        rate = rates.packed_experts if job.workload.packed else rates.experts
        multiplying = 2 * (pairs + held * _TILE / 2) * experts.weights / (rate * 1e6)
        reading = self._bytes_us(held * experts.weights * job.workload.expert_bytes, rates.memory)
        rows = 2 * pairs * (2 * experts.hidden + experts.first_rows + experts.width)
        us = passes * _longer(multiplying, reading) + (forwards + backward) * self._bytes_us(rows / 2, rates.pairs)
        if not self._trains and experts.parameters.adapters:  # the factors' products and gradients read the rows again
            us += (forwards + 2 * backward) * self._bytes_us(rows * 0.6, rates.adapters)
            us += self._bytes_us(6 * experts.parameters.adapters / job.layout.ep_size * (1 + again), rates.casts)
        return us

    def _head(self) -> Any:
        """With the loss, and the casts of the embedding and the head."""
        model, job, rates = self._model, self._job, self._rates
        head, targets = model.hidden * model.vocabulary, job.tokens * self._real
        products = 2 * targets * head * (2 + self._trains) / (rates.matrices * 1e6)
        # The output copies the head. Its gradient is rounded, and the embedding's is filled with zeros.
        moved = 4 * head + 8 * head * self._trains + 12 * model.outside * self._masters
        return _times(
            matrices=products,
            loss=self._bytes_us(6 * targets * model.vocabulary, rates.loss),
            other=self._bytes_us(moved + 40 * job.tokens * model.hidden, rates.casts),
        )

    def _update(self) -> Any:
        """With the sums of the passes' gradients."""
        model, job, rates = self._model, self._job, self._rates
        state = rank_state(model, job)
        trained = [part for layer in model.layers for part in layer.parts]
        tensors = sum(part.tensors if self._trains else part.adapter_tensors for part in trained)
        moved = 4 * state.gradients + 2 * state.optimizer
        times = _times(update=self._bytes_us(moved, rates.adamw), host=rates.each_step + tensors * rates.update_tensor)
        times["other"] += self._bytes_us(3 * state.gradients * (job.passes - 1), rates.memory)
        if job.workload.muon:
            times["update"] += sum(part.muon_flops for part in trained) / job.cluster.gpus / (rates.muon * 1e6)
        if job.layout.offload:  # the same bytes cross to the host, and its two directions hardly overlap
            times["weights"] += self._bytes_us(moved, rates.host_link)
        return times

    def _host_us(self, layer: Layer, backward: bool) -> float:
        job, rates, trace = self._job, self._rates, layer.trace
        tensors = sum(part.tensors * self._trains + part.adapter_tensors for part in layer.parts)
        forwards = self._recomputes if backward else 1
        calls = forwards * trace.forward.calls * rates.call + backward * trace.backward.calls * rates.backward_call
        fixed = rates.routed_layer * (layer.experts is not None) + _HOST_ACROSS_RANKS * job.with_fsdp
        eager, replayed = (
            calls + (forwards + backward) * fixed,
            self._replayed * job.replays(layer.graph_tokens),
        )
        return (1 - replayed) * eager + replayed * rates.replay + tensors * rates.tensor

    def _dispatch_us(self, experts: Experts) -> float:
        """Out and back. Backward moves as much as forward."""
        job, (*_, rows, sizes) = self._job, self._load
        if job.layout.ep_size == 1:
            return 0
        inside = job.cluster.inside_node.dispatch_and_combine_us(rows.inside_node * sum(sizes))
        between = job.cluster.between_nodes.dispatch_and_combine_us(rows.between_nodes * sum(sizes))
        copied = 4 * job.tokens * experts.hidden + (rows.packed + 2 * rows.received + 2 * rows.forwarded) * sum(sizes)
        links = inside + between if rows.forwarded else max(inside, between)
        return self._bytes_us(copied, PACK_GB_PER_S) + links

    def _loan_us(self, experts: Experts, backward: bool, again: bool) -> float:
        """Of the spare slots. An owner may lend to two ranks, and backward returns the copies' gradients."""
        job, slots = self._job, self._load.spare_slots
        link = job.cluster.inside_node if job.in_one_node else job.cluster.between_nodes
        size = 2 * slots * experts.weights * job.workload.expert_bytes
        return (1 + again + backward * self._trains) * link.dispatch_and_combine_us(size)

    def _heads_us(self, attention: Attention) -> float:
        """Context parallelism's two all-to-alls. Ranks whose queries share a key head each get it."""
        cp_size, heads = (
            self._job.layout.cp_size,
            attention.heads + math.lcm(attention.key_heads, self._job.layout.cp_size),
        )
        if cp_size == 1:
            return 0
        size = 2 * self._job.tokens * heads * (attention.key_width + attention.value_width)
        return 2 * self._collective_us(size / 2, cp_size, 1, ring=False) + self._bytes_us(4 * size, self._rates.memory)

    def _collective_us(self, size: float, ranks: int, stride: int, ring: bool = True) -> float:
        """For `size` bytes on each of so many ranks, `stride` apart. A node's ranks share the crossing of a `ring`."""
        cluster = self._job.cluster
        if ranks == 1 or not size:
            return 0
        near = min(max(cluster.gpus_per_node // stride, 1), ranks)
        inside = cluster.inside_node.latency_us + self._bytes_us(size * (near - 1) / near, cluster.inside_node.gb_per_s)
        if near == ranks:
            return inside
        crossing = size * (ranks - near) / ranks / (near if ring else 1)
        latency = cluster.between_nodes.latency_us * (math.log2(ranks / near) if ring else 1)
        return max(inside, latency + self._bytes_us(crossing, cluster.between_nodes.gb_per_s))

    def _unit_us(self, parameters: float, ranks: int, stride: int, backward: bool) -> float:
        """FSDP2 gathers 16 bits in both directions, and reduces fp32."""
        reduces = self._collective_us(4 * parameters, ranks, stride) if backward and self._trains else 0
        return self._collective_us(2 * parameters, ranks, stride) + reduces

    def _weights_us(self, layer: Layer, backward: bool) -> float:
        job, gpus, ep_size = self._job, self._job.cluster.gpus, self._job.layout.ep_size
        base = layer.experts.parameters.base if layer.experts else 0
        us = self._unit_us(layer.dense.base, gpus, 1, backward)
        sharded = layer.experts.sharded(job) if layer.experts else 0
        us += self._unit_us(sharded / ep_size, job.shards, ep_size, backward)
        if backward and not self._trains:  # adapters are not sharded, and each is reduced in full
            us += self._collective_us(8 * layer.dense.adapters, gpus, 1)
            us += self._collective_us(8 * (layer.adapters - layer.dense.adapters) / ep_size, job.shards, ep_size)
        experts = sharded + (base - sharded) * job.shards * job.workload.expert_bytes / 2
        return max(us, self._upload_us(layer.dense.base + experts, backward))

    def _upload_us(self, parameters: float, backward: bool) -> float:
        """In backward the gradients also go down, after the sum of those before has come up."""
        job = self._job
        size = parameters / job.cluster.gpus * (4 if self._masters else 2) * job.layout.offload
        return self._bytes_us(size * (1 + backward * self._trains * (2 - 1 / job.passes)), self._rates.host_link)

    def _outside_us(self) -> float:
        """Nothing hides the transfers of the embedding and the head."""
        size, gpus = self._model.outside + self._model.towers, self._job.cluster.gpus
        uploads = (2 + self._trains) * self._upload_us(size, backward=False)
        return uploads + sum(self._unit_us(size, gpus, 1, backward) for backward in (False, True))
