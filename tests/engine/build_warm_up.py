"""Counts the kernels that an H100 would compile in the warm-up, and then in random steps. It needs no GPU or compiler.

The models have published widths, or are the tiny ones, and are on the meta device. It reports as JSON.
"""

import json
import os
import random
from types import SimpleNamespace
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from benchmarks.compile_only import compile_only
from ep_moe.bench.models import MODELS
from ep_moe.engine.runner import Runner
from ep_moe.engine.scheduler import Chunk, Limits
from ep_moe.engine.warm_up import compiling, new_request
from ep_moe.kernels.common import runtime
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.models.families import build_model, config_of
from ep_moe.models.layers import PackedEmbedding, PackedLinear, can_stay_packed
from ep_moe.models.loading.loader import allocate
from ep_moe.moe import Experts
from ep_moe.moe.quantized import QuantizedExperts
from tests.kernels.quant.cases import random_weight
from tests.models.published import PUBLISHED, published_settings
from tests.models.tiny import FAMILIES, shared_model

META = torch.device("meta")
LIMITS = Limits(max_batch_size=160, max_step_tokens=8192, max_seq_len=32768, block_size=64, num_blocks=2**17)
QUICK = ["qwen3-30b-a3b"]
OTHERS = [*(f"qwen3-30b-a3b {format}" for format in ("FP8", "MXFP4", "NVFP4", "INT4", "Q4_K", "Q6_K"))]
OTHERS += ["deepseek-v2-lite", *PUBLISHED]
OTHERS += [f"{family} tiny" for family in FAMILIES if family not in PUBLISHED]


def model_of(case):
    name, _, format = case.partition(" ")
    if format == "tiny":
        config, format = shared_model(name).config, ""
    elif name in MODELS:
        config = config_of(MODELS[name]["model_type"], MODELS[name] | {"num_hidden_layers": 2})
    else:
        config = config_of(name, published_settings(name, {"num_hidden_layers": 4}))
    model = build_model(config)
    for key in model.state_dict():
        allocate(model, key, META, torch.bfloat16)
    for path, module in list(model.named_modules()) if format else ():
        if isinstance(module, Experts):
            matrices = packed(module.gate_up_proj, format), packed(module.down_proj, format)
            model.set_submodule(path, QuantizedExperts(*matrices))
        elif isinstance(module, torch.nn.Embedding):
            model.set_submodule(path, PackedEmbedding(packed(module.weight, format), torch.bfloat16))
        elif can_stay_packed(path, module):
            model.set_submodule(path, PackedLinear([packed(module.weight, format)], None))
    return model


def packed(weight, format):
    """Of the layout that a small real matrix gets."""
    small, _ = random_weight(format, 128, weight.shape[-1])
    rows = weight.shape[-2] // 128
    values, scales = (
        part.new_empty(*weight.shape[:-2], rows * len(part), *part.shape[1:], device=META)
        for part in (small.values, small.scales)
    )
    return QuantizedWeight(format, values, scales, small.block_size)


def random_step(rng):
    """Its chunks, and `decodes`."""

    def some(most):
        return round(most ** rng.random())

    decodes = rng.choice([0, some(LIMITS.max_batch_size)])
    prefills = min(rng.choice([not decodes, 1, some(LIMITS.max_batch_size)]), LIMITS.max_batch_size - decodes)
    lengths = [1] * decodes + [1 + some((LIMITS.max_step_tokens - decodes) // prefills - 1) for _ in range(prefills)]
    chunks, used, longest = [], 0, some(LIMITS.max_seq_len - LIMITS.max_step_tokens)
    for slot, length in enumerate(lengths):
        end = rng.choice([0, some(longest)]) + length
        table = list(range(used, used := used + -(-end // LIMITS.block_size)))
        request = new_request([0] * end, slot=slot, block_table=table)
        chunks.append(Chunk(request, end - length, end, length == 1 or rng.random() < 0.8))
    return chunks, 0 if prefills else decodes


def count(case, compiled, steps):
    model, rng = model_of(case), random.Random(0)
    with compiling(model, LIMITS, torch.device("cpu")):
        pass
    early = len(compiled)
    with mock.patch("ep_moe.engine.runner.pads_prompts", return_value=True), torch.inference_mode():
        runtime.backend().takes_meta = True
        runner = Runner(model, LIMITS, cuda_graphs=False)
        for _ in range(steps):
            runner.run(*random_step(rng))
        runtime.backend().takes_meta = False
    return {"warm_up": [each.split()[0] for each in compiled[:early]], "later": compiled[early:]}


def main(cases, steps):
    compiled = []

    def note(kernel, key, signature, device, *rest):
        compiled.append(f"{kernel.fn.__module__.removeprefix('ep_moe.kernels.')}.{kernel.fn.__name__} {key}")
        kernel.device_caches[device][0][key] = SimpleNamespace()

    with compile_only(), mock.patch.object(JITFunction, "_do_compile", note):
        print(json.dumps({case: compiled.clear() or count(case, compiled, steps) for case in cases}))


if __name__ == "__main__":
    main(*((OTHERS, 80) if os.environ.get("ALL_CASES") else (QUICK, 40)))
