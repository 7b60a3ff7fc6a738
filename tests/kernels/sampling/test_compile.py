"""The sampler under torch.compile, and its kernels under Triton's compiler."""

import json

import torch

from ep_moe.kernels import sample, sample_logits
from tests.kernels.sampling.cases import random_logits
from tests.processes import output_of


def test_both_forms_compile_into_one_graph(device):
    def both(logits, k, p, seeds):
        flags = torch.ones_like(k, dtype=torch.bool)
        return sample(logits.abs(), k, p, seeds=seeds, bad_rows=flags), flags, *sample_logits(logits, k, p, seeds=seeds)

    seeds = torch.arange(3, device=device)
    arguments = (random_logits(96).view(3, 32).to(device), 2 * seeds.int(), torch.ones(3, device=device), seeds)
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*arguments), both(*arguments)))


def test_the_kernels_build_for_an_h100_once_whatever_the_batch():
    report = json.loads(output_of("tests.kernels.sampling.build_sampler"))
    assert [name for name, _ in report] == ["summarize_kernel", "propose_kernel", "finish_kernel"]
    assert all(shared_bytes <= 64 * 1024 for _, shared_bytes in report)
