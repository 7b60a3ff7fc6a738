"""Runs one layer of each kind of a model forward and backward on meta tensors, as `parallelize` would fuse it.

So what a layer saves, multiplies and moves is counted from the family's own code. Attention and the routed experts
choose their kernels by the data, so stand-ins take their place, and note their sizes.

The batch is so large that the weights' share of any figure vanishes, which leaves figures for each token.
"""

import functools
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from ep_moe._utils.functions import home_of
from ep_moe._utils.torch_compat import map_leaves
from ep_moe.cost_model.training.meter import Meter, Work
from ep_moe.hf.compat import set_attention
from ep_moe.hf.experts import is_experts
from ep_moe.kernels.attention.documents import FLASH_WIDTH

_TOKENS = 2**26
_ATTENTION = "ep_moe_plan"
_SHORT_LENGTHS = (192, 384)  # whole chunks of a recurrent layer


class Attention(NamedTuple):
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    window: int | None
    kernel: str  # "cudnn", "flash", "masked" or "wide"


@dataclass
class Trace:
    """Of one layer. Sizes are bytes for each token, and leave out what the routed experts make themselves."""

    forward: Work = field(default_factory=Work)
    recomputed: Work = field(default_factory=Work)  # checkpointing stops at the last tensor that is saved
    backward: Work = field(default_factory=Work)
    input: float = 0
    saved: float = 0  # with the input
    kept: float = 0  # of those, what selective checkpointing keeps of attention
    forward_peak: float = 0
    at_experts: float = 0  # when they run forward
    backward_at_experts: float = 0  # the peak until they have run backward
    backward_peak: float = 0  # after that
    attention: Attention | None = None
    top_k: int = 0
    ends_in_experts: bool = False  # so checkpointing skips their second GEMM


_SIZES = ("input", "saved", "kept", "forward_peak", "at_experts", "backward_at_experts", "backward_peak")
_WORK = ("forward", "recomputed", "backward")


def trace_layers(
    model: Any, layers: set[nn.Module], recurrent: set[nn.Module], length: int, documents: int | None, maskless: bool
) -> dict[nn.Module, Trace]:
    """For rows of `length` tokens, with `documents` of so many if they are packed. The model is of no use afterwards.

    With `maskless`, attention runs as in hf/fusion/attention.py.
    """
    tracer = _Tracer(model, layers, maskless)
    if not recurrent:
        return tracer.run(length, documents, layers)
    # They loop over their chunks in Python, which would take minutes for a long row.
    short, long = (tracer.run(each, None, layers) for each in _SHORT_LENGTHS)
    extended = {layer: _extended(short[layer], long[layer], documents or length) for layer in recurrent}
    return tracer.run(length, documents, layers - recurrent) | extended


def _extended(short: Trace, long: Trace, length: int) -> Trace:
    """The calls grow with the length. So do a token's bytes, as the gradient of a chunk's slice is a whole row."""
    further = max(length - _SHORT_LENGTHS[1], 0) / (_SHORT_LENGTHS[1] - _SHORT_LENGTHS[0])
    work = {name: getattr(long, name) * (1 + further) + getattr(short, name) * -further for name in _WORK}
    return replace(long, **work)


class _Tracer:
    def __init__(self, model: Any, layers: set[nn.Module], maskless: bool) -> None:
        import transformers

        self._body, self._meter, self._trace = model.get_decoder(), Meter(), Trace()
        self._base = 0  # the bytes that are not the running layer's
        self._outputs: dict[nn.Module, Any] = {}
        self._traces: dict[nn.Module, Trace] = {}
        self._wanted: set[nn.Module] = set()
        self._document_length: int | None = None
        self._families = {sys.modules[type(layer).__module__] for layer in layers}
        for layer in layers:
            layer.forward = functools.partial(self._layer, layer.forward, layer)
            for experts in filter(is_experts, layer.modules()):
                experts.forward = self._experts
        self._sdpa_mode: AbstractContextManager = nullcontext() if maskless else _InPlaceOfSdpa(self._sdpa)
        if maskless:
            attention = functools.partial(_Tracer._maskless, weakref.proxy(self))  # the registry outlives the model
            transformers.AttentionInterface.register(_ATTENTION, attention)
            set_attention(model.config.get_text_config(), _ATTENTION)

    def run(self, length: int, document_length: int | None, wanted: set[nn.Module]) -> dict[nn.Module, Trace]:
        self._traces, self._wanted, self._document_length = {}, wanted, document_length
        step = 1 if document_length is None else document_length // math.gcd(document_length, length)
        ids = torch.zeros(step * max(_TOKENS // (length * step), 1), length, dtype=torch.long, device="meta")
        self._body.zero_grad()
        with _without_other_kernels(self._families), self._meter.counting(), torch.no_grad():
            self._body(input_ids=ids, use_cache=False)
        return self._traces

    def _layer(self, forward: Callable, layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if layer not in self._wanted:  # it has run on another length
            return (x, *[None] * (len(earlier) - 1)) if isinstance(earlier := self._outputs[layer], tuple) else x
        if layer not in self._traces:
            self._outputs[layer] = self._measure(forward, layer, x, args, kwargs)
        return self._outputs[layer]

    def _measure(self, forward: Callable, layer: nn.Module, x: Tensor, args: tuple, kwargs: dict[str, Any]) -> Any:
        meter, trace, base, tokens = self._meter, Trace(input=x.nbytes), self._meter.live, x.shape[:2].numel()
        self._trace, self._base = trace, base
        meter.take_peak(), meter.take_work()

        def pack(tensor: Tensor) -> Tensor:
            trace.recomputed, trace.ends_in_experts = meter.work, False
            return tensor.detach()

        with torch.enable_grad(), saved_tensors_hooks(pack, lambda tensor: tensor), self._sdpa_mode:
            result = forward(torch.empty_like(x, requires_grad=True), *args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        trace.forward, trace.forward_peak = meter.take_work(), meter.take_peak() - base
        trace.saved = meter.live - base - output.untyped_storage().nbytes()
        self._base += output.untyped_storage().nbytes()  # by then the next layer has freed it
        output.backward(torch.empty_like(output))
        trace.backward, trace.backward_peak = meter.take_work(), meter.take_peak() - self._base
        for name in _SIZES:
            setattr(trace, name, getattr(trace, name) / tokens)
        for name in _WORK:
            setattr(trace, name, getattr(trace, name).over(tokens))
        self._traces[layer] = trace
        return map_leaves(Tensor, Tensor.detach, result)

    def _experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        trace = self._trace

        def backward() -> None:
            trace.backward_at_experts = self._meter.take_peak() - self._base

        out = _Opaque.apply(lambda: (x.new_empty(x.shape), [ids]), backward, x, weights)
        trace.top_k, trace.at_experts, trace.ends_in_experts = ids.shape[-1], self._meter.live - self._base, True
        return out

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **unused: Any) -> Tensor:
        """For a family that keeps its own attention. q and the result are [B, N, S, ·]."""
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, q.new_empty(()))
        kernel = "wide" if q.shape[3] > FLASH_WIDTH else "cudnn" if attn_mask is None else "masked"
        return self._attend(q, k, v, None, kernel, attn_mask)

    def _maskless(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *unused: Any, **options: Any) -> Any:
        """Follows kernels/attention/documents.py. q is [B, N, S, ·], and the result [B, S, N, ·]."""
        (batch, heads, row, width), length, before = q.shape, self._document_length, self._meter.live
        window = options.get("sliding_window")
        window = window if window and window < (length or row) else None
        if width > FLASH_WIDTH:
            k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
            out = self._attend(q, k, v, window, "wide")
        elif length is None and window is None and options.get("s_aux") is None:
            out = self._attend(q, k, v, None, "cudnn")
        else:
            padded = (F.pad(x, (0, width - x.shape[3])) if x.shape[3] < width else x for x in (q, k, v))
            q, k, wide = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in padded)
            out = self._attend(q, k, wide, window, "flash" if length or window else "cudnn")[..., : v.shape[3]]
        out = out.transpose(1, 2).reshape(batch, row, heads, -1).contiguous()
        self._trace.kept = self._meter.live - before
        return out, None

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: str, mask: Any = None) -> Tensor:
        batch, heads, length, width = q.shape
        self._trace.attention = Attention(heads, k.shape[1], width, v.shape[3], window, kernel)

        def forward() -> tuple[Tensor, list[Tensor | None]]:
            out = q.new_empty(batch, length, heads, v.shape[3]).transpose(1, 2)
            return out, [out, q.new_empty(batch, heads, length, dtype=torch.float32), mask]

        def workspace(q_shape: torch.Size = q.shape, grouped: bool = heads != k.shape[1]) -> list[Tensor]:
            """The queries' gradient in fp32, and the keys' and values' for each head of the queries."""
            sums = torch.empty(q_shape, dtype=torch.float32, device="meta")
            return [sums, *(sums.new_empty(q_shape, dtype=torch.bfloat16) for _ in range(2 * grouped))]

        return _Opaque.apply(forward, workspace, q, k, v)


class _Opaque(torch.autograd.Function):
    """A kernel that saves its inputs. `forward` gives its output and what else it saves, `backward` its workspace."""

    @staticmethod
    def forward(ctx: Any, forward: Callable, backward: Callable, *inputs: Tensor) -> Tensor:
        out, others = forward()
        ctx.backward, ctx.count = backward, len(inputs)
        ctx.save_for_backward(*inputs, *others)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        grads = [torch.empty_like(tensor) for tensor in ctx.saved_tensors[: ctx.count]]
        ctx.backward()
        return None, None, *grads


class _InPlaceOfSdpa(TorchFunctionMode):
    def __init__(self, stand_in: Callable) -> None:
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return (self._stand_in if func is F.scaled_dot_product_attention else func)(*args, **kwargs or {})


@contextmanager
def _without_other_kernels(families: set[Any]) -> Iterator[None]:
    """transformers sends some functions to flash-linear-attention and the like, which take no meta tensors."""
    with ExitStack() as patches:
        for family in families:
            for name, value in list(vars(family).items()):
                if isinstance(value, nn.Module):  # where `kernels` is installed, it has made the function a module
                    value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
                if inspect.isfunction(value) and home_of(own := inspect.unwrap(value)) == family.__name__:
                    patches.enter_context(mock.patch.object(family, name, own))
        yield
