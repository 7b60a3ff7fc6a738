"""Describes a model for the estimates: the parameters of each layer, and what it does with a token."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from ep_moe._utils.cuda_graphs import GraphPool
from ep_moe.cost_model.training.job import Job, Workload
from ep_moe.cost_model.training.tracing import Trace, trace_layers
from ep_moe.hf.compat import attention_of
from ep_moe.hf.context.support import check_splittable
from ep_moe.hf.documents import FUSED_ATTENTION, keeps_documents_apart
from ep_moe.hf.experts import is_experts, matrix_layout, matrix_shape
from ep_moe.hf.fusion.graphs.layer import graph_layers
from ep_moe.hf.fusion.model import fuse_model
from ep_moe.hf.fusion.router import plan_for
from ep_moe.hf.routers import watch_routers
from ep_moe.moe.module_state import routers_in, state_of
from ep_moe.moe.router import RouterConfig
from ep_moe.training.adapters import add_lora
from ep_moe.training.adapters.targets import Modules
from ep_moe.training.pretrained import skeleton


class UnknownModelError(ValueError):
    """No estimate can be made for it."""


class Parameters(NamedTuple):
    base: int = 0
    adapters: int = 0
    tensors: int = 0  # of the base
    adapter_tensors: int = 0
    muon_flops: int = 0  # of orthogonalising what trains


class Experts(NamedTuple):
    number: int
    hidden: int
    width: int
    first_rows: int  # of the first matrix: twice the width, unless the activation has no gate
    has_bias: bool
    is_interleaved: bool
    parameters: Parameters
    shapes: list[torch.Size]  # of the matrices and biases, as they are stored

    @property
    def weights(self) -> int:
        """Of one expert's two matrices."""
        return self.hidden * (self.first_rows + self.width)

    def sharded(self, job: Job) -> int:
        """The parameters that FSDP2 takes, as in `distribute_experts`. The rest stay whole on each rank."""
        held = self.number // job.layout.ep_size
        shapes = [shape for shape in self.shapes if job.shards > 1 and not (job.workload.packed and len(shape) == 3)]
        return sum(shape.numel() for shape in shapes if not all(size % job.shards for size in (held, *shape[1:2])))


class Layer(NamedTuple):
    trace: Trace
    dense: Parameters
    experts: Experts | None
    graph_tokens: int  # on one GPU, a pass with at most so many runs as a CUDA graph

    @property
    def parts(self) -> list[Parameters]:
        return [self.dense, self.experts.parameters] if self.experts else [self.dense]

    @property
    def parameters(self) -> int:
        return sum(part.base for part in self.parts)

    @property
    def adapters(self) -> int:
        return sum(part.adapters for part in self.parts)


class Model(NamedTuple):
    family: str
    layers: list[Layer]  # those of one kind are one object
    hidden: int
    vocabulary: int
    outside: int  # parameters: the embedding, the head and the last norm
    towers: int  # what a multimodal model has beside its language model
    is_tied: bool
    can_be_packed: bool
    is_recurrent: bool
    router: RouterConfig
    cp_sizes: list[int]  # that its attention can be split by

    @property
    def kinds(self) -> list[Layer]:
        return list({id(layer): layer for layer in self.layers}.values())

    @property
    def experts(self) -> Experts:
        return next(layer.experts for layer in self.layers if layer.experts)

    @property
    def top_k(self) -> int:
        return next(layer.trace.top_k for layer in self.layers if layer.experts)

    @property
    def parameters(self) -> int:
        return self.outside + self.towers + sum(layer.parameters for layer in self.layers)


def describe(config: Any, workload: Workload) -> Model:
    """Raises UnknownModelError for a family whose code cannot run without values."""
    with torch.random.fork_rng([]), torch.enable_grad():
        model = skeleton(copy.deepcopy(config), torch.bfloat16)
        if workload.lora_rank:
            Modules(model).select(workload.lora_targets)  # a wrong name is no fault of the family's
        try:
            return _describe(model, workload)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            raise UnknownModelError(
                f"the layers of {config.model_type} cannot be followed on shapes alone ({cause})"
            ) from error


def _describe(model: Any, workload: Workload) -> Model:
    body, text, head = model.get_decoder(), model.config.get_text_config(), model.get_output_embeddings()
    layers = next(m for m in body.modules() if isinstance(m, nn.ModuleList) and any(map(is_experts, m.modules())))
    types = getattr(text, "layer_types", None) or [""] * len(layers)
    shapes = ([(name, parameter.shape) for name, parameter in layer.named_parameters()] for layer in layers)
    keys = list(zip(types, shapes, strict=False))
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    outside = {*body.parameters(), *head.parameters()} - in_layers
    towers = set(model.parameters()) - in_layers - outside

    for index, key in enumerate(keys):  # fusing probes every module, so one layer stands for all of its kind
        layers[index] = layers[keys.index(key)]
    if workload.lora_rank:
        add_lora(model, workload.lora_rank, targets=workload.lora_targets)
    cp_sizes = _cp_sizes(model)
    watch_routers(model)
    fuse_model(model)
    packs, maskless = keeps_documents_apart(model), attention_of(text).startswith(FUSED_ATTENTION)
    length, documents = workload.seq_len, workload.packed_length
    if not packs:  # the trainer gives each document a row of its own
        length, documents = documents or length, None
    recurrent = {layer for layer, kind in zip(layers, types, strict=False) if kind == "linear_attention"}
    traces = trace_layers(model, set(layers), recurrent, length, documents, maskless)
    graph_layers(model, GraphPool(torch.device("meta")), workload.has_master_weights)
    found = {layer: _layer(layer, trace) for layer, trace in traces.items()}
    routing = next(filter(None, map(plan_for, routers_in(model).values())), None)
    return Model(
        model.config.model_type,
        [found[layer] for layer in layers],
        head.in_features,
        head.out_features,
        _count(outside),
        _count(towers),
        is_tied=head.weight is model.get_input_embeddings().weight,
        can_be_packed=packs,
        is_recurrent=bool(recurrent),
        router=routing.config if routing else RouterConfig(),
        cp_sizes=cp_sizes,
    )


def _cp_sizes(model: Any) -> list[int]:
    heads, found = getattr(model.config.get_text_config(), "num_attention_heads", 1), [1]
    for size in (size for size in range(2, heads + 1) if heads % size == 0):
        with suppress(ValueError):
            check_splittable(model, size)
            found.append(size)
    return found


def _layer(layer: nn.Module, trace: Trace) -> Layer:
    graph_tokens = state_of(layer).graph_tokens
    stacks: list[Any] = list(filter(is_experts, layer.modules()))
    if len(stacks) > 1:
        raise ValueError("a layer has several sets of experts")
    if not stacks:
        return Layer(trace, _parameters(layer, set()), None, graph_tokens)
    first, down = (matrix_shape(stacks[0], name) for name in matrix_layout(stacks[0])[:2])
    shapes = [weight.shape for name, weight in stacks[0].named_parameters() if not name.startswith("lora.")]
    experts = Experts(
        *down, first[1], stacks[0].has_bias, not stacks[0].is_concatenated, _parameters(stacks[0], set()), shapes
    )
    return Layer(trace, _parameters(layer, set(stacks[0].parameters())), experts, graph_tokens)


def _parameters(module: nn.Module, left_out: set[nn.Parameter]) -> Parameters:
    named = {name: parameter for name, parameter in module.named_parameters() if parameter not in left_out}
    adapters = [parameter for name, parameter in named.items() if "lora" in name.split(".")]
    muon = sum(_muon_flops(p) for name, p in named.items() if p.requires_grad and p.ndim > 1 and "bias" not in name)
    sizes = _count(named.values()) - _count(adapters), _count(adapters)
    return Parameters(*sizes, len(named) - len(adapters), len(adapters), muon)


def _muon_flops(matrices: nn.Parameter) -> int:
    """Five steps of Newton-Schulz, with three products in each."""
    short, long = sorted(matrices.shape[-2:])
    return 5 * matrices.shape[:-2].numel() * (4 * short**2 * long + 2 * short**3)


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
