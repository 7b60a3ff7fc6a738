"""What an estimate is made for: what trains, on which GPUs, and how it is laid out on them."""

from enum import StrEnum
from typing import Any, NamedTuple

from ep_moe._utils.tensors import cdiv
from ep_moe.cost_model.layer import Link

# Of a packed weight, with its part of the scales.
_PACKED_BITS = {"fp8": 8 + 32 / 128**2, "mxfp4": 4.25, "nf4": 4.5, "nvfp4": 4.5, "int4": 4.5}


class Workload(NamedTuple):
    """The choices that decide what a run learns."""

    seq_len: int
    batch_size: int
    document_length: int | None = None  # of the document that the mean token is in; by default its whole row
    lora_rank: int | None = None
    lora_targets: Any = "all"
    packed: str | None = None  # the experts' format
    muon: bool = False
    master_weights: bool = True
    pretrains: bool = False
    document_quantiles: tuple[float, ...] | None = None  # of their lengths, at equal steps, if the data is at hand

    @property
    def packed_length(self) -> int | None:
        """The documents' length, if a row has several."""
        return self.document_length if self.document_length and self.document_length < self.seq_len else None

    @property
    def has_master_weights(self) -> bool:
        return self.master_weights and not self.lora_rank

    @property
    def expert_bytes(self) -> float:
        """Of an expert's weight, as the kernels read it."""
        return _PACKED_BITS[self.packed] / 8 if self.packed else 2


class Cluster(NamedTuple):
    gpus: int
    gpus_per_node: int = 8
    gpu_gib: float = 79
    inside_node: Link = Link(360, 10)
    between_nodes: Link = Link(40, 30)
    imbalance: float | None = None  # the busiest rank's load over the mean; by default as on real routing


class Checkpointing(StrEnum):
    none = "none"
    selective = "selective"
    full = "full"


class Layout(NamedTuple):
    """The choices that leave the results as they are."""

    ep_size: int = 1
    cp_size: int = 1
    checkpointing: Checkpointing = Checkpointing.none
    micro_batch_size: int = 1
    spare_slots: int | None = None  # by default where `borrowing_pays`
    offload: bool = False


class Job(NamedTuple):
    workload: Workload
    cluster: Cluster
    layout: Layout

    @property
    def tokens(self) -> int:
        """Of a rank in one pass."""
        return self.layout.micro_batch_size * cdiv(self.workload.seq_len, self.layout.cp_size)

    @property
    def passes(self) -> int:
        at_once = self.layout.micro_batch_size * self.cluster.gpus // self.layout.cp_size
        return cdiv(self.workload.batch_size, at_once)

    @property
    def shards(self) -> int:
        """The ranks that hold the same experts. FSDP2 shards them further over those."""
        return self.cluster.gpus // self.layout.ep_size

    @property
    def in_one_node(self) -> bool:
        """Whether the ranks that share a set of experts do, so that they use peer memory."""
        return self.cluster.gpus <= self.cluster.gpus_per_node or self.cluster.gpus_per_node % self.layout.ep_size == 0

    @property
    def with_fsdp(self) -> bool:
        return self.cluster.gpus > 1 or self.layout.offload

    @property
    def resends(self) -> bool:
        """Whether backward sends the tokens again, so that no layer saves the rows that arrived."""
        return self.layout.cp_size > 1 and self.layout.checkpointing == "none"

    def replays(self, graph_tokens: int) -> bool:
        """Whether a layer that gets CUDA graphs for at most so many tokens runs as one."""
        return self.tokens <= graph_tokens and not self.with_fsdp and self.layout.checkpointing != "selective"
