"""Expert parallelism under DeepSpeed, which is imported when `initialize` is called."""

from ep_moe.integrations.deepspeed.zero import initialize

__all__ = ["initialize"]
