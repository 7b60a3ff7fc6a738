"""The peak memory of the busiest rank. It follows a step's last pass, and takes the fullest of its moments.

Those are each layer's forward pass, the loss, the stages of each layer's backward pass, and the end, where the
embedding and the head get their gradients. Sizes are bytes.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from ep_moe._utils.tensors import cdiv
from ep_moe.cost_model.training.job import Job
from ep_moe.cost_model.training.model import Experts, Layer, Model
from ep_moe.cost_model.training.padding import pads
from ep_moe.cost_model.training.routing import load_of
from ep_moe.kernels.dense.cross_entropy import count_chunks
from ep_moe.kernels.gemm.mainloop import RANK_STEP
from ep_moe.kernels.quant.packed import MOST_DECODED_ROWS
from ep_moe.parallel.dispatch.types import bytes_for_pair

GIB = 2**30
_LIBRARIES = 0.07 * GIB  # cuBLAS's workspaces, and RoPE's tables
_WIDENED = GIB  # at most, of packed experts that get too many rows to be decoded in each tile
_SPARE = 1 / 16  # of the card: room for pairs that might come, and the activations that CUDA graphs keep
_FULL_FOR_GRAPHS = 0.875  # of the card. A capture needs a tenth of it free, beside CUDA's own.
_MUON = 0.4 * GIB


class Memory(NamedTuple):
    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    copies: float = 0  # of weights: in 16 bits, gathered, borrowed or uploaded
    activations: float = 0
    workspace: float = 0  # of the running kernel, gradients on their way, and the dispatch's buffers

    @property
    def total(self) -> float:
        return sum(self)

    def __add__(self, other: Any) -> "Memory":  # type: ignore[override]
        return Memory(*map(operator.add, self, other))

    def __sub__(self, other: "Memory") -> "Memory":
        return Memory(*map(operator.sub, self, other))

    def __mul__(self, count: Any) -> "Memory":  # type: ignore[override]
        return Memory(*(size * count for size in self))


class _LayerMemory(NamedTuple):
    state: Memory  # weights, gradients and the optimizer's
    kept: Memory  # from its forward pass until its backward pass
    lasting: Memory  # from its forward pass until the pass's graph is freed
    forward: Memory  # the peak, in place of `kept`
    backward: Memory  # the same, with the gradients that it has made by then


def peak_memory(model: Model, job: Job) -> Memory:
    return _Rank(model, job).peak()[0]


def replayed_fraction(model: Model, job: Job) -> float:
    """Of the layers that are small enough for CUDA graphs, those for whose graphs the card has room."""
    return _Rank(model, job).peak()[1] if any(job.replays(layer.graph_tokens) for layer in model.kinds) else 0


def host_memory(model: Model, job: Job) -> float:
    """What `offload` keeps on the host, for one rank."""
    return rank_state(model, job).total * job.layout.offload


def rank_state(model: Model, job: Job) -> Memory:
    """A rank's weights, gradients and optimizer, wherever they are."""
    return _Rank(model, job._replace(layout=job.layout._replace(offload=False))).state


class _Rank:
    def __init__(self, model: Model, job: Job) -> None:
        self._model, self._job, self._load, work = model, job, load_of(model, job), job.workload
        self._trains, self._size = not work.lora_rank, 4 if work.has_master_weights else 2
        self._casts = work.has_master_weights and not job.with_fsdp
        self._pads = pads(model, job)  # then there are more passes, and their shapes do not recur for CUDA graphs
        self._accumulates = job.passes > 1 or self._pads
        kinds = self._kinds = {id(layer): self._layer(layer) for layer in model.kinds}
        self._runs = [(kinds[key], len(list(run))) for key, run in itertools.groupby(model.layers, id)]
        self._outside = self._state(model.outside / job.cluster.gpus, self._size, self._trains, hidden=False)
        towers = self._state(model.towers / job.cluster.gpus, self._size, trains=False)
        self.state = sum((layer.state * count for layer, count in self._runs), self._outside + towers)

    def peak(self) -> tuple[Memory, float]:
        """With `replayed_fraction`. The graphs' pool stays reserved, with what they save and one backward pass."""
        job, eager = self._job, max(self._moments(Memory()), key=sum)
        layers = [self._kinds[id(layer)] for layer in self._model.layers if job.replays(layer.graph_tokens)]
        card = job.cluster.gpu_gib * GIB
        if not layers or self._pads or eager.total > _FULL_FOR_GRAPHS * card:
            return eager, 0
        saved = layers[-1].kept * (job.layout.checkpointing == "none")
        count = min(len(layers), math.ceil(_SPARE * card / (saved.total or 1)))
        running = Memory(workspace=(layers[-1].backward - saved).total + layers[-1].state.gradients * self._casts)
        return max(self._moments(saved * count), key=sum) + running, count / len(layers)

    def _moments(self, in_graphs: Memory) -> Iterator[Memory]:
        model, job = self._model, self._job
        root = 2 * (model.outside + model.towers) * (self._casts or job.with_fsdp)
        head, rows = model.hidden * model.vocabulary, job.tokens * model.hidden
        now = self.state + self._buffers() + Memory(copies=root)
        if job.workload.pretrains:  # each rank draws one whole layer at a time
            whole = max(model.outside + model.towers, *(layer.parameters for layer in model.kinds))
            yield Memory(self.state.weights, workspace=whole * self._size)
        yield self.state + self._buffers() + Memory(workspace=_MUON * job.workload.muon)

        earlier = Memory()  # the loss of the pass before keeps its graph, and that its copies
        if not self._accumulates:
            now -= Memory(gradients=now.gradients)
        elif self._casts:
            earlier = sum((layer.lasting * count for layer, count in self._runs), Memory(copies=root))
        for layer, count in self._runs:  # of alike layers, the last is the fullest
            now += (layer.lasting + layer.kept) * count
            yield now + earlier + layer.forward - layer.kept

        # The fused loss takes its gradients in fp32 while it runs forward. Then the output copies the head.
        now += Memory(activations=4 * rows)
        joined = 2 * rows * job.layout.cp_size * (job.layout.cp_size > 1)  # the decoder's output, of all tokens
        wide, chunk = 4 * rows + 4 * head * self._trains, job.tokens / count_chunks(job.tokens, 2 * model.vocabulary)
        logits = chunk * (2 * model.vocabulary + 6 * model.hidden)
        yield now + earlier + Memory(workspace=wide + joined + max(logits, 2 * head + 2 * rows))
        yield now + Memory(workspace=1.5 * wide + joined)

        now -= Memory(activations=4 * rows)
        waiting = Memory(workspace=2 * head * self._trains)  # the head's gradient, until the backward pass ends
        for layer, count in reversed(self._runs):  # and here the first or the last
            change = Memory(gradients=layer.state.gradients * (not self._accumulates)) - layer.kept
            yield (first := now + waiting + layer.backward - layer.kept)
            yield first + change * (count - 1)
            now += change * count

        now += in_graphs + Memory(gradients=self._outside.gradients * (not self._accumulates))
        yield now
        if self._trains and job.with_fsdp:  # in 16 bits, and in fp32 for the reduction
            yield now + Memory(copies=-root, workspace=6 * model.outside)
        elif self._casts:
            yield now + Memory(workspace=2 * head + self._accumulates * (2 * model.outside + 2 * head))
        elif self._trains:
            yield now + Memory(workspace=2 * head * (self._accumulates + model.is_tied))

    def _state(self, count: float, size: float, trains: bool, hidden: bool = True) -> Memory:
        if self._job.layout.offload:
            return Memory()
        moments = 1 if self._job.workload.muon and hidden else 2
        return Memory(count * size, count * size * trains, count * size * moments * trains)

    def _buffers(self) -> Memory:
        """What stays allocated through the step."""
        job, experts, load = self._job, self._model.experts, self._load
        slots = load.spare_slots * experts.weights
        buffers = self._room() * load.row_bytes[0] if job.layout.ep_size > 1 else 0
        return Memory(
            copies=slots * job.workload.expert_bytes, workspace=_LIBRARIES + buffers + 4 * slots * self._trains
        )

    def _room(self) -> float:
        """For received rows. Inside a node no rank waits for their count, so each has room for all of the group's."""
        job = self._job
        return job.layout.ep_size * job.tokens if job.in_one_node else self._load.rows.received

    def _layer(self, layer: Layer) -> _LayerMemory:
        job, trace, tokens, mode = self._job, layer.trace, self._job.tokens, self._job.layout.checkpointing
        state = self._state(layer.dense.base / job.cluster.gpus, self._size, self._trains)
        state += Memory(*(4 * layer.dense.adapters * copies for copies in (1, 1, 1 if job.workload.muon else 2)))
        saved, dense = Memory(activations=tokens * trace.saved), 2 * layer.dense.base
        # FSDP2 holds this layer and the next, which arrives in a buffer of its own.
        gathered = Memory(copies=3 * dense * job.with_fsdp)
        reduced = Memory(workspace=dense * self._trains * (1 + 2 * job.with_fsdp))
        kept = tokens * (trace.input + trace.kept * (mode == "selective"))
        forward = [Memory(activations=tokens * trace.forward_peak)]
        backward = [Memory(activations=tokens * trace.backward_peak) + reduced]
        if experts := layer.experts:
            own = self._experts_state(experts)
            state += own
            backward[0] += Memory(gradients=own.gradients * (not self._accumulates))
            of_experts, in_forward, in_backward = self._experts(experts, own.gradients)
            saved += of_experts
            forward += [forward[0] + of_experts, Memory(activations=tokens * trace.at_experts) + in_forward]
            backward += [Memory(activations=tokens * trace.backward_at_experts) + stage for stage in in_backward]
            if job.layout.ep_size > 1 and mode == "selective":
                kept += self._load.rows.received * self._load.row_bytes[0] + 2 * tokens * experts.hidden
        if mode != "none":
            backward += [stage + Memory(activations=tokens * trace.input) for stage in forward]
            saved = Memory(activations=kept)
        peaks = (max(stages, key=sum) + gathered for stages in (forward, backward))
        return _LayerMemory(state, saved, Memory(copies=dense * self._casts), *peaks)

    def _experts_state(self, experts: Experts) -> Memory:
        job, (base, adapters, *_) = self._job, experts.parameters
        packed = experts.number * experts.weights if job.workload.packed else 0
        plain = (base - packed - experts.sharded(job) * (1 - 1 / job.shards)) / job.layout.ep_size
        state = self._state(plain, self._size, self._trains)
        state += self._state(packed / job.layout.ep_size, job.workload.expert_bytes, trains=False)
        return state + self._state(adapters / job.layout.ep_size, 4, trains=True)

    def _experts(self, experts: Experts, gradients: float) -> tuple[Memory, Memory, list[Memory]]:
        """What they save, their peak in forward, and the stages of their backward pass."""
        job, load, ep_size = self._job, self._load, self._job.layout.ep_size
        held, row, pre = experts.number // ep_size, 2 * experts.hidden, 2 * experts.first_rows
        weights, adapters = held * experts.weights, experts.parameters.adapters / ep_size
        first = held * experts.hidden * experts.first_rows
        pairs, room = load.pairs, self._room() if ep_size > 1 else 0
        most, card = room * min(self._model.top_k, held), job.cluster.gpu_gib * GIB
        if (
            job.layout.cp_size == 1
            and 0 < (most - pairs) * bytes_for_pair(experts.hidden, experts.width, 2) <= _SPARE * card
        ):
            pairs = most
        # Another rank is the busiest in each layer, so what all layers save is nearer the mean.
        routed = sum(layer.experts is not None for layer in self._model.layers)
        evenly = (1 + (load.imbalance - 1) / math.sqrt(routed)) / load.imbalance
        narrow = 2 * cdiv(job.workload.lora_rank or 0, RANK_STEP.value) * RANK_STEP.value * bool(adapters)
        arrived = load.rows.received * load.row_bytes[0] * (not job.resends)
        saved = Memory(activations=evenly * (load.pairs * (pre + narrow + 8) + arrived))

        gathered = min(experts.sharded(job) / ep_size, weights)
        moved = weights if job.layout.offload else gathered  # this layer's and the next one's are here
        cast = 2 * (weights - moved) * job.workload.has_master_weights
        saved, copies = saved + Memory(copies=cast), cast + 2 * moved * job.workload.expert_bytes
        copies += 2 * adapters
        if job.workload.packed and pairs > MOST_DECODED_ROWS[job.workload.packed.upper()] * held:
            copies += min(_WIDENED, 2 * first)
        running = Memory(copies=copies, activations=pairs * pre + room * row, workspace=room * row)
        forward = running + Memory(workspace=pairs * (2 * experts.width + row))

        d_down, d_first = (2 * size * self._trains for size in (weights - first, first))
        running += Memory(workspace=pairs * pre * experts.is_interleaved + room * row + 4 * adapters)
        sorted_gradient = pairs * row * (experts.has_bias and self._trains)
        stages = [
            running + Memory(workspace=d_down + pairs * 2 * experts.width + sorted_gradient),
            running + Memory(workspace=d_down + pairs * row),
            running + Memory(workspace=d_down + d_first),
        ]
        made = Memory(gradients=gradients * (not self._accumulates))
        if self._trains and gathered:  # whole in 16 bits, in fp32 for the reduction, and the next layer's weights
            stages.append(made + Memory(copies=2 * gathered, workspace=6 * gathered))
        if self._trains and job.layout.offload:  # the last layer's gradients may still be on their way
            stages = [stage + Memory(workspace=2 * weights) for stage in stages]
        elif self._trains and gathered < weights:  # widened, and then divided by the ranks, each into a new tensor
            widened = d_first + 2 * d_first * self._accumulates if job.workload.has_master_weights else 0
            divided = first * self._size * (1 + self._accumulates) * (job.cluster.gpus > 1)
            stages.append(made + Memory(workspace=max(widened, divided)))
        return saved, forward, stages
