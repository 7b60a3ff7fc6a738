"""The KDA of flash-linear-attention. Inputs are q, k, v, g and beta, each [batch, tokens, heads, ·]."""

from collections.abc import Callable, Sequence

from fla.ops.kda import chunk_kda, fused_recurrent_kda
from torch import Tensor

_Call = Callable[[], tuple[Tensor, Tensor]]


def kda_prefill(inputs: Sequence[Tensor], lower_bound: float) -> _Call:
    return lambda: chunk_kda(*inputs, scale=1.0, output_final_state=True, safe_gate=True, lower_bound=lower_bound)


def kda_decode(inputs: Sequence[Tensor], state: Tensor) -> _Call:
    values_first = state.mT.contiguous()

    def step() -> tuple[Tensor, Tensor]:
        out, final = fused_recurrent_kda(
            *inputs, scale=1.0, initial_state=values_first, output_final_state=True, state_v_first=True
        )
        return out, final.mT

    return step
