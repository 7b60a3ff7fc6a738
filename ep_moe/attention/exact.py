"""What exact mode does between a layer's projections and its attention. The Engine and training both call it.

q [B, S, N·D], k and v [B, S, M·D] -> [B·S, N, D] and [B·S, M, D].
"""

from typing import NamedTuple

from torch import Tensor

from ep_moe.attention.rope import Rope, magnitude, turns_per_position
from ep_moe.kernels.attention.rope import TWO_PI
from ep_moe.kernels.dense.rms_norm import add_rms_norm
from ep_moe.kernels.dense.rope import norm_and_rope


class Heads(NamedTuple):
    """The settings of one layer of grouped-query attention."""

    width: int
    rope: Rope
    eps: float
    clip: float | None
    scale: float
    window: int | None

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines, fp32 [B, S, D / 2]."""
        angles = (positions[..., None] * turns_per_position(self.rope, self.width, positions.device)).frac()
        angles, factor = angles * TWO_PI.value, magnitude(self.rope)
        return (factor * angles.cos()).float(), (factor * angles.sin()).float()

    def prepare(
        self, q: Tensor, k: Tensor, v: Tensor, gains: tuple[Tensor, Tensor] | None, tables: tuple[Tensor, Tensor]
    ) -> list[Tensor]:
        """Normalise, clip and rotate. The `gains` of q and k are [D] for each head, or span all heads."""
        if gains is not None and (len(gains[0]) > self.width or self.clip is not None):
            rows = (x.unflatten(2, (-1, len(gain))) for x, gain in zip((q, k), gains, strict=True))
            q, k = (exact_norm(x, gain, self.eps).flatten(2) for x, gain in zip(rows, gains, strict=True))
            gains = None
        if self.clip is not None:
            q, k, v = (x.clamp(-self.clip, self.clip) for x in (q, k, v))
        q, k, v = (x.unflatten(2, (-1, self.width)) for x in (q, k, v))
        return [x.flatten(0, 1) for x in (*norm_and_rope(q, k, *tables, self.width // 2, gains, 0.0, self.eps), v)]


def exact_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The training kernel's sums are a row's own. Without an update, both sides run the same build of it."""
    return add_rms_norm(x, None, 1.0, weight, 0.0, eps)[0]
