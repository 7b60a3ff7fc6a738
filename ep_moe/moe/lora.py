"""Low-rank adapters on both matrices of every expert."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ep_moe.kernels import grouped_gemm
from ep_moe.parallel.dtensor import uniform_

_Branch = Callable[[Tensor, Tensor], Tensor]  # of the rows sorted by expert, and the experts' offsets in them


class LoRA(nn.Module):
    """Each expert's matrix W [N, K] acts as W + alpha / rank · b @ a, with a [rank, K] and b [N, rank]."""

    def __init__(
        self, experts: int, hidden: int, first_width: int, width: int, rank: int, alpha: float, device: str
    ) -> None:
        super().__init__()
        self.rank, self.alpha = rank, alpha

        def per_expert(*shape: int) -> nn.Parameter:
            # fp32 also beside 16-bit experts: small updates would be rounded away.
            return nn.Parameter(torch.empty(experts, *shape, device=device, dtype=torch.float32))

        self.gate_up_a, self.gate_up_b = per_expert(rank, hidden), per_expert(first_width, rank)
        self.down_a, self.down_b = per_expert(rank, width), per_expert(hidden, rank)
        self.reset_parameters()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def reset_parameters(self) -> None:
        """Every b is zero, so the experts start unchanged."""
        for a, b in ((self.gate_up_a, self.gate_up_b), (self.down_a, self.down_b)):
            uniform_(a, a.shape[2] ** -0.5)
            nn.init.zeros_(b)

    def branches(self) -> tuple[_Branch, _Branch]:
        """What the adapters add to each GEMM of `unfused_experts`, for a gate that the kernels cannot fuse."""
        return self._branch(self.gate_up_a, self.gate_up_b), self._branch(self.down_a, self.down_b)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"

    def _branch(self, a: Tensor, b: Tensor) -> _Branch:
        def update(rows: Tensor, offsets: Tensor) -> Tensor:
            narrow = grouped_gemm(rows, a.to(rows.dtype), offsets) * self.scale
            return grouped_gemm(narrow, b.to(rows.dtype), offsets)

        return update
