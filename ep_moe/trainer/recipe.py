"""What decides the course of a run. It is stored with the run, which resumes only under the same one."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    steps: int
    seq_len: int
    batch_size: int
    lr: float
    warmup: float
    decay: str
    weight_decay: float
    max_grad_norm: float
    aux_loss: float
    z_loss: float
    bias_rate: float
    capacity_factor: float | None
    lora_rank: int | None
    lora_alpha: float | None
    isolate_documents: bool
    seed: int

    def lr_at(self, step: int) -> float:
        """For steps 1 to `steps`: up in a line, and then down to a tenth."""
        warm = round(self.warmup * self.steps)
        if step <= warm:
            return self.lr * step / warm
        done = (step - warm - 1) / max(self.steps - warm - 1, 1)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[self.decay]
        return self.lr * (0.1 + 0.9 * left)
