"""Latent, sparse and linear attention layers, their paged KV caches and states, and the metadata of a batch."""

from ep_moe.attention.builder import MetadataBuilder, reorder_batch
from ep_moe.attention.cache import IndexedCache, LatentCache
from ep_moe.attention.kda import KDA, KDAState
from ep_moe.attention.metadata import BatchMetadata
from ep_moe.attention.mla import MLA
from ep_moe.attention.rope import Rope, Yarn
from ep_moe.attention.sparse import Indexer, SparseMLA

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
