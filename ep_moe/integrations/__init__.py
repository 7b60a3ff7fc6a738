"""Adapters to other libraries. Importing this package imports none of them."""

from ep_moe.integrations import deepspeed, transformers

__all__ = ["deepspeed", "transformers"]
