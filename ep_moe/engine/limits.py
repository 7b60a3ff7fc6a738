"""The sizes that bound an Engine's work."""

from dataclasses import dataclass

from ep_moe._utils.checks import check_range


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_step_tokens: int
    max_seq_len: int
    block_size: int
    num_blocks: int

    def __post_init__(self) -> None:
        check_range("max_batch_size", self.max_batch_size, 1, 4096)
        check_range("max_step_tokens", self.max_step_tokens, 1)
        check_range("block_size", self.block_size, 1, 1024)

    @property
    def snapshot_places(self) -> range:
        """A recurrent layer has a state for each seat, and then these."""
        return range(self.max_batch_size, self.max_batch_size + max(self.max_batch_size // 8, 2))

    @property
    def workspace_tokens(self) -> int:
        """The cached tokens that latent attention expands at a time."""
        return max(self.max_step_tokens, self.max_batch_size * self.block_size)
