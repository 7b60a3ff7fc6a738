"""TRL's GRPO trainer with its rollouts on the Engine. TRL is imported when the trainer is first named."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ep_moe.integrations.trl.grpo import GRPOTrainer

__all__ = ["GRPOTrainer"]


def __getattr__(name: str) -> Any:
    if name != "GRPOTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ep_moe.integrations.trl import grpo

    return grpo.GRPOTrainer
