"""Runs the experts of transformers' MoE models on our kernels, as `experts_implementation="ep_moe"`."""

from ep_moe.hf.experts import experts_forward

__all__ = ["register"]


def register() -> None:
    """Enable `experts_implementation="ep_moe"` in transformers. Calling it again changes nothing."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("ep_moe", experts_forward)
