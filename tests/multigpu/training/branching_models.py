"""Models in which a call may skip parameters, or run a layer twice."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.tiny_models import VOCAB
from tests.training.models import (
    HIDDEN,
    Block,
    Net,
    batch,
    gathered,
)

TASKS = 5  # no rank ever takes the last


class TaskBlock(Block):
    def __init__(self, experts):
        super().__init__(experts)
        self.extras = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(TASKS))

    def forward(self, x, task):
        return super().forward(x + self.extras[task](x) if task else x)


class Tasks(nn.Module):
    """Each task has a head. All but the first also have a layer before the blocks, and one in each."""

    def __init__(self, experts=4, reentrant=None, head_dtype=torch.float32, all_heads=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.stems = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(TASKS))
        self.blocks = nn.ModuleList(TaskBlock(experts) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(HIDDEN, 7, dtype=head_dtype) for _ in range(TASKS))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.reentrant, self.all_heads = reentrant, all_heads

    def forward(self, ids, task):
        x = self.stems[task](self.embed(ids)) if task else self.embed(ids)
        for block in self.blocks:
            x = block(x, task) if self.reentrant is None else checkpoint(block, x, task, use_reentrant=self.reentrant)
        x = (x * self.scale if task else x).to(self.heads[0].weight.dtype)
        return [head(x) if self.all_heads or other == task else None for other, head in enumerate(self.heads)]


def task_loss(model, rank, device, task, micro=0):
    return model(batch(rank, micro, device=device), task)[task].float().square().mean()


def full_gradients(model):
    return {name: gathered(p.grad) for name, p in model.named_parameters() if p.grad is not None}


class Looped(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for index in self.order:
            x = self.blocks[index](x)
        return {"logits": self.head(x)}
