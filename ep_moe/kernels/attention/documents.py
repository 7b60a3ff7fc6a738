"""Causal attention for training on packed rows, in which each token sees its own document, with no mask.

q [T, N, K], k [T, G, K], v [T, G, V] -> [T, N, V]. Documents of one length are a batch for SDPA or cuDNN, which are
the fastest. Others take torch's variable-length flash attention, or where that cannot run, SDPA one at a time.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe._utils.tensors import autocast, cdiv, needs_grad, next_power_of_2
from ep_moe._utils.torch_compat import cudnn_attention, cudnn_attention_grad, flash_attention, flash_attention_grad
from ep_moe.kernels.attention.exact import attend_to_documents
from ep_moe.kernels.attention.sinks import add_sinks, sinks_grad
from ep_moe.kernels.common.exact import with_gradient_of
from ep_moe.kernels.common.runtime import gpu_of

# Flash attention's backward pass takes memory for 128 more tokens with each document of a call.
_DOCUMENTS_PER_CALL = 256
FLASH_WIDTH = 256


class Documents(NamedTuple):
    """The documents that follow each other in T tokens. All layers of a forward pass share it."""

    lengths: tuple[int, ...] | None  # None if only `starts` has them
    calls: tuple[tuple[int, int], ...]  # of flash attention: each one's tokens, and the most that a document has
    starts: list[Tensor]  # int32, for each call: where its documents start, and where the last one ends

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        groups = [lengths[at : at + _DOCUMENTS_PER_CALL] for at in range(0, len(lengths), _DOCUMENTS_PER_CALL)]
        starts = [torch.tensor([0, *accumulate(group)], dtype=torch.int32, device=device) for group in groups]
        return cls(tuple(lengths), tuple((sum(group), max(group)) for group in groups), starts)

    def for_graph(self) -> Self | None:
        """The same documents, such that other batches differ only in the values of one tensor of `starts`.

        Empty documents fill up their number to a power of 4. None if there are too many for one call.
        """
        if len(self.calls) > 1 or self.lengths is None:
            return None
        if min(self.lengths) == max(self.lengths):
            return self
        (tokens, longest), count = self.calls[0], 4 ** cdiv((len(self.lengths) - 1).bit_length(), 2)
        starts = F.pad(self.starts[0], (0, count - len(self.lengths)), value=tokens)
        return self._replace(lengths=None, calls=((tokens, min(next_power_of_2(longest), tokens)),), starts=[starts])


def document_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    exact: bool = False,
) -> Tensor:
    """A token sees at most `window` tokens, itself included. `sinks` [N] are scores that only add to softmax's sum.

    With `exact`, the forward pass is that of exact.py.
    """
    q, k, v, lengths = autocast(q), autocast(k), autocast(v), documents.lengths
    sizes, longest = zip(*documents.calls, strict=True)
    exactly = functools.partial(_exactly, window) if exact else None
    window = None if window is None or window >= max(longest) else window
    is_even = lengths is not None and min(lengths) == max(lengths)
    needs_lse = exact or sinks is not None
    if is_even and window is None and needs_lse and _suits_cudnn(q, k, v, longest[0]):
        starts = torch.arange(0, len(q) + 1, longest[0], dtype=torch.int32, device=q.device)
        kernels = exactly or functools.partial(_and_sinks, cudnn_attention), cudnn_attention_grad
        outs = [_FromLse.apply(*kernels, *(x.contiguous() for x in (q, k, v)), sinks, starts, longest[0], scale)]
    elif _suits_flash(q, v) and (needs_lse or not is_even or window is not None):
        attend = exactly or functools.partial(_and_sinks, flash_attention)
        calls = zip(*_split(sizes, q, k, v), documents.starts, longest, strict=True)
        outs = [_flash(attend, q, k, v, sinks, starts, most, scale, window) for q, k, v, starts, most in calls]
    elif exactly is not None:
        calls = zip(*_split(sizes, q, k, v), documents.starts, longest, strict=True)
        out = torch.cat([exactly(q, k, v, sinks, starts, most, scale)[0] for q, k, v, starts, most in calls])
        if needs_grad(q, k, v, sinks):
            return with_gradient_of(document_attention(q, k, v, documents, scale, window, sinks), out)
        return out
    elif lengths is None:
        raise NotImplementedError("only flash attention reads the documents' lengths on the device")
    elif is_even:
        outs = [_batched((q, k, v), len(lengths), scale, window, sinks)]
    else:
        outs = [_batched(piece, 1, scale, window, sinks) for piece in zip(*_split(lengths, q, k, v), strict=True)]
    return torch.cat(outs) if len(outs) > 1 else outs[0]


def _split(sizes: Sequence[int], *tensors: Tensor) -> list[Sequence[Tensor]]:
    """Backward would copy even a single piece."""
    return [tensor.split(list(sizes)) if len(sizes) > 1 else [tensor] for tensor in tensors]


def _batched(qkv: Sequence[Tensor], count: int, scale: float, window: int | None, sinks: Tensor | None) -> Tensor:
    """For `count` documents of one length."""
    q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in qkv)
    mask, length = None, q.shape[2]
    if sinks is not None or (window is not None and window < length):
        # SDPA would align the mask's rows itself, but a hook such as `save_on_cpu` undoes that, and backward raises.
        keys = cdiv(length + (sinks is not None), 8) * 8
        k, v = (F.pad(x, (0, 0, 0, keys - length)) if keys > length else x for x in (k, v))
        visible = q.new_ones(length, keys, dtype=torch.bool).tril_().triu_(1 - (window or length))
        mask = q.new_zeros(length, keys).masked_fill_(~visible, -torch.inf)
    if mask is not None and sinks is not None:  # a sink is a key and a value of zeros, with its score as the mask
        scores = sinks.to(q.dtype)[:, None, None].expand(-1, length, 1)
        mask = torch.cat([mask[:, :-1].expand(len(sinks), -1, -1), scores], 2)[None]
    is_fast = mask is None and q.itemsize == 2 and q.shape[3] <= FLASH_WIDTH
    if q.is_cuda and not is_fast:  # with grouped keys, SDPA would then hold all the scores
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped)
    return out.transpose(1, 2).flatten(0, 1)


def _suits_flash(q: Tensor, v: Tensor) -> bool:
    on_nvidia = q.is_cuda and torch.version.hip is None and torch.backends.cuda.is_flash_attention_available()
    fits = q.itemsize == 2 and max(q.shape[2], v.shape[2]) <= FLASH_WIDTH
    return on_nvidia and fits and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _suits_cudnn(q: Tensor, k: Tensor, v: Tensor, length: int) -> bool:
    """Before Hopper, flash attention is as fast."""
    if not _suits_flash(q, v) or gpu_of(q.device).mma != "wgmma":
        return False
    batches = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    cuda: Any = torch.backends.cuda
    return cuda.can_use_cudnn_attention(cuda.SDPAParams(*batches, None, 0.0, True, True))


def _flash(attend: Callable, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
    """Its heads have one width, a multiple of 8. Zeros make up the difference, as for MLA's values."""
    width = cdiv(max(q.shape[2], v.shape[2]), 8) * 8
    padded = (x.contiguous() if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in (q, k, v))
    out = _FromLse.apply(attend, flash_attention_grad, *padded, *settings)
    return out if v.shape[2] == width else out[..., : v.shape[2]]


def _and_sinks(attend: Callable, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: Any) -> tuple:
    out, lse = attend(q, k, v, *rest)
    return (out, lse) if sinks is None else add_sinks(out, lse, sinks)


def _exactly(
    window: int | None, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, starts: Tensor, _: int, scale: float,
    *unused: Any,
) -> tuple:  # fmt: skip
    """It keeps a window that is longer than the documents, since a change would compile the kernel again."""
    return attend_to_documents(q, k, v, sinks, starts, scale, window)


class _FromLse(torch.autograd.Function):
    """Given the output and the log-sum-exp that include the sinks, a kernel's own backward pass is right."""

    @staticmethod
    def forward(
        ctx: Any, attend: Callable, grad: Callable, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None,
        starts: Tensor, *rest: Any,
    ) -> Tensor:  # fmt: skip
        out, lse = attend(q, k, v, sinks, starts, *rest)  # lse is [N, T]
        ctx.grad, ctx.settings = grad, rest
        ctx.save_for_backward(sinks, q, k, v, out, lse, starts)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        sinks, *saved = ctx.saved_tensors
        q, k, v, out, lse, starts = (tensor.contiguous() for tensor in saved)  # a hook may have repacked them
        d_out = d_out.contiguous()
        d_sinks = sinks_grad(d_out, out, lse, sinks) if ctx.needs_input_grad[5] else None
        grads = ctx.grad(d_out, q, k, v, out, lse, starts, *ctx.settings)
        return None, None, *grads, d_sinks, *[None] * (1 + len(ctx.settings))
