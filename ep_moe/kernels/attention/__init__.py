"""Attention kernels, and the softmax, RoPE and limits that they share."""
