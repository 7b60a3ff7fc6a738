"""Kimi Delta Attention (KDA): the gated delta rule, and the fused kernels of a whole layer around it."""
