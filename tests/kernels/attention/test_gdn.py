"""Gated DeltaNet's prefill and decode against its definition in fp64."""

from itertools import accumulate

import pytest
import torch

from ep_moe.kernels.attention.gdn.decode import gdn_decode
from ep_moe.kernels.attention.gdn.layout import Mixer
from ep_moe.kernels.attention.gdn.prefill import gdn_prefill
from ep_moe.kernels.attention.kda.packing import Requests
from tests.kernels.attention.kda_cases import recurrence
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")


class Case:
    """Requests of `lengths`, in states that start out full of NaN. Request r has slot r + 1."""

    def __init__(self, lengths, device, dtype, key_heads=1, group=2, key=16, value=16, taps=4, interleaved=False):
        generator, heads = torch.Generator().manual_seed(0), key_heads * group

        def noise(*shape):
            return torch.randn(shape, generator=generator).to(device)

        widths = {"q": key, "k": key, "v": group * value, "z": group * value, "b": group, "a": group}
        self.inputs = [{name: noise(n, key_heads, width).to(dtype) for name, width in widths.items()} for n in lengths]
        weights = noise(key_heads * (2 * key + group * value), 1, taps) / 2, noise(heads) / 2, noise(heads) - 4
        self.mixer = Mixer(*weights, (1 + noise(value) / 5).to(dtype), 1e-3, key_heads, interleaved)
        self.recurrent = torch.full((len(lengths) + 1, heads, key, value), torch.nan, device=device)
        self.history = self.recurrent.new_full((len(lengths) + 1, taps - 1, heads, 2 * key + value), torch.nan).to(
            dtype
        )
        self.done, self.outputs = [0] * len(lengths), [[] for _ in lengths]

    def _projected(self, request, count):
        parts = [part[self.done[request] :][:count] for part in self.inputs[request].values()]
        parts = [torch.cat(parts[:4], 2), torch.cat(parts[4:], 2)] if self.mixer.interleaved else parts
        self.done[request] += count
        return torch.cat([part.flatten(1) for part in parts], 1)

    def step(self, counts):
        """Take `counts[r]` more tokens of request r. A decode also gets a row of padding."""
        projected = torch.cat([self._projected(*pair) for pair in counts.items()])
        numbers, padding = [[r + 1 for r in counts], [self.done[r] for r in counts]], int(max(counts.values()) == 1)
        if padding:
            projected, numbers = (
                torch.cat([projected, projected[:1] * torch.nan]),
                [[*numbers[0], -1], [*numbers[1], 0]],
            )
        like = {"dtype": torch.int32, "device": projected.device}
        out = projected.new_empty(len(projected), self.recurrent[0, :, 0].numel())
        operands = out, self.recurrent, self.history, projected, self.mixer, Requests(*torch.tensor(numbers, **like))
        if padding:
            gdn_decode(*operands)
            assert not out[-1].any()
        else:
            gdn_prefill(*operands, torch.tensor([0, *accumulate(counts.values())], **like))
        for request, part in zip(counts, out[: len(out) - padding].split([*counts.values()]), strict=True):
            self.outputs[request].append(part)

    def definition(self, request):
        q, k, v, z, b, a = (part[: self.done[request]].double().flatten(1) for part in self.inputs[request].values())
        taps, a_log, dt_bias, norm = (weight.double() for weight in self.mixer[:4])
        _, heads, key, value = self.recurrent.shape
        raw = torch.nn.functional.pad(torch.cat([q, k, v], 1), (0, 0, taps.shape[2] - 1, 0))
        convolved = (raw.unfold(0, taps.shape[2], 1) * taps[:, 0]).sum(2)
        q, k, v = (convolved * convolved.sigmoid()).split([q.shape[1], k.shape[1], v.shape[1]], 1)
        shared = torch.arange(heads) // (heads // self.mixer.key_heads)
        q, k = (each.unflatten(1, (-1, key))[:, shared] for each in (q, k))
        q, k = (each / torch.sqrt((each**2).sum(2, keepdim=True) + 1e-6) for each in (q, k))
        g = -a_log.exp() * (a + dt_bias).logaddexp(0 * a)
        zeros = q.new_zeros(heads, key, value)
        out, state = recurrence(q / key**0.5, k, v.unflatten(1, (heads, -1)), g[..., None], b.sigmoid(), zeros)
        out = norm * out / torch.sqrt((out**2).mean(2, keepdim=True) + self.mixer.eps)
        return out.flatten(1) * z * z.sigmoid(), state

    def check(self):
        for request, outputs in enumerate(self.outputs):
            out, state = self.definition(request)
            assert_near(torch.cat(outputs), out, name=f"out {request}")
            assert_near(self.recurrent[request + 1], state, self.history.dtype, f"state {request}")
        assert self.recurrent[0].isnan().all()
        assert self.history[0].isnan().all()


def test_prefill_in_pieces_then_decode(any_device, dtype):
    case = Case([70, 2], any_device, dtype, key_heads=2, group=2, key=12, value=20, taps=3, interleaved=True)
    past_a_chunk = 19 if dtype == torch.float32 else 67
    for counts in ({0: 2}, {1: 1, 0: past_a_chunk}, {1: 1, 0: 1}):
        case.step(counts)
    case.check()


def test_a_huge_decay_does_not_spoil_the_slow_ones_after_it(any_device, dtype):
    case = Case([30], any_device, dtype, key=20, value=12)
    case.inputs[0]["a"][[1, 2, 3, 4, 5, 6, 7, 20]] = 6e4
    case.step({0: 29})
    case.step({0: 1})
    case.check()


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "interleaved"), [(2, True), (4, False)])
def test_the_published_widths(device, group, interleaved):
    case = Case([700, 131, 3], device, torch.bfloat16, 16, group, 128, 128, interleaved=interleaved)
    for counts in ({0: 500, 1: 129}, {1: 1, 2: 1}, {0: 199, 2: 1}, {0: 1, 1: 1, 2: 1}):
        case.step(counts)
    case.check()
