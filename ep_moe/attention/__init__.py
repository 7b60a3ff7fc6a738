"""Multi-head latent attention, its paged cache and the metadata of a batch. docs/attention.md describes them."""

from ep_moe.attention.builder import MetadataBuilder
from ep_moe.attention.cache import LatentCache
from ep_moe.attention.indexed_cache import IndexedCache
from ep_moe.attention.indexer import Indexer
from ep_moe.attention.kda import KDA, KDAState
from ep_moe.attention.metadata import BatchMetadata
from ep_moe.attention.mla import MLA
from ep_moe.attention.reorder import reorder_batch
from ep_moe.attention.rope import Rope, Yarn
from ep_moe.attention.sparse import SparseMLA

__all__ = [
    "KDA",
    "MLA",
    "BatchMetadata",
    "IndexedCache",
    "Indexer",
    "KDAState",
    "LatentCache",
    "MetadataBuilder",
    "Rope",
    "SparseMLA",
    "Yarn",
    "reorder_batch",
]
