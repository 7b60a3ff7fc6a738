"""Triton operators, each with a PyTorch reference for CPU tensors."""

from ep_moe.kernels.attention.indexer.operators import expand_pools, index_scores, select_pools, update_pools
from ep_moe.kernels.attention.kda.operators import kda
from ep_moe.kernels.attention.mla import merge_attention, mla_decode, sparse_mla
from ep_moe.kernels.common.runtime import describe_path
from ep_moe.kernels.dense.cross_entropy import linear_cross_entropy
from ep_moe.kernels.experts.grouped import grouped_gemm
from ep_moe.kernels.experts.operators import fused_experts, unfused_experts
from ep_moe.kernels.quant import (
    QuantizedWeight,
    encode_fp8,
    encode_nf4,
    encode_q8_0,
    quantized_experts,
    quantized_linear,
)
from ep_moe.kernels.routing.expert_map import determine_expert_map
from ep_moe.kernels.routing.gather_scatter import gather, gather_scatter_inds, scatter_add
from ep_moe.kernels.routing.permute import (
    MoEPermuteScratch,
    get_moe_permute_scratch,
    moe_permute,
    moe_permute_unpermute_supported,
    moe_prepare_scatter,
    moe_unpermute,
)
from ep_moe.kernels.routing.topk import fused_topk
from ep_moe.kernels.routing.workspace import (
    WorkspaceManager,
    current_workspace_manager,
    init_workspace_manager,
    reset_workspace_manager,
    use_workspace_lane,
)
from ep_moe.kernels.sampling.operators import sample, sample_logits

__all__ = [
    "MoEPermuteScratch",
    "QuantizedWeight",
    "WorkspaceManager",
    "current_workspace_manager",
    "describe_path",
    "determine_expert_map",
    "encode_fp8",
    "encode_nf4",
    "encode_q8_0",
    "expand_pools",
    "fused_experts",
    "fused_topk",
    "gather",
    "gather_scatter_inds",
    "get_moe_permute_scratch",
    "grouped_gemm",
    "index_scores",
    "init_workspace_manager",
    "kda",
    "linear_cross_entropy",
    "merge_attention",
    "mla_decode",
    "moe_permute",
    "moe_permute_unpermute_supported",
    "moe_prepare_scatter",
    "moe_unpermute",
    "quantized_experts",
    "quantized_linear",
    "reset_workspace_manager",
    "sample",
    "sample_logits",
    "scatter_add",
    "select_pools",
    "sparse_mla",
    "unfused_experts",
    "update_pools",
    "use_workspace_lane",
]
