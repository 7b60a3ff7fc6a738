"""Compiles the kernels of a LoRA step at Qwen3-30B-A3B's widths for sm_90, with no GPU, and reports them as JSON."""

import json
from unittest import mock

import torch

from benchmarks.compile_only import compile_only, is_serialized, resources
from ep_moe import kernels
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.dense.gated import gated_activation
from ep_moe.kernels.dense.rms_norm import add_rms_norm
from ep_moe.kernels.dense.rope import norm_and_rope


def step(empty, batch=1, length=999):
    def leaf(*shape):
        return empty(*shape).requires_grad_()

    tokens, table = batch * length, empty(1, length, 128)
    lora = [torch.empty(4, *shape, requires_grad=True) for shape in ((16, 2048), (1536, 16), (16, 768), (2048, 16))]
    weights, ids, _ = kernels.fused_topk(empty(tokens, 8), leaf(tokens, 128), 8, True)
    results = [
        *add_rms_norm(leaf(tokens, 2048), leaf(tokens, 2048), 1.0, leaf(2048), 0.0, 1e-6),
        *norm_and_rope(leaf(batch, length, 32, 128), leaf(batch, length, 4, 128), table, table, 64, (leaf(128),) * 2),
        gated_activation(leaf(tokens, 2816), leaf(tokens, 2816), Activation("silu")),
        kernels.fused_experts(leaf(tokens, 2048), empty(4, 1536, 2048), empty(4, 2048, 768), ids, weights, lora=lora),
    ]
    torch.autograd.backward(results, [torch.empty_like(result) for result in results])
    with mock.patch("torch.mm"), mock.patch("ep_moe.kernels.dense.cross_entropy._add_product", lambda total, *_: total):
        targets = torch.zeros(length // 100, dtype=torch.int64)
        kernels.linear_cross_entropy(leaf(len(targets), 8), empty(151936, 8), targets)


def built(*sizes):
    with compile_only() as compiled:
        for batch, length in sizes:
            step(lambda *shape: torch.empty(shape, dtype=torch.bfloat16), batch, length)
    return {kernel.hash: kernel for kernel in compiled}


def spilled_without_lora():
    """The activation's epilogues spill a few registers: how many depends on Triton's release."""
    shapes = (999, 2048), (4, 1536, 2048), (4, 2048, 768)
    x, gate_up, down = (torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    with compile_only() as compiled:
        weights = torch.empty(999, 8, requires_grad=True)
        out = kernels.fused_experts(x, gate_up, down, torch.zeros(999, 8, dtype=torch.int64), weights)
        out.backward(torch.empty_like(out))
    return {kernel.name: resources(kernel).spilled_bytes for kernel in compiled if "activation" in kernel.name}


if __name__ == "__main__":
    first, second = built((1, 999), (1, 150)), built((3, 320), (2, 417), (1, 160))
    rows = [
        {"name": kernel.name, "serialized": is_serialized(kernel), **resources(kernel)._asdict()}
        for kernel in first.values()
    ]
    new = [second[key].name for key in second.keys() - first.keys()]
    print(json.dumps({"kernels": rows, "new_for_other_lengths": new, "spilled_without_lora": spilled_without_lora()}))
