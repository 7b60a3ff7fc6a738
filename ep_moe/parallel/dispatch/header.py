"""What the ranks of a dispatch must agree on. Every rank sees every rank's terms, so all reach the same verdict."""

import zlib
from typing import NamedTuple

import torch

from ep_moe._utils.checks import FLOAT_DTYPES

DTYPES = (*FLOAT_DTYPES, torch.float64)
PEER_MEMORY_CHOICES = (None, False, True)


class Terms(NamedTuple):
    refused: int = 0  # this rank's input was bad, and it sends nothing more
    needs_grad: int = 0  # may differ between ranks
    grad_enabled: int = 0
    hidden_size: int = 0
    top_k: int = 0
    dtype: int = 0  # its index
    placement: int = 0  # checksums
    layer: int = 0
    max_tokens: int = 0  # 0 for none
    fp8: int = 0
    micro_batches: int = 0
    peer_memory: int = 0  # its index

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr(tuple(map(int, self._replace(needs_grad=0)))).encode())

    def _shown(self) -> dict[str, object]:
        return {
            "the tokens' hidden size": self.hidden_size,
            "the tokens' top_k": self.top_k,
            "the tokens' dtype": DTYPES[self.dtype],
            "max_tokens": self.max_tokens or None,
            "dispatch_dtype": torch.float8_e4m3fn if self.fp8 else None,
            "micro_batches": self.micro_batches,
            "peer_memory": PEER_MEMORY_CHOICES[self.peer_memory],
        }


REFUSAL = Terms(refused=1)


def check_agreement(everyone: list[Terms]) -> None:
    if refused := [rank for rank, terms in enumerate(everyone) if terms.refused]:
        raise RuntimeError(f"rank {refused[0]} of the expert group refused its input: its own error names the cause")
    first = everyone[0]
    for rank, terms in enumerate(everyone):
        if terms == first:
            continue
        if terms.layer != first.layer:
            raise ValueError(f"ranks 0 and {rank} are in different layers: all must run the same ones in one order")
        if terms.placement != first.placement:
            raise ValueError(f"ranks 0 and {rank} disagree on the number of experts or on their placement")
        for (name, ours), theirs in zip(first._shown().items(), terms._shown().values(), strict=True):
            if ours != theirs:
                raise ValueError(f"{name} is {ours} on rank 0 but {theirs} on rank {rank}")
        if terms.grad_enabled != first.grad_enabled:
            raise ValueError(f"only one of ranks 0 and {rank} has gradients enabled: the other would miss backward")
