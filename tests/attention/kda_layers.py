"""Small KDA layers, their definition in fp64, and a server that feeds them requests in pieces."""

import torch

from ep_moe.attention import KDA, KDAState, MetadataBuilder
from tests.kernels.attention.kda_cases import recurrence
from tests.oracles import assert_near

HIDDEN = 48


@torch.no_grad()
def small_kda(device="cpu", dtype=torch.float32, heads=2, width=16, lower_bound=-5.0, hidden=HIDDEN, **options):
    layer = KDA(hidden, heads, width, lower_bound=lower_bound, device="meta", dtype=dtype, **options)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in layer.to_empty(device=device).named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        # Decay is slow, so that an old state still shows in the output.
        special = {"forget_gate.dt_bias": noise - 3, "forget_gate.A_log": noise / 2, "o_norm.weight": 1 + noise / 5}
        parameter.copy_(special.get(name, noise * parameter.shape[-1] ** -0.5))
    return layer.requires_grad_(False)


def prompts(lengths, device="cpu", dtype=torch.float32, hidden=HIDDEN):
    x = torch.randn(sum(lengths), hidden, generator=torch.Generator().manual_seed(1))
    return list(x.to(device, dtype).split(lengths))


def definition(layer, x):
    """The output, the recurrent state and the convolution's history after one whole sequence."""
    weights = {name.removesuffix(".weight").split(".")[-1]: each.double() for name, each in layer.state_dict().items()}
    tokens, heads, width, taps = len(x), layer.num_heads, layer.head_dim, weights["conv1d"][:, 0]

    def project(*names):
        result = x
        for name in names:  # each projection hands on the layer's dtype
            result = (result.double() @ weights[f"{name}_proj"].T).to(x.dtype)
        return result.double()

    raw = torch.cat([project(name) for name in "qkv"], 1)
    raw = torch.cat([raw.new_zeros(layer.conv_size - 1, raw.shape[1]), raw])
    convolved = (raw.unfold(0, layer.conv_size, 1) * taps).sum(2)
    q, k, v = (convolved / (1 + torch.exp(-convolved))).view(tokens, 3, heads, width).unbind(1)
    q, k = (each / torch.sqrt((each**2).sum(2, keepdim=True) + 1e-6) for each in (q, k))
    rate, f = weights["A_log"].exp().view(heads, 1), (project("f_a", "f_b") + weights["dt_bias"]).view(q.shape)
    g = -rate * f.logaddexp(0 * f) if layer.lower_bound is None else layer.lower_bound / (1 + torch.exp(-rate * f))
    out, state = recurrence(q / width**0.5, k, v, g, project("b").sigmoid(), q.new_zeros(heads, width, width))
    out = weights["o_norm"] * out / torch.sqrt((out**2).mean(2, keepdim=True) + layer.o_norm.eps)
    return (out.flatten(1) * project("g_a", "g_b").sigmoid()) @ weights["o_proj"].T, state, raw[tokens:]


class Server:
    """Request r has slot `slots[r]`, which starts out full of NaN."""

    def __init__(self, layer, inputs, slots=None):
        self.layer, self.inputs, self.slots = layer, inputs, slots or list(range(len(inputs)))
        self.done, self.outputs = [0] * len(inputs), [[] for _ in inputs]
        like = {"device": inputs[0].device, "dtype": inputs[0].dtype}
        self.state = KDAState(max(self.slots) + 2, layer.num_heads, layer.head_dim, conv_size=layer.conv_size, **like)
        self.state.recurrent.fill_(torch.nan), self.state.conv.fill_(torch.nan)
        self.builder = MetadataBuilder(8, 4096, max_num_seqs=8, max_model_len=4096, device=like["device"])

    def batch(self, counts, rows=None, static=False):
        """The arguments of a step that takes `counts[r]` more tokens of request r, padded to so many rows."""
        x = torch.cat([self.inputs[r][self.done[r] : self.done[r] + count] for r, count in counts.items()])
        for request, count in counts.items():
            self.done[request] += count
        lengths, rows = ([*counts.values()], [self.done[r] for r in counts], [[r] for r in counts]), rows or len(x)
        slots = [self.slots[r] for r in counts] + [-1] * (static * (rows - len(x)))
        if static:
            metadata = self.builder.build_static(*lengths, batch_size=rows)
        else:
            metadata = self.builder.build(*lengths, num_input_tokens=rows)
        x = torch.cat([x, x.new_full((rows - len(x), x.shape[1]), torch.nan)])
        return x, self.state, metadata, torch.tensor(slots, dtype=torch.int32, device=x.device)

    def record(self, counts, out):
        *parts, padding = out.clone().split([*counts.values(), len(out) - sum(counts.values())])
        assert not padding.any()
        for request, part in zip(counts, parts, strict=True):
            self.outputs[request].append(part)

    def step(self, counts, **padding):
        self.record(counts, self.layer.step(*self.batch(counts, **padding)))

    def results(self, request):
        slot = self.slots[request]
        return torch.cat(self.outputs[request]), self.state.recurrent[slot], self.state.conv[slot]

    def assert_follows_definition(self):
        for request, x in enumerate(self.inputs):
            expected = definition(self.layer, x[: self.done[request]])
            for name, got, want in zip(("out", "recurrent", "conv"), self.results(request), expected, strict=True):
                assert_near(got, want, x.dtype, f"{name} of request {request}")
        unused = [slot for slot in range(len(self.state.conv)) if slot not in self.slots]
        assert self.state.recurrent[unused].isnan().all()
        assert self.state.conv[unused].isnan().all()
