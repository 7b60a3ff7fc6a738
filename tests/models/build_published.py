"""Compiles the attention and routers of published models for sm_90, with no GPU, and reports the kernels as JSON."""

import json

import torch

from benchmarks.compile_only import compile_only, resources
from ep_moe.attention import MetadataBuilder
from ep_moe.models.attention import CacheSpec, StepContext
from ep_moe.models.families import build_model, config_of
from ep_moe.models.loading.loader import allocate
from tests.models.published import PUBLISHED, published_settings


@torch.no_grad()
def build(family):
    """For a step with a decode and a prefill that has earlier tokens."""
    model = build_model(config_of(family, published_settings(family, {"num_hidden_layers": 4})))
    for name in model.state_dict():
        if ".self_attn." in name or ".mlp.gate." in name:
            allocate(model, name, torch.device("cpu"), torch.bfloat16)
    metadata = MetadataBuilder(4, 64, max_num_seqs=2, max_model_len=128).build([1, 2], [70, 70], [[0, 1], [2, 3]])
    context, spec = StepContext(metadata, torch.arange(2).int()), CacheSpec(4, 64, 2, {"dtype": torch.bfloat16})
    x = torch.zeros(3, model.config.hidden_size, dtype=torch.bfloat16)
    with compile_only() as compiled:
        for layer in model.layers[2:]:
            layer.self_attn.step(x, layer.self_attn.new_cache(spec), context)
        model.layers[-1].mlp.gate.choose(x)
    return list({kernel.hash: (kernel.name, *resources(kernel)) for kernel in compiled}.values())


if __name__ == "__main__":
    print(json.dumps({family: build(family) for family in PUBLISHED}))
