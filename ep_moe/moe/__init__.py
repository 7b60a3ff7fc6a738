"""The MoE layer and its parts: the router, and the experts on plain or quantised weights."""

from ep_moe.moe.experts import Experts
from ep_moe.moe.layer import MoE
from ep_moe.moe.quantized import QuantizedExperts, QuantizedLinear
from ep_moe.moe.router import Router
from ep_moe.moe.tracker import Routing

__all__ = ["Experts", "MoE", "QuantizedExperts", "QuantizedLinear", "Router", "Routing"]
